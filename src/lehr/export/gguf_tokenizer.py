"""A tokenizer and its chat template, as the keys of a GGUF file."""

import json
import re
from typing import Any

import gguf

from lehr.data.sft.chat import Chat, adds_bos
from lehr.data.sft.chat_templates import PLAIN
from lehr.export.gguf_support import SENTENCEPIECE, splitting_of, steps_of

_UNUSED_MERGE = "\u2400 \u2401"  # llama.cpp insists on a merge. These two are not in the byte alphabet.
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


def add_tokenizer(writer: gguf.GGUFWriter, chat: Chat, vocab_size: int) -> None:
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
    writer.add_chat_template(chat.source)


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
