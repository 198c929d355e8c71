"""Work that was begun under other defaults keeps them, so that a change of a default trains nothing again.

A migration notes in sources.lock the values that such a stage had, under the `work_key` of its spec. They stand in for
the settings that the user has not written, for as long as they lead to that same work. An entry that would start
afresh in any case, because it or its data was edited, is new work, and gets today's defaults.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from lehr.disk import digest
from lehr.errors import LehrError
from lehr.pipeline.plan import data_specs
from lehr.pipeline.plan.draft import ModelInfo, Plan
from lehr.pipeline.spec import Spec
from lehr.pipeline.training_path import ANY_WORK, work_key


def add_sources(plan: Plan) -> None:
    """Add the sources' stages. Each one whose files are unchanged has the values that it had."""
    for name, source in plan.params.sources.items():
        stage = f"sources/{name}"
        key = digest(plan.lock.pin(f"sources.{name}.path", source.path)["digest"])
        known = plan.lock.defaults.get(stage, {})
        values = known.get(key, known.get(ANY_WORK))
        if values is not None:
            with suppress(ValueError):  # The entry has a setting that does not go with them.
                plan.params = plan.params.with_fallbacks("sources", name, values)
                _keep(plan, stage, key, values)
    data_specs.add_sources(plan)


def add_tokenizers(plan: Plan) -> None:
    """Add the tokenizers' stages. Each one whose text is unchanged has the values that it had."""
    earlier = {}
    for name, tokenizer in plan.params.tokenizers.items():
        known = plan.lock.defaults.get(f"tokenizers/{name}")
        if known and all(f"sources/{source}" in plan.kept for source in tokenizer.train_on):
            values = next(iter(known.values()))
            with suppress(ValueError):  # It has become another kind of tokenizer.
                plan.params = plan.params.with_fallbacks("tokenizers", name, values)
                earlier[f"tokenizers/{name}"] = values
    data_specs.add_tokenizers(plan)
    for stage, values in earlier.items():
        key = work_key(plan.specs[stage])
        if plan.lock.defaults[stage].keys() & {key, ANY_WORK}:
            _keep(plan, stage, key, values)


def add_model(plan: Plan, section: str, name: str, add: Callable[[Plan, str, Any], ModelInfo]) -> None:
    """Add a model's stages by calling `add`, with the values that it had if they lead to the same work."""
    stage = f"models/{name}"
    for key, values in _known_work(plan, stage):
        trial = replace(plan, specs=dict(plan.specs), warnings=list(plan.warnings), notes=list(plan.notes))
        try:
            trial.params = plan.params.with_fallbacks(section, name, values)
            info = add(trial, name, getattr(trial.params, section)[name])
        except (LehrError, ValueError):  # The entry has been edited into one that needs today's defaults.
            continue
        spec = trial.specs[stage]
        if key in (work_key(spec), ANY_WORK) and _upstream(spec, info) <= plan.kept.keys():
            vars(plan).update(vars(trial))
            plan.models[name] = info
            _keep(plan, stage, work_key(spec), values)
            return
    plan.models[name] = add(plan, name, getattr(plan.params, section)[name])


def _known_work(plan: Plan, stage: str) -> list[tuple[str, dict[str, Any]]]:
    """List the keys and values of a model's stored work, and of models that have left, as it may be one renamed."""
    present = {f"models/{name}" for _, name, _ in plan.params.models()}
    known = sorted(plan.lock.defaults.get(stage, {}).items(), key=lambda work: work[0] == ANY_WORK)
    for other, work in plan.lock.defaults.items():
        if other.startswith("models/") and other not in present:
            known += [(key, values) for key, values in work.items() if key != ANY_WORK]
    return known


def _upstream(spec: Spec, info: ModelInfo) -> set[str]:
    """Return the stages of the sources, the tokenizer and the parent that a model is made from."""
    stages = {f"sources/{source}" for source in spec.settings.get("mixture", ())}
    if "model" in spec.needs:
        stages.add(spec.needs["model"].stage)
    elif spec.kind == "pretrain":
        stages.add(f"tokenizers/{info.tokenizer}")
    return stages


def _keep(plan: Plan, stage: str, key: str, values: dict[str, Any]) -> None:
    known = plan.lock.defaults.setdefault(stage, {})
    known.pop(ANY_WORK, None)
    known[key] = values
    plan.kept[stage] = values
