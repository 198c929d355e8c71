"""`lehr fit` and `lehr predict`: questions put to a scaling law."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lehr.analysis.recipe import Step, factors
from lehr.analysis.scaling_fit import Fit
from lehr.console import short
from lehr.errors import LehrError, nearest
from lehr.params.base import parse_count
from lehr.pipeline.project import Project
from lehr.report import answers
from lehr.report.laws import shared_part
from lehr.report.next_run import Adviser
from lehr.report.points import Points, read_points

_VERDICT = ("verdict", "reasons", "advice", "cautions")


def fit_text(path: Path, as_json: bool, **choice: Any) -> str:
    """Fit a scaling law to a table or a summary, and return what `lehr fit` prints."""
    table = read_points(path, **choice)
    fit = table.fit()
    law = fit.describe()
    optimum = fit.optimal(10 * float(fit.flops.max()))
    if as_json:
        return json.dumps(law | {"size": table.size, "notes": table.notes}, indent=1, allow_nan=False)
    lines = [*table.notes, *answers.law_lines(law, table.size), "", *answers.number_lines(law), ""]
    lines.append(answers.optimum_line(optimum, not fit.doubts))
    return "\n".join(lines)


def predict_text(
    project: Project, path: Path, runs: Sequence[str], budgets: Sequence[str], as_json: bool, **choice: Any
) -> str:
    """Return what `lehr predict` prints: the loss of each planned run, and the best use of each compute budget.

    A run is a name in params.yaml, or PARAMETERS:TOKENS.
    """
    table = read_points(path, **choice)
    fit = table.fit()
    optima = _optima(table, fit, budgets) if budgets or not runs else []

    planned = _planned(project, table, [run for run in runs if ":" not in run])
    predictions = []
    for run in runs:
        if run in planned:
            size, tokens, notes = planned[run]
            predictions.append({"model": run, **fit.predict(size, tokens), "notes": notes})
        else:
            size, tokens = _size_and_tokens(run)
            predictions.append({**fit.predict(size, tokens), "notes": []})

    if as_json:
        verdict = {key: value for key, value in fit.describe().items() if key in _VERDICT}
        return json.dumps(verdict | {"optima": optima, "predictions": predictions}, indent=1, allow_nan=False)
    trusted = not fit.doubts
    lines = []
    for optimum in optima:
        lines.append(answers.optimum_line(optimum, trusted))
        if "run" in optimum:
            lines.append(answers.nearest_run_line(optimum["run"]))
    lines += [answers.prediction_line(prediction, trusted) for prediction in predictions]
    basis = [*table.notes, *answers.law_lines(fit.describe(), table.size)]
    if trusted or predictions:
        lines.append("Ranges are 95% intervals, and assume that the law's form holds that far.")
    if any("run" in optimum for optimum in optima):
        lines.append("With --add, such a run is written into params.yaml.")
    return "\n".join([*lines, "", *basis])


def add_advised_runs(project: Project, path: Path, budgets: Sequence[str], name: str | None, **choice: Any) -> str:
    """Write the best run for each compute budget into params.yaml, and return what `lehr predict --add` prints."""
    from lehr.commands.sweep import add_models, resized_run

    table = read_points(path, **choice)
    fit = table.fit()
    if fit.doubts:
        raise LehrError("\n".join([*answers.law_lines(fit.describe(), table.size), "Nothing was written."]))
    optima = _optima(table, fit, budgets)
    if name and len(optima) > 1:
        raise LehrError("--name is for one run, and there are several --compute budgets.")
    runs, lines = {}, []
    for optimum in optima:
        if "run" not in optimum:
            cause = "lehr cannot resize plug-in layers" if table.law else "a table does not say how its runs were made"
            raise LehrError(f"--add: {cause}. {answers.optimum_line(optimum, pinned=True)}")
        if optimum["flops"] < fit.flops.min():
            raise LehrError(f"--compute: the law knows nothing below its smallest run, of {fit.flops.min():.2g} FLOPs.")
        run = optimum["run"]
        label = f"l{run['model']['layers']}w{run['model']['width']}-{short(run['tokens']).replace('.', 'p')}"
        runs[name or label] = resized_run(project, run["like"], run["model"], run["tokens"], run["decay"])
        lines += [f"# {line}" for line in answers.next_run_lines(optimum)]
    added = add_models(project, runs, {}, dry_run=False)
    for run_name, (_, _, notes) in _planned(project, table, list(runs)).items():
        lines += [f"# {run_name}: {note}" for note in notes]
    return "\n".join([added, *lines])


def _optima(table: Points, fit: Fit, budgets: Sequence[str]) -> list[dict[str, Any]]:
    """Return the best use of each budget. A project's law that is pinned down also names a `run` that can be built."""
    optima = [fit.optimal(_flops(budget, float(fit.flops.max()))) for budget in budgets or ["10x"]]
    if table.summary is None or table.law is None or fit.doubts:
        return optima
    models = {name: table.summary["models"][name] for name in table.law["models"]}
    adviser = Adviser.of(models, "non_embedding" if table.size.startswith("non") else "all")
    return [optimum | {"run": adviser.run(fit, optimum)} for optimum in optima] if adviser else optima


def _flops(budget: str, largest: float) -> float:
    try:
        flops = float(budget[:-1]) * largest if budget.lower().endswith("x") else float(budget)
    except ValueError:
        flops = math.nan
    if not 1e3 <= flops <= 1e40:
        raise LehrError(
            f"--compute: '{budget}' is not FLOPs such as 1e18, or a multiple of the largest run such as 10x."
        )
    return flops


def _size_and_tokens(run: str) -> tuple[float, float]:
    try:
        size, tokens = map(parse_count, run.split(":"))
    except ValueError:
        size = tokens = 0
    if not (size and tokens):
        raise LehrError(f"'{run}' is not PARAMETERS:TOKENS, such as 124M:2.5B.")
    return size, tokens


def _planned(project: Project, table: Points, names: list[str]) -> dict[str, tuple[float, float, list[str]]]:
    """Return the size and tokens of each named run in params.yaml, with any reasons why the law may not hold for it."""
    if not names:
        return {}
    from lehr.pipeline.plan.build import make_plan
    from lehr.report.lineage import Lineage

    plan = make_plan(project)
    specs = {stage: spec.essence() for stage, spec in plan.specs.items()}
    lineage = Lineage(specs, {name: section for section, name, _ in plan.params.models()})
    from_scratch = [name for name, config in lineage.courses.items() if config.model]
    planned = {}
    for name in names:
        if name not in from_scratch:
            raise LehrError(f"params.yaml has no run or cooldown '{name}' to predict. {nearest(name, from_scratch)}")
        config = lineage.courses[name]
        model_info = plan.models[name]
        if model_info.shape is None or model_info.parameters is None:
            raise LehrError(f"the size of {name} is not known until its tokenizer is pinned. Run `lehr plan` online.")
        size = model_info.parameters
        if table.size.startswith("non"):
            size = model_info.shape.non_embedding_parameters()

        notes = []
        if table.law and table.summary:
            fitted_recipe = (Step("pretraining", table.law["recipe"]),)
            planned_recipe = shared_part(lineage.recipe(name), table.summary["may_vary"])
            differences = ", ".join(factors(fitted_recipe, planned_recipe))
            if differences:
                notes.append(f"It differs from the fitted runs in {differences}, which the law knows nothing of.")
        if not config.curve.cooled:
            notes.append("It does not cool down, so expect a higher loss.")
        planned[name] = (float(size), float(config.curve.steps * config.batch_tokens), notes)
    return planned
