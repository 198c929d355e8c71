"""Ternary weights, experts and the codebook on a simulated GPU: waits, launches, and the unpacked copies."""

import copy
from unittest import mock

import pytest
import torch
from model_helpers import VOCABULARY, changed, copy_of, scrambled, some_ids
from simulated.cards import CARDS, H100, MAC, RTX, T4
from simulated.process import on_device

from lehr.data.tokens.stream import Mixture, Windows
from lehr.model.lora import Lora, add_adapters
from lehr.model.ternary import trits
from lehr.model.ternary.layers import Ternary
from lehr.params.optimizer import LearningRateCurve, OptimizerSettings
from lehr.params.runtime import Runtime
from lehr.train.checkpoint.on_disk import Checkpoint
from lehr.train.job import Job
from lehr.train.loaders.feed import MixtureFeed
from lehr.train.ranks import Ranks
from lehr.train.step import Stepper

pytestmark = pytest.mark.slow

# Mixers have their own tests, and would take much of the time.
TERNARY = {"pattern": "N", "weights": "ternary"}
EXPERTS = {"pattern": "N", "experts": 4, "expert_passes": 3, "expert_width": 16, "codebook": 16}
# The `ternary` preset, but narrow. The number of launches depends on the width only through the number of stacks.
PRESET = {"weights": "ternary", "layers": 12, "experts": 8, "expert_passes": 4, "expert_width": 16, "codebook": 64}
MAC_WAITS = ("lehr.model.language_model:", "lehr.train.optim.rules:")


class Periodic:
    def __len__(self):
        return 1 << 20

    def read(self, start, stop):
        return (torch.arange(start, stop) * 7 % VOCABULARY).numpy()


def stepper_of(model, device, **runtime):
    windows = Windows("made-up", [Periodic()], model.context, 0, None)
    feed = MixtureFeed({"made-up": windows}, Mixture({"made-up": 1}, 0), 4, model.context)
    job = Job(
        "test", model, feed, OptimizerSettings(backend="torch", lr=0.003), LearningRateCurve(steps=100, warmup=0), None
    )
    stepper = Stepper(job, Runtime(compile=False, **runtime), Ranks(device=device))
    stepper.prepare(0, 0)
    return stepper


def train(stepper, steps):
    return [stepper.step(step, 0.5, 0) for step in steps]


def on_host(stepper):
    return copy_of({name: tensor.cpu() for name, tensor in (stepper.weights() | stepper.state()).items()})


def waits_and_gap(watch, shape, runtime):
    expected = train(stepper_of(scrambled(**shape), torch.device("cpu")), range(3))
    stepper = stepper_of(scrambled(**shape), watch.device, **runtime)
    watch.clear()
    figures = train(stepper, range(3))
    waits = dict(watch.waits)
    assert not any(each["skipped"] for each in figures)
    gaps = [abs(float(ours["loss"]) - float(theirs["loss"])) for ours, theirs in zip(figures, expected, strict=True)]
    return waits, max(gaps)


@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
@pytest.mark.parametrize(
    ("shape", "runtime"),
    [
        (TERNARY, {}),
        (EXPERTS, {}),
        (TERNARY | EXPERTS, {"activation_checkpointing": True, "micro_batch": 2}),
    ],
    ids=["ternary", "experts", "both, checkpointed and accumulated"],
)
def test_a_step_never_waits_and_follows_the_cpu(card, shape, runtime):
    waits, gap = on_device(card, waits_and_gap, shape, runtime)
    if card is MAC:  # It cannot pin memory, so it waits for each batch, and AdamW asks whether to skip.
        waits = {place: count for place, count in waits.items() if not place.startswith(MAC_WAITS)}
    assert waits == {}
    assert gap < 0.2  # Half precision picks some other codes and experts, and trits round by other noise.


@pytest.mark.parametrize("card", [H100, MAC], ids=["H100", "Mac"])
def test_in_fp32_experts_follow_the_cpu_closely(card):
    assert on_device(card, waits_and_gap, EXPERTS, {"precision": "fp32"})[1] < 1e-3


def launches(watch, shape):
    stepper = stepper_of(scrambled(**shape), watch.device)
    watch.clear()
    train(stepper, [0])
    return watch.launches, "_grouped_mm" in watch.operations


