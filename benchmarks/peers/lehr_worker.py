"""lehr's side of the throughput benchmark, with the protocol of litgpt_worker.py, and the same shape and optimiser."""

import json
import sys
import time

import numpy as np

from lehr.data.tokens.stream import Mixture, Windows
from lehr.model.transformer import Transformer
from lehr.params.model import Shape
from lehr.params.optimizer import LearningRateCurve, OptimizerSettings
from lehr.params.runtime import Runtime
from lehr.train.job import Job
from lehr.train.loaders.feed import MixtureFeed
from lehr.train.ranks import join
from lehr.train.step import Stepper


class Tokens:
    def __init__(self, path):
        self.ids = np.load(path, mmap_mode="r")

    def __len__(self):
        return len(self.ids)

    def read(self, start, stop):
        return self.ids[start:stop]


job = json.loads(sys.argv[1])
runtime = Runtime(compile=job["compile"])
with join(runtime.threads_each()) as ranks:
    shape = Shape(**{key: job[key] for key in ("layers", "width", "heads", "feed_forward", "context")}, qk_norm=False)
    windows = Windows("text", [Tokens(job["train"])], shape.context, 0, None)
    feed = MixtureFeed({"text": windows}, Mixture({"text": 1}, 0), job["rows"], shape.context)
    optimizer = OptimizerSettings(name="adamw", lr=job["lr"], weight_decay=0.1, clip=1)
    curve = LearningRateCurve(steps=job["steps"], warmup=20)
    stepper = Stepper(Job("lehr", Transformer(shape, job["vocab_size"]), feed, optimizer, curve, None), runtime, ranks)
    stepper.prepare(0, 0)
    stepper.step(0, 0.0, 0)
    print(json.dumps({"compile_seconds": stepper.compile_seconds}), flush=True)
    done = 0
    for line in sys.stdin:
        started = time.perf_counter()
        for step in range(done, done + int(line)):
            stepper.step(step, curve.multiplier(step), 0)
        done += int(line)
        print(json.dumps({"seconds": time.perf_counter() - started}), flush=True)
