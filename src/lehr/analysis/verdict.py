"""The one place where scores are compared and ranked, for a study's best model, its sweeps, and experiments.

`compare` sets one group of models against another, and `rank` orders several. Both heed the flags of checks.py, use
only the items that none of the models trained on, and say `untested` where there is no interval.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np

from lehr.analysis.checks import Flag, explained, flags_of, flags_on, obstacle
from lehr.analysis.intervals import Array, Difference, Scored, by_unit, difference
from lehr.analysis.recipe import Recipe, Step
from lehr.analysis.scores import MEASURES, Score, enough_unseen, measure_of
from lehr.params.tuning import PREFERENCES

HELD_OUT = "held-out loss"  # No score of the user's can have this name.
OWN_SCORES = (PREFERENCES, HELD_OUT)
"""A fine-tune's scores on its own held-out examples."""
BEST, NOT_RANKED, UNCLEAR, UNTESTED = "best", "not ranked", "no clear difference", "untested"
# The settings of a fine-tune that decide which examples it holds out, and which of their tokens count.
_EXAMPLE_KEYS = (
    *("pairs", "validation", "limit", "max_length", "prompt", "completion", "chosen", "rejected", "messages"),
    *("chat", "chat_template", "system", "bos"),
)

Change = dict[str, Any]
"""A difference between two means, as summary.json has it."""


@dataclass(frozen=True)
class Subject:
    """A finished model, with what a comparison needs to know of it."""

    name: str
    entry: Mapping[str, Any]
    """Its entry in summary.json."""
    recipe: Recipe
    scores: dict[str, Score]

    @classmethod
    def of(cls, name: str, entry: Mapping[str, Any]) -> "Subject":
        """Return a model as a summary knows it: by its last step, and by blocks in place of its items."""
        figures = dict(entry["evals"])
        loss = (entry["facts"].get("completion_loss") or {}).get("after")
        if loss is not None:
            figures[HELD_OUT] = {"nats_per_token": loss}
        blocks = {score: np.array(sums) for score, sums in entry["blocks"].items()}
        scores = {score: Score(own, blocks.get(score)) for score, own in figures.items()}
        kind = "pretraining" if entry["kind"] in ("run", "cooldown") else entry["kind"]
        return cls(name, entry, (Step(kind, entry["settings"], tuple(entry["seeds"])),), scores)

    @property
    def seeds(self) -> tuple[Any, ...]:
        """The seeds of all its steps."""
        return tuple(step.seeds for step in self.recipe)

    @property
    def flags(self) -> list[Flag]:
        """What is wrong with its scores."""
        return flags_of(self.entry)


Cell = list[Subject]
"""Replicates: models that differ in their seeds alone. So the first one's settings stand for all."""


@dataclass(frozen=True)
class Standing:
    """A cell's place in a ranking."""

    label: str
    cell: Cell
    """Its models. In their scores, an item counts as seen if any ranked model saw it."""
    verdict: str
    """`best`, how it compares with the first, `not ranked`, or the label of a flag that keeps it from winning."""
    measure: str | None = None
    mean: float | None = None
    behind: Change | None = None
    """Its difference from the first."""
    reason: str | None = None
    """Why it cannot win, as a clause that starts with `it` or `its`."""

    def record(self) -> dict[str, Any]:
        """Return its entry in summary.json."""
        figures = {key: value for key, value in vars(self).items() if key not in ("label", "cell")}
        return {"models": [subject.name for subject in self.cell], **figures}


def rank(cells: Mapping[str, Cell], parts: Sequence[str]) -> list[Standing]:
    """Order some labelled cells by their mean over seeds and over some scores. Cells without those are left out.

    Those that can win come first, then those that a flag keeps from it, and last those that cannot be compared.
    """
    cells = {label: cell for label, cell in cells.items() if _have(cell, parts)}
    reasons = _outsiders(cells, parts)
    outsiders = [Standing(label, cells[label], NOT_RANKED, reason=reason) for label, reason in reasons.items()]
    labels = [label for label in cells if label not in reasons]
    if not labels:
        return outsiders

    rivals = dict(zip(labels, _on_common_items([cells[label] for label in labels], parts), strict=True))
    measure = _measure(rivals[labels[0]], parts)
    assert measure is not None
    means = {label: mean(cell, parts, measure) for label, cell in rivals.items()}
    bars = {label: flags_on(_flags(cell), parts, "last") for label, cell in rivals.items()}
    labels.sort(key=lambda label: (bool(bars[label]), -MEASURES[measure] * means[label]))

    standings = []
    for label in labels:
        behind = None if label == labels[0] else change(rivals[labels[0]], rivals[label], parts)
        verdict, reason = (behind["verdict"] if behind else BEST), None
        if bars[label]:
            verdict, reason = bars[label][0].label, bars[label][0].reason
        standings.append(Standing(label, rivals[label], verdict, measure, means[label], behind, reason))
    return standings + outsiders


