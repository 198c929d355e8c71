"""Dropout, shifted windows, weight averaging and `keep: best`."""

import random

import numpy as np
import pytest
import torch
from helpers import Sandbox, write_jsonl
from safetensors.numpy import load_file
from train import tiny
from train.harness import on_ranks

from lehr.data.tokens.stream import Windows
from lehr.errors import LehrError
from lehr.model.language_model import Batch
from lehr.model.transformer import Transformer
from lehr.params.model import Shape
from lehr.train.step import Stepper

ALL = {"dropout": 0.2, "embedding_dropout": 0.3, "shift_windows": True, "average_weights": 0.8, "eval_every": 640}


def test_each_epoch_has_every_target_once_and_cuts_at_other_places():
    windows = Windows("text", [tiny.Shard(np.arange(160))], 16, 0, None, shift=True)
    starts = set()
    for epoch in range(8):
        rows = [windows[index] for index in range(10 * epoch, 10 * epoch + 10)]
        assert sorted(np.concatenate([row[1:] for row in rows])) == list(range(160))
        starts |= {row[0] % 16 for row in rows}
    assert len(starts) == 8


def test_dropout_is_for_training_alone():
    model, ids = Transformer(Shape(layers=1, width=16, context=8), 20), torch.arange(8)[None]
    torch.nn.init.normal_(model.blocks[0].mixer.out.weight)
    plain = model.hidden(Batch(ids, ids))
    for shares in ((0.5, 0), (0, 0.5)):
        model.set_dropout(*shares)
        assert not torch.equal(model.train().hidden(Batch(ids, ids)), plain)
        assert torch.equal(model.eval().hidden(Batch(ids, ids)), plain)


def test_the_average_is_that_of_a_plain_run_s_weights(tmp_path):
    start = {name: value.numpy().copy() for name, value in tiny.make_job().model.state_dict().items()}
    plain = tiny.run(tmp_path / "plain", tiny.make_job(marks={"snapshots": [(1, None)]}))
    for step in range(1, 13):
        decay = min(0.4, step / (step + 9))
        weights = tiny.saved(tmp_path / "plain", step)
        start = {name: decay * start[name] + (1 - decay) * weights[name] for name in start}
    averaged = tiny.run(tmp_path / "averaged", tiny.make_job(average_weights=0.4))
    assert averaged.losses == plain.losses
    tiny.assert_same(averaged.weights, start, 1e-6)


@pytest.mark.parametrize("parallelism", ["ddp", "fsdp"])
def test_two_ranks_average_and_resume_as_one_does(tmp_path, parallelism):
    job = {"average_weights": 0.5, "marks": {"evals": [(3, None)]}, "keeps_best": True}
    (one,) = on_ranks(1, tiny.run_on, tmp_path / "one", job)
    on_ranks(2, tiny.run_on, tmp_path / "two", job, stop=7, parallelism=parallelism)
    two, _ = on_ranks(2, tiny.run_on, tmp_path / "two", job, parallelism=parallelism)
    tiny.assert_same(two.weights, one.weights, 1e-4)
    scores = [[row["evals"]["up"] for row in each.rows if "evals" in row] for each in (one, two)]
    assert scores[1] == pytest.approx(scores[0], abs=1e-4)


def test_a_resume_and_a_cooldown_give_the_bits_of_an_unbroken_run(sandbox, tmp_path, monkeypatch):
    little = {"notes": {"max_bytes": 3000, "validation": 0.3}}
    whole = Sandbox(tmp_path / "whole").set(sources=little)
    whole.set(runs={"small": ALL | {"tokens": 2560, "schedule": {"decay": 1280}}}).build("models/small")
    assert whole.rows("small")[-1]["epochs"]["notes"] > 2
    real = Stepper.step
    sandbox.set(sources=little, runs={"small": ALL | {"checkpoint_every": 384}})
    sandbox.set(cooldowns={"cool": {"from": "small", "at": 1280, "tokens": 1280}})
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Stepper, "step", lambda self, step, *rest: real(self, step, *rest) if step < 8 else 1 / 0)
        sandbox.build("models/small")
    sandbox.build("models/cool")
    assert sandbox.weights()["cool"] == whole.weights()["small"]


def test_a_run_that_overfits_says_so_and_keep_best_trains_nothing(sandbox, capsys, monkeypatch):
    letters = random.Random(0)
    noise = [{"text": "".join(letters.choices("abcdefgh ", k=60))} for _ in range(20)]
    write_jsonl(sandbox.root / "data/notes.jsonl", noise)
    run = {"tokens": 15_360, "eval_every": 1280}
    sandbox.set(sources={"notes": {"validation": 0.3}}, runs={"small": run}, exports={"out": {"from": "small"}}).build()
    scores = {row["step"]: row["evals"]["notes"] for row in sandbox.rows("small") if "evals" in row}
    best = min(scores, key=scores.get)
    assert f"small has OVERFITTED: its validation score was best at step {best}," in capsys.readouterr().err
    assert "`keep: best`" in sandbox.read("manifest.json")["facts"]["message"]

    monkeypatch.setattr(Stepper, "step", lambda *arguments: pytest.fail("a step was trained again"))
    sandbox.set(runs={"small": {"keep": "best"}})
    assert sandbox.statuses()["exports/out"].state != "cached"
    assert "exports/out" in sandbox.build()
    model = sandbox.read("summary.json")["models"]["small"]
    assert model["bpb"] == pytest.approx(scores[best], abs=1e-4) and model["facts"]["kept_step"] == best
    assert "OVERFITTED" not in sandbox.read("manifest.json")["facts"]["message"]


def test_a_fine_tune_keeps_its_best_step(sandbox):
    rows = [{"prompt": f"{number}:", "completion": f" {hash((number, 7)) % 9973}"} for number in range(24)]
    write_jsonl(sandbox.root / "data/pairs.jsonl", rows)
    tuning = {
        "from": "small",
        "pairs": "data/pairs.jsonl",
        "method": "full",
        "lr": 0.02,
        "epochs": 24,
        "validation": 0.3,
    }
    sandbox.set(sft={"tuned": tuning | {"eval_every": 4, "keep": "best"}}).build("models/tuned")
    facts = sandbox.facts("models/tuned")
    scores = [row["evals"]["completion"] for row in sandbox.rows("tuned") if "evals" in row]
    assert facts["completion_loss"]["after"] == pytest.approx(min(scores), abs=1e-4) and min(scores) < scores[-1]
    folder = sandbox.results / "models/tuned"
    best = load_file(folder / "checkpoints" / facts["checkpoints"][str(facts["kept_step"])] / "model.safetensors")
    tiny.assert_same(load_file(folder / "model.safetensors"), best)


@pytest.mark.parametrize(
    ("run", "message"),
    [({"keep": "best"}, "keep: .*eval_every"), ({"average_weights": 0.9, "model": {"weights": "ternary"}}, "float")],
)
def test_what_cannot_work_is_refused_by_the_plan(sandbox, run, message):
    with pytest.raises(LehrError, match=message):
        sandbox.set(runs={"small": run}).statuses()
