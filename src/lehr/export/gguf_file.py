"""A model as one GGUF file, for llama.cpp and Ollama.

llama.cpp's own converter is no package, and refuses a vocabulary that it has not seen. lehr's transformer takes the
same path as a download, under the names that hf.py gives it.
"""

import json
import math
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lehr.data.sft.chat import Chat, adds_bos
from lehr.data.sft.chat_templates import PLAIN, with_fixed_date
from lehr.export.gguf_support import ARCHITECTURES, SENTENCEPIECE, check_support, rope_of, splitting_of, steps_of
from lehr.export.hf import check_range, hf_config, hf_weights
from lehr.model.four_bit import FourBitLinear, Weight, values_of
from lehr.model.language_model import LanguageModel

_Type = gguf.GGMLQuantizationType
_TENSOR_TYPES = {torch.float32: _Type.F32, torch.float16: _Type.F16, torch.bfloat16: _Type.BF16}
_PAIRS_NEIGHBOURS = ("llama", "smollm3")  # The architectures whose RoPE does so in llama.cpp.
_UNUSED_MERGE = "\u2400 \u2401"  # llama.cpp insists on a merge. These two are not in the byte alphabet.
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")

Order = Tensor | slice


def write_gguf(
    model: LanguageModel,
    chat: Chat,
    file: Path,
    dtype: torch.dtype,
    name: str,
    quantize: str | None = None,
    temperature: float | None = None,
) -> list[str]:
    """Write the weights, the tokenizer and the chat template.

    Returns the matrices that `quantize` could not be applied to, as their rows are no whole number of its blocks.
    """
    check_range(model, dtype)
    config = hf_config(model)
    check_support(config, None)
    writer = gguf.GGUFWriter(file, ARCHITECTURES[config["model_type"]])
    writer.add_name(name)
    main_type = quantize.upper() if quantize else _TENSOR_TYPES[dtype].name
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if main_type == "F32" else f"MOSTLY_{main_type}"])
    if quantize:
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    if temperature is not None:
        writer.add_float32("general.sampling.temp", temperature)
    _add_hyperparameters(writer, model, config)
    _add_tokenizer(writer, chat, model.vocab_size)
    _add_rope_scaling(writer, config)

    # The header lists every tensor's size. Each is then converted as it is written, so that no second model exists.
    tensors = [*_rope_factors(config), *_tensors(model)]
    kinds, unquantised = _kinds({name: weight.shape for name, weight, _ in tensors}, dtype, quantize)
    for name, weight, _ in tensors:
        in_bytes = gguf.quant_shape_to_byte_shape(weight.shape, kinds[name])
        writer.add_tensor_info(name, in_bytes, np.dtype(np.uint8), math.prod(in_bytes), kinds[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, weight, order in tensors:
        writer.write_tensor_data(_as_bytes(values_of(weight)[order], kinds[name]))
    writer.close()
    return unquantised


@torch.no_grad()
def read_weights(model: LanguageModel, file: Path) -> None:
    """Give a model the weights of the file that was written from it, with all of the file's rounding.

    A layer in 4 bits has no room for them, so from now on it reads them from the file in each pass.
    """
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    for name, weight, order in _tensors(model):
        if isinstance(weight, FourBitLinear):
            weight.forward = partial(_project, weight, stored[name], order)  # type: ignore[method-assign]
        else:
            weight[order] = _floats(stored[name]).view(weight.shape)


def _floats(stored: gguf.ReaderTensor) -> Tensor:
    return torch.tensor(gguf.dequantize(stored.data, stored.tensor_type))


def _project(layer: FourBitLinear, stored: gguf.ReaderTensor, order: Order, inputs: Tensor) -> Tensor:
    matrix = torch.empty(layer.shape)
    matrix[order] = _floats(stored).view(layer.shape)
    return F.linear(inputs, matrix.to(inputs), layer.bias)


def usable_context(model: LanguageModel) -> int:
    """Return the longest context in which llama.cpp agrees with lehr. It ignores these families' sliding windows."""
    config = hf_config(model)
    has_window = config["model_type"] == "mistral" or "sliding_attention" in (config.get("layer_types") or ())
    window = config.get("sliding_window") if has_window else None
    return min(model.context, window or model.context)


def _head_size(config: dict[str, Any]) -> int:
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def _add_hyperparameters(writer: gguf.GGUFWriter, model: LanguageModel, config: dict[str, Any]) -> None:
    writer.add_vocab_size(model.vocab_size)
    writer.add_context_length(usable_context(model))
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(_head_size(config))
    writer.add_value_length(_head_size(config))
    writer.add_rope_dimension_count(_head_size(config))
    writer.add_rope_freq_base(rope_of(config)["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])


def _add_rope_scaling(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    rope = rope_of(config)
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def _rope_factors(config: dict[str, Any]) -> Iterator[tuple[str, Weight, Order]]:
    """Llama 3.1 slows its slow frequencies by `factor`, keeps the fast ones, and blends those between."""
    rope, size = rope_of(config), _head_size(config)
    if rope["rope_type"] != "llama3":
        return
    frequencies = rope["rope_theta"] ** -(torch.arange(0, size, 2) / size)
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(0, 1)
    yield "rope_freqs.weight", 1 / (kept + (1 - kept) / rope["factor"]), slice(None)


def _tensors(model: LanguageModel) -> Iterator[tuple[str, Weight, Order]]:
    """Yield each weight's name in the file, the weight, and the order that its rows have there."""
    config = hf_config(model)
    architecture = ARCHITECTURES[config["model_type"]]
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config["num_hidden_layers"])
    for hf_name, weight in hf_weights(model).items():
        order: Order = slice(None)
        if architecture in _PAIRS_NEIGHBOURS and hf_name.split(".")[-2] in ("q_proj", "k_proj"):
            # transformers pairs the channels that are half a head apart.
            order = torch.arange(weight.shape[0]).view(-1, 2, _head_size(config) // 2).transpose(1, 2).flatten()
        yield str(name_map.get_name(hf_name, [".weight", ".bias"])), weight, order


def _kinds(
    shapes: dict[str, torch.Size], dtype: torch.dtype, quantize: str | None
) -> tuple[dict[str, _Type], list[str]]:
    """Return each tensor's type in the file, and the names of the matrices that `quantize` does not suit."""
    head_name = "output.weight" if "output.weight" in shapes else "token_embd.weight"
    kinds = {}
    unquantised = []
    for name, shape in shapes.items():
        kinds[name] = _TENSOR_TYPES[dtype] if len(shape) > 1 else _Type.F32  # llama.cpp's vectors take only fp32.
        if quantize and len(shape) > 1:
            # The head suffers most from rounding, so it keeps eight bits. llama-quantize spares it too.
            kind = _Type.Q8_0 if name == head_name else gguf.GGMLQuantizationType[quantize.upper()]
            block_size, _ = gguf.GGML_QUANT_SIZES[kind]
            if shape[-1] % block_size == 0:
                kinds[name] = kind
            else:
                unquantised.append(name)
    return kinds, unquantised


def _as_bytes(values: Tensor, kind: _Type) -> np.ndarray:
    for dtype, float_kind in _TENSOR_TYPES.items():
        if kind == float_kind:  # NumPy has no bf16, so the tensor goes as bytes.
            return values.to(dtype).contiguous().view(torch.uint8).numpy()
    return gguf.quantize(values.float().numpy(), kind)


def _add_tokenizer(writer: gguf.GGUFWriter, chat: Chat, vocab_size: int) -> None:
    """Add the vocabulary, the rules for splitting and merging, the special tokens and the template."""
    tokenizer = chat.tokenizer
    spec = json.loads(tokenizer.backend.to_str())
    splitting = splitting_of(spec)
    is_sentencepiece = splitting == SENTENCEPIECE
    # These are llama.cpp's names for any SentencePiece BPE, and for any byte-level one.
    writer.add_tokenizer_model("llama" if is_sentencepiece else "gpt2")
    writer.add_tokenizer_pre("default" if is_sentencepiece else splitting)

    # The embedding table may have more rows than the tokenizer has tokens. Those rows give None.
    tokens = [tokenizer.backend.id_to_token(token_id) for token_id in range(vocab_size)]
    writer.add_token_list([token or f"[PAD{token_id}]" for token_id, token in enumerate(tokens)])
    writer.add_token_types(_token_types(tokens, spec, is_sentencepiece))
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in spec["model"]["merges"]]
    if is_sentencepiece:
        writer.add_token_scores(_scores(tokens, merges))
        writer.add_add_space_prefix(_adds_a_space(spec))
        if spec["model"]["unk_token"] in tokens:
            writer.add_unk_token_id(tokens.index(spec["model"]["unk_token"]))
    else:
        writer.add_token_merges([" ".join(merge) for merge in merges] or [_UNUSED_MERGE])

    writer.add_bos_token_id(tokenizer.boundary)
    writer.add_eos_token_id(tokenizer.stop)
    end_of_turn = chat.spans.special[chat.ends[0]] if chat.ends else None
    if end_of_turn is not None:
        writer.add_eot_token_id(end_of_turn)
    further_stops = [token for token in chat.stops() if token not in (tokenizer.stop, end_of_turn)]
    if further_stops:  # GGUF has a key for just one more. llama.cpp also knows the usual ones by their names.
        writer.add_eom_token_id(further_stops[0])
    writer.add_add_bos_token(adds_bos(tokenizer))
    # llama.cpp and Ollama would give the template today's date, where training had a fixed one.
    writer.add_chat_template(with_fixed_date(chat.source))


def adds_spaces_to_chats(chat: Chat) -> bool:
    """Whether llama.cpp will put a space after each special token of a chat, where this tokenizer puts none."""
    spec = json.loads(chat.tokenizer.backend.to_str())
    schemes = [step.get("prepend_scheme") for step in steps_of(spec, "pre_tokenizer")]
    return chat.source != PLAIN and "first" in schemes


def _token_types(tokens: list[str | None], spec: dict[str, Any], is_sentencepiece: bool) -> list[gguf.TokenType]:
    is_special = {added["id"]: added["special"] for added in spec["added_tokens"]}
    types = []
    for token_id, token in enumerate(tokens):
        if not token:
            types.append(gguf.TokenType.UNUSED)
        elif token_id in is_special:
            types.append(gguf.TokenType.CONTROL if is_special[token_id] else gguf.TokenType.USER_DEFINED)
        elif is_sentencepiece and _BYTE_TOKEN.fullmatch(token):
            types.append(gguf.TokenType.BYTE)
        else:
            types.append(gguf.TokenType.NORMAL)
    return types


def _scores(tokens: list[str | None], merges: list[list[str]]) -> list[float]:
    """SentencePiece has no list of merges. It first joins the pair whose result has the highest score."""
    rank: dict[str | None, int] = {}
    for number, (left, right) in enumerate(merges):
        rank.setdefault(left + right, number)
    return [-float(rank.get(token, len(merges))) for token in tokens]


def _adds_a_space(spec: dict[str, Any]) -> bool:
    steps = steps_of(spec, "normalizer") + steps_of(spec, "pre_tokenizer")
    return any(step["type"] == "Prepend" or step.get("prepend_scheme", "never") != "never" for step in steps)
