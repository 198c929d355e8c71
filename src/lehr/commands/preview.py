"""Loading a model that has not finished training, for `lehr generate` and `lehr chat`."""

import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from lehr.console import say
from lehr.data.tokens.tokenizer import Tokenizer
from lehr.disk import link_tree
from lehr.errors import LehrError
from lehr.inference.speaker import Speaker, load, usable_device
from lehr.model.language_model import LanguageModel
from lehr.model.load_model import load_model
from lehr.model.lora import Lora, add_adapters, merge_adapters
from lehr.model.transformer import Transformer
from lehr.params.load import load_params
from lehr.params.model import Shape
from lehr.pipeline.project import MANIFEST, Project
from lehr.pipeline.stages.shared.trainer import SAVE_REQUEST
from lehr.pipeline.store.contents import Attempt, unfinished_work
from lehr.pipeline.store.locks import is_held
from lehr.registry.lookup import naming
from lehr.train.checkpoint.on_disk import Checkpoint

_WAIT_SECONDS = 120


def load_newest(project: Project, model: str, device: str | None, plugins: Sequence[Path]) -> Speaker:
    """Do what `lehr.load` does, but take a model that is training, or that has no result yet, as far as it has come."""
    attempt = None if Path(model).exists() else unfinished_work(project).get(f"models/{model}")
    manifest = project.folder(f"models/{model}") / MANIFEST
    if attempt is None or (manifest.exists() and not attempt.running):
        return load(model, device, plugins)
    if attempt.running and "training" in attempt.record:
        _request_checkpoint(attempt)
    if not (attempt.saved and "training" in attempt.record):
        if manifest.exists():  # It has finished meanwhile.
            return load(model, device, plugins)
        raise LehrError(f"{model} has saved no weights yet. `lehr status` shows how far it is.")
    with naming(plugins or load_params(project.root / "params.yaml").plugins, allow_edits=True):
        return _from_checkpoint(project, attempt, usable_device(device))


def _request_checkpoint(attempt: Attempt) -> None:
    """Have the job save its weights now, and wait for that. It deletes the request when it has."""
    request = attempt.entry / SAVE_REQUEST
    request.touch()
    deadline = time.monotonic() + _WAIT_SECONDS
    while request.exists() and is_held(attempt.entry / "lock") and time.monotonic() < deadline:
        time.sleep(0.1)
    request.unlink(missing_ok=True)


def _from_checkpoint(project: Project, attempt: Attempt, device: torch.device) -> Speaker:
    name, training = attempt.stage.removeprefix("models/"), attempt.record["training"]
    settings = attempt.record["spec"]["settings"]
    if settings.get("senses"):
        raise LehrError(f"{name} has adapters for images, audio or video, so it can be used only once it has finished.")
    origin = project.work / training["origin"]
    tokenizer = Tokenizer(origin)
    model: LanguageModel
    if settings.get("model"):
        model = Transformer(Shape.model_validate(settings["model"]), tokenizer.size)
    else:
        model = load_model(origin, quantize=settings.get("quantize"))
        model.extend_context(settings.get("context") or model.context)  # A phase may train on longer sequences.
    if training.get("lora"):
        add_adapters(model, Lora(**training["lora"]))
    newest = attempt.saved[-1]
    # The job may delete the checkpoint at any moment, and links keep its files.
    with tempfile.TemporaryDirectory(dir=project.work) as scratch:
        checkpoint = Checkpoint(Path(scratch) / newest.name)
        link_tree(newest, checkpoint.folder)
        damage = checkpoint.damage()
        if damage:
            raise LehrError(f"{newest} cannot be read: {damage}. If {name} is training, try again.")
        saved = checkpoint.weight_names()
        checkpoint.read({key: tensor for key, tensor in model.state_dict().items() if key in saved})
    merge_adapters(model)
    say(f"{name} has not finished. This is its step {checkpoint.step:,} of {training['steps']:,}.")
    speaker = Speaker(model.to(device), tokenizer)
    speaker.template = training.get("chat_template") or speaker.template
    return speaker
