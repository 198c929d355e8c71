"""summary.json as types: a study's models, and all that was decided about them. docs/summary.md is for its readers.

A score's figures and a stage's facts stay dictionaries, since each task, method and plug-in reports its own.
"""

from collections.abc import Collection
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_serializer

from lehr.analysis.checks import Flag, Ranked, flags_on
from lehr.analysis.intervals import Difference
from lehr.analysis.scores import MEASURES
from lehr.params.methods import METHODS

FORMAT = 2
# No score of the user's can have one of these three names.
MEAN, WEIGHTED, HELD_OUT = "mean of sources", "weighted mean", "held-out loss"
BEST, NOT_RANKED, UNTESTED = "best", "not ranked", "untested"

Number = int | float  # As a float, a count would gain a ".0" in the file.
Facts = dict[str, Any]


def own_scores() -> list[str]:
    """Return the names of the scores that fine-tunes have on their own held-out examples."""
    return [*(method.score for method in METHODS.values() if method.score), HELD_OUT]


class Entry(BaseModel):
    """An object in summary.json. Other releases write more keys or fewer, so it requires only what must be drawn."""

    model_config = ConfigDict(extra="allow", defer_build=True)


class _SparseEntry(Entry):
    """One whose `note` or `run` is in the file only where there is one."""

    @model_serializer(mode="wrap")
    def _dump(self, dump: Any) -> Any:
        return {key: value for key, value in dump(self).items() if value is not None or key not in ("note", "run")}


class Change(_SparseEntry):
    """The difference in one measure between a first and a second group of models."""

    measure: str
    first: float
    second: float
    value: float
    """The second mean less the first. Its 95% interval goes from `low` to `high`, if anything was seen to vary."""
    low: float | None = None
    high: float | None = None
    over: list[str] = []
    """The variation that the interval covers, such as `documents` and `seeds`."""
    unseen: int | None = None
    """How many items were compared. The `seen` ones were left out, since one of the models trained on them."""
    seen: int | None = None
    note: str | None = None
    better: str | None = None
    """The side that is clearly better, if one is."""
    verdict: str = UNTESTED
    """How the second side compares with the first."""

    @classmethod
    def of(cls, measure: str, first: float, found: Difference, **counts: Any) -> "Change":
        """Return a difference from a first mean."""
        return cls(measure=measure, first=first, second=first + found.value, **vars(found), **counts)

    def model_post_init(self, context: Any) -> None:
        """Judge a difference that has an interval and no verdict yet."""
        if self.verdict != UNTESTED or self.low is None or self.high is None:
            return
        self.verdict = "no clear difference"
        if not self.low <= 0 <= self.high:
            is_better = self.value * MEASURES[self.measure] > 0
            self.verdict, self.better = ("better", "second") if is_better else ("worse", "first")


# Models


class Curve(Entry):
    """About 100 points of a training log. Each `loss` is the mean since the point before."""

    tokens: list[int] = []
    loss: list[float | None] = []
    lr: list[float] = []
    validation: dict[str, list[list[Number | None]]] = {}
    """Pairs of tokens and score, by source."""

    def points(self, key: str) -> list[tuple[float, float]]:
        """Return the pairs of tokens and a finite `loss` or `lr`."""
        return [point for point in zip(self.tokens, getattr(self, key), strict=False) if point[1] is not None]


class AgainstParent(Entry):
    """How a model differs from its parent on its own `held_out` examples, and on the `scores` that both have."""

    held_out: Change | None = None
    scores: dict[str, Change] = {}
    withheld: dict[str, str] = {}
    """Why some scores cannot be compared."""
    open_book: dict[str, Change] = {}
    """By score: its own accuracy from memory, against the parent's with each question's passage in the prompt."""
    gained: list[str] = []
    forgot: list[str] = []
    not_measured: list[str] = []
    """`learnt` if nothing tests its training, `answers` if only a loss does, and `lost` if it has no other score."""
    outcome: str = UNTESTED
    replies: list[Facts] = []


