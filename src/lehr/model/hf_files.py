"""Building a transformers model from its folder, in floats or in 4 bits.

A model in 4 bits comes from floats, from a download that bitsandbytes has quantised, or from lehr's own file of one.
Each gives its 4-bit layers and its other tensors, and these are put into a model that was built without weights.
"""

import os
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from lehr.console import Progress
from lehr.data.model_files import OWN_4_BITS, TRUST, is_four_bit, needs_own_code
from lehr.errors import LehrError, missing_extra
from lehr.model.four_bit import (
    BLOCK,
    FourBitLinear,
    keep_matrices_off_the_heap,
    release_pages,
    require_bitsandbytes,
    stored_tensors,
)
from lehr.model.hf import Pretrained, blocks_of, measure_pretrained, transformers
from lehr.model.lora import is_router

_FILE_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16}

Parts = tuple[dict[str, FourBitLinear], dict[str, Tensor]]
"""A model's 4-bit layers, without their biases, and all its other tensors."""


def read_config(path: Path, trusted: bool = False) -> Any:
    """Parse a config.json, or that of a folder."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers.AutoConfig.from_pretrained(path, trust_remote_code=trusted, local_files_only=True)


def from_config(config: Any, trusted: bool = False, **options: Any) -> Any:
    """Build the model that a parsed config describes, with new weights."""
    return _auto_class(config).from_config(config, trust_remote_code=trusted, **options)


def _auto_class(config: Any) -> Any:
    """Return what builds the published class. As a causal model, Qwen3.5 would lose its vision tower and its names."""
    text_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    drops_parts = text_class is not None and text_class.config_class is config.sub_configs.get("text_config")
    if drops_parts and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def load_pretrained(folder: Path, config: dict[str, Any], dtype: torch.dtype | None, quantize: bool) -> Pretrained:
    """Load the transformers model in a folder. Only safetensors are read, and its own code runs only if allowed."""
    trusted = os.environ.get(TRUST) == "1"
    if config.get("model_type") not in transformers.CONFIG_MAPPING and needs_own_code(config) and not trusted:
        raise LehrError(f"{folder} needs its own Python code to run. Read that, and to allow it, set {TRUST}=1.")
    try:
        parsed, dtype = read_config(folder, trusted), dtype or _file_dtype(folder)
        if quantize or is_four_bit(config):
            return _in_four_bits(folder, parsed, dtype, trusted)
        inner = _from_files(folder, dtype, trusted)
    except (OSError, ValueError, RuntimeError, ImportError, SafetensorError) as error:
        cause = str(error).strip().splitlines()[0]
        raise LehrError(f"{folder} does not load as a causal language model: {cause}") from None
    return Pretrained(inner, folder).eval()


def _from_files(folder: Path, dtype: torch.dtype, trusted: bool, **options: Any) -> Any:
    """Have transformers read a folder. Tensors that have `dtype` already stay in their file, until they are used."""
    loaded = _auto_class(read_config(folder, trusted)).from_pretrained(
        folder,
        dtype=dtype,
        use_safetensors=True,
        trust_remote_code=trusted,
        local_files_only=True,
        use_kernels=False,  # On a GPU, transformers would else fetch kernels from the Hub, and run them.
        output_loading_info=True,
        **options,
    )
    inner, report = loaded
    _require_none_missing(folder, sorted(report["missing_keys"]))
    return inner


def _require_none_missing(folder: Path, missing: list[str]) -> None:
    if missing:
        raise LehrError(f"the weights in {folder} lack {missing[0]} ({len(missing)} tensors in all).")


def _file_dtype(folder: Path) -> torch.dtype:
    """Return the type that most of a folder's float matrices have. A config.json may name another, or none."""
    counts: Counter[str] = Counter()
    for path in folder.glob("model*.safetensors"):
        with safe_open(path, "numpy") as file:
            tensors = map(file.get_slice, file.keys())
            counts.update(tensor.get_dtype() for tensor in tensors if len(tensor.get_shape()) > 1)
    return _FILE_DTYPES.get(max(("F32", *_FILE_DTYPES), key=lambda name: counts[name]), torch.float32)


