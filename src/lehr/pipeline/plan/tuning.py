"""The stages that download, fine-tune and export models."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lehr.data.model_files import describe_folder, describe_hub
from lehr.errors import LehrError, missing_extra
from lehr.params.model import Shape
from lehr.params.tuning import Pretrained, Sft
from lehr.pipeline.plan.draft import Outline, Plan, problem
from lehr.pipeline.spec import Need, Spec

_UNPINNED_CONTEXT = 1 << 20  # While the Hub cannot be reached, no check may fail on a guess.


def add_pretrained(plan: Plan, name: str, entry: Pretrained) -> Outline:
    """A model from the Hub or a folder."""
    key, origin, lock = f"pretrained.{name}.from", entry.origin, plan.lock
    folder = lock.project.root / Path(origin).expanduser()
    if folder.exists() or origin.startswith((".", "/", "~")) or "digest" in lock.old.get(origin, {}):
        pin = _pin_folder(plan, key, entry, folder)
    else:
        origin, _, revision = origin.partition("@")
        revision = entry.revision or revision or "main"
        pin = lock.remote(key, f"hf://models/{origin}@{revision}", lambda: describe_hub(origin, revision)) or {}
    shape = Shape.model_validate(pin["shape"]) if "shape" in pin else None
    if shape is None and find_spec("transformers") is None:
        raise problem(key, str(missing_extra("hf", "A model from the Hub or from transformers")))
    parameters = shape.parameters(pin["vocab_size"]) if shape else pin.get("parameters")
    estimate = {"parameters": parameters} if parameters else {}
    plan.add(Spec(f"models/{name}", "pretrained", 1, {"from": origin}, files={key: pin}, estimate=estimate))
    plan.vocab_sizes[f"{name}.model"] = pin.get("vocab_size")
    context = shape.context if shape else pin.get("context", _UNPINNED_CONTEXT)
    return Outline(f"{name}.model", context, shape, parameters, parameters and 6 * parameters)


def _pin_folder(plan: Plan, key: str, entry: Pretrained, folder: Path) -> dict[str, Any]:
    if entry.revision:
        raise problem(key, f"{entry.origin} is a folder, and only a Hub model has a revision.")
    if folder.is_file():
        raise problem(key, f"{entry.origin} is a file. Name the folder that holds config.json and the weights.")
    pin = plan.lock.pin(key, entry.origin)
    if folder.exists():  # The lock keeps the description too, for a checkout without the folder.
        try:
            pin.update(describe_folder(folder))
        except LehrError as error:
            raise problem(key, str(error)) from None
    return pin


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
