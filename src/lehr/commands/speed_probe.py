"""Time a few steps of some small models, and fit what each kind of operation costs. It runs as a process of its own."""

import json
import sys
import time
from dataclasses import astuple
from statistics import median

import numpy as np
import psutil
from numpy.typing import NDArray
from scipy.optimize import nnls

from lehr.commands.machine_speed import Operations, passes, updates
from lehr.data.tokens.stream import Mixture, Windows
from lehr.model.devices import total_memory
from lehr.model.transformer import Transformer
from lehr.params.model import Shape
from lehr.params.optimizer import LearningRateCurve, OptimizerSettings
from lehr.params.runtime import Runtime
from lehr.pipeline.workload import Workload
from lehr.train.job import Job
from lehr.train.loaders.feed import MixtureFeed
from lehr.train.precision import choose_precision
from lehr.train.ranks import Ranks, join
from lehr.train.step import Stepper

# Layers, width, context, sequences and vocabulary. Each kind of operation has one that it dominates.
_PROBES = (
    (1, 32, 32, 4, 256),
    (4, 32, 32, 4, 256),
    (2, 96, 32, 64, 1280),
    (2, 96, 256, 8, 4096),
    (3, 128, 128, 16, 512),
    (1, 64, 1024, 2, 512),
    (1, 48, 128, 16, 4096),
    (1, 384, 64, 8, 512),
    (1, 256, 64, 24, 2048),
    (1, 64, 32, 2, 32768),
)
# Factors for those, since only a larger step keeps a GPU busy. A GPU with more memory is a faster one.
_ON_A_GPU, _ON_A_LARGE_GPU = (1, 4, 1, 8, 1), (1, 8, 1, 16, 1)
_LARGE_GPU_BYTES = 20e9
_ROUNDS = 3
_OPTIMIZER = OptimizerSettings()


class _RandomTokens:
    """Stands in for a shard."""

    def __init__(self, vocab_size: int) -> None:
        self.ids = np.random.default_rng(0).integers(vocab_size, size=1 << 16)

    def __len__(self) -> int:
        return len(self.ids)

    def read(self, start: int, stop: int) -> NDArray[np.integer]:
        return self.ids[start:stop]


def _prepared(sizes: tuple[int, ...], runtime: Runtime, ranks: Ranks) -> tuple[Stepper, Operations]:
    """Return a small model that is ready to train, and the operations of its step."""
    layers, width, context, sequences, vocab_size = sizes
    shape = Shape(layers=layers, width=width, heads=width // 32, context=context)
    windows = Windows("random", [_RandomTokens(vocab_size)], context, 0, None)
    feed = MixtureFeed({"random": windows}, Mixture({"random": 1}, 0), sequences, context)
    curve = LearningRateCurve(steps=_ROUNDS + 1, warmup=1)
    model = Transformer(shape, vocab_size)
    stepper = Stepper(Job("probe", model, feed, _OPTIMIZER, curve, None), runtime, ranks)
    stepper.prepare(0, 0)
    work = Workload(task="train", model=model.profile, optimizer=_OPTIMIZER.name)
    one_pass = passes(work, sequences * context, context, vocab_size, count=1)
    return stepper, one_pass + updates(work, 1, _OPTIMIZER.orthogonal_steps)


def _step_seconds(stepper: Stepper, step: int) -> float:
    started = time.perf_counter()
    float(stepper.step(step, 0.01, 0)["grad_norm"])  # Reading a figure waits for the device.
    return time.perf_counter() - started


def measure(runtime: Runtime) -> dict[str, object]:
    """Return the seconds of each kind of operation in `Operations`, and those that it takes to start a process."""
    start_up = time.time() - psutil.Process().create_time()
    with join(runtime.threads_each(), accelerator=runtime.accelerator) as ranks:
        # One fit needs one precision. The models that `auto` leaves in fp32 are those that bf16 makes no faster.
        precision = choose_precision(runtime.precision, ranks.device, max(sizes[1] for sizes in _PROBES))
        runtime = runtime.model_copy(update={"precision": precision})
        factors = _ON_A_GPU if ranks.device.type != "cpu" else (1,) * len(_ON_A_GPU)
        if ranks.device.type == "cuda" and total_memory(ranks.device) > _LARGE_GPU_BYTES:
            factors = _ON_A_LARGE_GPU
        probes = [_prepared(tuple(np.multiply(sizes, factors).tolist()), runtime, ranks) for sizes in _PROBES]
        # The models take turns, so that a slow moment falls on all alike. The first round only warms up.
        rounds = [[_step_seconds(stepper, step) for stepper, _ in probes] for step in range(_ROUNDS + 1)]
    seconds = np.array([median(column) for column in zip(*rounds[1:], strict=True)])
    # Dividing each row by its seconds makes the errors relative, and the columns are scaled for the solver's sake.
    counts = np.array([astuple(operations) for _, operations in probes]) / seconds[:, None]
    scales = counts.max(axis=0)
    costs, _ = nnls(counts / scales, np.ones(len(probes)))
    return {"costs": (costs / scales).tolist(), "start_up": start_up}


if __name__ == "__main__":
    print(json.dumps(measure(Runtime.model_validate_json(sys.argv[1]))))
