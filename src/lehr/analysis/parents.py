"""A model against the one that it started from: what it gained, what it lost, and how the two weigh up."""

from dataclasses import replace

from lehr.analysis.checks import BELOW_COUNTS, FORGOT, NOT_COOLED, Flag
from lehr.analysis.intervals import Difference
from lehr.analysis.recipe import sources_of
from lehr.analysis.scores import MEASURES, measure_of
from lehr.analysis.summary import HELD_OUT, UNTESTED, AgainstParent, Change, Model, own_scores
from lehr.analysis.verdict import Candidate, compare
from lehr.params.results import OPEN_BOOK

# With many items, a change of any size is clear. A loss that falls by less than this share has gained too little to
# tell: a few steps take a few percent off a held-out loss by learning how replies end.
_LEAST_GAIN = {"nats_per_token": 0.05, "bpb": 0.01, "mse": 0.01}
_ANSWERS_WELL = 0.5  # A model that gets this share of its questions right need not gain on them.
_HEAVY_LOSS = 0.1  # Any tuning costs a little elsewhere. A loss that rises by more than this share outweighs a gain.


def against_parent(child: Candidate, parent: Candidate) -> AgainstParent:
    """Return a model's changes from its parent, which `weigh` then judges."""
    scores, withheld = compare([_for_one_step(parent)], [_for_one_step(child)])
    for name, change in scores.items():
        if parent.scores[name].figures.get("chat_template") != child.scores[name].figures.get("chat_template"):
            change.note = f"{parent.name} has no chat template, and was asked in raw text."
    replies = child.model.facts.get("replies", [])
    with_passages = {name.removesuffix(OPEN_BOOK): each for name, each in parent.scores.items() if OPEN_BOOK in name}
    open_book, _ = compare([replace(parent, scores=with_passages)], [_for_one_step(child)])
    held_out = _own_change(child.model)
    return AgainstParent(held_out=held_out, scores=scores, withheld=withheld, open_book=open_book, replies=replies)


def _for_one_step(candidate: Candidate) -> Candidate:
    """Cooling matters only when two recipes are ranked, and each step holds out examples of its own."""
    flags = [flag for flag in candidate.model.flags if flag.label != NOT_COOLED]
    scores = {
        name: each for name, each in candidate.scores.items() if name not in own_scores() and OPEN_BOOK not in name
    }
    return replace(candidate, model=candidate.model.model_copy(update={"flags": flags}), scores=scores)


def _own_change(model: Model) -> Change | None:
    """Return what a fine-tune did to its own held-out examples, as its method measured that."""
    score = model.evals.get(model.own_score)
    if score and "change" in score:
        return Change.of(measure_of(score) or "", score["before"], Difference(**score["change"]), unseen=score["items"])
    if score:
        # The parent is the method's reference, and so tells no answer from another. That counts as chance.
        chance = score.get("chance") or 0
        low, high = (None if score[end] is None else score[end] - chance for end in ("low", "high"))
        found = Difference(score["accuracy"] - chance, low, high, ["prompts"])
        return Change.of("accuracy", chance, found, unseen=score.get("items"))
    before, after = model.held_out_loss("before"), model.held_out_loss("after")
    if before is None or after is None:
        return None
    found = Difference(**model.facts.get("completion_change") or {"value": after - before})
    return Change.of("nats_per_token", before, found, unseen=model.facts.get("examples", {}).get("validation"))


def weigh(model: Model, parent: Model) -> None:
    """Decide what a model `gained` on its parent and `forgot`, what is `not_measured`, and the `outcome`."""
    against, changes = model.against_parent, model.changes()
    assert against is not None
    aims = {model.own_score} if model.is_fine_tune else sources_of(model.settings)  # What it was trained for.
    tasks = {name for name in against.scores if model.evals[name].get("task") != "validation"}

    gained = [name for name, change in changes.items() if _is_gain(change)]
    asked = [name for name in tasks if model.evals[name].get("task") == "generate"]
    if set(asked).isdisjoint(gained) and any(changes[name].second < _ANSWERS_WELL for name in asked):
        # It has learnt the form of its replies, and not what they say.
        gained = [name for name in gained if name != HELD_OUT]
    heavy = [name for name, change in changes.items() if _is_heavy_loss(change)]
    forgot = [name for name, change in against.scores.items() if change.verdict == "worse" or name in heavy]
    if model.kind == "cooldown":  # It never had what its trunk went on to learn.
        forgot = []

    not_measured = []
    # Questions that the parent mostly answers already show what is lost, and not what is learnt.
    asked = [name for name in asked if changes[name].first < _ANSWERS_WELL or name in gained]
    tests = [change for name, change in changes.items() if name in aims or name in asked]
    if all(change.verdict == UNTESTED for change in tests) and tasks.isdisjoint(gained):
        not_measured.append("learnt")
    elif gained == [HELD_OUT] and not asked:
        not_measured.append("answers")
    reads_the_same = aims == sources_of(parent.settings)
    if changes.keys() <= aims and not reads_the_same and not forgot:
        not_measured.append("lost")
    against.gained, against.forgot, against.not_measured = gained, forgot, not_measured

    if not (_below_counts(model) - _below_counts(parent)).isdisjoint(heavy):
        against.outcome = "damaged"
    elif not (aims | tasks).isdisjoint(gained):
        against.outcome = "trade-off" if heavy else "format" if _is_only_format(model) else "improves"
    elif "learnt" in not_measured:
        against.outcome = UNTESTED
    elif heavy or any(changes[name].verdict == "worse" for name in aims & changes.keys()):
        against.outcome = "worse"
    else:
        against.outcome = "unclear"


def _is_only_format(model: Model) -> bool:
    """Whether its gain on its own prompts lies in the format of its replies, and not clearly in their answers."""
    score = model.evals.get(model.own_score, {})
    in_answers, in_format = (score.get(key, {}).get("low") or 0 for key in ("change_in_answers", "change_in_format"))
    return in_answers <= 0 < in_format


def _is_gain(change: Change) -> bool:
    return change.verdict == "better" and abs(change.value) >= _LEAST_GAIN.get(change.measure, 0) * change.first


def _is_heavy_loss(change: Change) -> bool:
    """A large rise counts even where the items are too few to make it certain."""
    return change.verdict == "worse" if MEASURES[change.measure] > 0 else change.value > _HEAVY_LOSS * change.first


def _below_counts(model: Model) -> set[str]:
    return {name for flag in model.flags if flag.label == BELOW_COUNTS for name in flag.scores}


def forgetting_flags(model: Model) -> list[Flag]:
    """Flag a model that lost much of what its parent could do. A damaged one cannot win on its own examples either."""
    against = model.against_parent
    lost = [name for name in against.forgot if _is_heavy_loss(against.scores[name])] if against else []
    if not against or not lost:
        return []
    reason = f"it is much worse than {model.parent} on {', '.join(lost)}"
    replay = "raise its `replay`, " if model.kind in ("phase", "sft") else ""
    remedy = f"To keep more, {replay}lower its learning rate or train it for fewer steps."
    if against.outcome == "damaged":
        return [Flag(FORGOT, "last", [*lost, model.own_score], reason, remedy)]
    return [Flag(FORGOT, "yes", lost, reason, remedy)]