class Model(Entry):
    """A model: how it was made, what that cost, and what it scored."""

    kind: str
    """`run`, `cooldown`, `phase`, `pretrained`, or the method of a fine-tune."""
    status: str
    """`done`, `diverged` or `skipped`. In a project that has not finished, also `training` or `stopped`."""
    reason: str | None = None
    parent: str | None = None
    tokenizer: str = ""
    parameters: int | None = None
    non_embedding_parameters: int | None = None
    cooled: bool | None = None
    """Whether its learning rate ended at a fifth of the peak or less. It is None for a download."""
    train_seconds: Number | None = None
    own_tokens: int | None = None
    own_flops: Number | None = None
    tokens: int | None = None
    """This, `flops` and `bytes_seen` include its ancestors' training, which had reached `branch_tokens`."""
    flops: Number | None = None
    bytes_seen: int | None = None
    branch_tokens: int | None = None
    text_tokens: int | None = None
    """The tokens of its mixture that it can read before a source repeats."""
    percent_optimal: float | None = None
    settings: Facts = {}
    """Those of its last step of training, by dotted key."""
    seeds: list[Any] = []
    curve: Curve | None = None
    data: Facts = {}
    facts: Facts = {}

    bpb: float | None = None
    """Its score on the study's metric."""
    bpb_stderr: float | None = None
    evals: dict[str, Facts] = {}
    blocks: dict[str, list[list[float | None]]] = {}
    """Some scores' unseen items, summed into blocks: enough to pair it with a model of another summary."""
    samples: list[Facts] = []
    scoring: int = 0
    """The revision of the stage that scored it."""
    flags: list[Flag] = []
    not_ranked: str | None = None
    """Why it cannot win."""
    against_parent: AgainstParent | None = None
    law: int | None = None
    """The number of its law, counted from 1. Without one, `not_fitted` says why."""
    not_fitted: str | None = None

    @property
    def own_score(self) -> str:
        """The name of a fine-tune's score on its own held-out examples."""
        return (METHODS[self.kind].score if self.is_fine_tune else None) or HELD_OUT

    @property
    def is_fine_tune(self) -> bool:
        """Whether it trained on examples, and not on a mixture."""
        return self.kind in METHODS

    def held_out_loss(self, when: Literal["before", "after"]) -> float | None:
        """Return a fine-tune's loss on its held-out examples, if it measured that."""
        return (self.facts.get("completion_loss") or {}).get(when)

    def changes(self) -> dict[str, Change]:
        """Return its changes from its parent by their scores' names, with that on its own examples first."""
        against = self.against_parent
        if against is None:
            return {}
        return ({self.own_score: against.held_out} if against.held_out else {}) | against.scores

    def flags_on(self, scores: Collection[str], ranked: Ranked | None = None) -> list[Flag]:
        """Return the flags that any of some scores has. With `ranked`, return only those of that gravity."""
        return flags_on(self.flags, scores, ranked)


# Rankings and comparisons


class Rival(Entry):
    """The models of one recipe among those that they are ranked with."""

    models: list[str]
    verdict: str = NOT_RANKED
    """`best`, how it compares with the first, `not ranked`, or the label of a flag that keeps it from winning."""
    measure: str | None = None
    mean: float | None = None
    """On the items that none of the ranked models trained on."""
    reason: str | None = None
    """Why it cannot win, as a clause that starts with `it` or `its`."""


class Place(Rival):
    """A place in a ranking, and how far it is `behind` the first."""

    behind: Change | None = None


class Best(Entry):
    """The winner: the `replicates` whose mean was ranked, of which `model` scored best."""

    model: str
    replicates: list[str]
    runner_up: str | None = None
    lead: Change | None = None
    unranked: list[str] = []


class Side(Entry):
    """One side of a comparison. Its `label` is its value of the factor."""

    label: str
    models: list[str]
    parameters: int | None = None
    tokens: int | None = None
    bytes_seen: int | None = None


class Comparison(Entry):
    """Two recipes that differ in one factor."""

    factor: str
    first: Side
    second: Side
    paired: bool = False
    """Whether both sides have the same seeds."""
    refused: str | None = None
    """Why no score can be compared. `withheld` says that of each one."""
    notes: list[str] = []
    differences: dict[str, Change] = {}
    withheld: dict[str, str] = {}


class Level(Rival):
    """One value of a sweep's factor, and how far it is `behind` the best on each score."""

    label: str
    value: Number | None = None
    diverged: list[str] = []
    """Its other seeds, which have no score."""
    behind: dict[str, Change] = {}
    notes: list[str] = []


class Series(Entry):
    """A sweep's levels for one choice of the other settings, which its `label` names."""

    label: str = ""
    best: int
    """The index of the first place, even if none can win."""
    levels: list[Level]
    failed: list[str] = []
    """The values at which every seed diverged."""

    def places(self, score: str) -> list[Place]:
        """Return its levels as places in the ranking on the sweep's score."""
        return [Place(**dict(level) | {"behind": level.behind.get(score)}) for level in self.levels]


class Effect(Entry):
    """How far one value of a factor is behind another, at one size."""

    parameters: int
    tokens: int | None = None
    change: Change


class Trend(Entry):
    """What becomes of the `second` value's distance from the `first`, as the models grow. `label` is as a series'."""

    label: str = ""
    first: str
    second: str
    effects: list[Effect]
    verdict: Literal["holds", "grows", "shrinks", "reverses", "emerges", "unclear", "absent"]


class Sweep(Entry):
    """The values that a study tries for a `factor`, judged by a `score`."""

    factor: str
    score: str
    measure: str
    series: list[Series]
    trends: list[Trend] = []


