"""summary.json: all that the tables and the dashboard show. docs/summary.md describes it."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean
from typing import Any, Protocol

import lehr
from lehr.analysis.checks import check, diverged_seeds, older_scoring
from lehr.analysis.compare import cells, comparisons
from lehr.analysis.intervals import pooled
from lehr.analysis.parents import against_parent, loss_flags
from lehr.analysis.ranking import ranking_of, reasons_not_ranked
from lehr.analysis.recipe import Recipe, identity, sources_of
from lehr.analysis.scores import Scores, finite
from lehr.analysis.sweeps import SCALES, sweeps
from lehr.analysis.verdict import HELD_OUT, NOT_RANKED, Subject, units
from lehr.disk import read_json, write_text
from lehr.errors import LehrError
from lehr.migrations.summaries import migrated
from lehr.params.results import Report
from lehr.params.tuning import PREFERENCES
from lehr.report.curves import read_curve
from lehr.report.laws import fit_laws
from lehr.report.lineage import Lineage
from lehr.report.private_text import PrivateText
from lehr.train.overfitting import Upturn

FORMAT = 2
MEAN = "mean of sources"  # No score of the user's can have this name.
# The facts of a model's stage that become keys of its entry. The others go under `facts`.
_COPIED = ("parameters", "non_embedding_parameters", "cooled", "train_seconds", "reason", "own_tokens", "own_flops")
MALFORMED = (LookupError, TypeError, ValueError, AttributeError)
"""What a summary raises that was edited by hand."""
# A string cannot hold a raw line break, so this matches no text of the user's.
_LIST_OF_NUMBERS = re.compile(r"\[\n[-+\d.e,nul\s]+\]")


class Stage(Protocol):
    """A finished stage."""

    @property
    def folder(self) -> Path:
        """Its files."""

    @property
    def manifest(self) -> dict[str, Any]:
        """Its spec, status and facts."""


def summarise(stages: Mapping[str, Stage], sections: Mapping[str, str], report: Report) -> dict[str, Any]:
    """Return the summary of some stages. `sections` gives each model's section of params.yaml."""
    facts = {name: stage.manifest["facts"] for name, stage in stages.items()}
    lineage = Lineage({name: stage.manifest["spec"] for name, stage in stages.items()}, sections)
    private = PrivateText()
    recipes = {name: _recipe(name, lineage, facts, private) for name in sections}
    scores = {
        name: Scores.read(stages[f"evals/{name}"].folder)
        for name in sections
        if stages[f"evals/{name}"].manifest["status"] == "done"
    }
    sources = _facts_under("sources/", facts)
    metric = _metric(report, list(sources), scores)

    models = _trained_models(stages, lineage, recipes)
    for name, model in models.items():
        last_step = recipes[name][-1]
        model |= _results(scores.get(name, Scores()), metric["scores"], model["facts"])
        overlap = {score: figures["overlap"] for score, figures in model["evals"].items() if "overlap" in figures}
        model["data"] = model["data"] | {"overlap": overlap}
        model["scoring"] = stages[f"evals/{name}"].manifest["spec"]["revision"]
        model["percent_optimal"] = _percent_optimal(model, recipes[name], report)
        model["settings"] = last_step.settings
        model["seeds"] = list(last_step.seeds)
    _add_flags(models, recipes, metric["scores"])

    subjects = {name: _subject(name, models[name], recipes[name], scores[name]) for name in scores}
    _set_against_parents(models, subjects)
    groups = cells(list(subjects.values()))
    ranked = ranking_of(groups, metric["scores"])
    # A model that is another one again stands in no group, and shares that one's place.
    reasons = {identity(recipes[name]): reason for name, reason in reasons_not_ranked(ranked["ranking"]).items()}
    for name, model in models.items():
        model["not_ranked"] = reasons.get(identity(recipes[name])) if name in subjects else None

    means = {MEAN: metric["scores"]} if metric["name"] == MEAN else {}
    laws = fit_laws(models, recipes, report, metric["name"], metric["scores"])
    pairs = comparisons(groups, means)
    # A law says all that there is to say about sizes and budgets.
    has_law = bool(laws) and laws[0]["fit"]["verdict"] != "undetermined"
    swept = [pair for pair in pairs if not (has_law and pair["factor"] in SCALES)]
    unranked = {name for place in ranked["ranking"] if place["verdict"] == NOT_RANKED for name in place["models"]}
    diverged = {name: recipes[name] for name, model in models.items() if model["status"] == "diverged"}
    summary = {
        "format": FORMAT,
        "lehr": lehr.__version__,
        "metric": metric,
        **ranked,
        "models": models,
        "laws": laws,
        "replicates": [[subject.name for subject in cell] for cell in groups if len(cell) > 1],
        "comparisons": pairs,
        "sweeps": sweeps(groups, swept, metric["name"], means, unranked, diverged),
        "compute": _compute(models),
        "tokens_per_parameter": report.tokens_per_parameter,
        "may_vary": report.may_vary,
        "references": {name: reference.full() for name, reference in report.references.items()},
        "sources": sources,
        "tokenizers": _tokenizers(facts),
        "exports": _facts_under("exports/", facts),
    }
    return private.set_apart(finite(summary))


