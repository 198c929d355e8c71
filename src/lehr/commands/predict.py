"""`lehr fit` and `lehr predict`: questions put to a scaling law, or to a law of mixtures."""

import json
import math
from collections.abc import Sequence
from typing import Any

from lehr.analysis.laws import Member, ShapeFamily, add_nearest_runs, shared_part, sizes_of
from lehr.analysis.mixture_fit import LARGER
from lehr.analysis.recipe import Step, decay_share, factors, training_step
from lehr.analysis.scaling_fit import Fit
from lehr.analysis.summary import MixtureLaw, Optimum, Summary
from lehr.commands.params_edit import flow
from lehr.commands.sweep import add_models, resized_run
from lehr.console import short
from lehr.errors import LehrError, nearest
from lehr.params.base import parse_count
from lehr.pipeline.plan.build import make_plan
from lehr.pipeline.project import Project
from lehr.report import scaling
from lehr.report.mixtures import mixture_answer
from lehr.report.points import Points


class Predictor:
    """The law through the runs of a table or a summary. Each method returns what a command prints."""

    def __init__(self, table: Points) -> None:
        self.table = table
        self.fit = Fit(table.points, table.law.text_tokens if table.law else None)
        self.law = self.fit.describe()
        self.is_pinned = self.law.verdict == "pinned"
        self.largest = scaling.largest_run(table.summary, table.law) if table.summary and table.law else ""
        self.basis = [*table.notes, *scaling.law_lines(self.law, table.size)]

    def describe(self, as_json: bool) -> str:
        """State the law, with its intervals."""
        if as_json:
            return _json(self.law.model_dump() | {"size": self.table.size, "notes": self.table.notes})
        advice = scaling.advice_lines(self.fit.optimal(10 * self.fit.largest_flops), self.is_pinned, self.largest)
        return "\n".join([*self.basis, "", *scaling.number_lines(self.law), "", *advice])

    def predict(self, project: Project, runs: Sequence[str], budgets: Sequence[str], as_json: bool) -> str:
        """Give the best use of each compute budget, and the loss of each run in params.yaml or PARAMETERS:TOKENS."""
        optima = self._optima(budgets) if budgets or not runs else []
        lines = [line for optimum in optima for line in scaling.advice_lines(optimum, self.is_pinned, self.largest)]
        planned = self._planned(project, [run for run in runs if ":" not in run])
        predictions = []
        for run in runs:
            size, tokens, notes = planned.get(run) or (*_size_and_tokens(run), [])
            prediction = self.fit.predict(size, tokens)
            predictions.append(({"model": run} if run in planned else {}) | prediction.model_dump() | {"notes": notes})
            line = " ".join([scaling.prediction_line(prediction, self.is_pinned), *notes])
            lines.append(f"{run}, {line}" if run in planned else line)

        if as_json:
            verdict = self.law.model_dump(include={"verdict", "reasons", "advice", "cautions"})
            return _json(verdict | {"optima": [each.model_dump() for each in optima], "predictions": predictions})
        if self.is_pinned or predictions:
            lines.append("Ranges are 95% intervals, and assume that the law's form holds that far.")
        if any(optimum.run for optimum in optima):
            lines.append("With --add, such a run is written into params.yaml.")
        return "\n".join([*lines, "", *self.basis])

    def add_runs(self, project: Project, budgets: Sequence[str], name: str | None) -> str:
        """Write the best run for each compute budget into params.yaml."""
        if not self.is_pinned:
            raise LehrError("\n".join([*self.basis, "Nothing was written."]))
        if self.table.law is None:
            raise LehrError("--add: a table does not say how its runs were made. Leave it out to get the best size.")
        if name and len(budgets) > 1:
            raise LehrError("--name is for one run, and there are several --compute budgets.")
        runs, lines, least = {}, [], self.fit.ladder.flops.min()
        for optimum in self._optima(budgets):
            run = optimum.run
            if run is None:
                raise LehrError("--add: lehr cannot resize plug-in layers. Leave it out to get the best size.")
            if optimum.flops < least:
                raise LehrError(f"--compute: the law knows nothing below its smallest run, of {least:.2g} FLOPs.")
            label = f"l{run.model['layers']}w{run.model['width']}-{short(run.tokens).replace('.', 'p')}"
            runs[name or label] = resized_run(project, run.like, {"model": run.model, "tokens": run.tokens}, run.decay)
            lines += [f"# {line}" for line in scaling.advice_lines(optimum, largest=self.largest)]
        added = add_models(project, runs, {}, dry_run=False, are_predicted=True)
        for run_name, (_, _, notes) in self._planned(project, list(runs)).items():
            lines += [f"# {run_name}: {note}" for note in notes]
        return "\n".join([added, *lines])

    def _optima(self, budgets: Sequence[str]) -> list[Optimum]:
        """Return the best use of each budget. A project's law that is pinned down also names a run to build."""
        optima = [self.fit.optimal(_flops(budget, self.fit.largest_flops)) for budget in budgets or ["10x"]]
        law, summary = self.table.law, self.table.summary
        if law and summary and self.is_pinned:
            add_nearest_runs(optima, self.fit, law, summary.models)
        return optima

    def _planned(self, project: Project, names: list[str]) -> dict[str, tuple[float, float, list[str]]]:
        """Return the size and tokens of each named run in params.yaml, with any reasons why the law may not hold."""
        if not names:
            return {}
        plan, law, summary = make_plan(project), self.table.law, self.table.summary
        configs = {name: info.training for name, info in plan.models.items() if info.training and info.training.model}
        planned = {}
        for name in names:
            if name not in configs:
                raise LehrError(f"params.yaml has no run or cooldown '{name}' to predict. {nearest(name, configs)}")
            config, profile = configs[name], plan.models[name].profile
            if profile is None:
                raise LehrError(f"the size of {name} is unknown until its tokenizer is pinned. Run `lehr plan` online.")
            size = profile.non_embedding_parameters if self.table.size.startswith("non") else profile.parameters
            notes = []
            if law and summary:
                recipe = shared_part(training_step(config, plan.models[name].tokenizer), summary.may_vary)
                if differences := ", ".join(factors((Step("pretraining", law.recipe),), recipe)):
                    notes.append(f"It differs from the fitted runs in {differences}, which the law knows nothing of.")
            if not config.curve.cooled:
                notes.append("It does not cool down, so expect a higher loss.")
            planned[name] = (float(size), float(config.total_tokens), notes)
        return planned


