"""What a study asks, going by its models, and the answers. The dashboard and the closing text both lead with these."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lehr.analysis.compare import ONE_SEED
from lehr.analysis.sweeps import SCALES
from lehr.analysis.verdict import NOT_RANKED
from lehr.console import short
from lehr.params.tuning import FINE_TUNES
from lehr.report import answers, standings
from lehr.report.before_and_after import parents_headline, parents_lines, parents_table, trained_further
from lehr.report.layout import Column, Table, figure
from lehr.report.means import Summary, cell_of, group_name, groups_of, mean_of
from lehr.report.standings import Lead
from lehr.report.sweep_answer import sweep_headline, sweep_notes, sweep_table


@dataclass(frozen=True)
class Answer:
    """The answer to one of a study's questions."""

    kind: str
    """`experiments`, `sweep`, `scaling`, `tuning` or `best`."""
    headline: str
    lines: list[str] = field(default_factory=list)
    table: Table | None = None
    factor: str | None = None
    """What a sweep varies."""


def answers_of(summary: Summary) -> list[Answer]:
    """Return a study's answers, starting with the one that it was most likely run for. There is always one.

    A setting that the user varied comes first, then a ladder, then the models that were trained further, and
    then the best model.
    """
    sweeps = summary["sweeps"]
    found = [_sweep_answer(summary, sweep) for sweep in sweeps if sweep["factor"] not in SCALES]
    law = next(iter(summary["laws"]), None)
    if law and law["fit"]["verdict"] != "undetermined":
        found.append(law_answer(law))
    is_ranked = bool(found)

    tuned = trained_further(summary)
    if tuned:
        table = parents_table(tuned) if len(tuned) > 1 else None
        found.append(Answer("tuning", parents_headline(tuned), parents_lines(tuned), table))
    firsts = [summary["models"][names[0]] for names in groups_of(summary)]
    parents = [model["parent"] for model in firsts if model["kind"] not in FINE_TUNES]
    # Models that each go on from the one before have been set against each other already.
    has_rivals = len(set(parents)) < len(parents)
    if not is_ranked and (not tuned or has_rivals):
        found.append(_best_answer(summary))
    found += [_sweep_answer(summary, sweep) for sweep in sweeps if sweep["factor"] in SCALES]
    if law and not is_ranked and _is_meant_as_a_ladder(summary, law):
        found.append(law_answer(law))
    return found


def _sweep_answer(summary: Summary, sweep: Mapping[str, Any]) -> Answer:
    notes = [] if sweep["factor"] in SCALES else sweep_notes(sweep)
    best = summary["best"]
    series = sweep["series"][0]
    if best and sweep["score"] == summary["metric"]["name"] and sweep["factor"] not in SCALES:
        is_in_sweep = any(best["model"] in level["models"] for level in series["levels"])
        if not is_in_sweep:
            name, score = group_name(summary, best["replicates"]), summary["ranking"][0]["mean"]
            notes.append(f"The lowest score of the whole study is that of {name}, {score:.4f}.")
    return Answer("sweep", sweep_headline(sweep), notes, sweep_table(summary, sweep), sweep["factor"])


def _is_meant_as_a_ladder(summary: Summary, law: Mapping[str, Any]) -> bool:
    """Whether runs that are too few for a law are a start on one. Two sizes at one budget are only a comparison."""
    models = summary["models"]
    all_sizes = {model["parameters"] for model in models.values() if model["percent_optimal"]}
    sizes, budgets = ({models[name][key] for name in law["models"]} for key in ("parameters", "tokens"))
    has_a_range = len(all_sizes) > 2 and max(all_sizes) > 3 * min(all_sizes)
    return has_a_range or (len(sizes) > 1 and len(budgets) > 1)


def law_answer(law: Mapping[str, Any]) -> Answer:
    """Set a law's prediction of its largest size beside the real scores, and say what to train next."""
    fit = law["fit"]
    if fit["verdict"] == "undetermined":
        return Answer("scaling", "There is no scaling law yet", [*fit["reasons"], *law["notes"], *fit["advice"]])
    holdout = fit["holdout"]
    table = _left_out_table(law) if holdout else None
    cautions = [*fit["cautions"], *law["notes"]]
    if fit["verdict"] == "loose":
        headline = f"The {fit['points']} runs of {fit['sizes']} sizes cannot tell what to train next"
        advice = " ".join(["What would help:", *fit["advice"]])
        return Answer("scaling", headline, [*fit["reasons"], *cautions, advice], table)

    optimum = min(law["frontier"], key=lambda each: abs(each["times"] - 10))
    lines = advice_lines(optimum)
    if "run" in optimum:
        lines.append("To add that run to params.yaml: lehr predict --add")
    headline = f"The smaller models predict the largest to within {holdout['worst_error']:.2%}"
    return Answer("scaling", headline, [*lines, *cautions], table)


