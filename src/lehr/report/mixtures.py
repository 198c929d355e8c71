"""The law of mixtures in words, and its table of each mixture's scores."""

from collections.abc import Mapping

from lehr.analysis.comparisons import ONE_SEED
from lehr.analysis.ladder import listed
from lehr.analysis.summary import UNTESTED, AdviceCheck, MixtureLaw, Summary
from lehr.console import short
from lehr.params.training import MOST_EPOCHS_WITH_DROPOUT, shown_epochs
from lehr.report.layout import Answer, Column, Table, score_name, written_range
from lehr.report.rankings import score_cells, score_column, scores_caption

_OUTCOMES = {
    "better": "The advice held",
    "worse": "The advice did not hold",
    "no clear difference": "The advice made no clear difference",
    UNTESTED: "The advice is untested",
}
_SETBACKS = {"worse": "lost to", "no clear difference": "was not clearly better than"}


def mixture_answer(summary: Summary, law: MixtureLaw) -> Answer:
    """Give the advised mixture and its gain, how far the law can be trusted, and what larger runs showed."""
    gain, mixture = law.best.gain, _in_words(summary, law.best.mixture)
    interval = f"95% interval: {written_range(gain.low, gain.high, 'bpb')}"
    amount = f"{gain.value:.4f} bits per byte on {score_name(summary, law.metric)} ({interval})"
    if law.verdict == "loose":
        headline = f"These {len(law.points)} mixtures do not pin the best one down"
        lines = [f"The law's guess is {mixture}, with a gain over equal weights of {amount}."]
    elif law.best.beats_equal:
        headline = f"The best mixture is {mixture}"
        lines = [f"At the small runs' size, the law predicts a gain of {amount} over equal weights."]
    else:
        headline = "No mixture is clearly better than equal weights"
        lines = [f"The law's best is {mixture}, with a gain of {amount}."]
    if law.checks and law.verdict == "pinned" and (verdict := law.checks[-1].change.verdict) in _SETBACKS:
        headline = f"At a larger size, the advised mixture {_SETBACKS[verdict]} equal weights"
        lines = [f"The small runs advise {mixture}, with a predicted gain of {amount} at their size."]
    checks = [*law.checks, *law.other_checks]
    lines += [_check_sentence(summary, law, check) for check in checks]
    if checks and all(len(check.advised) == len(check.equal) == 1 for check in checks):
        lines.append(ONE_SEED)
    lines += [_holdout_sentence(summary, law), *_limits(summary, law)]
    if not law.checks:
        lines.append("To try the advice at a larger size, beside the equal mixture: `lehr predict --add`")
    return Answer("mixture", headline, lines, mixtures_table(summary))


def _in_words(summary: Summary, mixture: Mapping[str, float]) -> str:
    return listed([f"{_percent(share)}% {summary.label(source)}" for source, share in mixture.items()])


def _percent(share: float) -> str:
    return f"{100 * share:.0f}" if share >= 0.0995 else f"{100 * share:.2g}"


def _holdout_sentence(summary: Summary, law: MixtureLaw) -> str:
    holdout = law.holdout
    sentence = (
        f"Left out in turn, the {len(law.points)} mixtures are predicted with a mean error of {holdout.error:.2%}, and "
        f"at worst {holdout.worst_error:.2%}. Guessing the others' mean is off by {holdout.mean_guess_error:.2%}."
    )
    if len(holdout.by_score) > 1:
        score, error = max(holdout.by_score.items(), key=lambda each: each[1])
        sentence += f" The hardest score to predict is {summary.label(score)}, with {error:.2%}."
    if law.verdict == "loose":
        sentence += f" Longer runs would help, and so would `lehr sweep --mixtures {2 * len(law.points)}`."
    return sentence


def _limits(summary: Summary, law: MixtureLaw) -> list[str]:
    """Say how often the advice repeats its text, and what keeps it from going further."""
    best = law.best

    def most_read(epochs: Mapping[str, float]) -> str:
        source = max(epochs, key=epochs.__getitem__)
        return f"{summary.label(source)} {shown_epochs(epochs[source])} times"

    repeats = f"it reads {most_read(best.epochs)}" if max(best.epochs.values()) > 1.05 else "no source repeats"
    lines = [f"The advice is for a run of {short(best.tokens)} tokens (`report.target_tokens`), in which {repeats}."]
    if max(best.epochs.values()) > MOST_EPOCHS_WITH_DROPOUT:
        return [*lines, "That is far too often, so do not follow the advice. Add text, or lower that setting."]
    if best.limited_by_text:
        sources = listed([summary.label(source) for source in best.limited_by_text])
        lines.append(f"With more text, {sources} would get a larger share.")
    if max(best.equal_epochs.values()) > best.most_epochs:
        lines.append(
            f"Equal weights would read {most_read(best.equal_epochs)}. The law allows for no overfitting, so they may "
            "do worse than it expects."
        )
    if best.least_tried:
        sources = listed([summary.label(source) for source in best.least_tried])
        lines.append(f"No run had less of {sources}, so still less may be better.")
    return lines


def _check_sentence(summary: Summary, law: MixtureLaw, check: AdviceCheck) -> str:
    change, advised = check.change, summary.group_name(check.advised)
    if any(abs(check.mixture.get(source, 0) - share) > 0.01 for source, share in law.best.mixture.items()):
        advised += f" ({_in_words(summary, check.mixture)})"
    interval = written_range(change.low, change.high, "bpb", "+")
    outcome = _OUTCOMES[change.verdict] if check in law.checks else "Another mixture than this advice was tried"
    return (
        f"{outcome} at {short(check.parameters or 0)} parameters and {short(check.tokens)} tokens: "
        f"{advised} scores {change.second:.4f} and {summary.group_name(check.equal)} {change.first:.4f}, "
        f"a change of {change.value:+.4f} (95% interval: {interval})."
    )


def mixtures_table(summary: Summary) -> Table | None:
    """Return each of the law's mixtures with its score on every source, starting with the best."""
    law = summary.mixture_law
    if law is None:
        return None
    scores = list(dict.fromkeys([*law.scores, law.metric]))
    records = []
    for point in sorted(law.points, key=lambda point: point.loss):
        shares = {f"share.{source}": point.mixture.get(source, 0.0) for source in law.sources}
        record = {"model": summary.group_name(point.models), "run": point.models[0], "seeds": len(point.models)}
        record |= {"mixture": " : ".join(map(_percent, shares.values())), **shares}
        records.append(
            record | score_cells(summary, point.models, law.rankings, scores) | {"predicted": point.predicted}
        )
    columns = [
        Column(" : ".join(map(summary.label, law.sources)), "mixture"),
        *(score_column(summary, score) for score in scores),
        Column.figure("predicted", "{:.4f}".format).optional(),
        Column("model", "model").optional(),
    ]
    caption = (
        f"The scores of each mixture, which is given in percent, after {short(law.tokens)} tokens. "
        f"{scores_caption(records)} A prediction is by the law of the other mixtures."
    )
    return Table(columns, records, caption)
