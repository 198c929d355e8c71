"""Settings of runs, cooldowns, phases and downloads, and the `TrainingConfig` that the plan resolves for a stage."""

import math
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from lehr.params.auto_recipe import AutoRecipe, tuning_rate
from lehr.params.base import Budget, Count, Fraction, KeyProblem, Name, Positive, Seed, Settings, Span
from lehr.params.modalities import Modalities
from lehr.params.model import Shape
from lehr.params.optimizer import DecayShape, LearningRateCurve, OptimizerSettings, Schedule, snap
from lehr.params.plugin_use import Use
from lehr.params.runtime import Runtime
from lehr.params.scaled_recipe import DROPOUT_KEYS, HARMLESS_EPOCHS, OPTIMIZER_KEYS, PlannedRecipe

MOST_EPOCHS_WITH_DROPOUT = 40


class Guards(Settings):
    """The `guards` block: when a run counts as diverged."""

    max_loss: Positive | None = None
    """The highest mean loss over `window` steps. The default is 1.2 times that of guessing, or of the first step."""
    after: Count | None = None
    """Tokens before `max_loss` applies."""
    window: PositiveInt = 50
    """Steps that the loss is averaged over."""
    max_skipped: NonNegativeInt = 10
    """Steps in a row that may be skipped for a non-finite loss or gradient."""


class Interval(Settings):
    """A row of a token table."""

    every: Count
    """The interval, in tokens."""
    until: Count | None = None
    """The token count at which the next row takes over."""


class ShortContext(Settings):
    """The `short_context` block."""

    context: Count
    """Tokens per sequence at first. It must divide the model's context."""
    until: Span
    """Tokens that are trained on in this way, or with a decimal point, a share of the run."""


class SampledSoftmax(Settings):
    """The `sampled_softmax` block."""

    negatives: Count = 512
    """How many tokens a step draws at random, to score beside its own targets."""
    full_for: Fraction = 0.2
    """The share of each decay of the learning rate, at its end, that uses the full softmax."""


class LoraSettings(Settings):
    """A model's adapters as the plan resolves them. It is not written by users."""

    rank: int
    alpha: int | float
    dropout: float
    targets: tuple[str, ...]
    embeddings: bool


Moments = Literal["auto", "fp32", "8bit"]


REPLAY_SHARE = 0.2


class Tuning(Settings):
    """What phases and fine-tunes have in common: the model that they start from, and how much of it they train."""

    origin: Name = Field(alias="from")
    """The model to start from."""
    method: Literal["lora", "full"]
    rank: int = Field(16, ge=1, le=4096)
    """LoRA's rank."""
    alpha: Positive | None = None
    """LoRA's update is scaled by alpha / rank. The default is twice the rank."""
    targets: list[str] = []
    """The projections that get adapters, such as `q_proj`. The default is all of the blocks' that can take one."""
    adapt_embeddings: bool | Literal["auto"] = "auto"
    """Adapt the embeddings and the head too. `auto` does when the model must learn a new token to end its replies."""
    quantize: Literal["nf4"] | None = None
    """Hold a transformers model's frozen weights in 4 bits under LoRA, so that a larger one fits. It needs the `4bit`
    extra. A model that is in 4 bits already stays so."""
    dropout: Fraction
    moments: Moments

    @model_validator(mode="before")
    @classmethod
    def _no_lora_block(cls, values: Any) -> Any:
        if isinstance(values, dict) and "lora" in values:
            raise KeyProblem("lora", "unknown setting. Write `method: lora`, with `rank` and the like beside it.")
        return values

    @model_validator(mode="after")
    def _savings_suit_the_method(self) -> Self:
        if self.quantize and self.method == "full":
            raise KeyProblem("quantize", "is for frozen weights. Set `method: lora` too.")
        if self.moments == "8bit" and self.method == "lora":
            raise KeyProblem("moments", "8bit is for `method: full`. Adapters' moments are small anyway.")
        return self

    def full(self) -> dict[str, Any]:
        """Return a spec's settings. `quantize` stands there only if used, as stored specs lack it."""
        return {key: value for key, value in super().full().items() if key != "quantize" or value}

    @property
    def lora(self) -> LoraSettings | None:
        """Its adapters, if it has any. A fine-tune's stage settles `adapt_embeddings: auto`."""
        if self.method == "full":
            return None
        return LoraSettings(
            rank=self.rank,
            alpha=self.alpha or 2 * self.rank,
            dropout=self.dropout,
            targets=tuple(self.targets),
            embeddings=self.adapt_embeddings is True,
        )


Table = Count | list[Interval]


