"""The stages that export models."""

from collections.abc import Callable
from typing import Any

from lehr.analysis.recipe import Lineage
from lehr.errors import about
from lehr.export.gguf_support import check_support
from lehr.params.export import Export
from lehr.params.methods import FineTune
from lehr.params.optimizer import snap
from lehr.params.training import Pretrained
from lehr.pipeline.plan import data_specs, media_specs, workloads
from lehr.pipeline.plan.draft import Plan, problem, require
from lehr.pipeline.plan.tuning_specs import about_download
from lehr.pipeline.spec import Need, Spec


def add_exports(plan: Plan) -> None:
    """Add a stage for each export."""
    if not plan.params.exports:
        return
    specs = {stage: spec.essence() for stage, spec in plan.specs.items()}
    lineage = Lineage(specs, {name: section for section, name, _ in plan.params.models()})
    for name, entry in plan.params.exports.items():
        key = f"exports.{name}"
        require(f"{key}.from", entry.origin, "model", plan.models)
        training = plan.params.fine_tunes().get(entry.origin) or plan.models[entry.origin].training
        lora = training is not None and training.lora is not None
        _check_formats(plan, f"{key}.formats", entry, lora)
        # The card quotes the model's facts, and a snapshot's folder is known only from those.
        needs = {"model": Need(f"models/{entry.origin}", logs=True), "scores": Need(f"evals/{entry.origin}")}
        # A LoRA checkpoint holds only the adapters, so it needs the model that was tuned as well.
        if lora and (entry.at is not None or "adapter" in entry.formats):
            trained_from = plan.specs[f"models/{entry.origin}"].needs  # A cooldown's `model` has adapters itself.
            needs["base"] = Need(trained_from.get("base", trained_from["model"]).stage)
        evals, files = {}, {}
        if entry.quantize:  # Its cost is measured on held-out text, and on the questions that the model has to answer.
            scoring = plan.specs[f"evals/{entry.origin}"]
            evals = {name: each for name, each in scoring.settings["evals"].items() if each["task"] == "generate"}
            files = {where: pin for where, pin in scoring.files.items() if where.split(".")[1] in evals}
            needs |= {role: need for role, need in scoring.needs.items() if role.startswith("synthetic:")}
            for source in plan.params.sources:
                if not media_specs.is_media(plan, source):
                    needs |= data_specs.validation_needs(plan, source)
        settings = {
            "export": entry.full(),
            "evals": evals,
            "step": _step(plan, f"{key}.at", entry),
            "lineage": [_link(plan, lineage, model) for model in lineage.ancestry(entry.origin)],
        }
        workload = workloads.of(plan.models[entry.origin], "export", exported_bytes=4 if entry.dtype == "fp32" else 2)
        plan.add(Spec.new(f"exports/{name}", "export", settings, needs, files, workload=workload))


def _check_formats(plan: Plan, key: str, entry: Export, lora: bool) -> None:
    shape = plan.models[entry.origin].shape
    if plan.models[entry.origin].modalities:
        raise problem(key, f"{entry.origin} has adapters for images, audio or video, which no format can express.")
    for kind in entry.formats:
        if kind == "adapter" and not lora:
            raise problem(key, f"{entry.origin} has no adapter, as it was not trained with `method: lora`.")
        if shape is not None and (obstacle := shape.export_obstacle(kind)):
            raise problem(key, f"{entry.origin} cannot be exported as {kind}: {obstacle}.")
        if shape is None and kind == "gguf":
            _check_gguf_of_download(plan, key, entry.origin)


def _check_gguf_of_download(plan: Plan, key: str, name: str) -> None:
    """Refuse what llama.cpp would not run as lehr does. It is known from the files of the model's first ancestor."""

    def check(read: Callable[[str], Any]) -> dict[str, bool]:
        with about(f"{name} cannot be exported as gguf"):
            check_support(read("config.json"), read("tokenizer.json"))
        return {"supported": True}

    about_download(plan, key, plan.models[name].tokenizer, "gguf", check)  # If it cannot tell, the stage checks.


def _step(plan: Plan, key: str, entry: Export) -> int | str | None:
    """Return the step that `at` stands for, or `best`, or None for the finished model.

    What only training can tell, such as which snapshots it kept, is checked by the stage.
    """
    at, name = entry.at, entry.origin
    config = plan.models[name].training
    tuning = plan.params.fine_tunes().get(name)
    if at is None:
        return None
    if config is None and tuning is None:
        raise problem(key, f"{name} was not trained here, so it has no snapshots.")
    if at == "best":
        scored_in_pretraining = config and (config.marks.evals or config.marks.snapshots)
        scored_in_tuning = tuning and tuning.validation and (tuning.eval_every or tuning.snapshot_every)
        if not (scored_in_pretraining or scored_in_tuning):
            raise problem(key, f"{name} is not scored while it trains, so it has no best step. Give it `eval_every`.")
        return at
    if isinstance(at, str):
        step = int(at.removeprefix("step-"))
    elif config:  # A number counts tokens in pretraining, and steps in a fine-tune.
        step = snap(at, config.batch_tokens)
    else:
        step = at
    if tuning and not (tuning.snapshot_every and step % tuning.snapshot_every == 0):
        every = f"every {tuning.snapshot_every} steps" if tuning.snapshot_every else "only if it has `snapshot_every`"
        raise problem(key, f"{name} takes no snapshot at step {step}. It takes them {every}.")
    if config and not config.length:  # Under `epochs`, only training tells how many steps there are.
        saved_steps = sorted({*config.marks.branches, config.curve.steps})
        may_be_saved = step in saved_steps or bool(config.marks.snapshots)
        if step > config.curve.steps or not may_be_saved:
            choices = ", ".join(str(saved * config.batch_tokens) for saved in saved_steps)
            raise problem(key, f"{name} saves nothing at {at}. Choose from {choices}, or give it `snapshot_every`.")
    return step


def _link(plan: Plan, lineage: Lineage, name: str) -> dict[str, Any]:
    """Describe for the model card how one model of an export's ancestry was made. `tokens` are all of its own."""
    section, entry = next((section, entry) for section, model, entry in plan.params.models() if model == name)
    link: dict[str, Any] = {"name": name, "section": section, "settings": entry.chosen()}
    if isinstance(entry, Pretrained):
        spec = plan.specs[f"models/{name}"]
        (pin,) = spec.files.values()
        link |= {"origin": spec.settings["from"], "revision": pin.get("revision"), "license": pin.get("license")}
    elif isinstance(entry, FineTune):
        link["data"] = {"pairs": entry.pairs}
    else:
        config = lineage.configs[name]
        link["data"] = {source: plan.params.sources[source].path for source in config.mixture}
        link["tokens"] = (config.curve.steps - config.branch) * config.batch_tokens
    return link