def _outsiders(cells: Mapping[str, Cell], parts: Sequence[str]) -> dict[str, str]:
    """Return, by label, why some cells cannot be ranked with the rest."""
    bases = {label: repr(_basis(cell[0], parts)) for label, cell in cells.items()}
    count_alike = Counter(bases.values())

    def handicap(label: str) -> tuple[int, ...]:
        cell = cells[label]
        grave = [len(flags_on(_flags(cell), parts, gravity)) for gravity in ("never", "among_alike")]
        return *grave, -count_alike[bases[label]], -cell[0].entry["scoring"], _count_seen(cell, parts)

    # The least handicapped cell sets the standard. So where none has cooled down, all are ranked.
    standard: Cell = []
    reasons = {}
    for label in sorted(cells, key=handicap):
        cell = cells[label]
        found = _obstacle(cell, standard or cell, parts)
        if found:
            reasons[label] = found[1].reason
        else:  # The standard gathers the marks of all that were let in.
            standard, _ = _on_common_items([standard or cell, cell], parts)
    return {label: reasons[label] for label in cells if label in reasons}


def compare(first: Cell, second: Cell, means: Mapping[str, list[str]]) -> dict[str, Any]:
    """Return the second cell's scores less the first's, and why any that both have is `withheld` instead.

    `means` names scores that are means of others.
    """
    differences, withheld = {}, {}
    for name, parts in {**means, **{name: [name] for name in first[0].scores}}.items():
        if not _have(first + second, parts):
            continue
        found = _obstacle(second, first, parts) or _obstacle(first, second, parts)
        if found:
            withheld[name] = explained(*found)
        else:
            differences[name] = change(first, second, parts)
    return {"differences": differences, "withheld": withheld}


def change(first: Cell, second: Cell, parts: Sequence[str]) -> Change:
    """Return the difference between two cells that can be compared, in the mean of some scores."""
    first, second = _on_common_items([first, second], parts)
    measure = _measure(first, parts)
    assert measure is not None
    sets = [_scored(first, second, part, measure) for part in parts]
    found = difference(sets, have_same_seeds(first, second))
    scores = [first[0].scores[part] for part in parts]
    if any(score.items is not None for score in scores) and "documents" not in found.over:
        # Seeds alone would give one passage a narrower interval than two passages get.
        found = Difference(found.value, None, None, [])
    before = mean(first, parts, measure)
    marks = [score.seen for score in scores if score.seen is not None]
    counts = {"unseen": sum(int((~seen).sum()) for seen in marks), "seen": sum(int(seen.sum()) for seen in marks)}
    return judged(measure, before, found) | (counts if marks else {})


def judged(measure: str, before: float, found: Difference) -> Change:
    """Give a difference its verdict, which is said of the second side."""
    better, verdict = None, UNCLEAR
    if found.low is None or found.high is None:
        verdict = UNTESTED
    elif found.low > 0 or found.high < 0:
        better, verdict = ("second", "better") if found.value * MEASURES[measure] > 0 else ("first", "worse")
    means = {"measure": measure, "first": before, "second": before + found.value}
    return means | asdict(found) | {"better": better, "verdict": verdict, "unseen": None, "seen": None}


def mean(cell: Cell, parts: Sequence[str], measure: str) -> float:
    """Return a cell's mean over its seeds and some scores, on the items that count."""
    return fmean(_value(subject.scores[part], measure) for subject in cell for part in parts)


def units(score: Score) -> Array | None:
    """Return [2, units]: the sums of a score's unseen items, in the units that intervals take to be independent."""
    if score.items is None:
        return None
    unseen = slice(None) if score.seen is None else ~score.seen
    items = score.items[:, unseen]
    return by_unit(items, items[1], None if score.documents is None else score.documents[unseen])


def have_same_seeds(first: Cell, second: Cell) -> bool:
    """Whether the cells' models can be paired by seed, over the steps that both recipes have."""
    steps = min(len(first[0].recipe), len(second[0].recipe))
    return [subject.seeds[:steps] for subject in first] == [subject.seeds[:steps] for subject in second]


