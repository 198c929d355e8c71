"""`lehr size`, and the times in `lehr plan`, on a machine of a made-up speed."""

import contextlib
import re
from dataclasses import astuple, replace
from functools import partial

import pytest
import torch
from helpers import stories, write_jsonl
from torch.utils.flop_counter import FlopCounterMode

from lehr.commands import machine_speed
from lehr.commands.machine_speed import Operations, passes, updates
from lehr.commands.show_plan import merged_notes, show_plan
from lehr.commands.size import best_shape, parse_duration, size
from lehr.commands.stage_time import stage_seconds, training_size
from lehr.console import Progress, counted
from lehr.errors import LehrError
from lehr.model.language_model import Batch
from lehr.model.profiles import non_embedding_parameters, profile_of
from lehr.model.transformer import Transformer
from lehr.params.load import read_yaml
from lehr.params.model import Shape
from lehr.params.optimizer import OptimizerSettings
from lehr.params.runtime import Runtime
from lehr.pipeline.engines import check
from lehr.pipeline.memory_limits import memory_of
from lehr.pipeline.plan.build import make_plan
from lehr.pipeline.workload import Workload
from lehr.train.optim.optimizers import build_optimizer

LAPTOP = machine_speed.Speed(costs=(5e-4, 4e-9, 1e-11, 3e-11, 2e-9, 3e-9), start_up=3, busy=False)


