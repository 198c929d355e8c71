"""Time to a given score, and tokens a second, beside transformers and litgpt. Run it on an idle machine.

short        the `race` preset on three seeds, to 1.78 bits per byte; and the mark on Tiny Shakespeare
long         a larger model on three seeds, to 1.62
unseen       the same settings and the plain ones, on a corpus that nothing was tuned on
litgpt       litgpt at lehr's shape
throughput   both sides at one shape and optimiser, in alternating slices
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import torch
from common import header, parser, peer_python, row, table
from track import BATCH, LITGPT_RATE, MILLION, REFERENCE, Track, Units, Worker

from lehr.model.kernels.matmul import product
from lehr.model.transformer import Transformer
from lehr.params.base import merged
from lehr.params.model import Shape

COLUMNS = ["", "tokens", "bits per byte", "seconds", "S", "U", "data, log, checkpoints"]
LONG = {
    "model": {"layers": 3, "width": 128, "heads": 4, "feed_forward": 256},
    "short_context": {"context": 64, "until": 0.75},
    "optimizer": {"lr": 0.027, "weight_decay": 0.05},
    "batch_tokens": 4096,
    "tokens": 4_194_304,
}
"""What the long race changes in the preset."""
PLAIN = {
    "model": {"layers": 2, "width": 128, "heads": 2, "feed_forward": 384, "context": 256},
    "short_context": {"context": 64, "until": 0.7},
    "tokens": 1_146_880,
}
"""The best known settings for the short race without a counted start, a sampled softmax or the recipe."""
PLAIN_LONG = merged(PLAIN, {"model": {"layers": 3}, "tokens": 4_096_000})
SHAKESPEARE = {
    "model": {"layers": 1, "width": 96, "heads": 2, "feed_forward": 192, "context": 64},
    "batch_tokens": 1024,
    "tokens": 204_800,
}


def our_row(name, run):
    times = [f"{run['train_seconds']:.1f}", f"{run['S']:.0f}", f"{run['U']:.3f}"]
    row(name, f"{run['tokens']:,}", f"{run['bpb']:.4f}", *times, f"{run['aside']:.1%}")


def their_row(name, worker, units):
    """Train one of litgpt's models, between turns of the units."""
    units.start(every=2)
    while worker.steps < worker.planned:
        worker.train(min(10, worker.planned - worker.steps))
        units.take_turn()
    times = units.of(worker.seconds)
    figures = [f"{worker.ask('score')['bpb']:.4f}", f"{worker.seconds:.1f}", f"{times['S']:.0f}", f"{times['U']:.3f}"]
    row(name, f"{worker.planned * BATCH:,}", *figures, "")
    worker.end()


def short(novels, shakespeare, units):
    for seed in range(3):
        our_row(f"short race, seed {seed}", novels.ours(units, runs={"race": {"seed": seed}}))
    our_row("Tiny Shakespeare", shakespeare.ours(units, SHAKESPEARE, tokenizers={"bpe": {"vocab_size": 1024}}))


def long(novels, units):
    for seed in range(3):
        our_row(f"long race, seed {seed}", novels.ours(units, every=4, runs={"race": LONG | {"seed": seed}}))


def unseen(speeches, units):
    our_row("speeches, short", speeches.ours(units))
    our_row("speeches, short, plain", speeches.ours(units, PLAIN))
    our_row("speeches, long", speeches.ours(units, every=4, runs={"race": LONG}))
    our_row("speeches, long, plain", speeches.ours(units, PLAIN_LONG, every=4))


def litgpt(novels, units):
    their_row("litgpt, the reference Llama", novels.peer(REFERENCE, MILLION), units)
    preset = novels.params["runs"]["race"]
    for lr in (LITGPT_RATE / 2, LITGPT_RATE):
        worker = novels.peer(preset["model"], preset["tokens"] // BATCH, lr)
        their_row(f"litgpt at the preset's shape, rate {lr}", worker, units)


def matrix_rate():
    """The machine's fp32 FLOPs a second in its fastest of some large products, by torch's library or lehr's choice."""
    square, times = torch.randn(2048, 2048), []
    for multiply in (lambda: square @ square.T, lambda: product(square, square)) * 12:
        started = time.perf_counter()
        multiply()
        times.append(time.perf_counter() - started)
    return 2 * 2048**3 / min(times)


def throughput(novels, rounds=12, steps=3):
    print(f"fp32 matrix rate: {(best := matrix_rate()) / 1e9:.0f} GFLOP/s\n")
    rows = []
    for width in (128, 256):
        shape = REFERENCE | {"width": width, "heads": width // 64, "feed_forward": 3 * width}
        job, sides = {**novels.job(), **shape, "steps": MILLION, "lr": 0.001}, {}
        for compiled in (False, True):
            way = "compiled" if compiled else "eager"
            sides[f"litgpt, {way}"] = Worker(novels.litgpt, "litgpt_worker.py", **job, compile=compiled)
            sides[f"lehr, {way}"] = Worker(sys.executable, "lehr_worker.py", **job, compile=compiled)
        for _ in range(rounds):
            for worker in sides.values():
                worker.train(steps)
        fastest = min(worker.seconds for name, worker in sides.items() if name.startswith("litgpt"))
        for name, worker in sides.items():
            speed = rounds * steps * BATCH / worker.seconds
            share = speed * Transformer(Shape(**shape), 4096).sizes()["flops_per_token"] / best
            figures = [f"{speed:,.0f}", f"{fastest / worker.seconds:.2f}", f"{share:.0%}", f"{worker.peak / 1e6:.0f}"]
            rows.append([width, name, *figures, f"{worker.compile_seconds:.0f}"])
            worker.end()
    table(["width", "", "tokens/s", "× litgpt's faster", "of the matrix rate", "peak MB", "compiling, s"], rows)


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("parts", nargs="*", default=["short", "long"])
    flags.add_argument("--litgpt", help="The python of an environment with litgpt. The default is made in .peers/.")
    arguments = flags.parse_args()
    data, python = arguments.data, arguments.litgpt or peer_python("litgpt", "litgpt==0.5.13")
    # This is OpenMP's default. Unless it is set, lehr takes the units for another program, and yields to them.
    os.environ.setdefault("GOMP_SPINCOUNT", "300000")
    with tempfile.TemporaryDirectory() as scratch:
        sources = {
            "novels": {"path": f"{data}/novels/train.jsonl.gz", "validation": f"{data}/novels/valid.jsonl"},
            "shakespeare": {"path": f"{data}/tinyshakespeare/*.txt", "validation": 0.1, "split": "end"},
            "speeches": {},
        }
        novels, shakespeare, speeches = (Track(Path(scratch) / n, python, **each) for n, each in sources.items())
        races = {
            "short": lambda units: short(novels, shakespeare, units),
            "long": lambda units: long(novels, units),
            "unseen": lambda units: unseen(speeches, units),
            "litgpt": lambda units: litgpt(novels, units),
        }
        chosen = [races[part] for part in arguments.parts if part != "throughput"]
        if chosen:
            yardsticks = Units(novels)
            header(*COLUMNS)
            for race in chosen:
                race(yardsticks)
        if "throughput" in arguments.parts:
            throughput(novels)
