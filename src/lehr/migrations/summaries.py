"""Brings a summary.json of format 1 up to date. Old ones stay in git's history, so this runs whenever one is read."""

from lehr.analysis.checks import check, older_scoring
from lehr.analysis.parents import against_parent, weigh
from lehr.analysis.summary import BEST, NOT_RANKED, Model, Summary, Sweep
from lehr.analysis.verdict import Candidate, group_of, rank_study


def migrate(summary: Summary) -> None:
    """Turn a summary into one of format 2. Its scores and laws stay as they are, and its models are ranked again."""
    if summary.format > 1:
        return
    summary.format = 2
    for sweep in summary.sweeps:
        _add_verdicts(sweep)
    for model in summary.models.values():
        _check_scores(model)

    finished = {name: model for name, model in summary.models.items() if model.status == "done"}
    newest = max((model.scoring for model in finished.values()), default=0)
    for name, model in finished.items():
        if model.evals and model.scoring < newest:
            model.flags.append(older_scoring(model.evals))
        if model.parent in finished:
            parent = Candidate.of(model.parent, finished[model.parent])
            model.against_parent = model.against_parent or against_parent(Candidate.of(name, model), parent)
            weigh(model, parent.model)
    rank_study(summary, [group_of(summary, names) for names in summary.groups()])


def _check_scores(model: Model) -> None:
    # Scoring changed between the first two releases, and only the second gave a score its interval.
    model.scoring = 1 if any("low" not in figures for figures in model.evals.values()) else 2
    for figures in model.evals.values():
        value, error = figures.get("bpb", figures.get("accuracy")), figures.get("stderr")
        if "low" not in figures and value is not None and error:
            figures |= {"low": max(0.0, value - 1.96 * error), "high": value + 1.96 * error}
    if "flags" not in model.model_fields_set:
        model.flags = check(model.evals, model.cooled)


def _add_verdicts(sweep: Sweep) -> None:
    for series in sweep.series:
        for index, level in enumerate(series.levels):
            behind = level.behind.get(sweep.score)
            level.measure = sweep.measure
            level.verdict = BEST if index == series.best else behind.verdict if behind else NOT_RANKED
            if level.diverged:
                level.verdict = f"{len(level.diverged)} of {len(level.diverged) + len(level.models)} seeds diverged"