# Scaling laws


class Estimate(Entry):
    """A value with its 95% interval."""

    value: float
    low: float
    high: float


class Prediction(Entry):
    """A planned run's loss, and how many times the size and the tokens of any fitted run it has."""

    parameters: Number
    tokens: Number
    loss: Estimate
    times_parameters: float
    times_tokens: float
    epochs: float | None = None


class Run(Prediction):
    """A run that can be built: the run `like` with other sizes in its `model` block. `decay` is a share of it."""

    like: str
    decay: float | None = None
    model: dict[str, Number]
    flops: float


class Optimum(_SparseEntry):
    """The best use of a compute budget, which is `times` the largest run's."""

    flops: float
    times: float
    parameters: Estimate
    tokens: Estimate
    loss: Estimate
    limited_by_text: bool = False
    run: Run | None = None


class Holdout(Entry):
    """The mean and the worst relative error on some runs, of a law that was fitted without them."""

    error: float
    worst_error: float
    points: list[dict[str, float]]


class SizeHoldout(Holdout):
    """The largest size left out. To take the next smaller size's scores instead is the guess to beat."""

    parameters: float
    next_size_down_error: float


class BudgetHoldout(Holdout):
    """The runs of the most tokens left out."""

    tokens: float


class MeasuredOptimum(Entry):
    """The size that scored best for some compute, beside the law's pick, whose loss was higher by `regret`."""

    flops: float
    loss: float
    parameters: float
    law_parameters: float
    regret: float


class NoFit(Entry):
    """Why some runs cannot determine a law, and which runs would help."""

    verdict: Literal["undetermined"] = "undetermined"
    reasons: list[str] = []
    advice: list[str] = []


class LawFit(Entry):
    """The law L = E + A / N^alpha + B / D^beta, and how far to trust it. A loose one has `reasons` and `advice`."""

    E: float
    A: float
    B: float
    alpha: float
    beta: float
    stderr: dict[str, float] = {}
    interval: dict[str, list[float]]
    verdict: Literal["pinned", "loose"]
    reasons: list[str] = []
    advice: list[str] = []
    cautions: list[str] = []
    points: int
    sizes: int
    budgets: int | None = None
    error: float
    """Its mean relative error on its own runs."""
    cost: dict[str, float] = {}
    """A token costs `factor` × N^`power` FLOPs."""
    holdout: SizeHoldout | None = None
    longest_holdout: BudgetHoldout | None = None
    measured_frontier: list[MeasuredOptimum] = []


class PredictionCheck(Entry):
    """A run that `lehr predict --add` wrote, and what the law of the runs before it expected."""

    model: str
    measured: float
    predicted: Estimate


class ScalingLaw(Entry):
    """The law of the `models` that share a `recipe`, which `differs` from that of the study's first law."""

    metric: str
    parameters: str = "all"
    """Whether N counts `all` parameters or the `non_embedding` ones."""
    models: list[str]
    recipe: Facts = {}
    differs: dict[str, str] = {}
    text_tokens: int | None = None
    notes: list[str] = []
    fit: LawFit | NoFit = Field(default_factory=NoFit, discriminator="verdict")
    frontier: list[Optimum] = []
    checks: list[PredictionCheck] = []

    @property
    def size_key(self) -> str:
        """The figure of a model that is N."""
        return "parameters" if self.parameters == "all" else "non_embedding_parameters"


# The law of mixtures


class ScoreLaw(Entry):
    """The law L = Σ t_j r_j - k log(r_own + epsilon) of one score, where r are the sources' shares."""

    t: dict[str, float]
    k: float
    own: str
    epsilon: float


class MixturePoint(Entry):
    """A mixture's score on the metric, and what the law of the other mixtures `predicted`."""

    models: list[str]
    mixture: dict[str, float]
    loss: float
    predicted: float


class MixtureHoldout(Entry):
    """The relative errors on the metric, as each mixture is left out. The others' mean is the guess to beat."""

    error: float
    worst_error: float
    mean_guess_error: float
    by_score: dict[str, float]


class BestMixture(Entry):
    """The advised shares for a run of so many `tokens`, and their `gain` over equal ones in the small runs."""

    mixture: dict[str, float]
    gain: Estimate
    beats_equal: bool
    tokens: int
    epochs: dict[str, float]
    equal_epochs: dict[str, float]
    most_epochs: float
    limited_by_text: list[str] = []
    """The sources that would get more, if that did not repeat them over `most_epochs` times."""
    least_tried: list[str] = []
    """Those that get the smallest share that a run tried."""


class AdviceCheck(Entry):
    """The `change` from the equal mixture to the advised one, in larger runs than the law's."""

    advised: list[str]
    equal: list[str]
    mixture: dict[str, float]
    parameters: int | None = None
    tokens: int
    change: Change


