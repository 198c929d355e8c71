"""Making a project's plan: every stage is added after the stages that it needs."""

from graphlib import CycleError, TopologicalSorter
from typing import Any

from lehr.migrations.projects import upgrade
from lehr.params.load import load_params
from lehr.params.methods import FineTune, method_of
from lehr.params.root import ModelEntry, Params
from lehr.params.training import Cooldown, Phase, Pretrained, Run
from lehr.pipeline.plan import (
    data_specs,
    export_specs,
    kept_defaults,
    media_specs,
    result_specs,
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
    """Add every model after the one that it starts from, whatever their order in params.yaml."""
    entries = {name: (section, entry) for section, name, entry in draft.params.models()}
    parents: dict[str, list[str]] = {}
    for name, (section, entry) in entries.items():
        for setting, parent in _inputs(entry).items():
            require(f"{section}.{name}.{setting}", parent, "model", entries)
        parents[name] = list(_inputs(entry).values())
    try:
        order = list(TopologicalSorter(parents).static_order())
    except CycleError as error:
        cycle = error.args[1]
        section, _ = entries[cycle[0]]
        message = f"these models start from each other: {' → '.join(cycle)}."
        raise problem(f"{section}.{cycle[0]}.from", message) from None
    for name in order:
        kept_defaults.add_model(draft, entries[name][0], name, add_model)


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
