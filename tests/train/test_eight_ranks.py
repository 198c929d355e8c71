"""The traffic and the memory of the first of eight ranks, under torch's fake process group, which moves no data."""

import weakref
from collections import Counter
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from train.harness import on_ranks
from train.tiny import MUON, make_job

from lehr.data.sft.examples import Example
from lehr.model import devices
from lehr.params.runtime import Runtime
from lehr.train.loaders.pairs_feed import PairsFeed
from lehr.train.optim import muon
from lehr.train.ranks import Ranks
from lehr.train.sharded import local
from lehr.train.step import Stepper

RANKS, PASSES, LAYERS = 8, 2, 8
SHAPE = {"layers": LAYERS, "width": 64, "heads": 8}


class AllAlike(Ranks):
    def gather(self, value):
        return [value] * self.size


class Traffic(TorchDispatchMode):
    """Adds up each collective's bytes, and follows the half-precision copies of weights that autocast makes."""

    def __init__(self):
        super().__init__()
        self.bytes, self.copies = Counter(), []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        result = func(*args, **kwargs or {})
        if func.namespace == "c10d":
            sides = [sum(each.nbytes for each in tree_leaves(side) if torch.is_tensor(each)) for side in args]
            kind = next(name for name in ("allgather", "reduce_scatter", "allreduce", "alltoall") if name in str(func))
            self.bytes[kind] += max(sides)
        elif func is torch.ops.aten._to_copy.default and isinstance(args[0], torch.nn.Parameter):
            self.copies.append(weakref.ref(result.untyped_storage()))
        return result


def average(state, bucket):
    """DDP's own reduction, but for the fake group's futures, which hold no tensor."""
    dist.all_reduce(bucket.buffer())
    done = torch.futures.Future()
    done.set_result(bucket.buffer())
    return done


@pytest.fixture
def stepper_of():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)

    def make(settings=None, **runtime):
        job = make_job(shape=SHAPE, sequences=RANKS * PASSES, optimizer=settings)
        stepper = Stepper(job, Runtime(precision="bf16", micro_batch=1, **runtime), AllAlike(0, RANKS))
        stepper.prepare(0, 0)
        if runtime["parallelism"] == "ddp":
            stepper.parallelism.module.register_comm_hook(None, average)
        stepper.step(0, 0.1, 0)
        return stepper

    yield make
    dist.destroy_process_group()


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


def bytes_a_parameter(stepper):
    with Traffic() as traffic:
        stepper.step(1, 0.1, 0)
    return {kind: round(size / count(stepper.model), 1) for kind, size in traffic.bytes.items()}


def held_bytes_a_parameter(stepper):
    return sum(local(each).nbytes for each in (stepper.weights() | stepper.state()).values()) / count(stepper.model)


def test_ddp_sums_fp32_gradients_once_a_step(stepper_of):
    stepper = stepper_of(parallelism="ddp")
    assert bytes_a_parameter(stepper) == {"allreduce": 4}
    assert held_bytes_a_parameter(stepper) == pytest.approx(12, rel=0.01)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_fsdp_gathers_bf16_twice_a_pass_and_sums_in_fp32(stepper_of, checkpointing):
    stepper = stepper_of(parallelism="fsdp", activation_checkpointing=checkpointing)
    assert bytes_a_parameter(stepper) == {"allgather": 2 * 2 * PASSES, "reduce_scatter": 4 * PASSES, "allreduce": 0}
    assert held_bytes_a_parameter(stepper) == pytest.approx(12 / RANKS, rel=0.01)


def test_under_fsdp_no_blocks_whole_weights_outlive_its_forward_pass(stepper_of):
    stepper, gathered, alive = stepper_of(parallelism="fsdp"), [], []

    def note_weights(module, inputs):
        gathered.append(module.weight)

    def weigh(module, inputs):
        storages = [copy() for copy in traffic.copies if copy() is not None]
        storages += [weight.untyped_storage() for weight in gathered]
        alive.append(sum(storage.nbytes() for storage in storages))

    for block in stepper.model.blocks:
        block.feed_forward.gate_up.register_forward_pre_hook(note_weights)
    stepper.model.norm.register_forward_pre_hook(weigh)
    with Traffic() as traffic:
        stepper.step(1, 0.1, 0)
    assert {weight.dtype for weight in gathered} == {torch.bfloat16}
    # What is left is the norms' gains, in fp32.
    assert len(alive) == PASSES and max(alive) < 0.02 * count(stepper.model.blocks)


