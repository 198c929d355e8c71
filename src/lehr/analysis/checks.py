"""A score is checked before it is ranked.

`check` flags the scores of a model that would mislead. Whatever orders, compares or fits scores asks this module, or
reads the flags that it left in summary.json. To add a check, write its function and list it in `check`.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from lehr.analysis.intervals import is_rounding
from lehr.analysis.scores import measure_of
from lehr.train.log import REMEDY, Upturn

# Bits per byte are compared to about a thousandth, and each byte that a tokenizer loses is one that costs no bits.
MOST_LOST_TEXT = 0.001

BELOW_COUNTS = "worse than token counts"
NOT_COOLED = "not cooled"
PARTLY_SEEN = "partly seen"
FORGOT = "forgot"
CUT_PROMPTS = "cut prompts"

Ranked = Literal["never", "among_alike", "last", "yes"]
Figures = Mapping[str, dict[str, Any]]


@dataclass(frozen=True)
class Flag:
    """A fault in some of one model's scores."""

    label: str
    """Its name, in a table or on a badge."""
    ranked: Ranked
    """Whether such a score is still ranked: `never`, `among_alike` (against those with the same flag), `last` (it is
    compared, but cannot win) or `yes`."""
    scores: list[str]
    """The names of the scores that have it."""
    reason: str
    """What is wrong, as a clause about the model that starts with `it` or `its`."""
    remedy: str = ""
    """What the user can do, as a sentence."""

    def explained(self, model: str) -> str:
        """Say what is wrong with a model's score, and what to do about it."""
        pronoun, _, rest = self.reason.partition(" ")
        subject = f"{model}'s" if pronoun == "its" else model
        return f"{subject} {rest}. {self.remedy}".rstrip()

    def is_notable(self, shown: Collection[str]) -> bool:
        """Whether it is grave, or on a score that is `shown`. Token counts may beat a model on text it never read."""
        return self.is_grave or (self.label != BELOW_COUNTS and bool(flags_on([self], shown)))

    @property
    def is_grave(self) -> bool:
        """Whether such a score would be taken for something that it is not."""
        return self.ranked != "yes" or self.label == CUT_PROMPTS


def check(
    scores: Figures, cooled: bool | None, upturn: Upturn | None = None, own_texts: Collection[str] = ()
) -> list[Flag]:
    """Return a model's flags, the gravest first.

    `cooled` is None for a downloaded model, which counts as finished. `upturn` is for one that is past its best step.
    `own_texts` names the scores on which it must beat token counts. The default is all.
    """
    flags = [*_loses_text(scores), *(flag for flag in _trained_on(scores) if flag.ranked == "never")]
    valid = {name: figures for name, figures in scores.items() if not flags_on(flags, [name])}
    if cooled is False and scores:
        remedy = "That alone makes it look worse. Let its learning rate decay, or branch a cooldown from it."
        flags.append(Flag(NOT_COOLED, "among_alike", list(scores), "it has not cooled down", remedy))
    flags += _below_counts(valid, own_texts or valid)
    if upturn is not None and scores:
        flags.append(Flag("OVERFITTED", "yes", list(scores), str(upturn), REMEDY))
    return [*flags, *_cut_prompts(valid), *_trained_on(valid), *_unchecked(valid), *_no_interval(valid)]


def older_scoring(scores: Collection[str]) -> Flag:
    """Return the flag of a model that an earlier revision of `evaluate` scored than it did others."""
    reason = "it was scored by an earlier version of lehr, which measured differently"
    return Flag("older scoring", "among_alike", list(scores), reason, "Restore the files that it is scored on.")


def diverged_seeds(scores: Collection[str], diverged: int, seeds: int) -> Flag:
    """Return the flag of a model whose recipe diverged with other seeds. Those that survived say too little of it."""
    label = f"{diverged} of {seeds} seeds diverged"
    return Flag(label, "last", list(scores), f"its recipe is unstable: {label}", "Lower its learning rate.")


def _loses_text(scores: Figures) -> Iterator[Flag]:
    shares = {name: figures.get("lost_text") or 0 for name, figures in scores.items()}
    for name, share in shares.items():
        if share > MOST_LOST_TEXT:
            reason = f"its tokenizer loses {share:.1%} of the text of {name}, so its score there means little"
            yield Flag("loses text", "never", [name], reason, "Use a tokenizer that can spell that text.")


