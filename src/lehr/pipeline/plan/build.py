"""Making a project's plan: every stage is added after the stages that it needs."""

from graphlib import CycleError, TopologicalSorter
from typing import Any

from lehr.migrations.projects import upgrade
from lehr.params.load import load_params
from lehr.params.root import Params
from lehr.params.training import Cooldown, Phase, Run
from lehr.params.tuning import Dpo, FineTune, Pretrained, Sft
from lehr.pipeline.plan import (
    data_specs,
    export_specs,
    kept_defaults,
    media_specs,
    result_specs,
    training_specs,
    tuning_specs,
)
from lehr.pipeline.plan.draft import Plan, problem, require
from lehr.pipeline.plan.plugin_settings import with_plugin_records
from lehr.pipeline.project import Project
from lehr.pipeline.store.sources_lock import Lock


def make_plan(project: Project, overrides: dict[str, Any] | None = None) -> Plan:
    """Read a project's params.yaml, and return its plan."""
    return plan(load_params(project.root / "params.yaml", overrides), Lock(project))


def plan(params: Params, lock: Lock) -> Plan:
    """Give each stage its spec. This checks everything that can be checked before any work."""
    upgrade(lock.project, params, lock)
    draft = Plan(with_plugin_records(params, lock.project), lock)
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
        parents[name] = [entry.origin] if isinstance(entry, Cooldown | Phase | FineTune) else []
        for parent in parents[name]:
            require(f"{section}.{name}.from", parent, "model", entries)
    try:
        order = list(TopologicalSorter(parents).static_order())
    except CycleError as error:
        cycle = error.args[1]
        section, _ = entries[cycle[0]]
        message = f"these models start from each other: {' → '.join(cycle)}."
        raise problem(f"{section}.{cycle[0]}.from", message) from None
    adders: dict[type, Any] = {
        Run: training_specs.add_run,
        Cooldown: training_specs.add_cooldown,
        Phase: training_specs.add_phase,
        Pretrained: tuning_specs.add_pretrained,
        Sft: tuning_specs.add_sft,
        Dpo: tuning_specs.add_dpo,
    }
    for name in order:
        section, entry = entries[name]
        kept_defaults.add_model(draft, section, name, adders[type(entry)])
