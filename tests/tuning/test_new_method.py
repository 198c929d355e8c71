"""A new method is one module and one row. These tests add a toy to a copy of lehr, and change nothing else there."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import HANG_SECONDS, REPOSITORY, SOURCE, Sandbox
from simulated.cards import T4
from simulated.process import on_device
from train.tiny import Disturbed, make_job
from tuning_helpers import save_tokenizer, steps_taken, tiny_native, with_base

from lehr.commands.cleanup import discard
from lehr.commands.examples import describe_examples
from lehr.commands.smoke import write_trial
from lehr.commands.stage_time import training_size
from lehr.errors import LehrError
from lehr.params.methods import METHODS
from lehr.params.runtime import Runtime
from lehr.pipeline.plan.build import make_plan
from lehr.pipeline.project import Project
from lehr.train.loaders.feed import OnPolicyFeed
from lehr.train.ranks import Ranks
from lehr.train.step import Stepper

SETTINGS = '''
from lehr.params.base import Name


class Mimic(Sft):
    """An entry of `mimic`."""

    pairs: str = Field(alias="prompts")
    """The prompts."""
    teacher: Name
    """The model to learn from."""
    sampled_tokens: PositiveInt = 3
    """The length of a reply."""
'''
ROW = """
    Method(
        name="mimic",
        settings=Mimic,
        module="lehr.methods.mimic",
        title="Mimicry",
        description="Models that learn from a teacher.",
        other_models=("teacher",),
    ),
"""


@pytest.fixture(scope="module")
def with_toy(tmp_path_factory):
    """A function that runs one of this file's functions in a process whose lehr has the toy."""
    checkout = tmp_path_factory.mktemp("checkout")
    package = shutil.copytree(SOURCE / "lehr", checkout / "src/lehr")
    for name in {"workflow", "profiles", "Snakefile", "dvc.yaml", "params.yaml", ".dvcignore"}:
        (checkout / name).symlink_to(REPOSITORY / name)
    shutil.copyfile(Path(__file__).with_name("toy_method.py"), package / "methods/mimic.py")
    table = package / "params/methods.py"
    table.write_text(table.read_text().replace("\n_ROWS = (", f"{SETTINGS}\n_ROWS = ({ROW}"))

    def run(function, folder):
        script = f"from tuning.test_new_method import *; {function.__name__}(Path(sys.argv[1]))"
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(checkout / "src"), *sys.path])}
        subprocess.run([sys.executable, "-c", script, folder], env=environment, check=True, timeout=HANG_SECONDS)

    return run


def project(folder):
    sandbox = with_base(Sandbox(folder / "project"))
    save_tokenizer(sandbox.root / "large")
    tiny_native(width=48).save(sandbox.root / "large")
    pupil = {"from": "base", "teacher": "large", "prompts": "data/pairs.jsonl", "lr": 0.01, "batch_examples": 8}
    return sandbox.set(
        sft=None,
        sources={"notes": {"path": "data/notes.jsonl", "validation": 0.1}},
        pretrained={"large": {"from": "large"}},
        mimic={"pupil": pupil | {"eval_every": 5}},
        exports={"out": {"from": "pupil", "formats": ["hf", "adapter"]}},
    )


def use_everything(folder):
    sandbox = project(folder)
    sandbox.build()
    model = sandbox.read("summary.json")["models"]["pupil"]
    assert (model["kind"], model["parent"]) == ("mimic", "base") and model["against_parent"]["held_out"]
    card = (sandbox.results / "exports/out/hf/README.md").read_text()
    assert "Mimicry" in card and "pairs.jsonl" not in card
    assert list(describe_examples(sandbox.project, "pupil", 1))[-1].startswith("80 examples")
    trial = write_trial(sandbox.project)
    assert make_plan(Project(trial, trial / ".work")).specs["models/pupil"].settings["stop_after"] == 2

    # Its batches come from the model as it then is, and still a resume is exact.
    unbroken = sandbox.weights()["pupil"], [row["loss"] for row in sandbox.rows("pupil")]
    discard(sandbox.project, "pupil")
    sandbox.set(mimic={"pupil": {"stop_after": 4}}).build("models/pupil")
    taken = steps_taken(pytest.MonkeyPatch())
    sandbox.set(mimic={"pupil": {"stop_after": None}}).build("models/pupil")
    assert taken[0] == 4 and (sandbox.weights()["pupil"], [row["loss"] for row in sandbox.rows("pupil")]) == unbroken

    taken.clear()
    tiny_native(width=64).save(sandbox.root / "large")
    sandbox.build("models/pupil")
    assert taken[0] == 0 and sandbox.weights()["pupil"] != unbroken[0]
    with pytest.raises(LehrError, match=r"mimic\.pupil\.teacher: .*'larg'"):
        make_plan(sandbox.project, {"mimic": {"pupil": {"teacher": "larg"}}})
    with pytest.raises(LehrError, match=r"mimic\.pupil\.prompts: "):
        make_plan(sandbox.project, {"mimic": {"pupil": {"prompts": "data/none.jsonl"}}})


