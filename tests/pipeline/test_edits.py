"""What an edit to params.yaml costs, and whether the plan said so beforehand."""

import random
import re
import shutil
from collections import defaultdict

import pytest
from helpers import TINY, Sandbox, stories, write_jsonl
from rich.console import Console

from lehr.commands import show_plan
from lehr.commands.cleanup import discard
from lehr.params.methods import Sft
from lehr.params.training import BOOKKEEPING, Run
from lehr.pipeline.project import Project
from lehr.pipeline.training_path import TrainingPath
from lehr.train.step import Stepper

FAMILY = {
    "cooldowns": {"cool": {"from": "small", "at": 1280, "tokens": 512}},
    "phases": {"more": {"from": "small", "tokens": 1024}},
    "sft": {"tuned": {"from": "small", "pairs": "data/pairs.jsonl", "batch_examples": 8, "replies": 0}},
}


class PowerCut(Exception):
    pass


@pytest.fixture
def steps(monkeypatch):
    """The steps that each model really takes. `steps.cut = N` ends a run before it takes step N."""

    class Steps(defaultdict):
        cut = None

    taken, real = Steps(list), Stepper.step

    def step(self, step, *arguments):
        if step == taken.cut:
            taken.cut = None
            raise PowerCut
        taken[f"models/{self.job.name}"].append(step)
        return real(self, step, *arguments)

    monkeypatch.setattr(Stepper, "step", step)
    return taken


def build_models(sandbox):
    return sandbox.build(
        *[f"models/{name}" for section in ("runs", *FAMILY) for name in sandbox.params.get(section, ())]
    )


@pytest.fixture
def printed_plan(capsys):
    """What `lehr plan` prints for a project, without the start of a process."""

    def printed(sandbox):
        capsys.readouterr()
        show_plan.show_plan(sandbox.project)
        return "".join(capsys.readouterr())

    return printed


def small(sandbox):
    return sandbox.statuses()["models/small"]


RUN_BOOKKEEPING = {
    "eval_every": 640,
    "eval_tokens": 256,
    "snapshot_every": 1280,
    "keep_snapshots": 2,
    "checkpoint_every": 384,
    "guards": {"window": 20},
}
SFT_BOOKKEEPING = {
    "max_dropped": 0.5,
    "eval_every": 2,
    "eval_examples": 3,
    "snapshot_every": 4,
    "keep_snapshots": 1,
    "checkpoint_every": 3,
    "replies": 1,
    "require_kernels": False,
    "guards": {"window": 20},
}


def test_the_list_of_bookkeeping_is_of_real_settings_and_all_are_tried_here():
    tried = {*RUN_BOOKKEEPING, *SFT_BOOKKEEPING, "branch_points"}
    assert tried == BOOKKEEPING - {"marks"}
    assert tried <= {*Run.model_fields, *Sft.model_fields}


def test_bookkeeping_changes_no_weight_and_so_retrains_nothing(sandbox, tmp_path, steps):
    build_models(sandbox.set(**FAMILY))
    weights = sandbox.weights()
    steps.clear()
    sandbox.set(runs={"small": RUN_BOOKKEEPING}, sft={"tuned": SFT_BOOKKEEPING})
    statuses = sandbox.statuses()
    assert {status.forecast.steps_left for status in statuses.values() if status.forecast} == {0}
    assert not any(status.restart for status in statuses.values())
    assert build_models(sandbox) == {"models/small", "models/cool", "models/tuned"}
    assert (steps, sandbox.weights()) == ({}, weights)

    fresh = Sandbox(tmp_path / "fresh", sandbox.params)
    build_models(fresh)
    assert fresh.weights() == weights


def test_snapshots_that_were_passed_are_named_and_discard_brings_them(trained, capsys):
    trained.set(runs={"small": {"snapshot_every": 1024}}).build("models/small")
    assert "lacks 4 snapshots and 5 scores" in capsys.readouterr().err
    discard(trained.project, "small")
    trained.build("models/small")
    assert trained.facts("models/small")["snapshots"] == [8, 16, 24, 32, 40]


