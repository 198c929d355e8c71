"""The stages that measure models and report on them."""

from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from lehr.analysis.summary import own_scores
from lehr.data.io.files import is_remote, list_files
from lehr.data.io.text_stream import BadRow
from lehr.errors import LehrError, about, nearest
from lehr.evaluate.harness_files import OwnTasks, built_in_names, harness_version
from lehr.params.base import Settings
from lehr.params.data import OVERLAP_WORDS
from lehr.params.methods import METHODS
from lehr.params.results import Eval
from lehr.params.root import Params
from lehr.params.runtime import Runtime
from lehr.params.synthetic import synthetic_name
from lehr.params.training import Phase, Run
from lehr.pipeline.plan import data_specs, media_specs, synthetic_specs, workloads
from lehr.pipeline.plan.draft import Plan, problem, require
from lehr.pipeline.project import REPORT
from lehr.pipeline.spec import Need, Spec
from lehr.url_secrets import masked_url

_DOWNLOADED_CONTEXT = 2048  # Many claim 128,000 tokens, which a small machine cannot score in.
_READ_IN_FULL = 5_000_000  # Bytes. The plan checks only the start of an evaluation's files if they are larger.
# The evaluations read these settings of the `report` block, and the report reads the others.
_FOR_SCORING = {"validation_bytes", "context", "prompts", "sample_tokens"}
_MODEL_COLUMNS = ("metric", "parameters", "tokens", "flops", "seeds")

Pins = dict[str, dict[str, Any]]


def add_evaluations(plan: Plan) -> None:
    """Add a stage for each model, which scores it on every source's validation set and on the entries of `evals`."""
    pins = {name: _pin_eval(plan, name, entry) for name, entry in plan.params.evals.items()}
    for _, name, entry in plan.params.models():
        info = plan.models[name]
        _add_evaluation(plan, name, entry.runtime.for_model(info.parameters, info.training_tokens), pins)


def _pin_eval(plan: Plan, name: str, entry: Eval) -> Pins:
    """Check an entry of `evals`, and return the pins of its files."""
    if name in plan.params.sources:
        raise problem(f"evals.{name}", f"the source {name} is scored under this name. Choose another.")
    for model in entry.models or ():
        require(f"evals.{name}.models", model, "model", plan.models)
    if entry.task == "lm_eval":
        return _pin_harness(plan, name, entry)
    if synthetic_name(entry.path) is not None:  # They are a need, and no outside files.
        if entry.task != "generate" or entry.labels:
            raise problem(f"evals.{name}.task", f"must be `generate` for {entry.path}, and without `labels`.")
        return {}
    paths = {f"evals.{name}.{key}": path for key, path in entry.paths().items()}
    pins = {key: plan.lock.pin(key, path) for key, path in paths.items()}
    all_here = not any(is_remote(path) or key in plan.lock.absent for key, path in paths.items())
    if all_here:
        _check_files(plan, name, entry, sum(pin["bytes"] for pin in pins.values()))
    return pins


def _pin_harness(plan: Plan, name: str, entry: Eval) -> Pins:
    """Return what decides the scores beside the settings: the harness's version, and the user's own task files."""
    key = f"evals.{name}"
    with about(f"params.yaml: {key}.task"):
        version = harness_version()
    pins: Pins = {f"{key}.task": {"lm_eval": version, "bytes": 0}}
    own_names: set[str] = set()
    if entry.include_path is not None:
        where = f"{key}.include_path"
        pins[where] = plan.lock.pin(where, entry.include_path)
        if where in plan.lock.absent:
            raise problem(where, plan.lock.absent[where])
        with about(f"params.yaml: {where}"):
            own = OwnTasks(plan.lock.project.home / Path(entry.include_path).expanduser())
        own_names = set(own.by_name)
        for task, paths in own.data_files(entry.tasks, plan.lock.project.home).items():
            for path in paths:
                place = f"{where}, task {task}, {masked_url(path)}"
                pins[place] = plan.lock.pin(place, path)

    known_names = cache(built_in_names)

    def look_up(task: str) -> dict[str, bool]:
        if task not in known_names():
            raise LehrError(f"the harness has no task '{task}'. {nearest(task, [*own_names, *known_names()])}")
        return {"exists": True}

    for task in entry.tasks:
        if task not in own_names:  # The answer goes into sources.lock, so that only the first plan waits for it.
            plan.lock.remote(f"{key}.tasks", f"lm_eval {version}: {task}", partial(look_up, task))
    return pins


