"""Folders that transformers and peft load.

lehr's transformer becomes a Qwen3, or without QK-norm a Llama. Writing it needs neither library.
"""

import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from lehr.data import model_files
from lehr.data.sft.chat import TEMPLATE_FILE, Chat, generation_config
from lehr.data.tokens.tokenizer import TOKENIZER_FILES
from lehr.disk import read_json, remove, write_json, write_text
from lehr.errors import LehrError
from lehr.model.four_bit import Weight, float_weights, values_of
from lehr.model.language_model import LanguageModel
from lehr.model.layers import EPSILON
from lehr.model.lora import Lora, adapters, expert_adapters, stores_transposed
from lehr.model.transformer import Transformer

_OUTSIDE_BLOCKS = {"embed": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"}
_IN_A_BLOCK = {
    "mixer_norm": "input_layernorm",
    "mixer.q_norm": "self_attn.q_norm",
    "mixer.k_norm": "self_attn.k_norm",
    "mixer.out": "self_attn.o_proj",
    "feed_forward_norm": "post_attention_layernorm",
    "feed_forward.down": "mlp.down_proj",
}


def hf_config(model: Any) -> dict[str, Any]:
    """Return the values of a model's config.json, as transformers spells them."""
    if not isinstance(model, Transformer):
        return model.inner.config.to_dict()
    shape = model.shape
    values = {
        "architectures": ["Qwen3ForCausalLM" if shape.qk_norm else "LlamaForCausalLM"],
        "model_type": "qwen3" if shape.qk_norm else "llama",
        "vocab_size": model.vocab_size,
        "hidden_size": shape.width,
        "intermediate_size": shape.hidden,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.query_heads,
        "num_key_value_heads": shape.key_heads,
        "head_dim": shape.head_size,
        "hidden_act": "silu",
        "attention_bias": False,
        "max_position_embeddings": shape.context,
        "rms_norm_eps": EPSILON,
        "rope_theta": shape.rope_base,  # Before transformers 5, this key is read in place of the next.
        "rope_parameters": {"rope_type": "default", "rope_theta": shape.rope_base},
        "tie_word_embeddings": shape.tied_embeddings,
    }
    if "W" in shape.mixers:
        layer_types = ["sliding_attention" if letter == "W" else "full_attention" for letter in shape.mixers]
        values |= {"use_sliding_window": True, "sliding_window": shape.window, "layer_types": layer_types}
    return values


def hf_weights(model: Any) -> Mapping[str, Weight]:
    """Return a model's weights, or views of them, under the names of transformers. A tied head comes once."""
    if not isinstance(model, Transformer):
        return float_weights(model.inner)
    return {
        f"{module}.weight": piece
        for name, tensor in model.state_dict().items()
        for module, piece in _renamed(model, name.removesuffix(".weight"), tensor).items()
    }


def _renamed(model: Any, module: str, rows: Tensor) -> dict[str, Tensor]:
    """Split a module's weight into the modules that transformers has in its place, and return them by name.

    `rows` may be any tensor with a row for each of the module's outputs, such as a LoRA's up matrix.
    """
    if not isinstance(model, Transformer):
        return {module.removeprefix("inner."): rows}
    if module in _OUTSIDE_BLOCKS:
        return {_OUTSIDE_BLOCKS[module]: rows}
    in_block = re.fullmatch(r"blocks\.(\d+)\.(.+)", module)
    layer, part = in_block.groups() if in_block else ("", "")
    if part == "mixer.qkv":
        key_width = model.shape.key_heads * model.shape.head_size
        query, key, value = rows.split([model.shape.width, key_width, key_width])
        pieces = {"self_attn.q_proj": query, "self_attn.k_proj": key, "self_attn.v_proj": value}
    elif part == "feed_forward.gate_up":
        gate, up = rows.chunk(2)
        pieces = {"mlp.gate_proj": gate, "mlp.up_proj": up}
    elif part in _IN_A_BLOCK:
        pieces = {_IN_A_BLOCK[part]: rows}
    else:
        raise LehrError(f"the model's part '{module}' has no counterpart in a {hf_config(model)['model_type']}.")
    return {f"model.layers.{layer}.{name}": piece for name, piece in pieces.items()}


def write_model(model: LanguageModel, chat: Chat, folder: Path, dtype: torch.dtype) -> None:
    """Write the weights, config, tokenizer, chat template and generation config.

    A transformers model of floats is cast to `dtype` in place.
    """
    folder.mkdir(parents=True)
    check_range(model, dtype)
    tokenizer = chat.tokenizer
    stop_ids = chat.stops()
    token_ids = {"bos_token_id": tokenizer.boundary, "eos_token_id": stop_ids, "pad_token_id": tokenizer.stop}
    if isinstance(model, Transformer):
        dtypes = dict.fromkeys(("dtype", "torch_dtype"), _dtype_name(dtype))  # The second is for older versions.
        # With a pad token, transformers would freeze that row of the embeddings in any later training.
        write_json(folder / "config.json", hf_config(model) | dtypes | token_ids | {"pad_token_id": None})
        _save(hf_weights(model), folder / "model.safetensors", dtype)
    else:
        model.save_as_floats(folder, dtype)  # type: ignore[operator]
        _unpack_processor(chat, folder)
    _write_tokenizer(model, chat, folder)
    # A pretrained model keeps its generation settings, but must stop where its chat template ends a turn.
    generation = token_ids | generation_config(tokenizer.folder) | {"eos_token_id": stop_ids}
    write_json(folder / "generation_config.json", generation)


def write_adapter(
    model: LanguageModel, lora: Lora, chat: Chat, folder: Path, dtype: torch.dtype, base: dict[str, Any]
) -> None:
    """Write a model's LoRA adapters for peft. `base` has the base model's `name` and `revision`, if it has any."""
    folder.mkdir(parents=True)
    # Adapted embeddings go in whole. As a pair of low rank, peft would merge a tied table's update twice.
    saved_whole = _embedding_modules(model) if lora.embeddings else {}
    pairs = {
        name: (down, up_rows)  # The parts of a fused projection share its `down`.
        for module, (down, up) in adapters(model).items()
        for name, up_rows in _renamed(model, module, up).items()
        if name not in saved_whole
    }

    tensors = {}
    for name, (down, up) in pairs.items():
        tensors[f"base_model.model.{name}.lora_A.weight"] = down  # (rank, inputs)
        tensors[f"base_model.model.{name}.lora_B.weight"] = up  # (outputs, rank)
    for name, module in saved_whole.items():
        for attribute in ("weight", "bias"):
            tensor = getattr(module, attribute, None)
            if tensor is not None:
                tensors[f"base_model.model.{name}.{attribute}"] = tensor
    _save(tensors, folder / "adapter_model.safetensors", dtype)

    stacks = {
        name.removeprefix("inner."): stack.removeprefix("inner.") for name, stack in expert_adapters(model).items()
    }
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.get("name"),
        "revision": base.get("revision"),
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
        "target_modules": sorted(pairs.keys() - stacks.keys()),
        "modules_to_save": [name.rpartition(".")[2] for name in saved_whole] or None,
        "fan_in_fan_out": stores_transposed(model),
        "bias": "none",
        "inference_mode": True,
    }
    if stacks:
        config["target_parameters"] = sorted(stacks.values())
        config["lora_dropout"] = 0.0  # peft refuses any other beside `target_parameters`.
    write_json(folder / "adapter_config.json", config)
    _write_tokenizer(model, chat, folder)