class Training(Settings):
    """What runs and phases have in common."""

    mixture: dict[Name, Positive] = {}
    """Sources and their weights, as shares of the training sequences."""
    temperature: Positive | None = None
    """Multiply each weight by its source's size to the power 1 / temperature: 1 mixes by size, and more evens that out.
    Without a `mixture`, it mixes all sources of text."""
    recipe: Literal["auto", "scaled"] | None = "auto"
    """How lehr chooses the settings that you leave out. `auto` suits them all to the text and the model. With `null`,
    each has the plain default listed here. `scaled` tunes a run's batch, rates and dropout to its `tokens`."""
    tokens: Budget = "20x"
    """Tokens to train on, or with an `x`, tokens per parameter."""
    batch_tokens: Count = 2048
    """Tokens per step, over all ranks. A multiple of the context."""
    short_context: ShortContext | None = None
    """Start with more and shorter sequences of the same text: attention costs less, and a batch is more varied."""
    sampled_softmax: SampledSoftmax | None = None
    """Score only a part of the vocabulary in each step, which speeds up a small model. `{}` takes the defaults."""
    dropout: Fraction = 0.0
    """The share of each mixer's and feed-forward's output that a step sets to zero. It helps when text is repeated.
    Under `method: lora`, it is the share of the adapters' inputs."""
    embedding_dropout: Fraction = 0.0
    """As `dropout`, for the token embeddings."""
    shift_windows: bool = False
    """Cut the text into sequences at other places in each epoch."""
    average_weights: Fraction | None = None
    """Score and keep a moving average of the weights, which decays by this factor in each step. 0.99 is usual."""
    keep: Literal["last", "best"] = "last"
    """Which step's weights become the model. `best` is the step with the lowest score, and needs `eval_every`."""
    optimizer: OptimizerSettings = OptimizerSettings()
    """See `optimizer`."""
    schedule: Schedule = Schedule()
    """See `schedule`."""
    guards: Guards = Guards()
    """See `guards`."""
    objective: Use | None = None
    """An objective from `plugins`, in place of the cross-entropy: its name, or a block of `name` and its settings."""
    seed: Seed = 0
    """Seed of the initial weights."""
    data_seed: Seed | None = None
    """Seed of the order of the data. The default is `seed`."""
    shuffle_shards: PositiveInt | None = None
    """Shards of a source that are shuffled together. The default is all."""
    branch_points: list[Count] = []
    """Token counts at which a full checkpoint is kept, for cooldowns. One is also kept where the decay starts."""
    checkpoint_every: Table | None = None
    """Tokens between checkpoints for resuming, beside those by the clock: a count, or rows of `every` and `until`."""
    snapshot_every: Table | None = None
    """Tokens between weights-only snapshots, each of which is scored. A count or a table."""
    keep_snapshots: PositiveInt | None = None
    """How many of the newest snapshots stay. The default is all."""
    eval_every: Table | None = None
    """Tokens between scores on fixed validation data. A count or a table. The best weights are kept."""
    eval_tokens: Count = 32_768
    """Validation tokens per source in those scores."""
    runtime: Runtime = Runtime()
    """Overrides of the top-level `runtime`, and in a phase, of that of the model that it starts from."""


class Run(Training):
    """An entry of `runs`, and the `defaults` block."""

    tokenizer: Name | None = None
    """An entry of `tokenizers`. It can be left out when there is just one."""
    model: Shape = Shape()
    """See `model`."""
    counted_start: bool = False
    """Start the embeddings and the head from the training text's counts of bigrams, and not at random."""


class Phase(Training, Tuning):
    """An entry of `phases`."""

    context: Count | None = None
    """Tokens per training sequence. The default is the model's own, up to 2,048 for a downloaded one."""
    freeze: list[str] = []
    """Parts that keep their weights, by the start of their names, such as `embed` or `blocks.0`."""
    epochs: float | None = Field(None, gt=0, le=10_000)
    """Passes over the source that is repeated most, in place of `tokens`. It may be a fraction."""
    method: Literal["lora", "full"] = "full"
    """Train every weight, or only adapters, by AdamW at a fine-tune's rate. They are merged into the finished model."""
    lr: Positive | Literal["auto"] = "auto"
    """The peak learning rate. It is short for `optimizer.lr`."""
    replay: Fraction = 0.0
    """The share of the training sequences that are general text, which the parent writes itself. If that chats,
    `recipe: auto` makes it 0.2, or 0.01 in a phase of over 10M tokens."""
    moments: Moments = "fp32"
    """AdamW's moments. `auto` is `8bit` in full tuning of a transformers model on a GPU without FSDP, else `fp32`."""

    @model_validator(mode="after")
    def _suits_its_method(self) -> Self:
        for key in ("rank", "alpha", "targets", "adapt_embeddings"):
            if key in self.model_fields_set and "method" not in self.model_fields_set:
                raise KeyProblem(key, "is for `method: lora`. Add that too, since a phase trains every weight.")
        if self.method == "lora" and self.freeze:
            raise KeyProblem("freeze", "is for `method: full`. Choose what gets adapters by `targets`.")
        return self


