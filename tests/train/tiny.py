"""A tiny job for the loop, without the pipeline, and ways to disturb it."""

import signal
from dataclasses import dataclass

import numpy as np
import torch
from safetensors.numpy import load_file

from lehr.data.tokens.stream import Mixture, Windows
from lehr.errors import LehrError
from lehr.model.language_model import Batch
from lehr.model.transformer import Transformer
from lehr.params.model import Shape
from lehr.params.optimizer import Decay, LearningRateCurve, OptimizerSettings
from lehr.params.runtime import Runtime
from lehr.params.training import Guards, StepMarks
from lehr.train.checkpoint.checkpointer import RunFolders
from lehr.train.job import Evaluator, Job
from lehr.train.loaders.feed import MixtureFeed
from lehr.train.log import read_rows
from lehr.train.loop import Interrupted, train
from lehr.train.ranks import Ranks

VOCABULARY, CONTEXT = 37, 8
MUON = {"name": "muon", "lr": 0.02, "embedding_lr": 0.01, "head_lr": 0.003, "vector_lr": 0.002, "betas": (0.8, 0.95)}


@dataclass
class Shard:
    tokens: np.ndarray

    def __len__(self):
        return len(self.tokens)

    def read(self, start, stop):
        return self.tokens[start:stop]


class Disturbed(MixtureFeed):
    """Two small sources that count up and down, so a run crosses shards and epochs. `events` maps steps to actions."""

    def __init__(self, sequences, events):
        def source(name, stride):
            shards = [Shard((start + stride * np.arange(length)) % VOCABULARY) for start, length in ((0, 70), (5, 45))]
            return Windows(name, shards, CONTEXT, 0, None)

        sources = {"up": source("up", 1), "down": source("down", -2)}
        super().__init__(sources, Mixture({"up": 3, "down": 1}, 0), sequences, CONTEXT)
        self.events, self.steps, self.read = events, [], []

    def items(self, step):
        self.steps.append(step)
        if step in self.events:
            self.events.pop(step)()
        return super().items(step)

    def batches(self, items, micro_batch):
        self.read += items
        return super().batches(items, micro_batch)


def curve(steps=12, decay=4):
    decays = (Decay(start=steps - decay, steps=decay, shape="linear", floor=0),) if decay else ()
    return LearningRateCurve(steps=steps, warmup=2, decays=decays)


def make_job(steps=12, decay=4, optimizer=None, sequences=5, events=None, shape=None, marks=None, guards=None, **more):
    """`validate` is a function from the model to its scores."""
    torch.manual_seed(0)
    shape = {"layers": 2, "width": 16, "heads": 2, "context": CONTEXT} | (shape or {})
    optimizer = {"name": "adamw", "lr": 0.01} if optimizer is None else optimizer
    values = {
        "name": "tiny",
        "model": Transformer(Shape.model_validate(shape), VOCABULARY),
        "feed": Disturbed(sequences, events or {}),
        "optimizer": OptimizerSettings.model_validate(optimizer),
        "curve": curve(steps, decay),
        "identity": [optimizer, sequences, shape],
        "marks": StepMarks.model_validate(marks or {}),
        "guards": Guards.model_validate(guards or {}),
    }
    if "validate" in more:
        values["evaluator"] = Scores(more.pop("validate"))
    return Job(**values | more)


class Scores(Evaluator):
    """Scores a model by a function."""

    size = 1

    def __init__(self, function):
        self.scores = function


def scorer(ranks, rows=3):
    """A validator whose ranks run different numbers of passes, one a row."""

    def validate(model):
        ids = (torch.arange(CONTEXT + 1) + 7 * torch.arange(rows)[:, None]) % VOCABULARY
        batches = [Batch(row[None, :-1], row[None, 1:]).to(ranks.device) for row in ranks.share(ids)]
        nats = sum(float(model(batch, per_token=True).sum()) for batch in batches)
        return {"up": sum(ranks.gather(nats)) / (rows * CONTEXT)}

    return validate


def terminate():
    signal.raise_signal(signal.SIGTERM)  # Unlike os.kill, this always runs the handler before it returns.


def power_cut():
    raise LehrError("the power went")


@dataclass
class Result:
    facts: dict | None
    """None for a run that a signal stopped."""
    rows: list
    weights: dict
    steps: list
    """The steps that were really taken, from 0."""
    read: list

    @property
    def losses(self):
        return [row["loss"] for row in self.rows]


def run(folder, job=None, ranks=None, shelves=(), site=None, **runtime):
    job, ranks = job or make_job(), ranks or Ranks()
    runtime = {"peak_flops": 1e11} | runtime  # Measuring it takes as long as a tiny run does.
    try:
        facts = train(job, Runtime.model_validate(runtime), ranks, RunFolders(folder, shelves, **site or {}))
    except Interrupted:
        facts = None
    weights = {name: value.cpu().numpy().copy() for name, value in job.model.state_dict().items()}
    rows = list(read_rows(folder / "train.jsonl"))
    return Result(facts, rows, weights, sorted(set(job.feed.steps)), job.feed.read)


def run_on(ranks, folder, job=None, stop=None, **runtime):
    """For `on_ranks`. The last rank alone gets SIGTERM during step `stop`, counted from 1."""
    events = {stop - 1: terminate} if stop and ranks.rank == ranks.size - 1 else {}
    return run(folder, make_job(events=events, validate=scorer(ranks), **job or {}), ranks, **runtime)


def assert_same(one, other, tolerance=0.0):
    assert one.keys() == other.keys()
    for name in one:
        np.testing.assert_allclose(one[name], other[name], rtol=0, atol=tolerance, equal_nan=False, err_msg=name)


def saved_steps(folder):
    """Each checkpoint's step, and whether it is a full one."""
    found = sorted(folder.glob("step-*"))
    return {int(each.name.split("-")[1]): (each / "optimizer.safetensors").exists() for each in found}


def saved(folder, step, file="model.safetensors"):
    return load_file(next(folder.glob(f"checkpoints/step-{step:08d}-*")) / file)
