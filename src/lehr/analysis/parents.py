"""A model against the one that it started from: what it gained, what it lost, and how the two weigh up."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lehr.analysis.checks import BELOW_COUNTS, NOT_COOLED, Flag, flags_of
from lehr.analysis.intervals import Difference
from lehr.analysis.recipe import sources_of
from lehr.analysis.verdict import HELD_OUT, OWN_SCORES, UNTESTED, Change, Subject, compare, judged
from lehr.params.tuning import FINE_TUNES, PREFERENCES

# With many items, a change of any size is clear. A loss that falls by less than this share has gained too little to
# tell: a few steps take a few percent off a held-out loss by learning how replies end.
_LEAST_GAIN = {"nats_per_token": 0.05, "bpb": 0.01, "mse": 0.01}
_ANSWERS_WELL = 0.5  # A model that gets this share of its questions right need not gain on them.
_HEAVY_LOSS = 0.1  # Any tuning costs a little elsewhere. A loss that rises by more than this share outweighs a gain.


def against_parent(child: Subject, parent: Subject) -> dict[str, Any]:
    """Return a model's `against_parent` in summary.json."""
    comparison = compare([_as_if_cooled(parent)], [_as_if_cooled(child)], means={})
    # A parent's own held-out examples are other ones.
    scores, withheld = (
        {name: each for name, each in comparison[key].items() if name not in OWN_SCORES}
        for key in ("differences", "withheld")
    )
    for name in scores:
        if parent.scores[name].figures.get("chat_template") != child.scores[name].figures.get("chat_template"):
            scores[name]["note"] = f"{parent.name} has no chat template, and was asked in raw text."
    held_out = _preferences(child.entry) if child.entry["kind"] == "dpo" else _completions(child.entry["facts"])
    changes = {"held_out": held_out, "scores": scores, "withheld": withheld}
    return changes | weigh(child.entry, parent.entry, changes) | {"replies": child.entry["facts"].get("replies", [])}


def _as_if_cooled(subject: Subject) -> Subject:
    """Cooling matters when two recipes are ranked. Here the question is what one step did."""
    flags = [flag for flag in subject.entry["flags"] if flag["label"] != NOT_COOLED]
    return replace(subject, entry={**subject.entry, "flags": flags})


def _completions(facts: Mapping[str, Any]) -> Change | None:
    loss = facts.get("completion_loss") or {}
    if loss.get("before") is None or loss.get("after") is None:
        return None
    found = Difference(loss["after"] - loss["before"], None, None, [])
    if facts.get("completion_change"):
        found = Difference(**facts["completion_change"])
    return judged("nats_per_token", loss["before"], found) | {"unseen": facts.get("examples", {}).get("validation")}


def _preferences(model: Mapping[str, Any]) -> Change | None:
    """The parent is the reference, and so rewards both replies alike. That counts as chance."""
    score = model["evals"].get(PREFERENCES)
    if score is None:
        return None
    chance = score["chance"]
    low, high = (None if score[end] is None else score[end] - chance for end in ("low", "high"))
    found = Difference(score["accuracy"] - chance, low, high, ["prompts"])
    return judged("accuracy", chance, found) | {"unseen": score.get("items")}


def all_changes(model: Mapping[str, Any], against: Mapping[str, Any]) -> dict[str, Change]:
    """Return a model's changes from its parent by their scores' names, with that on its own examples first."""
    own = {_own_score(model): against["held_out"]} if against["held_out"] else {}
    return own | against["scores"]


def _own_score(model: Mapping[str, Any]) -> str:
    return PREFERENCES if model["kind"] == "dpo" else HELD_OUT


def weigh(model: Mapping[str, Any], parent: Mapping[str, Any], against: Mapping[str, Any]) -> dict[str, Any]:
    """Return the scores on which a model `gained` or `forgot`, what is `not_measured`, and the `outcome`."""
    changes = all_changes(model, against)
    is_fine_tune = model["kind"] in FINE_TUNES
    aims = {_own_score(model)} if is_fine_tune else sources_of(model["settings"])  # What it was trained for.
    tasks = {name for name in against["scores"] if model["evals"][name].get("task") != "validation"}

    gained = [name for name, change in changes.items() if _is_gain(change)]
    asked = [name for name in tasks if model["evals"][name].get("task") == "generate"]
    if set(asked).isdisjoint(gained) and any(changes[name]["second"] < _ANSWERS_WELL for name in asked):
        # It has learnt the form of its replies, and not what they say.
        gained = [name for name in gained if name != HELD_OUT]
    heavy = [name for name, change in changes.items() if _is_heavy_loss(change)]
    forgot = [name for name, change in against["scores"].items() if change["verdict"] == "worse" or name in heavy]
    if model["kind"] == "cooldown":  # It never had what its trunk went on to learn.
        forgot = []

    not_measured = []
    tests = [change for name, change in changes.items() if name in aims or name in asked]
    if all(change["verdict"] == UNTESTED for change in tests) and tasks.isdisjoint(gained):
        not_measured.append("learnt")
    elif gained == [HELD_OUT] and not asked:
        not_measured.append("answers")
    reads_the_same = aims == sources_of(parent["settings"])
    if changes.keys() <= aims and not reads_the_same and not forgot:
        not_measured.append("lost")

    if not (_below_counts(model) - _below_counts(parent)).isdisjoint(heavy):
        outcome = "damaged"
    elif not (aims | tasks).isdisjoint(gained):
        outcome = "trade-off" if heavy else "improves"
    elif "learnt" in not_measured:
        outcome = UNTESTED
    elif heavy or any(changes[name]["verdict"] == "worse" for name in aims & changes.keys()):
        outcome = "worse"
    else:
        outcome = "unclear"
    return {"gained": gained, "forgot": forgot, "not_measured": not_measured, "outcome": outcome}


def _is_gain(change: Change) -> bool:
    least = _LEAST_GAIN.get(change["measure"], 0) * change["first"]
    return change["verdict"] == "better" and abs(change["value"]) >= least


def _is_heavy_loss(change: Change) -> bool:
    """A large rise counts even where the items are too few to make it certain."""
    if change["measure"] == "accuracy":
        return change["verdict"] == "worse"
    return change["value"] > _HEAVY_LOSS * change["first"]


def _below_counts(model: Mapping[str, Any]) -> set[str]:
    return {name for flag in flags_of(model) if flag.label == BELOW_COUNTS for name in flag.scores}


def loss_flags(model: Mapping[str, Any]) -> list[Flag]:
    """Flag a model that lost much of what its parent could do. A damaged one cannot win on its own examples either."""
    against = model["against_parent"]
    lost = [name for name, change in against["scores"].items() if _is_heavy_loss(change)]
    if model["kind"] == "cooldown" or not lost:  # A cooldown is set against its trunk's longer run.
        return []
    reason = f"it is much worse than {model['parent']} on {', '.join(lost)}"
    remedy = "To keep more, lower its learning rate or train it for fewer steps."
    if against["outcome"] == "damaged":
        return [Flag("forgot", "last", [*lost, _own_score(model)], reason, remedy)]
    return [Flag("forgot", "yes", lost, reason, remedy)]
