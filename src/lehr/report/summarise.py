"""Gathers the results of a study's stages into its summary, and has `lehr.analysis` judge them."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import lehr
from lehr.analysis.checks import check, diverged_seeds, older_scoring
from lehr.analysis.comparisons import comparisons, replicates, sweeps
from lehr.analysis.intervals import pooled
from lehr.analysis.laws import add_laws
from lehr.analysis.mixtures import mixture_law
from lehr.analysis.parents import against_parent, forgetting_flags, weigh
from lehr.analysis.recipe import Lineage, Recipe, Step, identity, sources_of
from lehr.analysis.scores import Scores
from lehr.analysis.summary import (
    FORMAT,
    HELD_OUT,
    MEAN,
    WEIGHTED,
    Compute,
    Curve,
    Facts,
    Metric,
    Model,
    Summary,
    own_scores,
)
from lehr.analysis.verdict import Candidate, names_of, rank_by_score, rank_study, units
from lehr.params.methods import METHODS
from lehr.params.results import Report
from lehr.params.training import TrainingConfig
from lehr.report.summary_file import masked, set_text_apart
from lehr.train.log import Upturn

# The facts of a model's stage that become keys of its entry. The others go under `facts`.
_COPIED = ("parameters", "non_embedding_parameters", "cooled", "train_seconds", "reason", "own_tokens", "own_flops")
_TARGET_POINTS = 100
_MIN_POINTS = 8
_ROWS_PER_POINT = 32  # Enough for a smooth line. Parsing all of a million steps would hold the report up.


class Stage(NamedTuple):
    """What the report reads of a stage."""

    folder: Path
    spec: Facts
    status: str
    facts: Facts

    @classmethod
    def of(cls, folder: Path, manifest: Facts) -> "Stage":
        """Return a stage that has a result."""
        return cls(folder, manifest["spec"], manifest["status"], manifest["facts"])


def summarise(stages: Mapping[str, Stage], sections: Mapping[str, str], report: Report) -> Summary:
    """Return the summary of some stages. `sections` gives each model's section of params.yaml."""
    lineage = Lineage({name: stage.spec for name, stage in stages.items()}, sections)
    for name, config in lineage.configs.items():  # The plan could only estimate the steps of so many epochs.
        steps = stages[f"models/{name}"].facts.get("planned_steps") or config.curve.steps
        lineage.configs[name] = config.with_steps(steps)
    evaluations = {name: stages[f"evals/{name}"] for name in sections}
    scores = {name: Scores.read(stage.folder) for name, stage in evaluations.items() if stage.status == "done"}
    sources = _facts_under("sources/", stages)
    metric = _metric(report, list(sources), scores)

    models: dict[str, Model] = {}
    recipes: dict[str, Recipe] = {}
    hidden_settings: dict[str, str] = {}
    for name in sorted(sections, key=lambda name: len(lineage.ancestry(name))):  # Each builds on its base's entry.
        base = lineage.base(name)
        step = _last_step(lineage.last_step(name), stages[f"models/{name}"].facts, hidden_settings)
        recipes[name] = (*recipes[base], step) if base else (step,)
        model = models[name] = _trained_model(name, stages, lineage, step, models[base] if base else None)
        _add_scores(model, scores.get(name, Scores()), metric)
        from_scratch = recipes[name][0].kind == "pretraining"  # What a downloaded model saw is not known.
        if from_scratch and model.tokens and model.parameters:
            model.percent_optimal = 100 * model.tokens / (report.tokens_per_parameter * model.parameters)

    summary = Summary(
        format=FORMAT,
        lehr=lehr.__version__,
        metric=metric,
        models={name: models[name] for name in sections},
        compute=_compute(models),
        tokens_per_parameter=report.tokens_per_parameter,
        may_vary=report.may_vary,
        references={name: reference.full() for name, reference in report.references.items()},
        labels=report.labels,
        columns=report.columns,
        sources=sources,
        tokenizers=_tokenizers(stages),
        synthetic=_facts_under("synthetic/", stages),
        exports=_facts_under("exports/", stages),
    )
    _judge(summary, {name: recipes[name] for name in sections}, scores, report)
    return set_text_apart(summary, hidden_settings)


def _judge(summary: Summary, recipes: Mapping[str, Recipe], scores: Mapping[str, Scores], report: Report) -> None:
    """Add all that follows from the scores. Each step heeds the flags and the verdicts of those before it."""
    _add_flags(summary, recipes)
    candidates = {}
    for name in scores:  # Here each has its whole recipe and all of its items.
        candidate = Candidate.of(name, summary.models[name])
        candidates[name] = replace(candidate, recipe=recipes[name], scores=candidate.scores | scores[name].evals)
    for name, model in summary.models.items():
        if name in candidates and model.parent in candidates:
            model.against_parent = against_parent(candidates[name], candidates[model.parent])
            weigh(model, summary.models[model.parent])
            model.flags += forgetting_flags(model)
        model.facts.pop("replies", None)

    groups = replicates(list(candidates.values()))
    summary.replicates = [names_of(group) for group in groups if len(group) > 1]
    rank_study(summary, groups)
    summary.rankings = rank_by_score(summary, groups)
    # A model that is another one again stands in no group, and shares that one's place.
    reasons = {identity(group[0].recipe): group[0].model.not_ranked for group in groups}
    for candidate in candidates.values():
        candidate.model.not_ranked = reasons[identity(candidate.recipe)]

    add_laws(summary, recipes, report.parameters, report.predicted)
    summary.mixture_law = mixture_law(summary, groups, report.target_tokens)
    compared = comparisons(summary, groups)
    summary.comparisons = [comparison for _, comparison in compared]
    diverged = {name: recipes[name] for name, model in summary.models.items() if model.status == "diverged"}
    summary.sweeps = sweeps(summary, compared, diverged)