def test_another_run_is_not_borrowed_from_at_the_price_of_scores(sandbox):
    sandbox.set(runs={"watched": {"eval_every": 1280}}).build("models/small", "models/watched")
    assert [row["step"] for row in sandbox.rows("watched") if "evals" in row] == [10, 20, 30, 40]


@pytest.mark.parametrize("on_another_machine", [False, True])
def test_a_half_trained_run_goes_on_under_new_bookkeeping(sandbox, tmp_path, steps, on_another_machine):
    mirror = {"mirror": f"file://{tmp_path}/mirror"} if on_another_machine else {}
    sandbox.set(runs={"small": {"eval_every": 640, "eval_tokens": 64, "tokens": 2560, "schedule": {"decay": 0}}})
    sandbox.set(runtime=mirror).build("models/small")
    if on_another_machine:
        shutil.rmtree(sandbox.root / ".work")
        shutil.rmtree(sandbox.results)
    steps.clear()
    sandbox.set(runs={"small": {"eval_every": 1280, "eval_tokens": 512, "tokens": 5120}}).build("models/small")
    assert steps["models/small"] == list(range(20, 40))
    scored = {row["step"]: row["eval_size"] for row in sandbox.rows("small") if "evals" in row}
    assert scored == {5: 64, 10: 64, 15: 64, 20: 64, 30: 512, 40: 512}
    assert sandbox.facts("models/small")["best_step"] in (30, 40)


def test_the_plan_gives_the_first_step_and_the_work_left(sandbox, printed_plan):
    sandbox.set(defaults={"schedule": {"decay": 1280}}).build("models/small")
    sandbox.set(runs={"small": {"tokens": 10240}})
    printed = printed_plan(sandbox)
    row = next(line for line in printed.splitlines() if "models/small " in line).split()
    assert " ".join(row[1:7]) == "to run tokens changed step 30"
    assert row[8:10] == ["6,400", "50"]
    flops = 6400 * sandbox.facts("models/small")["flops_per_token"]
    assert f"Left to train: {flops:.2g} FLOPs." in printed
    assert "had reached step 40, but tokens changed. So it starts from step 30, with 50 steps to train." in printed


def test_a_project_that_only_has_a_fine_tune_left_has_work_left(trained, printed_plan):
    trained.set(sft=FAMILY["sft"]).build("models/small")
    guess = float(re.search(r"Left to train: about (\S+) FLOPs", printed_plan(trained))[1])
    trained.build("models/tuned")
    assert guess == pytest.approx(trained.facts("models/tuned")["own_flops"], rel=0.15)


def test_reasons_are_in_the_keys_of_params_yaml(trained):
    edits = {
        "eval_every": {"eval_every": 640},
        "snapshot_every": {"snapshot_every": 640},
        "checkpoint_every": {"checkpoint_every": 640},
        "branch_points": {"branch_points": [640]},
        "batch_tokens": {"batch_tokens": 256},
        "tokens": {"tokens": 6400},
        "schedule": {"schedule": {"decay": 0.5}},
        "schedule.warmup": {"schedule": {"warmup": 256}},
        "seed": {"seed": 4},
        "model.context": {"model": {"context": 64}},
        "model.width": {"model": {"width": 64}},
    }
    for key, edit in edits.items():
        trained.params["runs"] = TINY["runs"]
        assert small(trained.set(runs={"small": edit})).why == f"{key} changed"


def test_a_phases_reasons_are_in_its_keys_too(trained):
    phase = {"from": "small", "method": "lora", "epochs": 0.1}
    trained.set(phases={"more": phase}).build("models/more")
    for key, value in (("epochs", 0.2), ("rank", 2)):
        trained.params["phases"] = {"more": phase | {key: value}}
        assert trained.set().statuses()["models/more"].why == f"{key} changed"