def write_summary(path: Path, summary: dict[str, Any]) -> None:
    """Write strict JSON that suits git: each key on a line of its own, and each list of numbers on one line."""
    text = json.dumps({key: value for key, value in summary.items() if key != "private"}, indent=1, allow_nan=False)
    text = _LIST_OF_NUMBERS.sub(lambda numbers: re.sub(r"\s", "", numbers[0]), text)
    write_text(path, text + "\n")


def read_summary(path: str | Path) -> dict[str, Any]:
    """Read a summary.json of any release, given the file or its folder, and return it in today's format."""
    path = Path(path)
    if path.is_dir():
        path /= "summary.json"
    summary = read_json(path, FORMAT)
    models = summary.get("models")
    if not isinstance(models, dict) or not all(isinstance(model, dict) for model in models.values()):
        raise LehrError(f"{path} is not a summary.json: it has no `models`.")
    try:
        return migrated(finite(summary))
    except MALFORMED as error:
        raise LehrError(f"{path} is not a whole summary.json: {error!r}.") from None


def _recipe(name: str, lineage: Lineage, facts: Mapping[str, Any], private: PrivateText) -> Recipe:
    """Return a model's recipe, with the precision that each step ran in and without the user's text."""
    base = lineage.base(name)
    step = lineage.recipe(name)[-1]
    # A machine chooses its precision, so no spec has it. Yet runs that differ in it are no replicates.
    precision = facts[f"models/{name}"].get("runtime", {}).get("precision")
    if precision:
        step = replace(step, settings=step.settings | {"runtime.precision": precision})
    is_local_download = step.kind == "pretrained" and not facts[f"models/{name}"].get("revision")
    earlier_steps = _recipe(base, lineage, facts, private) if base else ()
    return (*earlier_steps, private.masked(step, is_local_download))


def _facts_under(prefix: str, facts: Mapping[str, Any]) -> dict[str, Any]:
    """Return the facts of the stages whose ids start alike, by the rest of the id. An unused stage has none."""
    return {stage.removeprefix(prefix): found for stage, found in facts.items() if stage.startswith(prefix) and found}


def _tokenizers(facts: Mapping[str, Any]) -> dict[str, Any]:
    tokenizers = {}
    for name, own_facts in _facts_under("tokenizers/", facts).items():
        audit = facts.get(f"audits/tokenizers/{name}", {})
        tokenizers[name] = {**own_facts, **audit, "shards": _facts_under(f"shards/{name}/", facts)}
    return tokenizers


def _metric(report: Report, sources: list[str], scores: Mapping[str, Scores]) -> dict[str, Any]:
    """Choose what to rank by: the user's `metric`, or else the sources' scores, or else the first text score."""
    if report.metric:
        return {"name": report.metric, "scores": [report.metric]}
    figures = [each for own in scores.values() for each in own.evals.items() if "bpb" in each[1].figures]
    # A text that every model trained on can rank none of them.
    texts = [name for name, score in figures if score.figures["bpb"] is not None] or [name for name, _ in figures]
    if not texts:
        return {"name": None, "scores": []}
    names = [source for source in sources if source in texts] or texts[:1]
    return {"name": MEAN if len(names) > 1 else names[0], "scores": names}