def _add_flags(summary: Summary, recipes: Mapping[str, Recipe]) -> None:
    """Give each model the flags of its own scores, and those that follow from the other models."""
    ranked_by = summary.metric.scores
    newest_scoring = max((model.scoring for model in summary.models.values() if model.evals), default=0)
    statuses = defaultdict(list)
    for name, model in summary.models.items():
        statuses[identity(recipes[name])].append(model.status)
    for name, model in summary.models.items():
        # A model that went back to its best step is finished, though that step's learning rate was high.
        went_back = "kept_step" in model.facts
        upturn = Upturn(**model.facts["upturn"]) if "upturn" in model.facts and not went_back else None
        # No model is expected to beat token counts on a source that it never read, which may be in another language.
        read = [source for source in ranked_by if any(source in sources_of(step.settings) for step in recipes[name])]
        model.flags = check(model.evals, None if went_back else model.cooled, upturn, read or ranked_by)
        if model.evals and model.scoring < newest_scoring:
            model.flags.append(older_scoring(model.evals))
        of_seeds = statuses[identity(recipes[name])]
        if model.status == "done" and "diverged" in of_seeds:
            model.flags.append(diverged_seeds([*model.evals, HELD_OUT], of_seeds.count("diverged"), len(of_seeds)))


def _facts_under(prefix: str, stages: Mapping[str, Stage]) -> dict[str, Facts]:
    """Return the facts of the stages whose ids start alike, by the rest of the id. An unused stage has none."""
    found = {name.removeprefix(prefix): stage.facts for name, stage in stages.items() if name.startswith(prefix)}
    return {name: facts for name, facts in found.items() if facts}


def _tokenizers(stages: Mapping[str, Stage]) -> dict[str, Facts]:
    audits = _facts_under("audits/tokenizers/", stages)
    return {
        name: facts | audits.get(name, {}) | {"shards": _facts_under(f"shards/{name}/", stages)}
        for name, facts in _facts_under("tokenizers/", stages).items()
    }


def _metric(report: Report, sources: list[str], scores: Mapping[str, Scores]) -> Metric:
    """Choose what to rank by: the user's `metric`, or else the sources' scores, or else the first text score."""
    if len(weights := report.weights) > 1:
        return Metric(name=WEIGHTED, scores=list(weights), weights=list(weights.values()))
    figures = [each for own in scores.values() for each in own.evals.items() if "bpb" in each[1].figures]
    # A text that every model trained on can rank none of them.
    texts = [name for name, score in figures if score.figures["bpb"] is not None] or [name for name, _ in figures]
    names = list(weights) or [source for source in sources if source in texts] or texts[:1]
    return Metric(name=MEAN if len(names) > 1 else next(iter(names), None), scores=names)


def _last_step(step: Step, facts: Facts, hidden_settings: dict[str, str]) -> Step:
    """Return a model's last step with the precision that it ran in, and without the user's text."""
    # A machine chooses its precision, so no spec has it. Yet runs that differ in it are no replicates.
    precision = facts.get("runtime", {}).get("precision")
    settings = step.settings | ({"runtime.precision": precision} if precision else {})
    is_local_download = step.kind == "pretrained" and not facts.get("revision")
    if step.kind in METHODS or is_local_download:
        settings = masked(settings, hidden_settings)
    return replace(step, settings=settings)