def split_muons_work(stepper):
    """As on GPUs."""
    for rule in stepper.optimizer.rules:
        if isinstance(rule, muon.Muon):
            rule.splits_work = True


@pytest.mark.parametrize("parallelism", ["ddp", "fsdp"])
def test_each_rank_orthogonalises_an_eighth_of_the_matrices(stepper_of, monkeypatch, parallelism):
    stepper, seen = stepper_of(MUON, parallelism=parallelism), []
    if parallelism == "ddp":
        split_muons_work(stepper)
    monkeypatch.setattr(muon, "orthogonalize", lambda stack, steps, dtype: seen.append(len(stack)) or stack)
    stepper.step(1, 0.1, 0)
    assert sum(seen) == 4 * LAYERS / RANKS


def weights_after_muon(ranks, split):
    stepper = Stepper(make_job(optimizer=MUON), Runtime(), ranks)
    stepper.prepare(0, 0)
    if split:
        split_muons_work(stepper)
    for step in range(3):
        stepper.step(step, 1.0, 0)
    return torch.cat([each.flatten() for each in (stepper.weights() | stepper.state()).values()]).numpy()


def test_real_ranks_that_split_muons_work_all_get_what_one_would():
    """Three ranks, and two matrices of each shape, so that one rank has none."""
    first, _, last = on_ranks(3, weights_after_muon, True)
    assert (first == last).all()
    assert first == pytest.approx(weights_after_muon(Ranks(), False), abs=2e-4)


def sized_as_on_a_gpu(ranks, parallelism):
    """The trials that `prepare` makes on a GPU, on one that seems to hold 1,000 bytes and to need 100 a sequence."""
    weights = []
    for trials in (True, False):
        stepper = Stepper(make_job(optimizer=MUON, sequences=24), Runtime(parallelism=parallelism), ranks)
        stepper.prepare(0, 0)
        if trials:
            memory = {"memory_allocated": lambda device: 0, "reset_peak_memory_stats": lambda device: None}
            memory["max_memory_allocated"] = lambda device, stepper=stepper: 100 * stepper.micro_batch
            with mock.patch.multiple(torch.cuda, **memory), mock.patch.object(devices, "total_memory", lambda _: 1000):
                stepper._rehearse_update()
                stepper._fit_micro_batch(stepper._share(0))
            size = stepper.micro_batch
        stepper.micro_batch = size
        stepper.step(0, 1.0, 0)
        weights.append(torch.cat([local(each).flatten() for each in (stepper.weights() | stepper.state()).values()]))
    return size, torch.equal(*weights)


@pytest.mark.parametrize(("parallelism", "size"), [("ddp", 12), ("fsdp", 6)])
def test_real_ranks_rehearse_and_choose_a_size_and_leave_no_trace(parallelism, size):
    assert on_ranks(2, sized_as_on_a_gpu, parallelism) == [(size, True)] * 2


def largest_passes_of_examples(ranks):
    """The tokens of the trials' largest pass and of any later one, on a GPU that seems to need a byte for each."""
    lengths = [4] * 16 + [31] * 16
    examples = [Example(np.ones(length, int), np.arange(length) > 0) for length in lengths]
    feed = PairsFeed(examples, epochs=1, batch=16, seed=0)
    feed.order = np.arange(32)  # The short ones come first.
    stepper, tokens = Stepper(replace(make_job(), feed=feed), Runtime(parallelism="fsdp"), ranks), []
    stepper.prepare(0, 0)
    stepper.model.register_forward_pre_hook(lambda _, inputs: tokens.append(inputs[0].inputs.numel()))
    memory = {"memory_allocated": lambda device: 0, "reset_peak_memory_stats": lambda device: tokens.clear()}
    memory["max_memory_allocated"] = lambda device: max(tokens)
    with mock.patch.multiple(torch.cuda, **memory), mock.patch.object(devices, "total_memory", lambda _: 100):
        stepper._fit_micro_batch(stepper._share(0))
    in_trials = max(tokens)
    stepper.step(1, 1.0, 0)
    return in_trials, max(tokens)


def test_under_fsdp_a_fine_tunes_passes_are_sized_on_its_longest_example():
    assert on_ranks(2, largest_passes_of_examples) == [(60, 60)] * 2