def _trained_models(stages: Mapping[str, Stage], lineage: Lineage, recipes: Mapping[str, Recipe]) -> dict[str, Any]:
    """Return each model's entry without its scores, in the order of params.yaml."""
    entries: dict[str, Any] = {}
    # A model's totals build on those of its base, whose recipe is shorter.
    for name in sorted(recipes, key=lambda name: len(recipes[name])):
        base = lineage.base(name)
        entries[name] = _trained_model(name, stages, lineage, entries[base] if base else {})
    return {name: entries[name] for name in recipes}


def _trained_model(name: str, stages: Mapping[str, Stage], lineage: Lineage, base: Mapping[str, Any]) -> dict[str, Any]:
    """Return a model's entry without its scores. `base` is its base's entry, and is empty if it has none."""
    stage = stages[f"models/{name}"]
    facts = stage.manifest["facts"]
    kind = lineage.kinds[name]
    parent = lineage.parent(name)
    # A phase's curve goes on from its base's. A fine-tune's is of other text, and starts at zero.
    tokens_before_log = (base.get("tokens") or 0) if name in lineage.courses else 0
    trunk_steps = lineage.courses[parent].curve.steps if parent and kind == "cooldown" else 0
    gate = stages.get(f"gates/models/{name}")
    return {
        "kind": kind,
        "status": stage.manifest["status"],
        "parent": parent,
        "tokenizer": lineage.tokenizer(name),
        **{key: facts.get(key) for key in _COPIED},
        **_totals(name, stages, lineage, base),
        "text_tokens": _text_tokens(name, stages, lineage),
        "curve": read_curve(stage.folder / "train.jsonl", tokens_before_log, trunk_steps),
        "data": gate.manifest["facts"] if gate else {},
        "facts": {key: value for key, value in facts.items() if key not in (*_COPIED, "checkpoints", "message")},
    }


def _totals(name: str, stages: Mapping[str, Stage], lineage: Lineage, base: Mapping[str, Any]) -> dict[str, Any]:
    """Add a model's training to its ancestors'. A cooldown has its trunk's only up to where it branches."""
    totals = dict.fromkeys(("tokens", "flops", "bytes_seen", "branch_tokens"))
    facts = stages[f"models/{name}"].manifest["facts"]
    own_tokens = facts.get("own_tokens")
    if own_tokens is None:  # It was downloaded or skipped.
        return totals
    course = lineage.courses.get(name)
    base_tokens = base.get("tokens") or 0
    trunk_tokens = course.branch * course.batch_tokens if course else 0
    totals["tokens"] = base_tokens + trunk_tokens + own_tokens
    totals["flops"] = (base.get("flops") or 0) + trunk_tokens * facts["flops_per_token"] + facts["own_flops"]
    if lineage.parent(name):
        totals["branch_tokens"] = base_tokens + trunk_tokens

    base_bytes = base.get("bytes_seen") or 0
    knows_base_bytes = base_bytes > 0 or base_tokens == 0
    if course and knows_base_bytes:
        bytes_per_token = _bytes_per_token(course.mixture, lineage.tokenizer(name), stages)
        if bytes_per_token:
            totals["bytes_seen"] = base_bytes + round(bytes_per_token * (trunk_tokens + own_tokens))
    return totals


def _bytes_per_token(mixture: Mapping[str, float], tokenizer: str, stages: Mapping[str, Stage]) -> float | None:
    """Return a mixture's mean bytes per token, or None if one of its sources was not read as text."""
    ratios = []
    for source in mixture:
        shards = stages.get(f"shards/{tokenizer}/{source}")
        facts = shards.manifest["facts"] if shards else {}
        if not facts.get("bytes") or not facts.get("tokens"):
            return None
        ratios.append(facts["bytes"] / facts["tokens"])
    return fmean(ratios, weights=list(mixture.values()))


def _text_tokens(name: str, stages: Mapping[str, Stage], lineage: Lineage) -> int | None:
    """Return how many tokens of its mixture a model can read before a source starts again, if that is known."""
    if name not in lineage.courses:
        return None
    mixture = {source: weight for source, weight in lineage.courses[name].mixture.items() if weight}
    limits = []
    for source, weight in mixture.items():
        shards = stages.get(f"shards/{lineage.tokenizer(name)}/{source}")
        tokens = shards.manifest["facts"].get("tokens") if shards else None
        if tokens:
            limits.append(round(tokens * sum(mixture.values()) / weight))
    return min(limits, default=None)