def mixture_advice(summary: Summary, law: MixtureLaw, as_json: bool) -> str:
    """Say which mixture a law advises, and how far to trust it."""
    if as_json:
        return _json({"mixture_law": law.model_dump(exclude={"rankings"})})
    answer = mixture_answer(summary, law)
    return "\n".join([f"{answer.headline}.", *answer.lines, f"In params.yaml: mixture: {flow(law.best.mixture)}"])


def add_mixture_runs(
    project: Project, summary: Summary, law: MixtureLaw, budgets: Sequence[str], name: str | None
) -> str:
    """Write the advised mixture and the equal one into params.yaml, as larger runs than those of the law."""
    like = law.points[0].models[0]
    model = summary.models[like]
    member = Member.of(model)
    if model.kind not in ("run", "cooldown") or summary.models[model.parent or like].kind != "run" or member is None:
        advice = f"Copy {like}, with `mixture: {flow(law.best.mixture)}`."
        raise LehrError(f"--add: lehr cannot resize a phase, or plug-in layers. {advice}")
    if len(budgets) > 1:
        raise LehrError("--compute: a mixture is checked at one budget at a time.")
    flops = model.flops or 1
    times = math.sqrt(_flops(budgets[0], flops) / flops) if budgets else LARGER
    if times <= 1:
        raise LehrError(f"--compute: the check must be larger than the small runs, of {flops:.2g} FLOPs each.")
    shape = ShapeFamily({like: member}).shape_for(times * (model.parameters or 0))
    tokens = int(float(f"{times * law.tokens:.3g}"))
    best = law.best
    if max(best.epochs.values()) * tokens / best.tokens > 1.05 * best.most_epochs:
        raise LehrError(
            f"--compute: the advice is for {short(best.tokens)} tokens, and would repeat its text too often in "
            f"{short(tokens)}. Set `report.target_tokens: {tokens}`, and run the pipeline again."
        )
    label = f"l{shape.layers}w{shape.width}-{short(tokens).replace('.', 'p')}"
    mixtures = {
        name or f"advised-{label}": best.mixture,
        f"{name}-equal" if name else f"equal-{label}": dict.fromkeys(law.sources, 1),
    }
    sizes = {"model": sizes_of(shape), "tokens": tokens}
    decay = decay_share(model.settings)
    runs = {
        run: resized_run(project, model.parent or like, sizes | {"mixture": mixture}, decay and round(decay, 2))
        for run, mixture in mixtures.items()
    }
    added = add_models(project, runs, {}, dry_run=False)
    return f"{added}\n# Run the pipeline again, and the report says whether the advice held."


def _json(values: dict[str, Any]) -> str:
    return json.dumps(values, indent=1, allow_nan=False)


def _flops(budget: str, largest: float) -> float:
    try:
        flops = float(budget[:-1]) * largest if budget.lower().endswith("x") else float(budget)
    except ValueError:
        flops = math.nan
    if not 1e3 <= flops <= 1e40:
        raise LehrError(f"--compute: '{budget}' is not FLOPs, as in 1e18, or times the largest run, as in 10x.")
    return flops


def _size_and_tokens(run: str) -> tuple[float, float]:
    try:
        size, tokens = map(parse_count, run.split(":"))
    except ValueError:
        size = tokens = 0
    if not (size and tokens):
        raise LehrError(f"'{run}' is not PARAMETERS:TOKENS, such as 124M:2.5B.")
    return size, tokens