def use_both_engines(folder):
    sandbox = project(folder).set(sources=None, exports=None)
    sandbox.snakemake("results/models/pupil/manifest.json")
    by_snakemake = sandbox.weights()["pupil"]
    discard(sandbox.project, "pupil")
    shutil.rmtree(sandbox.results)
    sandbox.dvc("repro", "mimic@pupil")
    assert sandbox.weights()["pupil"] == by_snakemake


def test_a_toy_trains_resumes_and_is_reported_exported_and_tried(with_toy, tmp_path):
    with_toy(use_everything, tmp_path)


@pytest.mark.slow
def test_a_toy_runs_under_both_engines(with_toy, tmp_path):
    with_toy(use_both_engines, tmp_path)


@pytest.mark.parametrize("method", ["dpo", "grpo", "distill"])
def test_only_its_module_its_row_and_its_data_shapes_name_a_method(method):
    files = [file for suffix in ("py", "js") for file in SOURCE.glob(f"lehr/**/*.{suffix}")]
    naming = {file.relative_to(SOURCE / "lehr") for file in files if re.search(rf"(?i)\b{method}\b", file.read_text())}
    others = {str(file) for file in naming if file.parts[0] not in ("data", "methods", "migrations")}
    assert others == {"params/methods.py"}


@pytest.mark.parametrize("method", METHODS)
def test_a_stop_after_of_one_is_a_step_and_of_one_point_zero_the_whole_run(sandbox, method):
    entry = {
        "from": "base",
        METHODS[method].settings.model_fields["pairs"].alias or "pairs": "data/pairs.jsonl",
        "batch_examples": 1,
    }
    entry |= dict.fromkeys(METHODS[method].other_models, "base")
    if "chosen_template" in METHODS[method].settings.model_fields:
        entry |= {"chosen": "{completion}", "rejected": " no"}
    with_base(sandbox).set(sft=None).set(**{method: {"tuned": entry}})

    def planned(stop_after):
        plan = make_plan(sandbox.project, {method: {"tuned": {"stop_after": stop_after}}})
        tokens = training_size(plan, plan.specs["models/tuned"])["tokens"]
        return tokens, plan.params.fine_tunes()["tuned"].last_step(40)

    assert planned(1.0) == planned(None) and planned(None)[1] == 40
    assert planned(0.5) == (pytest.approx(planned(None)[0] / 2, rel=0.05), 20)
    assert planned(1)[0] < planned(None)[0] and planned(1)[1] == 1


class FromTheWeights(Disturbed, OnPolicyFeed):
    """Its items are of one size, so a GPU would read them ahead. It notes when it sees the model, and makes batches."""

    def sample(self, model, step):
        self.calls.append(("sample", step, model.training, float(model.head_weight().sum())))
        return {}

    def batches(self, items, micro_batch):
        self.calls.append(("batches", items[0] // self.sequences))
        return super().batches(items, micro_batch)


def calls_of_steps(watch):
    feed = FromTheWeights(4, {})
    feed.calls = []
    stepper = Stepper(make_job(feed=feed), Runtime(micro_batch=4), Ranks(device=watch.device))
    stepper.prepare(0, 0)
    for step in range(3):
        stepper.step(step, 1.0, 0)
    return feed.calls


def test_on_a_gpu_no_batch_is_made_before_the_update_that_it_follows():
    calls = on_device(T4, calls_of_steps)
    trial_and_steps = [(call, step) for step in (0, 0, 1, 2) for call in ("sample", "batches")]
    assert [tuple(call[:2]) for call in calls] == trial_and_steps
    _, _, in_training_mode, weights = zip(*calls[2::2], strict=True)
    assert not any(in_training_mode) and len(set(weights)) == 3