def _add_evaluation(plan: Plan, model: str, runtime: Runtime, pins_by_eval: dict[str, Pins]) -> None:
    params, info = plan.params, plan.models[model]
    text_sources = [name for name in params.sources if not media_specs.is_media(plan, name)]
    # A model is scored on the media that it has adapters for.
    media_sources = [name for name, source in params.sources.items() if getattr(info.modalities, source.kind, None)]
    evals = {name: entry for name, entry in params.evals.items() if entry.models is None or model in entry.models}
    default_context = info.max_context if info.shape else min(info.max_context, _DOWNLOADED_CONTEXT)
    context = min(info.max_context, params.report.context or default_context)

    # `models` is left out, so that adding another model to an entry does not score this one again.
    eval_settings = {name: _without(entry.full(), {"models"}) for name, entry in evals.items()}
    settings: dict[str, Any] = {"sources": text_sources, "evals": eval_settings}
    for key in sorted(_FOR_SCORING):
        settings[key] = getattr(params.report, key)
    settings["context"] = context
    asks_questions = any(entry.task not in ("text", "parallel") for entry in evals.values())
    if asks_questions and context < info.max_context and not params.report.context:
        settings["prompt_context"] = info.max_context  # It costs nothing unless a prompt is that long.
    if _is_used_in_four_bits_alone(plan, model):
        settings["quantize"] = "nf4"
        info = replace(info, four_bit=True)
        plan.notes.append(f"{model} is scored in 4 bits, as all that is tuned from it holds it so")

    needs = {"model": Need(f"models/{model}")}
    for source in text_sources:
        needs |= data_specs.validation_needs(plan, source)
    settings["trained_on"], lineage_needs = _lineage(plan, model)
    needs |= lineage_needs
    for source in media_sources:
        needs[f"clips:{source}"] = Need(f"sources/{source}")
    files: Pins = {}
    for name, entry in evals.items():
        files |= pins_by_eval[name]
        if synthetic_name(entry.path) is not None:
            needs |= synthetic_specs.need_of(plan, f"evals.{name}.path", str(entry.path), for_scoring=True)

    workload = workloads.of(info, "score", length=context)
    lineage = settings["trained_on"]
    search = data_specs.work_on(
        plan, (name for name in lineage["sources"] if f"sources/{name}" not in lineage["unchecked"])
    )
    spec = Spec.new(
        f"evals/{model}", "evaluate", settings, needs, files, runtime=runtime, estimate=search, workload=workload
    )
    workloads.add_evaluation(plan, spec, len(media_sources))


def _is_used_in_four_bits_alone(plan: Plan, model: str) -> bool:
    """Whether every stage that trains or teaches with a model of floats rounds it to 4 bits, as it may not fit else."""
    info, stage = plan.models[model], f"models/{model}"
    rounded = [
        spec.settings.get("quantize") or spec.settings.get(f"quantize_{role}")
        for spec in plan.specs.values()
        for role, need in spec.needs.items()
        if need.stage == stage and spec.kind in ("pretrain", "synthetic", *METHODS)
    ]
    is_of_floats = info.shape is None and not info.four_bit
    is_download = plan.specs[stage].kind == "pretrained"  # What was trained here in floats does fit in them.
    return is_download and is_of_floats and bool(rounded) and all(rounded)