class Cooldown(Settings):
    """An entry of `cooldowns`."""

    origin: Name = Field(alias="from")
    """The run or phase to branch from."""
    at: Count | Literal["stable"] = "stable"
    """One of its branch points, or `stable` for the start of its decay."""
    tokens: Count
    """Tokens of decay."""
    shape: DecayShape | None = None
    """The form of the decay. The default is the trunk's."""
    floor: float | None = Field(None, ge=0, le=1)
    """The final rate, as a share of the peak. The default is the trunk's."""
    keep_optimizer: bool = True
    """Whether to go on with the trunk's optimiser state."""
    runtime: Runtime = Runtime()
    """Overrides of the `runtime` that it inherits from the model that it starts from."""

    def branch_step(self, trunk: LearningRateCurve, batch_tokens: int) -> int:
        """Return the step at which it leaves a trunk with this curve."""
        return trunk.stable if self.at == "stable" else snap(self.at, batch_tokens)


class Pretrained(Settings):
    """An entry of `pretrained`."""

    origin: str = Field(alias="from")
    """A Hub name, with or without `@REVISION`, or a folder."""
    revision: str | None = None
    """A branch, tag or commit on the Hub. sources.lock keeps the commit that it stood for when first planned."""
    runtime: Runtime = Runtime()
    """Overrides of the top-level `runtime`."""


def _shares(mixture: Mapping[str, float]) -> dict[str, float]:
    return {source: weight / sum(mixture.values()) for source, weight in mixture.items()}


def mean_epochs(tokens: int, mixture: Mapping[str, float], available: Mapping[str, float]) -> float:
    """Return the sources' epochs after so many tokens, weighted by their shares. `available` has their tokens."""
    return sum(share * (share * tokens / available.get(source, math.inf)) for source, share in _shares(mixture).items())


def epoch_tokens(mixture: Mapping[str, float], available: Mapping[str, float]) -> float:
    """Return the tokens after which `mean_epochs` is 1. That is never, if no source's size is known."""
    epochs_a_token = mean_epochs(1, mixture, available)
    return 1 / epochs_a_token if epochs_a_token else math.inf


def tokens_in_epochs(epochs: float, mixture: Mapping[str, float], available: Mapping[str, float]) -> float:
    """Return the tokens after which the source that is repeated most has been read so often."""
    return epochs * min(available[source] / share for source, share in _shares(mixture).items())


class Epochs(Settings):
    """The length of a phase that gives `epochs`, and the schedule that its stage lays over the steps."""

    epochs: float
    schedule: Schedule


class StepMarks(Settings):
    """The steps at which the loop does more than train. Tables are rows of (every, until), in steps."""

    branches: tuple[int, ...] = ()
    checkpoints: tuple[tuple[float, float | None], ...] = ()
    snapshots: tuple[tuple[float, float | None], ...] = ()
    evals: tuple[tuple[float, float | None], ...] = ()
    keep_snapshots: int | None = None