def advice_lines(optimum: dict[str, Any]) -> list[str]:
    """Say what to train with one budget of a law that is pinned down."""
    return answers.next_run_lines(optimum) if "run" in optimum else [answers.optimum_line(optimum, pinned=True)]


def _left_out_table(law: Mapping[str, Any]) -> Table:
    holdout = law["fit"]["holdout"]
    records = [
        {"tokens": each["tokens"], "predicted": each["predicted"], "measured": each["loss"]}
        | {"error": each["predicted"] / each["loss"] - 1}
        for each in holdout["points"]
    ]
    columns: list[Column] = [
        figure("tokens", "tokens", short),
        figure("predicted", "predicted", "{:.4f}".format),
        figure("measured", "measured", "{:.4f}".format),
        figure("error", "error", "{:+.2%}".format),
    ]
    caption = (
        f"Bits per byte on {law['metric']} (lower is better) at {short(holdout['parameters'])} parameters, "
        f"by a law fitted to the {law['fit']['sizes'] - 1} smaller sizes."
    )
    return Table(columns, records, caption)


def _best_answer(summary: Summary) -> Answer:
    models, best, ranking = summary["models"], summary["best"], summary["ranking"]
    if not models:
        return Answer("best", "No models yet", ["Add one under `runs` in params.yaml."])
    unranked = [name for place in ranking if place["verdict"] == NOT_RANKED for name in place["models"]]
    lines = [f"Not ranked: {answers.first_few(unranked)}."] if unranked else []
    table = ranking_table(summary) if len(ranking) > 1 else None
    if best is None:
        return Answer("best", _why_none_is_best(summary), lines, table)

    name, metric = group_name(summary, best["replicates"]), summary["metric"]["name"]
    if table is None:
        mean = mean_of(summary, best["replicates"], metric)
        assert mean is not None
        if mean.low is not None:
            lines.append(f"Lower is better. The 95% interval, over {mean.over}, is {mean.low:.3f} to {mean.high:.3f}.")
        return Answer("best", f"{name} scores {mean.value:.3f} bits per byte on {metric}", lines)

    lead = Lead.of(table.records)
    if lead is None:
        claim = "is sound" if any(place["behind"] for place in ranking) else "can be ranked"
        return Answer("best", f"{name} is the only model that {claim}", lines, table)
    rival = f"{lead.rival['model']} by {lead.amount()}{lead.interval()}"
    if all(len(place["models"]) == 1 for place in ranking):
        lines.append(ONE_SEED)
    headline = f"{name} is the best, ahead of {rival}" if lead.is_clear else f"No clear best: {name} leads {rival}"
    return Answer("best", headline, lines, table)


def _why_none_is_best(summary: Summary) -> str:
    if any(model["status"] in ("training", "stopped") for model in summary["models"].values()):
        return "Training has not finished"
    if not groups_of(summary):
        return "No model finished its training"
    if not summary["ranking"]:
        return "No model has a text score"
    first, *others = summary["ranking"]
    if first["verdict"] == NOT_RANKED:
        return "No model can be ranked"
    if others:
        return f"No model is sound: {first['verdict']}"
    return f"{group_name(summary, first['models'])} is not sound: {first['reason']}"


def ranking_table(summary: Summary) -> Table | None:
    """Return each recipe's mean on the metric, its distance from the best, and what sets it apart from that."""
    ranking = summary["ranking"]
    if not ranking or ranking[0]["verdict"] == NOT_RANKED:
        return None
    (first,) = cell_of(summary, ranking[0]["models"][:1])
    rows = []
    for place in ranking:
        (subject,) = cell_of(summary, place["models"][:1])
        name, changes = group_name(summary, place["models"]), standings.differences(first, subject)
        rows.append(standings.row(place, place["behind"], model=name, changes=changes))
    before, after = [Column("model", "model")], [Column("differs in", "changes")]
    return standings.table(rows, summary["metric"]["name"], before, after)