def _trained_model(name: str, stages: Mapping[str, Stage], lineage: Lineage, step: Step, base: Model | None) -> Model:
    """Return a model's entry without its scores."""
    stage, gate, config = stages[f"models/{name}"], stages.get(f"gates/models/{name}"), lineage.configs.get(name)
    model = Model(
        kind=lineage.kinds[name],
        status=stage.status,
        parent=lineage.parent(name),
        tokenizer=lineage.tokenizer(name),
        **{key: stage.facts[key] for key in _COPIED if key in stage.facts},
        settings=step.settings,
        seeds=list(step.seeds),
        data=gate.facts if gate else {},
        facts={key: value for key, value in stage.facts.items() if key not in (*_COPIED, "checkpoints", "message")},
        scoring=stages[f"evals/{name}"].spec["revision"],
    )
    base_tokens, base_flops, base_bytes = (getattr(base, key, None) or 0 for key in ("tokens", "flops", "bytes_seen"))
    trunk_steps = lineage.configs[model.parent].curve.steps if model.parent and model.kind == "cooldown" else 0
    # A phase's curve goes on from its base's. A fine-tune's is of other text, and starts at zero.
    model.curve = read_curve(stage.folder / "train.jsonl", base_tokens if config else 0, trunk_steps)
    bytes_per_token = None
    if config:
        model.text_tokens, bytes_per_token = _text_of(config, _facts_under(f"shards/{model.tokenizer}/", stages))
    if model.own_tokens is None:  # It was downloaded or skipped.
        return model

    trunk_tokens = config.branch * config.batch_tokens if config else 0  # A cooldown's trunk, up to where it branches.
    model.tokens = base_tokens + trunk_tokens + model.own_tokens
    model.flops = base_flops + trunk_tokens * model.facts["flops_per_token"] + (model.own_flops or 0)
    if model.parent:
        model.branch_tokens = base_tokens + trunk_tokens
    if bytes_per_token and (base_bytes or not base_tokens):
        model.bytes_seen = base_bytes + round(bytes_per_token * (trunk_tokens + model.own_tokens))
    return model


def _text_of(config: TrainingConfig, shards: Mapping[str, Facts]) -> tuple[int | None, float | None]:
    """Return the tokens that a mixture has before a source starts again and, if all is text, its bytes per token."""
    weights = config.mixture
    counted = {source: shards[source] for source in weights if shards.get(source, {}).get("tokens")}
    total = sum(weights.values())
    limits = [round(each["tokens"] * total / weights[source]) for source, each in counted.items() if weights[source]]
    ratios = [each["bytes"] / each["tokens"] for each in counted.values() if each.get("bytes")]
    bytes_per_token = fmean(ratios, weights=list(weights.values())) if len(ratios) == len(weights) else None
    return min(limits, default=None), bytes_per_token


def _add_scores(model: Model, scores: Scores, metric: Metric) -> None:
    """Give a model its scores and samples, and its mean over the scores that it is ranked by."""
    model.evals, model.samples = {name: score.figures for name, score in scores.evals.items()}, scores.samples
    model.data["overlap"] = {name: figures["overlap"] for name, figures in model.evals.items() if "overlap" in figures}
    values: list[Any] = [model.evals.get(name, {}).get("bpb") for name in metric.scores]
    errors: list[Any] = [model.evals.get(name, {}).get("stderr") for name in metric.scores]
    if values and None not in values:
        weights = list(metric.parts().values())
        model.bpb = fmean(values, weights)
        if None not in errors:  # The sets are independent, so their variances add.
            model.bpb_stderr = math.hypot(*(error * weight for error, weight in zip(errors, weights, strict=True)))
    for name in (*metric.scores, *own_scores()):
        score = scores.evals.get(name)
        if score and score.items is not None and (sums := units(score)).size:
            model.blocks[name] = pooled(sums)
    if "completion_blocks" in model.facts:
        model.blocks[HELD_OUT] = model.facts.pop("completion_blocks")


def _compute(models: Mapping[str, Model]) -> Compute:
    saved = 0
    for model in models.values():
        if model.kind == "cooldown" and model.own_tokens and model.parent:
            shared_tokens = (model.branch_tokens or 0) - (models[model.parent].branch_tokens or 0)
            saved += shared_tokens * model.facts["flops_per_token"]
    seconds = round(sum(model.train_seconds or 0 for model in models.values()), 3)
    flops = sum(model.own_flops or 0 for model in models.values())
    return Compute(flops=flops, saved_by_branching=saved, train_seconds=seconds)


def read_curve(log: Path, offset: int = 0, span: int = 0) -> Curve | None:
    """Return the mean loss and the learning rate by tokens, and the validation scores that were taken on the way.

    `offset` is the tokens before the log's own count starts. A cooldown passes its trunk's steps as `span`, so that
    both are smoothed alike. A log that is missing or empty gives None.
    """
    if not log.exists():
        return None
    with log.open("rb") as lines:
        steps = sum(1 for _ in lines)
    if not steps:
        return None
    steps_per_point = math.ceil(max(steps, span) / _TARGET_POINTS)
    steps_per_point = max(1, min(steps_per_point, steps // _MIN_POINTS))
    stride = max(1, steps_per_point // _ROWS_PER_POINT)

    curve = Curve()
    losses = []
    with log.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            # Points are counted from the end, so that the last one is a whole one.
            ends_point = (steps - number) % steps_per_point == 0
            if not (ends_point or number % stride == 0 or b'"evals"' in line):
                continue
            row = json.loads(line)
            tokens = row["tokens"] + offset
            if row["loss"] is not None:
                losses.append(row["loss"])
            for name, score in row.get("evals", {}).items():
                rounded = None if score is None else round(score, 4)
                curve.validation.setdefault(name, []).append([tokens, rounded])
            if ends_point:
                curve.tokens.append(tokens)
                curve.loss.append(round(fmean(losses), 4) if losses else None)
                curve.lr.append(float(f"{row['lr']:.4g}"))
                losses = []
    return curve
