"""Training, scoring and generation on all cores, alone and beside one busy process.

"Spinning" is OpenMP's own way to wait, which GOMP_SPINCOUNT=300000 brings back. The sides take turns, and each figure
is the median of its turns.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import time

from common import header, parser, row

SHAPES = {"2 × 64": {"layers": 2, "width": 64, "context": 128}, "4 × 256": {"layers": 4, "width": 256, "context": 256}}
SPINNING = {"GOMP_SPINCOUNT": "300000"}
VOCABULARY = 2048


def rate(work, seconds):
    """Tokens a second of a function that returns how many it handled."""
    work()
    started, tokens = time.perf_counter(), 0
    while time.perf_counter() - started < seconds:
        tokens += work()
    return tokens / (time.perf_counter() - started)


def measure(shape, seconds):
    """In a process of its own, since OpenMP reads its variables once."""
    import torch

    from lehr import hardware
    from lehr.inference.generate import generate
    from lehr.model.language_model import Batch
    from lehr.model.transformer import Transformer
    from lehr.params.model import Shape
    from lehr.params.optimizer import OptimizerSettings
    from lehr.train.optim.optimizers import build_optimizer
    from lehr.train.ranks import tune_cpu

    tune_cpu(hardware.cores())
    model = Transformer(Shape(**shape), VOCABULARY)
    optimizer = build_optimizer(model, OptimizerSettings(), torch.float32)
    ids = torch.randint(VOCABULARY, (2048 // model.context, model.context))

    def train():
        loss = model(Batch(ids, ids)) / ids.numel()
        loss.backward()
        optimizer.step(0.1, loss.detach())
        return ids.numel()

    @torch.no_grad()
    def score():
        return model(Batch(ids, ids), per_token=True).numel()

    def write():
        return len(list(generate(model, [1], 16)))

    return {name: rate(work, seconds) for name, work in {"train": train, "score": score, "generate": write}.items()}


@contextlib.contextmanager
def busy_process():
    process = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        yield
    finally:
        process.kill()
        process.wait()


def turn(shape, seconds, variables, busy):
    command = [sys.executable, __file__, "--shape", json.dumps(shape), "--seconds", str(seconds)]
    with busy_process() if busy else contextlib.nullcontext():
        return json.loads(subprocess.check_output(command, env=os.environ | variables))


def main():
    flags = parser(__doc__)
    flags.add_argument("--seconds", type=float, default=4, help="How long each figure is timed for.")
    flags.add_argument("--turns", type=int, default=5)
    flags.add_argument("--shape", type=json.loads, help="Time this shape once, and print JSON.")
    options = flags.parse_args()
    if options.shape:
        print(json.dumps(measure(options.shape, options.seconds)))
        return
    sides = [(SPINNING, False), (SPINNING, True), ({}, False), ({}, True)]
    header("model", "work", "spinning, alone", "spinning, busy", "lehr, alone", "lehr, busy", "alone", "slowdown")
    for name, shape in SHAPES.items():
        turns = [[turn(shape, options.seconds, *side) for side in sides] for _ in range(options.turns)]
        for work in turns[0][0]:
            rates = [statistics.median(each[work] for each in side) for side in zip(*turns, strict=True)]
            spinning, _, alone, busy = rates
            row(name, work, *(f"{each:,.0f}" for each in rates), f"{alone / spinning:.2f}", f"{alone / busy:.2f}")


if __name__ == "__main__":
    main()
