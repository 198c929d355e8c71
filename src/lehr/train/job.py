"""What the loop is asked to train."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from lehr.model.language_model import LanguageModel
from lehr.params.optimizer import OptimizerSettings
from lehr.params.schedule import LearningRateCurve
from lehr.params.training import Guards, StepMarks
from lehr.train.checkpoint.on_disk import Checkpoint, StateConverter
from lehr.train.loaders.feed import Feed
from lehr.train.objective import Objective, cross_entropy
from lehr.train.optim.optimizers import Optimizer, build_optimizer


class Regularisation(NamedTuple):
    """What holds off learning a text by heart, at one step. The decays are those of Muon's `optimizer` block."""

    dropout: float
    embedding_dropout: float
    weight_decay: float
    embedding_decay: float
    dropout_seed: int | None
    """Without it, the masks depend on how a batch is divided among ranks and passes."""


@dataclass
class Job:
    """What to train, on what and how. A stage makes one, and `loop.train` does the rest."""

    name: str
    model: LanguageModel
    feed: Feed
    optimizer: OptimizerSettings
    curve: LearningRateCurve
    identity: object
    """Everything but the curve that decides the path of training, as JSON values. Checkpoints are named by it."""
    seed: int = 0
    marks: StepMarks = field(default_factory=StepMarks)
    guards: Guards = field(default_factory=Guards)
    validate: Callable[[LanguageModel], dict[str, float]] | None = None
    """Scores on fixed data, lower being better. Every rank calls it."""
    before_and_after: Callable[[LanguageModel], float | None] | None = None
    """A score of the model as given, and as trained. The loop takes it, as a sharded model may fit no one device."""
    branch: Checkpoint | None = None
    """The trunk's checkpoint, for a cooldown."""
    keep_optimizer: bool = True
    build_optimizer: Callable[[LanguageModel, OptimizerSettings, torch.dtype], Optimizer] = build_optimizer
    objective: Objective = cross_entropy
    validation_size: int | None = None
    """How much data `validate` scores. Scores of different sizes are not compared in the search for the best step."""
    aliases: Sequence[str] = ()
    """The `run_key`s under which the same training was saved while it had other bookkeeping settings."""
    path_key: str | None = None
    """A hash of `identity` without any bookkeeping. By it, a mirror's checkpoints are known under any name."""
    convert_state: StateConverter | None = None
    """Turns the optimiser state of a checkpoint into the form that this job's optimiser keeps."""
    average_weights: float | None = None
    """The decay of a moving average of the weights, if that is what gets scored and saved."""
    regularisation: Callable[[int], Regularisation] | None = None
    """That of the update that leads to a step. It is for lehr's own models of text."""
    keeps_best: bool = False
    """Whether the model ends with the weights of its best step, and not of its last."""
    prepare: Callable[[LanguageModel], None] | None = None
    """Work that needs the model as given, ready to be scored. It comes first, also when the run resumes."""
    conclude: Callable[[LanguageModel], None] | None = None
    """Work that needs the trained model, ready to be scored. Every rank calls this and `prepare`."""