def _obstacle(cell: Cell, rivals: Cell, parts: Sequence[str]) -> tuple[str, Flag] | None:
    """Return the model and the fault that keep a cell from being set against some rivals, if there are such."""
    standard = _basis(rivals[0], parts)
    for subject in cell:
        flag = obstacle(subject.flags, rivals[0].flags, parts)
        if flag:
            return subject.name, flag
        for fault, own in _basis(subject, parts).items():
            if own != standard[fault]:
                return subject.name, Flag("unlike", "never", list(parts), fault, "")
    for part in parts:
        seen = _seen_by_any(cell + rivals, part)
        if seen is not None and not enough_unseen(seen):
            reason = f"it leaves too few items of {part} that none of the models trained on"
            return cell[0].name, Flag("trained on", "never", [part], reason, "")
    return None


def _basis(subject: Subject, parts: Sequence[str]) -> dict[str, Any]:
    """Return what must be the same for two scores to compare, each under what to say of a model that differs in it."""
    scores = [subject.scores[part] for part in parts]
    measure = _measure([subject], parts)
    examples = [subject.entry["settings"].get(key) for key in _EXAMPLE_KEYS]
    return {
        "it was scored by another version of lehr, which measured differently": subject.entry["scoring"],
        "it holds out other examples": parts[0] in OWN_SCORES and examples,
        "it was scored in another measure": measure,
        "its losses are per token of another tokenizer": measure == "nats_per_token" and subject.entry["tokenizer"],
        # A summary's blocks hold only the unseen items, and so cannot be cut down to those that both left unseen.
        "it trained on other held-out items, so the scores do not cover the same ones": [
            (score.figures.get("seen") or 0) if score.seen is None else 0 for score in scores
        ],
        "it was scored on other text": [_extent(score) for score in scores],
    }


def _extent(score: Score) -> Any:
    """Return what tells the text of one score from another's."""
    if score.items is None:
        return [score.figures.get(key) for key in ("bytes", "documents", "items")]
    return hash(score.items[1].astype(float).tobytes())


def _have(cell: Cell, parts: Sequence[str]) -> bool:
    """Whether every model has some scores. One that a flag voids counts, so that the flag is reported."""

    def has(subject: Subject, part: str) -> bool:
        figures = subject.scores[part].figures if part in subject.scores else {}
        return bool(measure_of(figures) or flags_on(subject.flags, [part], "never"))

    return bool(parts) and all(has(subject, part) for subject in cell for part in parts)


def _measure(cell: Cell, parts: Sequence[str]) -> str | None:
    return measure_of(cell[0].scores[parts[0]].figures)


def _flags(cell: Cell) -> list[Flag]:
    """Return the flags of any of a cell's models, each kind once."""
    return list({(flag.label, flag.ranked, *flag.scores): flag for subject in cell for flag in subject.flags}.values())


def _seen_by_any(subjects: Cell, part: str) -> Any:
    marks = [seen for subject in subjects if (seen := subject.scores[part].seen) is not None]
    return np.any(marks, axis=0) if marks else None


def _count_seen(cell: Cell, parts: Sequence[str]) -> int:
    return sum(cell[0].scores[part].figures.get("seen") or 0 for part in parts)


def _on_common_items(cells: list[Cell], parts: Sequence[str]) -> list[Cell]:
    """Mark as seen, in every model's scores, each item that any of the models saw."""
    everyone = [subject for cell in cells for subject in cell]
    seen = {part: _seen_by_any(everyone, part) for part in parts}

    def marked(subject: Subject) -> Subject:
        scores = {part: replace(subject.scores[part], seen=seen[part]) for part in parts}
        return replace(subject, scores=subject.scores | scores)

    return [[marked(subject) for subject in cell] for cell in cells]


def _value(score: Score, measure: str) -> float:
    if score.items is None or score.seen is None or not score.seen.any():
        return score.figures[measure]
    total, size = score.items[:, ~score.seen].sum(1)
    return float(total / size)


def _scored(first: Cell, second: Cell, part: str, measure: str) -> Scored:
    """Line up both cells' items of one score. A score without items is one item."""
    sums = []
    for subject in first + second:
        items = units(subject.scores[part])
        sums.append(np.array([[subject.scores[part].figures[measure]], [1.0]]) if items is None else items)
    values = np.stack(sums)[:, 0]
    return Scored(values[: len(first)], values[len(first) :], sums[0][1])
