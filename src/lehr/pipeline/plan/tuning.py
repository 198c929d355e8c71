"""The stages that download, fine-tune and export models."""

from dataclasses import replace

from lehr.params.tuning import Pretrained, Sft
from lehr.pipeline.plan.draft import Outline, Plan, problem
from lehr.pipeline.spec import Need, Spec


def add_pretrained(plan: Plan, name: str, entry: Pretrained) -> Outline:
    """A model from the Hub or a folder."""
    raise problem(f"pretrained.{name}", "downloaded models are not supported.")


def add_sft(plan: Plan, name: str, entry: Sft) -> Outline:
    """A fine-tune."""
    files = {(key := f"sft.{name}.pairs"): plan.lock.pin(key, entry.pairs)}
    needs = {"model": Need(f"models/{entry.origin}")}
    plan.add(Spec(f"models/{name}", "sft", 1, entry.chosen(), needs, files, runtime=entry.runtime))
    return replace(plan.models[entry.origin], course=None)


def add_exports(plan: Plan) -> None:
    """A stage for each export."""
    for name in plan.params.exports:
        raise problem(f"exports.{name}", "exports are not supported.")