def _in_four_bits(folder: Path, config: Any, dtype: torch.dtype, trusted: bool) -> Pretrained:
    require_bitsandbytes()  # transformers imports it too, and must not be the first to.
    try:
        from accelerate import init_empty_weights
    except ImportError:
        raise missing_extra("4bit", "A model in 4 bits") from None

    keep_matrices_off_the_heap()
    stored = vars(config).pop("quantization_config", None)
    with init_empty_weights(include_buffers=False):  # No file has the buffers, such as RoPE's frequencies.
        inner = from_config(config, trusted, dtype=dtype)
    inner.tie_weights()
    profile = measure_pretrained(inner)
    if stored is None:
        layers, tensors = _quantised(_from_files(folder, _file_dtype(folder), trusted))
    elif stored.get("quant_method") == OWN_4_BITS:
        layers, tensors = _own_parts(load_file(folder / "model.safetensors"), stored["kind"], inner)
    else:
        layers, tensors = _published_parts(_from_files(folder, _file_dtype(folder), trusted, device_map="cpu"))

    for name, layer in layers.items():
        plain = inner.get_submodule(name)
        layer.bias, layer.transposed = plain.bias, not isinstance(plain, nn.Linear)
        inner.set_submodule(name, layer)
    _fill(inner, tensors)
    _require_none_missing(folder, [name for name, tensor in inner.named_parameters() if tensor.is_meta])
    return Pretrained(inner, folder, profile).requires_grad_(False).eval()


def _fill(inner: Any, tensors: dict[str, Tensor]) -> None:
    """Give an empty model its floats, each in the type that it was built with."""
    empty = inner.state_dict()
    typed = {}
    for name in tensors.keys() & empty.keys():
        typed[name] = tensors[name].to(empty[name].dtype)
        if typed[name] is not tensors[name] and typed[name].ndim > 1:
            release_pages(tensors[name])
    inner.load_state_dict(typed, strict=False, assign=True)
    if any(tensor.is_meta for tensor in inner.parameters()):
        inner.tie_weights()


def _quantised(source: Any) -> Parts:
    """Round the blocks' projections to nf4, one at a time. On the CPU, so that every stage gets the same codes."""
    in_blocks = set(blocks_of(source).modules())
    uses = Counter(tensor.data_ptr() for tensor in source.state_dict().values())
    matrices = {}
    for name, module in source.named_modules():
        is_conv1d = hasattr(module, "nf")
        if module in in_blocks and (type(module) is nn.Linear or is_conv1d) and not is_router(name):
            matrix = module.weight.T if is_conv1d else module.weight
            is_tied = uses[module.weight.data_ptr()] > 1
            if matrix.shape[1] % BLOCK == 0 and not is_tied:  # The fast kernels take only rows of whole blocks.
                matrices[name] = matrix
    progress = Progress("rounding the weights to 4 bits", len(matrices))
    layers = {}
    for name, matrix in matrices.items():
        layers[name] = FourBitLinear.quantised(matrix)
        progress.update(len(layers))
    return layers, _other_tensors(source, layers)


def _published_parts(source: Any) -> Parts:
    """Take over the codes of bitsandbytes' own layers, which on some CPUs repack theirs so that they cannot train."""
    bitsandbytes = require_bitsandbytes()
    layers = {}
    for name, module in source.named_modules():
        if isinstance(module, bitsandbytes.nn.Linear4bit):
            state = module.weight.quant_state
            scales = state.absmax
            if state.nested:  # The scales are quantised in their turn.
                scales = bitsandbytes.functional.dequantize_blockwise(scales, state.state2) + state.offset
            codes = module.weight.data.view(torch.uint8)
            layers[name] = FourBitLinear(state.shape, codes, scales.float(), state.quant_type)
    return layers, _other_tensors(source, layers)


def _other_tensors(source: Any, layers: dict[str, FourBitLinear]) -> dict[str, Tensor]:
    quantised = tuple(f"{name}.weight" for name in layers)
    return {name: tensor for name, tensor in stored_tensors(source).items() if not name.startswith(quantised)}


def _own_parts(tensors: dict[str, Tensor], kind: str, inner: Any) -> Parts:
    """Read what `Pretrained.save` wrote."""
    layers = {}
    for name, _ in inner.named_modules():
        if f"{name}.scales" in tensors:
            packed, scales, up, down = (tensors.pop(f"{name}.{part}") for part in ("weight", "scales", "up", "down"))
            layers[name] = FourBitLinear((len(up), down.shape[1]), packed, scales, kind)
            layers[name].absorb(up, down)
    return layers, tensors