class MixtureLaw(Entry):
    """The law of some runs of so many `tokens`, which differ only in their shares of the `sources`."""

    metric: str
    sources: list[str]
    tokens: int
    verdict: Literal["pinned", "loose"]
    points: list[MixturePoint]
    rankings: dict[str, list[Rival]] = {}
    """Those runs' ranking on each score."""
    scores: dict[str, ScoreLaw]
    holdout: MixtureHoldout
    best: BestMixture
    checks: list[AdviceCheck] = []
    other_checks: list[AdviceCheck] = []
    """Those of a mixture that is far from the advice, as after a change of the metric."""

    @property
    def models(self) -> list[str]:
        """The names of all its runs."""
        return [name for point in self.points for name in point.models]


# The whole


class Metric(Entry):
    """The score that models are ranked by, and the `scores` that it is the mean of, with any `weights`."""

    name: str | None = None
    scores: list[str] = []
    weights: list[float] = []

    def parts(self, score: str | None = None) -> dict[str, float]:
        """Return the scores that the metric or any other score is the mean of, with weights that add up to 1."""
        if score is not None and score != self.name:
            return {score: 1.0}
        weights = self.weights or [1.0] * len(self.scores)
        return {name: weight / sum(weights) for name, weight in zip(self.scores, weights, strict=True)}


class Compute(Entry):
    """What was spent, and what the cooldowns would have cost on top of that as runs of their own."""

    flops: Number = 0
    saved_by_branching: Number = 0
    train_seconds: Number = 0


class Summary(Entry):
    """All that the tables and the dashboard show."""

    format: int = FORMAT
    lehr: str = ""
    metric: Metric = Field(default_factory=Metric)
    ranking: list[Place] = []
    rankings: dict[str, list[Rival]] = {}
    """The same on every score, without the distances."""
    best: Best | None = None
    models: dict[str, Model]
    laws: list[ScalingLaw] = []
    mixture_law: MixtureLaw | None = None
    replicates: list[list[str]] = []
    """The groups of models that differ only in their seeds."""
    comparisons: list[Comparison] = []
    sweeps: list[Sweep] = []
    compute: Compute = Field(default_factory=Compute)
    # The settings of these names in `report`.
    tokens_per_parameter: Number = 20
    may_vary: list[str] = []
    references: dict[str, Facts] = {}
    labels: dict[str, str] = {}
    columns: list[str] = []
    # What the stages of these kinds reported.
    sources: dict[str, Facts] = {}
    tokenizers: dict[str, Facts] = {}
    synthetic: dict[str, Facts] = {}
    exports: dict[str, Facts] = {}
    private: Facts = Field({}, exclude=True)
    """The text of the user's data, which is never written to the file."""

    def groups(self) -> list[list[str]]:
        """Return the names of the finished models, with the replicates of one recipe together."""
        group_of = {name: group for group in self.replicates for name in group}
        finished = [name for name, model in self.models.items() if model.status == "done"]
        return [list(group) for group in dict.fromkeys(tuple(group_of.get(name, [name])) for name in finished)]

    def open_sweeps(self) -> list[Sweep]:
        """Return the sweeps that the law of mixtures does not answer."""
        law = self.mixture_law
        if law is None:
            return self.sweeps
        checks = [*law.checks, *law.other_checks]
        answered = {*law.models, *(name for check in checks for name in (*check.advised, *check.equal))}

        def is_answered(sweep: Sweep, series: Series) -> bool:
            are_in_law = [level.models[0] in answered for level in series.levels]
            return any(are_in_law) if sweep.factor.endswith("mixture") else all(are_in_law)

        return [sweep for sweep in self.sweeps if not all(is_answered(sweep, series) for series in sweep.series)]

    def label(self, name: str) -> str:
        """Return what the user calls a model, a score, a setting or a setting's value."""
        return self.labels.get(name, name)

    def group_name(self, names: list[str]) -> str:
        """Name a group by its label. If another group has that label too, its own name follows."""
        name = self._own_name(names)
        label = next((self.labels[key] for key in (name, *names) if key in self.labels), None)
        if label is None:
            return name
        others = self.models.keys() - {*names}
        is_shared = any(self.label(other) == label for other in others)
        return f"{label} ({name})" if is_shared else label

    def _own_name(self, names: list[str]) -> str:
        """Name a group by what its models' names share, such as `base` for `base-seed0` and `base-seed1`."""
        if len(names) == 1:
            return names[0]
        name = _shared_parts(names)
        others = [_shared_parts(group) for group in self.replicates if set(group) != set(names)]
        is_taken = name in others or (name in self.models and name not in names)
        return f"{names[0]} and {len(names) - 1} more" if is_taken or not name else name


def _shared_parts(names: list[str]) -> str:
    parts = [name.split("-") for name in names]
    return "-".join(part for part in parts[0] if all(part in others for others in parts))