def test_a_restart_is_announced_by_the_plan_and_by_the_stage(trained, capsys):
    trained.set(tokenizers={"bpe": {"vocab_size": 300}})
    assert small(trained).restart == (
        "models/small had reached step 40, but in tokenizers/bpe, vocab_size changed. So it starts from step 0, with "
        "40 steps to train, unless tokenizers/bpe comes out as it was."
    )
    capsys.readouterr()
    trained.build("models/small")
    assert "but tokenizers/bpe changed. So it starts from step 0, with 40 steps to train.\n" in capsys.readouterr().err


def test_a_renamed_run_is_free_and_a_renamed_source_is_said_not_to_be(trained, steps):
    steps.clear()
    trained.params["runs"] = {"little": trained.params["runs"]["small"]}
    status = trained.set().statuses()["models/little"]
    assert (status.why, status.forecast.steps_left) == ("new, with checkpoints of models/small", 0)
    trained.build("models/little")
    assert steps == {}

    trained.params["sources"] = {"text": trained.params["sources"]["notes"]}
    trained.params["defaults"]["mixture"] = {"text": 1}
    restart = trained.set(tokenizers={"bpe": {"train_on": ["text"]}}).statuses()["models/little"].restart
    assert "mixture has text in place of notes" in restart
    assert "a renamed source gives other weights). So it starts from step 0, with 40 steps to train." in restart


def test_repeats_are_counted_once_the_shards_exist(sandbox, printed_plan):
    sandbox.build("shards/bpe/notes")
    there = sandbox.facts("shards/bpe/notes")["tokens"]
    tokens = round(4.4 * there / 128) * 128
    sandbox.set(runs={"small": {"tokens": tokens}})
    assert "small will repeat notes about 4.4 times" in printed_plan(sandbox)


def test_a_narrow_terminal_cuts_nothing_off_the_plan(sandbox, capsys, monkeypatch):
    sandbox.set(defaults={"schedule": {"decay": 1280}}, sft=FAMILY["sft"]).build("models/tuned")
    monkeypatch.setattr(show_plan, "Console", lambda: Console(force_terminal=True, color_system=None, width=80))
    show_plan.show_plan(sandbox.project)
    assert f" {sandbox.facts('models/tuned')['own_tokens']:,} tokens" in capsys.readouterr().out

    show_plan.show_plan(sandbox.set(runs={"small": {"tokens": 10240}}).project)
    printed = capsys.readouterr().out
    assert "…" not in printed
    row = "models/small to run tokens changed starts at step 30, 33.9k parameters, 6,400 tokens, 50 steps,"
    assert row in " ".join(printed.split())


def test_the_store_is_gone_through_once_for_a_whole_sweep(sandbox, monkeypatch):
    sweep = {f"t{seed}": FAMILY["sft"]["tuned"] | {"seed": seed, "stop_after": 1} for seed in range(4)}
    build_models(sandbox.set(sft=sweep))
    sandbox.set(sft={name: {"lr": 0.5} for name in sweep})
    keyed, real = [], TrainingPath.key.fget
    monkeypatch.setattr(TrainingPath, "key", property(lambda path: keyed.append(path) or real(path)))
    sandbox.statuses()
    assert len(keyed) == 2 * len(sweep)  # Once as it is stored, and once as it is planned.


def test_an_export_names_its_model_card_as_the_reason(trained):
    trained.set(exports={"out": {"from": "small"}}).build("exports/out")
    trained.set(runs={"small": {"eval_every": 640}})
    assert trained.statuses()["exports/out"].why == "what its model card says changed"


