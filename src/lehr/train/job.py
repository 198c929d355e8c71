"""What the loop is asked to train: a `Job`, with the objective that it minimises and the evaluator that scores it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lehr.errors import LehrError
from lehr.model.language_model import Batch, LanguageModel
from lehr.params.optimizer import LearningRateCurve, OptimizerSettings
from lehr.params.plugin_use import PluginUse
from lehr.params.training import Guards, StepMarks
from lehr.registry.lookup import find
from lehr.train.checkpoint.on_disk import Checkpoint
from lehr.train.loaders.feed import Feed
from lehr.train.optim.optimizers import Optimizer, build_optimizer

Objective = Callable[[LanguageModel, Batch], tuple[Tensor, dict[str, Tensor]]]
"""From a model and a micro-batch to a loss, and figures for the log by name.

All of them are sums over the micro-batch. The step adds them up over its passes and ranks, and divides by the whole
batch's weight, so the result does not depend on how the batch was cut. Every call must give the same names, also for
`Batch.idle()`, which has no targets.
"""


def cross_entropy(model: LanguageModel, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
    """The model's own loss: for text, the cross-entropy of the next token, in nats."""
    return model(batch), {}


def idle_loss(model: LanguageModel, batch: Batch) -> Tensor:
    """The zero loss of `Batch.idle()`, for an objective whose real passes read `model.hidden`.

    Calling the model itself would run FSDP's hooks, and this rank would then gather other weights than the rest.
    """
    return model.forward(batch)


def objective_of(use: PluginUse | None) -> Objective:
    """The objective that the `objective` setting names."""
    if use is None:
        return cross_entropy
    plugin = find("objective", use)
    function = plugin.with_settings(use)

    def objective(model: LanguageModel, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        result = function(model, batch)
        loss, figures = result if isinstance(result, tuple) else (result, {})
        if not all(isinstance(value, Tensor) and value.ndim == 0 for value in (loss, *figures.values())):
            raise LehrError(f"{plugin} must return its loss and each figure as a tensor of one number: a sum.")
        # The prefix keeps a figure from taking the place of one of the log's own, such as `loss`.
        return loss, {f"objective_{name}": value for name, value in figures.items()}

    return objective


class Evaluator:
    """Scores a model on held-out data before, during and after its training. A subclass writes the parts that it needs.

    The loop calls it on every rank, with the model ready to be scored, since a sharded one may fit no one device.
    """

    size: int = 0
    """How much data `scores` takes, or 0 for none. The best step is chosen only among scores of the same size."""

    def before(self, model: LanguageModel) -> None:
        """See the model as it was given. This comes first, also when the run resumes."""

    def scores(self, model: LanguageModel) -> dict[str, float]:
        """Return the scores for the log at a marked step, lower being better."""
        return {}

    def after(self, model: LanguageModel) -> dict[str, Any]:
        """Return facts about the trained model, for the manifest. A run that diverged has none."""
        return {}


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
    objective: Objective = cross_entropy
    evaluator: Evaluator | None = None
    branch: Checkpoint | None = None
    """The trunk's checkpoint, for a cooldown."""
    keep_optimizer: bool = True
    build_optimizer: Callable[[LanguageModel, OptimizerSettings, torch.dtype], Optimizer] = build_optimizer
    aliases: Sequence[str] = ()
    """The `run_key`s under which the same training was saved while it had other bookkeeping settings."""
    path_key: str | None = None
    """A hash of `identity` without any bookkeeping. By it, a mirror's checkpoints are known under any name."""
    average_weights: float | None = None
    """The decay of a moving average of the weights, if that is what gets scored and saved."""
    regularisation: Callable[[int], Regularisation] | None = None
    """That of the update that leads to a step. It is for lehr's own models of text."""
    keeps_best: bool = False
    """Whether the model ends with the weights of its best step, and not of its last."""

    @property
    def validation_size(self) -> int:
        """How much data is scored at a marked step."""
        return self.evaluator.size if self.evaluator else 0
