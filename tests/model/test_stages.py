"""The other architectures through the pipeline's stages."""

import math

import pytest
import torch
from helpers import Sandbox
from model_helpers import changed
from safetensors.torch import load_file
from train.harness import on_ranks
from train.tiny import run_on

from lehr.model.load_model import load_model
from lehr.train.ranks import Ranks

pytestmark = pytest.mark.slow

EVERYTHING = {"layers": 3, "pattern": "SLW", "window": 8, "modes": 8, "chunk": 8}
EVERYTHING |= {"experts": 3, "expert_passes": 2, "codebook": 16}


def project(root, weights, **run):
    run = {"model": EVERYTHING | {"weights": weights}, "tokens": 2560} | run
    return Sandbox(root).set(runs={"small": run})


def weights_of(sandbox, name):
    return load_file(sandbox.results / f"models/{name}/model.safetensors")


@pytest.fixture(scope="module", params=["float", "ternary"])
def built(request, tmp_path_factory):
    sandbox = project(tmp_path_factory.mktemp("project"), request.param).set(
        phases={"later": {"from": "small", "tokens": 1280, "freeze": ["embed", "blocks.0"]}},
        sft={"tuned": {"from": "small", "pairs": "data/pairs.jsonl", "method": "lora", "lr": 0.01, "validation": 0.2}},
    )
    sandbox.build()
    return sandbox


def test_every_model_is_trained_and_scored(built):
    models, small = built.read("summary.json")["models"], load_model(built.results / "models/small")
    assert {name: model["status"] for name, model in models.items()} == dict.fromkeys(models, "done")
    assert all(model["evals"]["notes"]["nats_per_token"] < math.log(320) for model in models.values())
    facts = built.facts("models/small")
    assert facts["active_parameters"] < facts["parameters"]
    assert facts["own_flops"] == 2560 * small.sizes()["flops_per_token"]
    assert all({"expert_load_max", "expert_passes", "codebook_used"} <= set(row) for row in built.rows("small"))


def test_a_cooldown_from_a_checkpoint_is_exactly_the_straight_run(built, tmp_path):
    weights = built.params["runs"]["small"]["model"]["weights"]
    trunk = project(tmp_path, weights, tokens=1920, schedule={"decay": 0})
    trunk.set(cooldowns={"cooled": {"from": "small", "tokens": 640}}).build("models/cooled")
    assert trunk.weights()["cooled"] == built.weights()["small"]


def test_a_phase_freezes_parts(built):
    moved = changed(weights_of(built, "small"), weights_of(built, "later"))
    assert {name.split(".")[1] for name in moved if name.startswith("blocks")} == {"1", "2"}
    assert not any(name.startswith("embed") for name in moved)


def test_lora_lowers_the_loss_and_leaves_integers_alone(built):
    losses, before = built.facts("models/tuned")["completion_loss"], weights_of(built, "small")
    assert losses["after"] < losses["before"]
    assert all(before[name].is_floating_point() for name in changed(before, weights_of(built, "tuned")))


def test_ternary_needs_no_other_setting_and_checkpoints_no_floats(sandbox):
    sandbox.set(
        defaults={"optimizer": {"name": "adamw", "lr": 3e-4}}, runs={"small": {"model": {"weights": "ternary"}}}
    )
    sandbox.build("models/small")
    rows, facts = sandbox.rows("small"), sandbox.facts("models/small")
    assert rows[-1]["loss"] < 0.7 * rows[0]["loss"]
    assert facts["bits_per_weight"] < 2.3
    checkpoint = next((sandbox.results / "models/small/checkpoints").glob("*/optimizer.safetensors")).parent
    tensors = [each for file in checkpoint.glob("*.safetensors") for each in load_file(file).values()]
    assert not any(each.is_floating_point() for each in tensors)
    assert 10 < 8 * sum(each.nbytes for each in tensors) / facts["parameters"] < 12


@pytest.mark.parametrize("weights", ["float", "ternary"])
def test_two_ranks_with_accumulation_follow_one(tmp_path, weights):
    job = {"steps": 20, "sequences": 4, "optimizer": {}, "shape": EVERYTHING | {"width": 32, "weights": weights}}
    one = run_on(Ranks(), tmp_path / "one", job, micro_batch=4, log_every=1)
    two, _ = on_ranks(2, run_on, tmp_path / "two", job, micro_batch=1, log_every=1)
    assert two.facts["runtime"]["ranks"] == 2
    keys = ("loss", "grad_norm", "expert_load_max", "codebook_used")
    rows = [torch.tensor([[row[key] for key in keys] for row in each.rows]) for each in (one, two)]
    # Rounding soon tips a vote or a choice of expert, after which the runs agree only as two seeds do.
    torch.testing.assert_close(rows[1][:3], rows[0][:3], rtol=1e-3, atol=0)
    torch.testing.assert_close(rows[1][-5:, 0].mean(), rows[0][-5:, 0].mean(), rtol=0.05, atol=0)
