"""A ranking as a table and in words. The study's best model, each sweep, and experiments are all shown this way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lehr.analysis.recipe import factors, shown
from lehr.analysis.scores import MEASURES, UNITS
from lehr.analysis.verdict import BEST, UNTESTED, Change, Subject
from lehr.report.layout import Column, Record, Table, figure
from lehr.report.means import score_title, written, written_interval

_MOST_DIFFERENCES = 3
_MOST_CHARACTERS = 40  # Of one value, which may be a whole template.


def row(place: Mapping[str, Any], behind: Change | None, **labels: Any) -> Record:
    """Return the row of a ranking's entry, which is `behind` the first. `labels` are the row's other cells."""
    behind = behind or {}
    return {
        **labels,
        "seeds": len(place["models"]),
        **{key: place[key] for key in ("measure", "mean", "verdict")},
        "difference": behind.get("value"),
        "against_best": behind.get("verdict"),
        **{key: behind.get(key) for key in ("low", "high", "unseen", "seen")},
        "over": " and ".join(behind.get("over", [])),
    }


def table(rows: Sequence[Record], score: str, before: Sequence[Column], after: Sequence[Column]) -> Table:
    """Return the table of some rows, with further columns before and after those that every ranking has."""
    measure = next(each["measure"] for each in rows if each.get("measure"))
    columns = [
        figure("seeds", "seeds", str),
        figure("mean", "mean", lambda mean: written(mean, measure)),
        figure("from the best", "difference", lambda value: written(value, measure, "+")),
        Column("95% interval", "low", lambda record: written_interval(record, "+")),
        Column("verdict", "verdict"),
    ]
    caption = f"Scores are {score_title(score, measure)}."
    over = max((each.get("over", "") for each in rows), key=len)
    if over:
        caption += f" Intervals are paired, over {over}."
    leaked = next((each for each in rows if each.get("seen")), None)
    if leaked:
        total = leaked["seen"] + leaked["unseen"]
        caption += f" Of {total:,} items, only the {leaked['unseen']:,} count that none of these models trained on."
    return Table([*before, *columns, *after], rows, caption)


@dataclass(frozen=True)
class Lead:
    """How a ranking's winner stands to its nearest rival: one that is not clearly behind, if there is any."""

    winner: Record
    rival: Record

    @classmethod
    def of(cls, rows: Sequence[Record]) -> "Lead | None":
        """Return the lead in some rows, or None if there is no winner or nothing that it leads."""
        winners = [each for each in rows if each["verdict"] == BEST]
        # A row that a flag keeps from winning has the flag for its verdict. It is a rival only for want of others,
        # and only if the winner is ahead of all such rows.
        compared = [each for each in rows if each.get("against_best")]
        rivals = [each for each in compared if each["verdict"] == each["against_best"]]
        if not rivals and all(each["against_best"] == "worse" for each in compared):
            rivals = compared
        if not winners or not rivals:
            return None
        nearest = min(rivals, key=lambda each: (each["against_best"] == "worse", abs(each["difference"])))
        return cls(winners[0], nearest)

    @property
    def is_clear(self) -> bool:
        """Whether every rival is clearly behind."""
        return self.rival["against_best"] == "worse"

    @property
    def is_untested(self) -> bool:
        """Whether the lead has no interval."""
        return self.rival["against_best"] == UNTESTED

    def amount(self, with_unit: bool = True) -> str:
        """Write the lead's size."""
        measure = self.rival["measure"]
        size = written(abs(self.rival["difference"]), measure)
        return f"{size} {UNITS[measure]}" if with_unit and measure != "accuracy" else size

    def interval(self) -> str:
        """Write the lead's interval, to follow its size."""
        if self.is_untested:
            return " (untested: there is no interval)"
        measure = self.rival["measure"]
        low, high = sorted(-MEASURES[measure] * self.rival[end] for end in ("low", "high"))
        return f" (95% interval: {written(low, measure)} to {written(high, measure)})"


def differences(first: Subject, other: Subject) -> str:
    """List the choices in which a model differs from the first of its ranking."""
    step, first_step = other.recipe[-1], first.recipe[-1]
    origin, first_origin = (_origin(subject) for subject in (other, first))
    found = [f"{origin}, not {first_origin}"] if origin != first_origin else []
    if step.kind == first_step.kind:
        choices = factors((step,), (first_step,))
        found += [f"{key} {_brief(own)}, not {_brief(theirs)}" for key, (own, theirs) in choices.items()]
    if not found and step.seeds != first_step.seeds:
        found = ["seeds"]
    if len(found) > _MOST_DIFFERENCES:
        found[_MOST_DIFFERENCES:] = [f"{len(found) - _MOST_DIFFERENCES} more"]
    return "; ".join(found)


def _brief(value: Any) -> str:
    text = shown(value)
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}…"


def _origin(subject: Subject) -> str:
    kind = subject.recipe[-1].kind
    return {"pretraining": "from scratch", "pretrained": "downloaded"}.get(kind, f"{kind} of {subject.entry['parent']}")
