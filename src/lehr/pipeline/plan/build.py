"""Making a project's plan: every stage is added after the stages that it needs."""

from graphlib import CycleError, TopologicalSorter
from typing import Any

from lehr.migrations.projects import upgrade
from lehr.params.load import load_params
from lehr.params.methods import FineTune, method_of
from lehr.params.root import ModelEntry, Params
from lehr.params.synthetic import synthetic_name
from lehr.params.training import Cooldown, Phase, Pretrained, Run
from lehr.pipeline.plan import (
    data_specs,
    export_specs,
    kept_defaults,
    media_specs,
    result_specs,
    synthetic_specs,
    training_specs,
    tuning_specs,
)
from lehr.pipeline.plan.draft import ModelInfo, Plan, problem, require
from lehr.pipeline.plan.plugin_settings import with_plugin_records
from lehr.pipeline.project import Project
from lehr.pipeline.store.contents import StoreContents
from lehr.pipeline.store.sources_lock import Lock


def make_plan(project: Project, overrides: dict[str, Any] | None = None) -> Plan:
    """Read a project's params.yaml, and return its plan."""
    return plan(load_params(project.root / "params.yaml", overrides), Lock(project))


def plan(params: Params, lock: Lock) -> Plan:
    """Give each stage its spec. This checks everything that can be checked before any work."""
    upgrade(lock.project, params, lock)
    draft = Plan(with_plugin_records(params, lock.project), lock, StoreContents(lock.project))
    kept_defaults.add_sources(draft)
    kept_defaults.add_tokenizers(draft)
    _add_models(draft)
    data_specs.add_unused_shards(draft)
    media_specs.add_unused_codecs(draft)
    result_specs.add_evaluations(draft)
    export_specs.add_exports(draft)
    result_specs.add_report(draft)
    draft.warnings += training_specs.repeats_in_plan(draft, counted={})
    return draft


def _add_models(draft: Plan) -> None:
    """Add every model and every entry of `synthetic` after those that it needs, whatever their order in params.yaml."""
    entries = {name: (section, entry) for section, name, entry in draft.params.models()}
    needs: dict[tuple[str, str], list[tuple[str, str]]] = {}  # By section and name.

    def model(key: str, name: str) -> tuple[str, str]:
        require(key, name, "model", entries)
        return entries[name][0], name

    for name, (section, entry) in entries.items():
        needs[section, name] = [model(f"{section}.{name}.{key}", other) for key, other in _inputs(entry).items()]
        if (examples := synthetic_name(getattr(entry, "pairs", None))) in draft.params.synthetic:
            needs[section, name].append(("synthetic", str(examples)))
    settled = {name: synthetic_specs.settled(draft, name) for name in draft.params.synthetic}
    for name in settled:
        teacher = synthetic_specs.teacher_of(settled[name])
        needs["synthetic", name] = [model(f"synthetic.{name}.teacher", teacher)] if teacher else []
    try:
        order = list(TopologicalSorter(needs).static_order())
    except CycleError as error:
        (section, name), *_ = cycle = error.args[1]
        message = f"these models start from each other: {' → '.join(name for _, name in cycle)}."
        raise problem(f"{section}.{name}.{'teacher' if section == 'synthetic' else 'from'}", message) from None
    for section, name in order:
        if section == "synthetic":
            synthetic_specs.add_synthetic(draft, name, settled[name])
        else:
            kept_defaults.add_model(draft, section, name, add_model)


def _inputs(entry: ModelEntry) -> dict[str, str]:
    """Return the names of the models that an entry needs, by the settings that give them."""
    if isinstance(entry, Run | Pretrained):
        return {}
    others = method_of(entry).other_models if isinstance(entry, FineTune) else ()
    return {"from": entry.origin} | {setting: getattr(entry, setting) for setting in others}


def add_model(draft: Plan, name: str, entry: ModelEntry) -> ModelInfo:
    """Add the stages of an entry of any section of models, and return what is known of that model."""
    match entry:
        case Run():
            return training_specs.add_run(draft, name, entry)
        case Cooldown():
            return training_specs.add_cooldown(draft, name, entry)
        case Phase():
            return training_specs.add_phase(draft, name, entry)
        case Pretrained():
            return tuning_specs.add_pretrained(draft, name, entry)
    return tuning_specs.add_fine_tune(draft, name, entry)