@pytest.mark.parametrize(("card", "most", "grouped_mm"), [(RTX, 8200, False), (H100, 7700, True)], ids=["RTX", "H100"])
def test_the_presets_launches(card, most, grouped_mm):
    count, used = on_device(card, launches, PRESET)
    assert count <= most
    assert used == grouped_mm  # On an RTX card, it would wait for its offsets.


@pytest.mark.parametrize("card", [T4, MAC], ids=["T4", "Mac"])
def test_more_experts_take_no_more_launches(card):
    few, many = (on_device(card, launches, TERNARY | EXPERTS | {"experts": count})[0] for count in (3, 24))
    assert many <= few + 5  # The router's size may need padding.


def unpacked_values(watch, lora):
    """The values that two steps unpack, over the weights of the model."""
    model = scrambled(**TERNARY | EXPERTS)
    weights = model.sizes()["parameters"]
    if lora:
        add_adapters(model, Lora(rank=2, alpha=2))
    stepper = stepper_of(model, watch.device, micro_batch=1, activation_checkpointing=True)
    train(stepper, [0])
    real, sizes = trits.expand, []

    def counted(*arguments):
        matrices = real(*arguments)
        sizes.append(matrices.numel())
        return matrices

    with mock.patch.object(trits, "expand", counted):
        train(stepper, [1, 2])
    return sum(sizes) / weights


@pytest.mark.parametrize(("lora", "times"), [(False, 2), (True, 0)])
def test_weights_are_unpacked_once_a_step_and_frozen_ones_never_again(lora, times):
    assert on_device(H100, unpacked_values, lora) == times


def skip_and_resume(watch, folder):
    """What a skipped step changes, and what differs from an unbroken run after that step and a resume."""
    shape = TERNARY | EXPERTS
    unbroken = stepper_of(scrambled(**shape), watch.device)
    train(unbroken, range(4))

    first = stepper_of(scrambled(**shape), watch.device)
    train(first, range(2))
    before = on_host(first)
    hook = first.model.embed.probe.register_hook(lambda gradient: gradient * torch.nan)
    assert train(first, [2])[0]["skipped"]
    hook.remove()
    by_skip = changed(before, on_host(first))

    checkpoint, log = Checkpoint(folder / "step-2-0"), folder / "log"
    log.touch()
    checkpoint.write(first.weights(), first.state(), log)
    second = stepper_of(scrambled(seed=1, **shape), watch.device)  # Its trial pass has unpacked other weights.
    checkpoint.read(second.weights(), second.state())
    train(second, range(2, 4))
    return by_skip, changed(on_host(unbroken), on_host(second)), changed(before, on_host(second))


@pytest.mark.parametrize("card", [H100, MAC], ids=["H100", "Mac"])
def test_a_skipped_step_changes_nothing_and_a_resume_is_exact(card, tmp_path):
    by_skip, by_resume, by_training = on_device(card, skip_and_resume, tmp_path)
    assert by_skip == by_resume == set()
    assert {"votes", "head.packed", "blocks.0.feed_forward.experts.3.down.counters"} <= by_training


def gap_after(watch, change):
    """How far the logits are from the CPU's, after a change to a model that has its copies."""
    shape, ids = TERNARY | EXPERTS | {"pattern": "SA"}, some_ids(2, 20)
    model, other = scrambled(**shape).to(watch.device), scrambled(seed=1, **shape)
    model.logits(ids.to(watch.device))
    assert all(part.unpacked is not None for part in model.modules() if isinstance(part, Ternary))
    assert model.state_dict().keys() == other.state_dict().keys()
    if change == "load":
        model.load_state_dict(other.state_dict())
    elif change == "load elsewhere":
        model.cpu().load_state_dict(other.state_dict())
        model.to(watch.device)
    elif change == "replace":
        model.head.scales = model.head.scales + 8
    elif change == "round":
        model.bfloat16().float()
    plain = copy.deepcopy(other)
    plain.load_state_dict({name: tensor.cpu() for name, tensor in model.state_dict().items()})
    with torch.no_grad():
        return float((model.logits(ids.to(watch.device)).cpu() - plain.logits(ids)).abs().max())


@pytest.mark.parametrize("change", ["load", "load elsewhere", "replace", "round"])
def test_the_unpacked_copies_follow_the_trits(change):
    assert on_device(T4, gap_after, change) < 1e-4
