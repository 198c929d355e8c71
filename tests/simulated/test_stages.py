"""Every kind of stage on each simulated card, against the same project on the CPU."""

from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torchgen
from device_studies import TUNE, assert_learnt_from_own_replies, figures, project
from ruamel.yaml import YAML
from simulated.cards import CARDS
from simulated.process import ONE_WORKER, on_device
from tuning_helpers import tiny_pretrained, with_base

import lehr

QUICK = [("llama lora", "T4")]
# The RTX differs from the H100 only in two kernels, which test_steps and test_ternary_and_experts cover.
SLOW = [(study, card) for study in ("text", "media") for card in ("T4", "H100", "Mac")]
SLOW += [("llama lora", "H100"), ("llama lora", "Mac"), ("llama nf4", "T4")]
SLOW += [("ternary media", "T4"), ("ternary media", "Mac"), ("llama in full", "RTX")]
SLOW += [("gpt2 lora", "H100"), ("granite lora", "H100")]
CASES = [pytest.param(*case, marks=ONE_WORKER) for case in QUICK]
CASES += [pytest.param(*case, marks=pytest.mark.slow) for case in SLOW]


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    known = {}

    def figures_of(study):
        if study not in known:
            sandbox = project(tmp_path_factory.mktemp("cpu") / "project", study, "cpu")
            sandbox.build()
            known[study] = figures(sandbox)
        return known[study]

    return figures_of


def build(watch, sandbox):
    with mock.patch("socket.getaddrinfo", side_effect=OSError("there is no network")) as lookup:
        sandbox.build()
    assert not lookup.called
    speaker = lehr.load(sandbox.results / "models/tuned", watch.device.type)
    assert speaker.model.head_weight().device.type == watch.device.type
    assert isinstance(speaker.generate("The fox", max_tokens=3, temperature=1), str)
    return set(watch.attention), watch.operations


@pytest.mark.parametrize(("study", "card"), CASES)
def test_a_study_follows_the_cpu(tmp_path, on_cpu, study, card):
    sandbox = project(tmp_path / "project", study, "mps" if card == "Mac" else "auto")
    kernels, operations = on_device(replace(CARDS[card], bitsandbytes="nf4" in study), build, sandbox)
    assert ({"dequantize_4bit", "gemm_4bit"} <= operations) == ("nf4" in study)
    assert sandbox.facts("models/tuned")["runtime"]["device"] == CARDS[card].name
    assert figures(sandbox) == pytest.approx(on_cpu(study), rel=0.1 if "ternary" in study else 0.02)
    assert "math" not in kernels
    if card == "Mac":
        # The simulation's own stand-in for attention does not count.
        assert {name for name in operations - operators_of_mps() if "for_cpu" not in name} == set()


@pytest.mark.slow
@pytest.mark.parametrize("card", ["T4", "H100"])
def test_a_model_learns_from_its_own_replies(tmp_path, card):
    sandbox = project(tmp_path / "project", "own replies", "auto")
    on_device(CARDS[card], build, sandbox)
    models = sandbox.read("summary.json")["models"]
    assert {models[name]["facts"]["runtime"]["device"] for name in ("tuned", "solver")} == {CARDS[card].name}
    assert_learnt_from_own_replies(sandbox)


def operators_of_mps():
    """The operators that have a kernel for Apple's GPU, or are built from others, by torch's own table."""
    table = YAML(typ="safe").load(Path(torchgen.__path__[0]) / "packaged/ATen/native/native_functions.yaml")
    entries = {entry["func"].partition("(")[0]: entry for entry in table}

    def runs(entry):
        keys = {key.strip() for keys in entry.get("dispatch", {}) for key in keys.split(",")}
        if any(key == "MPS" or key.startswith("Composite") for key in keys):
            return True
        if "structured_delegate" in entry:
            return runs(entries[entry["structured_delegate"]])
        return "dispatch" not in entry

    return {name for name, entry in entries.items() if runs(entry)}


def kernels_of_fine_tuning(watch, sandbox):
    sandbox.build("models/tuned")
    return set(watch.attention)


@pytest.mark.slow
def test_passes_of_varying_shape_avoid_cudnn_and_those_of_one_shape_do_not(tmp_path):
    sandbox = project(tmp_path / "project", "text", "auto").set(runs={"small": {"eval_every": None}})
    assert "cudnn" in on_device(CARDS["H100"], kernels_of_fine_tuning, sandbox.set(sft={"tuned": {"epochs": 2}}))
    assert "cudnn" not in on_device(CARDS["H100"], kernels_of_fine_tuning, sandbox.set(sft={"tuned": {"epochs": 1}}))


def precision_of_fine_tuning(watch, sandbox):
    sandbox.build("models/tuned")
    return sandbox.facts("models/tuned")["runtime"]["precision"]


@ONE_WORKER
@pytest.mark.parametrize(("card", "precision"), [("T4", "fp32"), ("H100", "bf16")])
def test_gemma_trains_in_a_precision_that_holds_its_activations(sandbox, card, precision):
    with_base(sandbox, "gemma2", **TUNE, stop_after=2, replies=0).set(runtime={"peak_flops": 1e12})
    gemma = tiny_pretrained("gemma2")
    gemma.model.layers[0].post_feedforward_layernorm.weight.data.fill_(1e5)  # Gemma 3's stream reaches such values.
    gemma.save_pretrained(sandbox.root / "base")
    assert on_device(CARDS[card], precision_of_fine_tuning, sandbox) == precision
    assert all(row["loss"] for row in sandbox.rows("tuned"))