def _trained_on(scores: Figures) -> Iterator[Flag]:
    for name, figures in scores.items():
        if not figures.get("seen"):
            continue
        noun = "passages" if "bpb" in figures else "items"
        seen = f"it trained on {figures['seen']:,} of the {figures['seen'] + figures['unseen']:,} {noun} of {name}"
        if measure_of(figures) is None:
            reason = f"{seen}, which leaves too few for a score"
            yield Flag("trained on", "never", [name], reason, "Score it on other text than it trains on.")
        else:
            yield Flag(PARTLY_SEEN, "yes", [name], f"{seen}, so only the other {figures['unseen']:,} count")


def _cut_prompts(scores: Figures) -> Iterator[Flag]:
    """Such a score is still ranked, since a short context is a real weakness of a model."""
    losses = {"fewer_shots": "with fewer shots", "truncated": "without their start"}
    clauses = {}
    for name, figures in scores.items():
        if counts := [f"{figures[key]:,} {loss}" for key, loss in losses.items() if figures.get(key)]:
            clauses[name] = f"of the prompts of {name}, it read {' and '.join(counts)}"
    if clauses:
        context = min(scores[name]["context"] for name in clauses)
        reason = f"its context of {context:,} tokens is too short: {'; '.join(clauses.values())}"
        yield Flag(CUT_PROMPTS, "yes", list(clauses), reason, "Whole prompts may score otherwise.")


def _unchecked(scores: Figures) -> Iterator[Flag]:
    names = [name for name, figures in scores.items() if figures.get("unchecked")]
    if names:
        stages = ", ".join(dict.fromkeys(stage for name in names for stage in scores[name]["unchecked"]))
        reason = f"it may have seen some of {', '.join(names)}, since the text behind {stages} cannot be searched"
        yield Flag("unchecked", "yes", names, reason)


def _below_counts(scores: Figures, own_texts: Collection[str]) -> Iterator[Flag]:
    """A model that predicts no better than the frequency of each token has learnt nothing, or only by heart."""
    texts = {name: figures for name, figures in scores.items() if figures.get("bpb") and figures.get("counts_bpb")}
    excess = {name: figures["bpb"] - figures["counts_bpb"] for name, figures in texts.items()}
    is_unsound = sum(excess[name] for name in own_texts if name in excess) > 0
    for name, figures in texts.items():
        if excess[name] > 0:
            reason = (
                f"it scores {figures['bpb']:.2f} bits per byte on {name}, which is no better than the "
                f"{figures['counts_bpb']:.2f} of merely counting tokens"
            )
            ranked: Ranked = "last" if is_unsound and name in own_texts else "yes"
            yield Flag(BELOW_COUNTS, ranked, [name], reason)


def _no_interval(scores: Figures) -> Iterator[Flag]:
    """Such a score is true of its own text, but says nothing of other text. So only seeds can show it to be better."""
    for name, figures in scores.items():
        measure = measure_of(figures)
        if measure is None or "stderr" not in figures:
            continue
        if figures["stderr"] is None or is_rounding(figures["stderr"], figures[measure]):
            reason = f"its score on {name} has no standard error, since there is one item or all scored the same"
            yield Flag("no error bar", "yes", [name], reason, "Score more documents or questions.")


def flags_on(flags: Sequence[Flag], names: Collection[str], ranked: Ranked | None = None) -> list[Flag]:
    """Return the flags that any of some scores has. With `ranked`, return only those of that gravity."""
    return [flag for flag in flags if ranked in (None, flag.ranked) and not set(names).isdisjoint(flag.scores)]


def obstacle(flags: Sequence[Flag], rivals_flags: Sequence[Flag], names: Collection[str]) -> Flag | None:
    """Return the flag that keeps a model from being ranked against a rival on some scores, if it has one."""
    shared_labels = {flag.label for flag in flags_on(rivals_flags, names)}
    obstacles = flags_on(flags, names, "never")
    obstacles += [flag for flag in flags_on(flags, names, "among_alike") if flag.label not in shared_labels]
    return obstacles[0] if obstacles else None
