"""The stages that measure models and report on them."""

from lehr.pipeline.plan import data
from lehr.pipeline.plan.draft import Plan
from lehr.pipeline.project import REPORT
from lehr.pipeline.spec import Need, Spec


def add_evaluations(plan: Plan) -> None:
    """A stage for each model, which scores it on every source's validation split and on every entry of `evals`."""
    params = plan.params
    files = {(key := f"evals.{name}.path"): plan.lock.pin(key, each.path) for name, each in params.evals.items()}
    evals = {name: each.chosen() for name, each in params.evals.items()}
    settings = {"sources": list(params.sources), "evals": evals, "prompts": params.report.prompts}
    held_out = {role: need for source in params.sources for role, need in data.validation_needs(plan, source).items()}
    for _, name, entry in params.models():
        needs = {"model": Need(f"models/{name}"), **held_out}
        plan.add(Spec(f"evals/{name}", "evaluate", 1, settings, needs, files, runtime=entry.runtime))


def add_report(plan: Plan) -> None:
    """The last stage, which reads every other one's manifest."""
    needs = {stage: Need(stage, logs=True) for stage in plan.specs}
    models = {name: section for section, name, _ in plan.params.models()}
    plan.add(Spec(REPORT, "report", 1, {"models": models}, needs))
