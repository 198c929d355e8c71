"""Which architectures and tokenizers llama.cpp runs as lehr does. The plan asks here too, so this needs no torch."""

from typing import Any

from lehr.data.tokens.tokenizer import SPLIT_PATTERN
from lehr.errors import LehrError

ARCHITECTURES = {"llama": "llama", "mistral": "llama", "smollm3": "smollm3", "qwen2": "qwen2", "qwen3": "qwen3"}
"""llama.cpp's name for each `model_type` of transformers. SmolLM and SmolLM2 are Llamas."""
SENTENCEPIECE = "sentencepiece"
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_YARN_KEYS = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_REST = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_QWEN2_PATTERN = "|".join([_WORDS, r"\p{N}", _REST])
_LLAMA3_PATTERN = "|".join([_WORDS, r"\p{N}{1,3}", _REST])
_TEKKEN_PATTERN = (  # Mistral's. It ends a word where its case changes.
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp stores no split pattern. It has them built in, by name. Keys are a tokenizer's steps before BPE.
_PRE_TOKENIZERS: dict[tuple[str | None, ...], str] = {
    (SPLIT_PATTERN, "bytes"): "qwen35",
    (_QWEN2_PATTERN, "bytes"): "qwen2",
    (_LLAMA3_PATTERN, "bytes"): "llama-bpe",
    (_TEKKEN_PATTERN, "bytes"): "tekken",
    ("gpt-2",): "gpt-2",
    ("digits", "gpt-2"): "smollm",
}


class Unsupported(LehrError):
    """llama.cpp would not run a model as lehr does."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause} Export it as hf, and give that folder to llama.cpp's convert_hf_to_gguf.py.")


def check_support(config: dict[str, Any], tokenizer: dict[str, Any] | None) -> None:
    """Raise an error that says why a GGUF file could not express a transformers model, if that is so."""
    model_type = config.get("model_type")
    if model_type not in ARCHITECTURES:
        raise Unsupported(f"it is a {model_type} model, and lehr writes Llama, SmolLM, Mistral, Qwen2 and Qwen3.")
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise Unsupported(f"its hidden_act is {config['hidden_act']}, and llama.cpp's {model_type} has only silu.")
    for key in ("attention_bias", "mlp_bias"):
        if config.get(key) and model_type not in ("llama", "qwen2"):
            raise Unsupported(f"it has {key}, which llama.cpp's {model_type} lacks.")
    rope = rope_of(config)
    is_plain_yarn = rope["rope_type"] != "yarn" or rope.keys() <= _YARN_KEYS
    if rope["rope_type"] not in _ROPE_TYPES or not is_plain_yarn:
        raise Unsupported(f"it scales its rotary positions in a way that lehr does not write: {rope}.")
    has_rope = config.get("no_rope_layers") or ()  # Despite the name, a 1 is a layer with rotary positions.
    if any(bool(rotates) != (number % 4 > 0) for number, rotates in enumerate(has_rope, 1)):
        raise Unsupported("its no_rope_layers are not every fourth layer, which llama.cpp takes for granted.")
    if tokenizer is not None:
        splitting_of(tokenizer)


def rope_of(config: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of the rotary positions, as transformers 5 spells them."""
    rope = {"rope_theta": config.get("rope_theta", 10_000.0)}
    rope |= config.get("rope_parameters") or config.get("rope_scaling") or {}
    return {"rope_type": rope.get("type", "default")} | rope


def splitting_of(tokenizer: dict[str, Any]) -> str:
    """Return the name under which llama.cpp splits text as a tokenizer.json does, or SENTENCEPIECE."""
    model = {"type": "BPE"} | tokenizer["model"]  # Old files do not name their type.
    pre_tokenizers = steps_of(tokenizer, "pre_tokenizer")
    normalizers = {step["type"] for step in steps_of(tokenizer, "normalizer")}
    names = tuple(_step_name(step) for step in pre_tokenizers)
    # Qwen composes accents first. llama.cpp does not, which matters only for text that is not composed already.
    if model["type"] == "BPE" and names in _PRE_TOKENIZERS and normalizers <= {"NFC"}:
        return _PRE_TOKENIZERS[names]
    steps = steps_of(tokenizer, "normalizer") + pre_tokenizers
    if model["type"] == "BPE" and model.get("byte_fallback") and steps and all(map(_only_marks_spaces, steps)):
        return SENTENCEPIECE
    raise Unsupported(
        "llama.cpp would cut text differently from this tokenizer. GGUF takes lehr's own tokenizers, the byte-level "
        "ones of GPT-2, SmolLM, Llama 3, Mistral and Qwen, and SentencePiece's BPE."
    )


def steps_of(tokenizer: dict[str, Any], part: str) -> list[dict[str, Any]]:
    """List the steps of a tokenizer.json's `normalizer` or `pre_tokenizer`."""
    step = tokenizer.get(part)
    if step is None:
        return []
    return step.get("pretokenizers", step.get("normalizers", [step]))


def _only_marks_spaces(step: dict[str, Any]) -> bool:
    """Whether a step does no more than write SentencePiece's ▁ for a space, or before the text."""
    if step["type"] == "Replace":
        return step["pattern"] in ({"String": " "}, {"Regex": r"\A▁"})
    return step["type"] == "Prepend" or (step["type"] == "Metaspace" and not step.get("split", True))


def _step_name(step: dict[str, Any]) -> str | None:
    """Name one step of a pre-tokenizer as the keys of _PRE_TOKENIZERS do. An unknown step gives None."""
    if step.get("type") == "ByteLevel" and not step["add_prefix_space"]:
        return "gpt-2" if step.get("use_regex", True) else "bytes"
    if step.get("type") == "Digits" and step["individual_digits"]:
        return "digits"
    if step.get("behavior") == "Isolated" and "pattern" in step:
        return step["pattern"].get("Regex")
    return None