@pytest.fixture
def laptop(monkeypatch, tmp_path):
    """Stands in for the measurement, and lists the runtimes that were measured."""
    measured = []
    monkeypatch.setenv("LEHR_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(machine_speed, "_measure", lambda probed, _: measured.append(probed) or LAPTOP)
    return measured


def sized(sandbox, time, dry_run=False):
    with contextlib.chdir(sandbox.root):
        return size(sandbox.project, "small", time, dry_run, afresh=False)


def test_the_counted_products_are_those_that_torch_counts(each_library):
    shape, ids = Shape(layers=2, width=64, heads=2, feed_forward=160, context=32), torch.zeros(4, 32, dtype=torch.long)
    model, settings = Transformer(shape, 300), OptimizerSettings()
    optimizer = build_optimizer(model, settings, torch.float32)
    # torch knows nothing of lehr's own operator, which is `left @ right.T`.
    of_onednn = {torch.ops.lehr.product: lambda left, right, **_: 2 * left[0] * left[1] * right[0]}
    with FlopCounterMode(display=False, custom_mapping=of_onednn) as counter:
        model(Batch(ids, ids)).backward()
        optimizer.step(1.0, torch.zeros(()))
    by_operator = counter.get_flop_counts()["Global"]
    counted = sum(by_operator.get(operator, 0) for operator in (torch.ops.aten.mm, torch.ops.aten.bmm, *of_onednn))
    work = Workload(task="train", model=model.profile, optimizer="muon")
    expected = passes(work, 128, 32, 300, 1) + updates(work, 1, settings.orthogonal_steps)
    assert expected.products + expected.attention == counted


def test_the_real_measurement_gives_a_cost_for_each_kind_of_work():
    """It is remembered for all the tests that plan on one thread."""
    speed = machine_speed.speed_of(Runtime(threads=1))
    assert len(speed.costs) == len(astuple(Operations())) and min(speed.costs) >= 0 < max(speed.costs)


def test_a_speed_is_remembered_for_each_number_of_threads(laptop):
    for threads in (1, 2, 1, 2):
        machine_speed._known.clear()  # As in another process.
        assert list(machine_speed.speed_of(Runtime(threads=threads)).costs) == list(LAPTOP.costs)
    assert len(laptop) == 2
    machine_speed.forget_speeds()
    machine_speed.speed_of(Runtime(threads=1))
    assert len(laptop) == 3


def test_the_plan_times_the_training_that_is_left(sandbox, laptop, capsys):
    tuning = {"from": "small", "pairs": "data/pairs.jsonl", "validation": 0, "epochs": 1}
    show_plan(sandbox.set(sft={"tuned": tuning}).project)
    printed = capsys.readouterr().out
    assert len(re.findall(r"models/\w+ .* [\d.]+ (s|min) ", printed)) == 2 and "on this machine, one model" in printed
    sandbox.build("models/tuned")
    show_plan(sandbox.project)
    assert "on this machine" not in capsys.readouterr().out


@pytest.mark.parametrize("records", [100, 3000])
def test_a_fine_tunes_size_follows_its_records_and_stop_after(sandbox, monkeypatch, records):
    monkeypatch.setattr("lehr.commands.stage_time._COUNTED_RECORDS", 2500)
    for part in "ab":
        rows = [{"prompt": f"{part} {row:04}" * 8, "completion": "Yes.", "unused": "x" * 999} for row in range(records)]
        write_jsonl(sandbox.root / f"data/parts/{part}.jsonl", rows[: records // 2])
    entry = {"from": "small", "pairs": "data/parts", "validation": 0, "batch_examples": 10, "epochs": 1}
    plan = make_plan(sandbox.set(sft={"whole": entry, "cut": entry | {"stop_after": 2}}).project)
    whole, cut = (training_size(plan, plan.specs[f"models/{name}"]) for name in ("whole", "cut"))
    assert whole["steps"] == pytest.approx(records / 10, rel=0.1) and cut["steps"] == 2
    assert cut["tokens"] / 2 == pytest.approx(whole["tokens"] / whole["steps"], rel=0.02)


def test_a_phase_with_lora_is_planned_as_a_fine_tune_with_lora_is(sandbox, laptop):
    phase = {"from": "small", "tokens": "1M", "optimizer": {"name": "adamw"}}
    kinds = {"full": {}, "lora": {"method": "lora"}, "eight": {"moments": "8bit"}}
    sandbox.set(runs={"small": {"model": {"width": 1024}}}, phases={name: phase | kinds[name] for name in kinds})
    plan = make_plan(sandbox.project)
    specs = {name: plan.specs[f"models/{name}"] for name in kinds}
    memory = {name: memory_of(spec, on_cluster=False).host.least for name, spec in specs.items()}
    seconds = {name: stage_seconds(plan, spec) for name, spec in specs.items()}
    assert memory["lora"] < memory["eight"] < memory["full"] and seconds["lora"] < seconds["full"]


@pytest.mark.parametrize(("text", "seconds"), [("90s", 90), ("10min", 600), (" 1h 30m", 5400), ("1.5 Hours", 5400)])
def test_times_as_people_write_them(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["10", "", "soon", "5ms", "2months", "-3min", "1,5h"])
def test_what_is_no_time_is_refused(text):
    with pytest.raises(LehrError, match="is not a time such as"):
        parse_duration(text)


def test_more_time_never_gives_a_smaller_model_and_ends_near_chinchilla():
    def affordable(flops, shape):
        return flops // profile_of(shape, 32_768).flops_per_token(1024)

    choices = [best_shape(1024, 1e15, partial(affordable, 10**power)) for power in range(12, 21)]
    sizes = [non_embedding_parameters(shape) for shape, _ in choices]
    assert sizes == sorted(sizes) and 12 < choices[-1][1] / sizes[-1] < 30


def test_size_writes_a_run_that_fits_the_time_and_trains(sandbox, laptop):
    printed = sized(sandbox, "5s")
    plan = make_plan(sandbox.project)
    assert stage_seconds(plan, plan.specs["models/small"]) == pytest.approx(5, rel=0.01)
    assert "would not help" not in printed and "SmolLM2" in printed
    assert sandbox.build("models/small") == {"gates/models/small", "models/small"}
    snippet = "\n".join(line.strip() for line in printed.splitlines() if line.startswith("  p"))
    (sandbox.root / "more.yaml").write_text(snippet)
    assert set(read_yaml(sandbox.root / "more.yaml")) == {"pretrained", "phases"}


def test_size_says_when_more_time_would_not_help(sandbox, laptop):
    assert "More time would not help" in sized(sandbox, "1h")
    after_an_hour = read_yaml(sandbox.root / "params.yaml")
    sized(sandbox, "2d")
    assert read_yaml(sandbox.root / "params.yaml") == after_an_hour
    assert (sandbox.root / "params.yaml").read_text().count("# lehr size:") == 1


def test_size_leaves_the_file_alone_unless_all_is_well(sandbox, laptop):
    before = sandbox.set(runs={"small": {"tokens": "50M", "branch_points": ["40M"]}}).params
    with pytest.raises(LehrError, match=r"(?s)branch_points.*params.yaml is as it was"):
        sized(sandbox, "10s")
    with pytest.raises(LehrError, match="even the smallest run"):
        sized(sandbox, "1s")
    assert read_yaml(sandbox.root / "params.yaml") == before


@pytest.mark.parametrize(
    ("section", "entry", "key"),
    [
        ("phases", {"from": "small"}, "tokens"),
        ("phases", {"from": "small", "epochs": 2}, "tokens"),
        ("cooldowns", {"from": "small", "tokens": 1280}, "tokens"),
        ("sft", {"from": "small", "pairs": "data/pairs.jsonl", "epochs": 5000}, "epochs"),
        ("dpo", {"from": "small", "pairs": "data/liked.jsonl", "epochs": 5000}, "epochs"),
    ],
)
def test_size_fits_the_length_of_any_entry_that_trains(sandbox, laptop, section, entry, key):
    liked = [{"prompt": text, "chosen": " Yes.", "rejected": " No."} for text in stories(40, sentences=1)]
    write_jsonl(sandbox.root / "data/liked.jsonl", liked)
    sandbox.set(**{section: {"later": entry}})
    with contextlib.chdir(sandbox.root):
        size(sandbox.project, "later", "3.4s", dry_run=False, afresh=False)
    plan = make_plan(sandbox.project)
    assert stage_seconds(plan, plan.specs["models/later"]) == pytest.approx(3.4, abs=0.04)
    assert set(read_yaml(sandbox.root / "params.yaml")[section]["later"]) == {*entry, key}


@pytest.mark.parametrize(("section", "own"), [("grpo", {}), ("distill", {"teacher": "small"})])
def test_prompts_are_not_used_up_as_examples_are(sandbox, laptop, section, own):
    on_policy = {"from": "small", "prompts": "data/pairs.jsonl", "max_tokens": 8} | own
    sandbox.set(sft={"taught": {"from": "small", "pairs": "data/pairs.jsonl"}}, **{section: {"later": on_policy}})
    with contextlib.chdir(sandbox.root):
        said = {name: size(sandbox.project, name, "1min", dry_run=False, afresh=False) for name in ("taught", "later")}
    assert "examples are used up" in said["taught"] and "used up" not in said["later"]
    plan = make_plan(sandbox.project)
    assert plan.specs["models/later"].settings["epochs"] > 1
    assert stage_seconds(plan, plan.specs["models/later"]) == pytest.approx(60, rel=0.1)


def test_size_the_plan_and_the_stage_give_the_same_repeats(sandbox, laptop, capsys):
    write_jsonl(sandbox.root / "data/notes.jsonl", [{"text": text} for text in stories(30)])
    sandbox.set(runs={"small": {"branch_points": []}})
    by_size = re.search(r"\(([\d.]+) epochs", sized(sandbox, "1h"))[1]
    sandbox.set(runs={"small": read_yaml(sandbox.root / "params.yaml")["runs"]["small"] | {"dropout": 0.0}})
    (by_plan,) = [re.search(r"about ([\d.]+) times", warning)[1] for warning in check(sandbox.project)[0].warnings]
    capsys.readouterr()
    sandbox.build("models/small")
    assert by_size == by_plan == re.search(r"about ([\d.]+) times", capsys.readouterr().err)[1]
    assert sandbox.rows("small")[-1]["epochs"]["notes"] == pytest.approx(float(by_size), rel=0.05)


@pytest.mark.parametrize(("entry", "like"), [({}, True), ({"prompt": "Q: {prompt}"}, False)])
def test_pairs_are_sized_as_they_will_be_taught_before_a_download(sandbox, entry, like):
    entry = entry | {"from": "small", "pairs": "data/pairs.jsonl", "replay": 0, "epochs": 1}
    plan = make_plan(sandbox.set(sft={"auto": entry, "told": entry | {"chat": like}}).project)
    for name in ("auto", "told"):
        plan.models[name] = replace(plan.models[name], shape=None)  # As for a download.
    auto, told = (training_size(plan, plan.specs[f"models/{name}"]) for name in ("auto", "told"))
    assert auto == told


def test_the_notes_on_a_sweep_are_merged():
    notes = [f"runs.{name}.recipe: about {rate} here" for name, rate in (("a", 0.5), ("b-1", 0.1), ("c", 0.2))]
    others = ["runs.a.tokens: 9 became 8", "runs.c.tokens: 9 became 10", "base is about 4 bits"]
    assert merged_notes(notes + others) == ["runs.{a, b-1, c}.recipe: about 0.1 to 0.5 here", *others]


@pytest.mark.parametrize(("done", "lines"), [(50, 1), (100, 0)])
def test_a_job_that_has_ended_prints_no_progress(capsys, done, lines):
    progress = Progress("scoring", 100)
    progress.started_at = progress.printed_at = progress.started_at - 10
    progress.update(done)
    assert len(capsys.readouterr().err.splitlines()) == lines


def test_one_of_a_thing_is_singular():
    assert [counted(count, "pair") for count in (0, 1, 1200)] == ["0 pairs", "1 pair", "1,200 pairs"]