def _lineage(plan: Plan, model: str) -> tuple[dict[str, Any], dict[str, Need]]:
    """Return what a model and its ancestors are trained on, and the needs by which its evaluation can search that."""
    gates_by_source: dict[str, list[str]] = {}
    fine_tunes = []
    unchecked = []
    retold = set()
    needs = {}
    spec: Spec | None = plan.specs[f"models/{model}"]
    while spec is not None:
        if spec.kind == "pretrained":  # Nothing tells what a downloaded model has seen.
            unchecked.append(spec.id)
        if spec.kind in METHODS:
            fine_tunes.append(spec.name)
            needs[f"tuned:{spec.name}"] = Need(spec.id)
            for role, need in spec.needs.items():
                if role.startswith("synthetic:"):
                    needs[role] = need
                    retold.add(plan.specs[need.stage].settings["source"])
        if "gate" in spec.needs:
            gate = plan.specs[spec.needs["gate"].stage]
            needs[f"gate:{gate.name}"] = Need(gate.id)
            for role, need in gate.needs.items():
                if role.startswith(("shards:", "text:")):
                    needs[role] = need
                if role.startswith("shards:"):
                    gates_by_source.setdefault(role.removeprefix("shards:"), []).append(gate.name)
        spec = plan.specs[spec.needs["model"].stage] if "model" in spec.needs else None

    sources = {name: plan.params.sources[name] for name in gates_by_source}
    unchecked += [f"sources/{name}" for name, source in sources.items() if source.overlap == "ignore"]
    words = min((source.overlap_words for source in sources.values()), default=OVERLAP_WORDS)
    lineage = {"sources": gates_by_source, "fine_tunes": fine_tunes, "unchecked": unchecked, "words": words}
    return lineage | ({"retold": sorted(retold)} if retold else {}), needs


def add_report(plan: Plan) -> None:
    """Add the last stage, which reads every other stage's manifest."""
    params, report = plan.params, plan.params.report
    languages = [f"{name}.{language}" for name, entry in params.evals.items() for language in entry.languages]
    texts = [*params.sources, *(name for name, entry in params.evals.items() if entry.task == "text"), *languages]
    for score in report.weights:
        require("report.metric", score, "text score", texts)
    if report.columns:
        known = [*_MODEL_COLUMNS, *texts, *params.evals, *own_scores(), *_settings_of(params)]
        for column in report.columns:
            entry = params.evals.get(column.partition(".")[0])
            if not (entry and entry.task == "lm_eval"):  # Only the harness knows the tasks of a group.
                require("report.columns", column, "score or setting", known)
    for key in report.may_vary:
        require("report.may_vary", key, "setting", _recipe_keys(params.defaults))
    needs = {stage: Need(stage, logs=True) for stage in plan.specs}
    # Lists keep the order of params.yaml, which a fingerprint's sorted keys would not notice.
    models = [[name, section] for section, name, _ in params.models()]
    settings = {"models": models, "report": _without(report.full(), _FOR_SCORING)}
    plan.add(Spec.new(REPORT, "report", settings, needs))


def _check_files(plan: Plan, name: str, entry: Eval, size: int) -> None:
    """Read an evaluation's local files now, since a wrong field would otherwise show only after training.

    If they are large, only the first item is read.
    """
    from lehr.evaluate.items import EvalSet

    items = EvalSet(name, entry, lambda key: list_files(entry.paths()[key], plan.lock.project.home))
    try:
        items.check(only_start=size > _READ_IN_FULL)
    except BadRow as error:
        raise problem(f"evals.{name}", str(error)) from None


def _recipe_keys(run: Run) -> list[str]:
    """Return the keys that `report.may_vary` can name: the settings that a recipe holds, and their blocks."""
    blocks = {"model": run.model, "optimizer": run.optimizer, "schedule": run.schedule}
    inner = [f"{name}.{key}" for name, block in blocks.items() for key in type(block).model_fields]
    return [*inner, *blocks, "batch_tokens", "shuffle_shards", "keep_optimizer"]


def _settings_of(params: Params) -> list[str]:
    """Return the keys of the settings that a model can have."""
    classes: list[type[Settings]] = [Run, Phase, *(method.settings for method in METHODS.values())]
    return [*_recipe_keys(params.defaults), *(key for each in classes for key in each.model_fields)]


def _without(values: dict[str, Any], keys: set[str]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}