def random_edit(sandbox, pick):
    """Change one thing, as a user might."""
    params = sandbox.params
    (name,) = params["runs"]
    run_edits = [
        {"tokens": pick([2560, 3840, 5120])},
        {"tokens": pick([2560, 3840, 5120])},
        {"branch_points": [1280, pick([512, 1792])]},
        {"eval_every": pick([640, 1024])},
        {"snapshot_every": pick([768, 1280]), "keep_snapshots": pick([1, 9])},
        {"eval_tokens": pick([64, 128])},
        {"optimizer": {"lr": pick([0.02, 0.01])}},
        {"schedule": {"decay": pick([0, 512, 0.25])}},
        {"seed": pick([0, 1])},
    ]
    tuning_edits = [{"eval_every": pick([2, 3])}, {"stop_after": pick([4, 6, 100])}, {"lr": pick([0.01, 0.02])}]

    def rename():
        new = f"{name}x"
        params["runs"] = {new: params["runs"][name]}
        sandbox.set(**{section: {child: {"from": new} for child in entries} for section, entries in FAMILY.items()})

    def change_text():
        write_jsonl(sandbox.root / "data/notes.jsonl", [{"text": text} for text in stories(200, seed=pick([0, 3]))])

    edits = [lambda edit=edit: sandbox.set(runs={name: edit}) for edit in run_edits]
    edits += [lambda edit=edit: sandbox.set(sft={"tuned": edit}) for edit in tuning_edits]
    edits += [
        rename,
        change_text,
        lambda: sandbox.set(cooldowns={"cool": {"tokens": pick([256, 512])}}),
        lambda: sandbox.set(
            tokenizers={"bpe": {"sample_bytes": pick(["1MB", "2MB"])}}
        ),  # The same tokenizer comes out.
        lambda: sandbox.set(sources={"notes": {"overlap_words": pick([12, 40])}}),
        lambda: sandbox.set(runtime={"log_every": pick([1, 7])}),
    ]
    pick(edits)()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_the_forecast_of_random_edits_is_what_then_happens(sandbox, steps, capsys, seed):
    generator = random.Random(seed)
    sandbox.set(**FAMILY, runs={"small": {"tokens": 2560, "checkpoint_every": 512}})
    certain = 0
    for _ in range(10):
        every = sandbox.statuses()
        statuses = {stage: status for stage, status in every.items() if stage.startswith("models/")}
        data_is_built = every["shards/bpe/notes"].state == "cached"
        steps.clear()
        steps.cut = generator.choice([None, None, 6, 15])
        try:
            build_models(sandbox)
            finished = True
        except PowerCut:
            finished = False
        printed = capsys.readouterr().err
        parent = statuses[f"models/{next(iter(sandbox.params['runs']))}"].forecast
        parent_trains = parent is not None and parent.same_weights_as is None
        for stage, status in statuses.items():
            forecast, taken = status.forecast, steps[stage]
            inputs_are_known = data_is_built and (stage not in ("models/more", "models/tuned") or not parent_trains)
            if forecast is None:
                assert taken == []
            elif forecast.steps_left is None:  # A fine-tune whose examples are not counted yet.
                assert taken[:1] in ([], [0]) or not inputs_are_known
            elif not inputs_are_known:
                assert len(taken) <= forecast.steps_left  # The forecast is the worst that can happen.
            elif finished:
                certain += 1
                assert len(taken) == forecast.steps_left
                assert taken[:1] in ([], [forecast.start])
            if status.restart and not forecast.caveat and taken:
                assert taken[0] == forecast.start
                assert f"{stage} had reached step" in printed
        for _ in range(generator.choice([1, 1, 2])):
            random_edit(sandbox, generator.choice)
    assert certain >= 3


def test_the_reason_is_against_the_projects_own_result_and_not_an_experiments(trained):
    copy = Sandbox(trained.root / ".dvc/tmp/exps/copy", trained.params, fill=False)
    shutil.copytree(trained.root / "workflow", copy.root / "workflow")
    copy.project = Project(copy.root, trained.project.work)
    copy.set(runs={"small": {"optimizer": {"lr": 0.01}}}).build("models/small")
    assert small(trained.set(runs={"small": {"seed": 3}})).why == "seed changed"
    (trained.results / "models/small/manifest.json").unlink()  # As Snakemake does before it runs the stage.
    assert small(trained).why == "seed changed"
