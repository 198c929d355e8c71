"""A fine-tune's passes as CUDA graphs, against the same steps without. The simulated GPU checks all but the graphs."""

import random
from itertools import count
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from simulated.cards import CARDS
from simulated.process import ONE_WORKER, on_device
from tuning_helpers import ARCHITECTURES, shake_adapters, tiny_model

from lehr.data.sft.examples import Example
from lehr.model.lora import Lora, add_adapters
from lehr.params.optimizer import LearningRateCurve, OptimizerSettings
from lehr.params.runtime import Runtime
from lehr.train import pass_graphs
from lehr.train.job import Job
from lehr.train.loaders.pairs_feed import PairsFeed, packed_width
from lehr.train.ranks import Ranks
from lehr.train.step import Stepper

STEPS = 8
LORAS = {"full": None, "lora": Lora(4, 8), "tables": Lora(4, 8, embeddings=True), "dropout": Lora(4, 8, dropout=0.1)}


def trained(device, kind, method, precision, calls=1, full_at=None):
    """Each step's loss and gradient norm, and the number of shapes that were recorded."""
    draw, model = random.Random(0), tiny_model(kind)
    if LORAS[method]:
        add_adapters(model, LORAS[method])
        shake_adapters(model)
    lengths = [draw.randrange(4, 100) for _ in range(8 * STEPS)]
    examples = [Example.of(np.array(draw.choices(range(30), k=each)), np.arange(each) > 2) for each in lengths]
    feed = PairsFeed(examples, epochs=1, batch=8, seed=0, packed=packed_width(model))
    optimizer, curve = OptimizerSettings(name="adamw", lr=0.003), LearningRateCurve(steps=STEPS, warmup=0)
    job = Job("graphs", model, feed, optimizer, curve, identity=None)
    passes = count()

    def objective(model, batch):
        loss = sum(model(batch) for _ in range(calls))
        if next(passes) == full_at:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return loss, {}

    job.objective = objective
    stepper = Stepper(job, Runtime(precision=precision, micro_batch=2), Ranks(device=device))
    stepper.prepare(0, 0)
    steps = [stepper.step(step, 1.0, 0) for step in range(STEPS)]
    recorded = len(stepper.graphs.graphs) if stepper.graphs else 0
    stepper.finish(None)
    assert "hidden" not in vars(model) and stepper.micro_batch == 2
    return [float(step[name]) for step in steps for name in ("loss", "grad_norm")], recorded


def three_ways(watch, *case):
    """With graphs, with their padding alone, as before a shape is recorded, and with neither."""
    ways = [trained(watch.device, *case)]
    with mock.patch.object(pass_graphs, "_MOST_MEMORY", 0):
        ways.append(trained(watch.device, *case))
    with mock.patch.object(pass_graphs, "_LONGEST_ROW", 0):
        return [*ways, trained(watch.device, *case)]


@ONE_WORKER
@pytest.mark.parametrize(("method", "calls"), [("lora", 1), ("full", 1), ("tables", 1), ("lora", 2)])
def test_on_a_simulated_gpu(method, calls):
    (graphed, recorded), _, (plain, none) = on_device(CARDS["H100"], three_ways, "llama", method, "fp32", calls)
    assert recorded and not none and graphed == pytest.approx(plain, rel=1e-3)


def with_and_without_running_out(watch):
    return [trained(watch.device, "llama", "lora", "fp32", full_at=each) for each in (15, None)]


@ONE_WORKER
def test_running_out_of_memory_costs_the_graphs_and_nothing_else():
    (after, left), (expected, recorded) = on_device(CARDS["H100"], with_and_without_running_out)
    assert recorded and not left and after == pytest.approx(expected, rel=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize(
    ("kind", "method"),
    [*((kind, "lora") for kind in ARCHITECTURES), *(("llama", each) for each in LORAS if each != "lora")],
)
def test_on_a_real_gpu(kind, method, precision):
    gpu = SimpleNamespace(device=torch.device("cuda", 0))
    torch.cuda.reset_peak_memory_stats()
    (graphed, recorded), (padded, _), (plain, _) = three_ways(gpu, kind, method, precision)
    assert recorded or kind not in ("llama", "gpt2")
    # A resume takes a shape's first pass without its graph. Experts' gradients are summed in any order.
    assert graphed == pytest.approx(padded, rel=0.01 if "experts" in str(ARCHITECTURES[kind]) else 0, nan_ok=True)
    if precision == "fp32" and method != "dropout" and kind != "gpt2":  # Dropout's draws go by the shape.
        assert graphed == pytest.approx(plain, rel=1e-3)
