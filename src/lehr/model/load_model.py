"""Building a model of either kind: from its folder, or without weights, to be measured."""

from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn
from torch.overrides import TorchFunctionMode

from lehr.contention import share_cores
from lehr.disk import read_json
from lehr.errors import LehrError, check_format
from lehr.model.four_bit import four_bit_layers
from lehr.model.language_model import LanguageModel
from lehr.model.lora import Lora, add_adapters, merge_adapters
from lehr.model.media import Multimodal
from lehr.model.transformer import FORMAT, Transformer
from lehr.params.modalities import Modalities
from lehr.params.model import Profile, Shape
from lehr.registry.lookup import MissingPlugin


def load_model(folder: Path, dtype: torch.dtype | None = torch.float32, quantize: str | None = None) -> LanguageModel:
    """The model in a folder, lehr's own or transformers', on the CPU. A missing or misshapen weight is an error.

    `dtype` and `quantize` are for a transformers model: lehr's own are always in fp32. A `dtype` of None is that of the
    files. With `quantize="nf4"`, or if it is stored in 4 bits, the model is frozen, its blocks' projections are in
    4 bits, and `dtype` is that of the rest.
    """
    share_cores(torch.get_num_threads())  # Whoever loads a model is about to compute with it.
    config = read_json(folder / "config.json")
    if config.get("model_type") != "lehr":
        from lehr.model.hf_files import load_pretrained

        return load_pretrained(folder, config, dtype, bool(quantize))
    check_format(config.get("format"), FORMAT, folder / "config.json")
    shape, vocab_size = Shape.model_validate(config["model"]), config["vocab_size"]
    modalities = Modalities.model_validate(config["senses"]) if "senses" in config else None
    try:
        model = _new_model(shape, vocab_size, modalities)
    except MissingPlugin:
        layers = " and ".join(use.name for use in (shape.mixer, shape.mlp) if use is not None)
        raise LehrError(
            f"{folder} needs the plug-in code of {layers}, from {', '.join(config.get('plugin_files', ['a file']))}. "
            "lehr runs only code that you name. Read that file, and then list it under `plugins` in params.yaml, or "
            "pass it as `--plugin FILE` or `lehr.load(..., plugins=[FILE])`."
        ) from None
    try:
        model.load_state_dict(load_file(folder / "model.safetensors"))
    except (OSError, RuntimeError, SafetensorError) as error:
        raise LehrError(f"{folder / 'model.safetensors'} does not fit its config.json: {error}") from None
    return model.eval()


def merged(model: LanguageModel, lora: Lora, origin: Path) -> LanguageModel:
    """Return a trained model on the CPU in fp32, with its adapters folded in. It takes the place of `model`.

    Half precision would round small updates away, and may have rounded the frozen weights. So those are read again
    from `origin`, the folder that they came from. A model in 4 bits stays as it was trained, since its layers keep
    their adapters apart.
    """
    if four_bit_layers(model):
        model.cpu()
        if lora.embeddings:
            model.float()
    elif model.head_weight().dtype != torch.float32:
        trained = {name: weight.data for name, weight in model.named_parameters() if weight.requires_grad}
        model.to("meta")  # This frees the frozen weights, whoever still refers to the model.
        length = model.training_length
        model = load_model(origin)
        model.extend_context(length)
        add_adapters(model, lora)
        for name, weight in trained.items():
            model.get_parameter(name).data.copy_(weight)
    merge_adapters(model.cpu())
    return model


def _new_model(shape: Shape, vocab_size: int, modalities: Modalities | None) -> Transformer:
    return Multimodal(shape, vocab_size, modalities) if modalities else Transformer(shape, vocab_size)


def own_profile(shape: Shape, vocab_size: int, modalities: Modalities | None) -> Profile:
    """Measure one of lehr's own models on the meta device. Its pattern is built once, so that depth costs no time."""
    one_pattern = shape.model_copy(update={"layers": min(shape.layers, len(shape.pattern))})
    with torch.device("meta"), _WithoutInitialising():
        model = _new_model(one_pattern, vocab_size, modalities)
    model.blocks = nn.ModuleList(islice(cycle(model.blocks), shape.layers))
    return model.measure()


def pretrained_profile(config: Path) -> Profile | None:
    """Measure a transformers model on the meta device. Return None if transformers alone cannot build it there."""
    from lehr.model.hf import measure_pretrained
    from lehr.model.hf_files import from_config, read_config

    try:
        with torch.device("meta"):
            return measure_pretrained(from_config(read_config(config)))
    except Exception:  # Each architecture fails in its own way. The stage that loads the model says what is wrong.
        return None


class _WithoutInitialising(TorchFunctionMode):
    """Skips `torch.nn.init`. On the meta device, drawing random numbers imports the compiler, which takes seconds."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__module__", None) == "torch.nn.init":
            return args[0] if args else kwargs["tensor"]
        return function(*args, **kwargs or {})