def _results(scores: Scores, ranked_by: list[str], facts: dict[str, Any]) -> dict[str, Any]:
    """Return a model's scores and samples, with its mean over the scores that it is ranked by."""
    evals = {name: score.figures for name, score in scores.evals.items()}
    values: list[Any] = [evals.get(name, {}).get("bpb") for name in ranked_by]
    errors: list[Any] = [evals.get(name, {}).get("stderr") for name in ranked_by]
    mean = stderr = None
    if values and None not in values:
        mean = fmean(values)
        if None not in errors:  # The sets are independent, so their variances add.
            stderr = math.hypot(*errors) / len(errors)
    # Blocks are enough of a model's items to pair it with a model of another summary.
    items = {name: units(scores.evals[name]) for name in (*ranked_by, PREFERENCES) if name in scores.evals}
    blocks = {name: pooled(found) for name, found in items.items() if found is not None and found.size}
    if "completion_blocks" in facts:
        blocks[HELD_OUT] = facts.pop("completion_blocks")
    return {"bpb": mean, "bpb_stderr": stderr, "evals": evals, "blocks": blocks, "samples": scores.samples}


def _add_flags(models: dict[str, Any], recipes: Mapping[str, Recipe], ranked_by: list[str]) -> None:
    """Give each model the flags of its own scores, and those that follow from the other models."""
    newest_scoring = max((model["scoring"] for model in models.values() if model["evals"]), default=0)
    statuses = defaultdict(list)
    for name, model in models.items():
        statuses[identity(recipes[name])].append(model["status"])
    for name, model in models.items():
        # A model that went back to its best step is finished, though that step's learning rate was high.
        cooled = None if "kept_step" in model["facts"] else model["cooled"]
        # No model is expected to beat token counts on a source that it never read, which may be in another language.
        own_texts = [
            source for source in ranked_by if any(source in sources_of(step.settings) for step in recipes[name])
        ]
        flags = check(model["evals"], cooled, _upturn(model["facts"]), own_texts or ranked_by)
        if model["evals"] and model["scoring"] < newest_scoring:
            flags.append(older_scoring(model["evals"]))
        of_seeds = statuses[identity(recipes[name])]
        if model["status"] == "done" and "diverged" in of_seeds:
            flags.append(diverged_seeds([*model["evals"], HELD_OUT], of_seeds.count("diverged"), len(of_seeds)))
        model["flags"] = [asdict(flag) for flag in flags]


def _set_against_parents(models: dict[str, Any], subjects: Mapping[str, Subject]) -> None:
    for name, model in models.items():
        model["against_parent"] = None
        if name in subjects and model["parent"] in subjects:
            model["against_parent"] = against_parent(subjects[name], subjects[model["parent"]])
            model["flags"] += map(asdict, loss_flags(model))
        model["facts"].pop("replies", None)


def _upturn(facts: Mapping[str, Any]) -> Upturn | None:
    """Return the rise of a model's validation score, unless the model has gone back to its best weights."""
    if "upturn" not in facts or "kept_step" in facts:
        return None
    return Upturn(**facts["upturn"])


def _percent_optimal(model: dict[str, Any], recipe: Recipe, report: Report) -> float | None:
    from_scratch = recipe[0].kind == "pretraining"  # What a downloaded model saw is not known.
    if not from_scratch or not model["tokens"] or not model["parameters"]:
        return None
    return 100 * model["tokens"] / (report.tokens_per_parameter * model["parameters"])


def _subject(name: str, model: dict[str, Any], recipe: Recipe, scores: Scores) -> Subject:
    """Return a model with its whole recipe and all of its items."""
    subject = Subject.of(name, model)
    return replace(subject, recipe=recipe, scores=subject.scores | scores.evals)


def _compute(models: dict[str, Any]) -> dict[str, Any]:
    """Return what was spent, and what the cooldowns would have cost on top of that as runs of their own."""
    saved = 0
    for model in models.values():
        if model["kind"] == "cooldown" and model["own_tokens"]:
            trunk_start = models[model["parent"]]["branch_tokens"] or 0
            shared_tokens = model["branch_tokens"] - trunk_start
            saved += shared_tokens * model["facts"]["flops_per_token"]
    return {
        "flops": sum(model["own_flops"] or 0 for model in models.values()),
        "saved_by_branching": saved,
        "train_seconds": round(sum(model["train_seconds"] or 0 for model in models.values()), 3),
    }
