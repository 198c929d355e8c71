"""Tokens a second beside litgpt, at one shape and optimiser, in alternating slices. Run it on an idle machine."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from common import REPOSITORY, build, parser, peer_python, table
from race import novels

from lehr.data.corpus.parts import documents
from lehr.data.tokens.tokenizer import Tokenizer
from lehr.model.kernels.matmul import product
from lehr.model.transformer import Transformer
from lehr.params.base import merged
from lehr.params.load import read_yaml
from lehr.params.model import Shape

REFERENCE = {"layers": 4, "width": 128, "heads": 2, "feed_forward": 384, "context": 256}
BATCH = 2048
MILLION = 488
"""The steps of BATCH tokens that make a million."""


class Worker:
    """One side in a process of its own, which waits between slices."""

    def __init__(self, python, script, **job):
        command = [python, Path(__file__).parent / "peers" / script, json.dumps({"rows": 8, **job})]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.compile_seconds = json.loads(self.process.stdout.readline())["compile_seconds"]
        self.seconds = 0

    def train(self, steps):
        print(steps, file=self.process.stdin, flush=True)
        self.seconds += json.loads(self.process.stdout.readline())["seconds"]

    @property
    def peak(self):
        """Its most resident bytes. getrusage would count those of this process, which it was forked from."""
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1])

    def end(self):
        self.process.communicate()


def token_file(root, source):
    """Write a corpus's tokens for both sides, and return what their jobs must know of them."""
    params = merged(read_yaml(REPOSITORY / "workflow/presets/race.yaml"), {"sources": {"corpus": source}})
    build(root, params, until="gates/models/race")
    tokenizer = Tokenizer(root / "results/tokenizers/bpe")
    texts = list(documents(root / "results/sources/corpus", "train"))
    ids = np.concatenate([[tokenizer.boundary, *each] for each in tokenizer.encode_all(texts)])
    np.save(root / "train.npy", ids.astype(np.uint16))
    return {"train": str(root / "train.npy"), "vocab_size": tokenizer.size}


def matrix_rate():
    """The machine's fp32 FLOPs a second in its fastest of some large products, by torch's library or lehr's choice."""
    square, times = torch.randn(2048, 2048), []
    for multiply in (lambda: square @ square.T, lambda: product(square, square)) * 12:
        started = time.perf_counter()
        multiply()
        times.append(time.perf_counter() - started)
    return 2 * 2048**3 / min(times)


def throughput(tokens, litgpt, rounds=12, steps=3):
    print(f"fp32 matrix rate: {(best := matrix_rate()) / 1e9:.0f} GFLOP/s\n")
    rows = []
    for width in (128, 256):
        shape = REFERENCE | {"width": width, "heads": width // 64, "feed_forward": 3 * width}
        job, sides = {**tokens, **shape, "steps": MILLION, "lr": 0.001}, {}
        for compiled in (False, True):
            way = "compiled" if compiled else "eager"
            sides[f"litgpt, {way}"] = Worker(litgpt, "litgpt_worker.py", **job, compile=compiled)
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
    flags.add_argument("--litgpt", help="The python of an environment with litgpt. The default is made in .peers/.")
    arguments = flags.parse_args()
    python = arguments.litgpt or peer_python("litgpt", "litgpt==0.5.13")
    # This is OpenMP's default. Unless it is set, lehr takes the other sides for another program, and yields to them.
    os.environ.setdefault("GOMP_SPINCOUNT", "300000")
    with tempfile.TemporaryDirectory() as scratch:
        throughput(token_file(Path(scratch) / "novels", novels(arguments.data)), python)
