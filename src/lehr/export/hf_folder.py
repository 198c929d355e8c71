"""Folders that transformers and peft load. Writing those of lehr's own models needs neither."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from lehr.data import model_files
from lehr.data.sft.chat import TEMPLATE_FILE, Chat, generation_config
from lehr.data.tokenizer.tokenizer import TOKENIZER_FILES
from lehr.disk import read_json, remove, write_json, write_text
from lehr.errors import LehrError
from lehr.export import hf_names
from lehr.model.language_model import LanguageModel
from lehr.model.lora import Lora, adapters, expert_adapters, stores_transposed
from lehr.model.transformer import Transformer


def write_model(model: LanguageModel, chat: Chat, folder: Path, dtype: torch.dtype) -> None:
    """Write the weights, config, tokenizer, chat template and generation config.

    A transformers model is cast to `dtype` in place.
    """
    folder.mkdir(parents=True)
    check_range(model, dtype)
    tokenizer = chat.tokenizer
    stop_ids = chat.stops()
    token_ids = {"bos_token_id": tokenizer.boundary, "eos_token_id": stop_ids, "pad_token_id": tokenizer.stop}
    if isinstance(model, Transformer):
        config = hf_names.config(model.shape, model.vocab_size)
        config["dtype"] = _dtype_name(dtype)
        config["torch_dtype"] = _dtype_name(dtype)  # Older versions of transformers read this key.
        config |= token_ids
        # With a pad token, transformers would freeze that row of the embeddings in any later training.
        config["pad_token_id"] = None
        write_json(folder / "config.json", config)
        _save(hf_names.weights(model.shape, model.state_dict()), folder / "model.safetensors", dtype)
    else:
        model.to(dtype).save(folder)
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
    pairs = {name: pair for name, pair in _low_rank_pairs(model).items() if name not in saved_whole}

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
        if not parameter.numel():
            continue
        fits = parameter.detach().abs().max() <= torch.finfo(dtype).max  # A NaN does not fit either.
        if not fits:
            raise LehrError(f"{name} has values that {_dtype_name(dtype)} cannot hold. Export it as bf16 or fp32.")


def _low_rank_pairs(model: LanguageModel) -> dict[str, tuple[Tensor, Tensor]]:
    """Return each adapter's down and up matrices, by the name of its module in transformers."""
    pairs = {}
    for name, (down, up) in adapters(model).items():
        if isinstance(model, Transformer):
            # The parts of a fused projection share its `down`.
            for part, up_rows in hf_names.renamed(model.shape, name, up).items():
                pairs[part] = (down, up_rows)
        else:
            pairs[name.removeprefix("inner.")] = (down, up)
    return pairs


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


def _save(tensors: dict[str, Tensor], file: Path, dtype: torch.dtype) -> None:
    # safetensors refuses tensors that share memory, as the parts of a fused projection do.
    copies = {name: tensor.detach().to(dtype, copy=True).contiguous() for name, tensor in tensors.items()}
    save_file(copies, file, metadata={"format": "pt"})


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