def check_range(model: LanguageModel, dtype: torch.dtype) -> None:
    """Refuse a type in which some weight would become infinite."""
    for name, parameter in model.named_parameters():
        if not (parameter.numel() and parameter.is_floating_point()):
            continue
        extremes = torch.stack(parameter.detach().aminmax())
        fits = extremes.abs().max() <= torch.finfo(dtype).max  # A NaN does not fit either.
        if not fits:
            raise LehrError(f"{name} has values that {_dtype_name(dtype)} cannot hold. Export it as bf16 or fp32.")


def _embedding_modules(model: Any) -> dict[str, Any]:
    """Return the embedding table and the head, by their names in transformers."""
    if isinstance(model, Transformer):
        head = model.embed if model.head is None else model.head
        return {"model.embed_tokens": model.embed, "lm_head": head}
    embeddings = (model.inner.get_input_embeddings(), model.inner.get_output_embeddings())
    return {name: module for name, module in model.inner.named_modules() if module in embeddings}


def _write_tokenizer(model: LanguageModel, chat: Chat, folder: Path) -> None:
    tokenizer = chat.tokenizer
    for name in TOKENIZER_FILES:
        if (tokenizer.folder / name).exists():
            # These are copies and not links, as people edit an export's files, and no model may change with them.
            shutil.copyfile(tokenizer.folder / name, folder / name)
    chat.save(folder)
    _drop_other_templates(folder)
    # Without a class of its own, a borrowed tokenizer would be read as the architecture's, and split text otherwise.
    if isinstance(model, Transformer) and "tokenizer_class" not in tokenizer.config:
        config = {
            "bos_token": tokenizer.backend.id_to_token(tokenizer.boundary),
            "eos_token": tokenizer.backend.id_to_token(tokenizer.stop),
        }
        file = folder / "tokenizer_config.json"
        if file.exists():
            config |= read_json(file)
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
        write_json(file, config)


def _unpack_processor(chat: Chat, folder: Path) -> None:
    """Move a model's processor files, if it has any, up to where transformers looks for them."""
    packed = folder / model_files.SUBFOLDER
    if packed.exists():
        model_files.copy_processor(packed, folder)
        remove(packed)
        write_text(folder / TEMPLATE_FILE, chat.source)  # A processor does not look in the tokenizer's config.


def _drop_other_templates(folder: Path) -> None:
    """Leave chat_template.jinja as the only template. transformers prefers that file, but llama.cpp the config's."""
    if not (folder / TEMPLATE_FILE).exists():
        return
    for file in (folder / "tokenizer_config.json", folder / "processor_config.json"):
        config = read_json(file) if file.exists() else {}
        if "chat_template" in config:
            del config["chat_template"]
            write_text(file, json.dumps(config, indent=2) + "\n")  # `write_json` refuses the Infinity that some hold.


def _save(tensors: Mapping[str, Weight], file: Path, dtype: torch.dtype) -> None:
    # safetensors refuses tensors that share memory, as the parts of a fused projection do.
    copies = {name: values_of(each).detach().to(dtype, copy=True).contiguous() for name, each in tensors.items()}
    save_file(copies, file, metadata={"format": "pt"})


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