class TrainingConfig(Settings):
    """A run, cooldown or phase as the plan resolves it. It is not written by users."""

    model: Shape | None = None
    senses: Modalities | None = None
    short_context: tuple[int, int] | None = None
    """The shorter length, and the step at which it ends."""
    context: int
    sequences: int
    mixture: dict[str, float]
    optimizer: OptimizerSettings
    curve: LearningRateCurve
    marks: StepMarks
    guards: Guards
    seed: int
    data_seed: int
    shuffle_shards: int | None = None
    eval_tokens: int
    freeze: tuple[str, ...] = ()
    branch: int = 0
    keep_optimizer: bool = True
    objective: Use | None = None
    counted_start: bool = False
    sampled_softmax: SampledSoftmax | None = None
    recipe: PlannedRecipe | AutoRecipe | None = None
    dropout: float = 0.0
    embedding_dropout: float = 0.0
    shift_windows: bool = False
    average_weights: float | None = None
    keep: Literal["last", "best"] = "last"
    lora: LoraSettings | None = None
    quantize: Literal["nf4"] | None = None
    moments: Moments = "fp32"
    replay: float = 0.0
    length: Epochs | None = None
    """With this, `curve` and `marks.branches` are the plan's estimates. The stage counts, and calls `with_steps`."""

    def full(self) -> dict[str, Any]:
        """Return a spec's settings. Those for phases alone stand there only if used, as stored specs lack them."""
        unused = {"lora", "quantize", "moments", "replay", "length"} - self.chosen().keys()
        return {key: value for key, value in super().full().items() if key not in unused}

    @property
    def batch_tokens(self) -> int:
        """Tokens a step."""
        return self.sequences * self.context

    @property
    def total_tokens(self) -> int:
        """The tokens of all its steps. A cooldown's include those that its trunk took."""
        return self.curve.steps * self.batch_tokens

    def epochs(self, available: Mapping[str, float | None]) -> dict[str, float]:
        """Return how often the whole training reads each source whose tokens `available` has."""
        tokens = self.total_tokens
        shares = _shares(self.mixture)
        return {source: share * tokens / size for source, share in shares.items() if (size := available.get(source))}

    def schedule(self, steps: int) -> tuple[LearningRateCurve, StepMarks]:
        """Return its learning rates and its marks, given the steps that its stage counted, or 0 before that."""
        counted = self.with_steps(steps or self.curve.steps)
        return counted.curve, counted.marks

    def with_steps(self, steps: int) -> Self:
        """Return a phase that gives `epochs` with its schedule over so many steps. Any other training stays."""
        if self.length is None:
            return self
        curve = self.length.schedule.curve(steps, self.batch_tokens)
        branches = ({*self.marks.branches} - {self.curve.stable}) | {curve.stable}
        within = tuple(sorted(step for step in branches if 0 < step <= steps))
        marks = self.marks.model_copy(update={"branches": within})
        return self.model_copy(update={"curve": curve, "marks": marks})

    def settled(self, parameters: int, available: Mapping[str, float], step: int) -> Self:
        """Return this config with the values that its recipe gives to the update that leads to a step.

        `available` has the tokens of the sources.
        """
        if self.recipe is None:
            return self
        batch, lr = self.batch_tokens, self.optimizer.lr
        if isinstance(self.recipe, AutoRecipe):
            values = self.recipe.values(batch, lr, parameters, step * batch, epoch_tokens(self.mixture, available))
            if self.model is None and lr is None and not self.lora:  # A phase that trains every weight.
                values["lr"] = tuning_rate(parameters)
        else:
            values = self.recipe.values(batch, lr, parameters, mean_epochs(self.recipe.tokens, self.mixture, available))
        optimizer = self.optimizer.model_copy(update={key: values[key] for key in OPTIMIZER_KEYS if key in values})
        dropouts = {key: values[key] for key in DROPOUT_KEYS if key in values}
        return self.model_copy(update={"optimizer": optimizer, **dropouts})

    def recipe_values(self) -> dict[str, float]:
        """Return each setting that a recipe may choose, by its name."""
        of_optimizer = {key: getattr(self.optimizer, key) for key in OPTIMIZER_KEYS}
        return {"batch_tokens": self.batch_tokens} | of_optimizer | {key: getattr(self, key) for key in DROPOUT_KEYS}


def repeat_warnings(name: str, config: TrainingConfig, tokens_by_source: Mapping[str, float | None]) -> list[str]:
    """Return a warning for each source of a model's mixture that has too few tokens, of those whose size is known."""
    if config.dropout or config.recipe:
        most_epochs, outcome = MOST_EPOCHS_WITH_DROPOUT, "more passes seldom help, unless the text has a rule to find"
    else:
        most_epochs, outcome = HARMLESS_EPOCHS, "a model without dropout learns it by heart, and gets worse on new text"
    return [
        f"{name} will repeat {source} about {shown_epochs(epochs)} times. Beyond {most_epochs}, {outcome}."
        for source, epochs in config.epochs(tokens_by_source).items()
        if epochs > most_epochs
    ]


def shown_epochs(epochs: float) -> str:
    """Write a number of epochs, as every message does."""
    return f"{epochs:.2g}" if epochs < 10 else f"{epochs:.0f}"


BOOKKEEPING = frozenset(
    {
        "branch_points",
        "checkpoint_every",
        "eval_every",
        "eval_examples",
        "eval_tokens",
        "guards",
        "keep_snapshots",
        "max_dropped",
        "replies",
        "require_kernels",
        "snapshot_every",
        "marks",  # The spec of a run, a cooldown or a phase has five of the above under this key, in steps.
    }
)
"""The one list of a model's settings that cannot change its weights, but only what is saved, scored or checked.

After an edit to one, the stage runs again so that its folder holds what is now asked for. But it goes on from its
checkpoints, and the stages that read its weights keep their fingerprints. Comparisons between models ignore these
settings. `runtime` is not listed because it is in no spec.
"""


def without_bookkeeping(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of a model that can change its weights."""
    return {key: value for key, value in settings.items() if key not in BOOKKEEPING}
