"""The `Tokenizer` that all of lehr uses: loading and training one, and checking it against a model or a text."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import Regex, decoders, models, pre_tokenizers, trainers

from lehr.disk import digest, link, read_json, write_json
from lehr.errors import LehrError
from lehr.params.data import SPECIAL_TOKENS

# The pattern that llama.cpp knows as "qwen35". Unlike GPT-2's, it keeps combining marks with their word.
SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "audio-codec.safetensors",  # A codec is to sound or video what the tokenizer is to text.
    "video-codec.safetensors",
)
_USUAL_EOS_TOKENS = ("<|endoftext|>", "</s>", "<|end_of_text|>", "<eos>")


class Tokenizer:
    """The tokenizer in a folder, whether lehr trained it or not. Training, scoring and generation all use this class.

    It adds no tokens of its own, and reads a special token's name as plain text.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self.backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:  # The library raises nothing narrower.
            raise LehrError(f"{folder / 'tokenizer.json'} does not load as a tokenizer: {error}") from None
        self.backend.encode_special_tokens = True  # This is not saved in the file.
        self.backend.no_truncation()
        self.backend.no_padding()
        self.size = max(self.backend.get_vocab().values()) + 1
        config_file = folder / "tokenizer_config.json"
        self.config = read_json(config_file) if config_file.exists() else {}

        eos_id = self._special_id("eos_token", _USUAL_EOS_TOKENS)
        if eos_id is None:
            eos_token = self.config.get("eos_token")
            cause = f"no token {eos_token!r}" if eos_token else "no end-of-text token"
            raise LehrError(f"the tokenizer in {folder} has {cause}. Name one of its tokens as `eos_token`.")
        bos_id = self._special_id("bos_token")
        self.stop: int = eos_id
        """The token that ends a completion (EOS)."""
        self.boundary: int = eos_id if bos_id is None else bos_id
        """The token before every document: BOS if the tokenizer has one, or else EOS."""

    def _special_id(self, key: str, usual_names: Sequence[str] = ()) -> int | None:
        """Return the id of the token that the tokenizer's files name under `key`. If they name none, try the usual."""
        older_file = self.folder / "special_tokens_map.json"
        if key not in self.config and older_file.exists():
            token = read_json(older_file).get(key)
        else:
            token = self.config.get(key)
        if isinstance(token, dict):
            token = token["content"]
        ids = map(self.backend.token_to_id, [token] if token else usual_names)
        return next((token_id for token_id in ids if token_id is not None), None)

    def encode(self, text: str) -> list[int]:
        """Return the ids of a text."""
        return self.encode_all([text])[0]

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the ids of each text. This uses all cores."""
        encodings = self.backend.encode_batch_fast(list(texts), add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of some ids, special tokens included."""
        return self.backend.decode(list(ids), skip_special_tokens=False)


def copy_tokenizer(source: Path, target: Path) -> None:
    """Put a tokenizer's files, byte for byte, into another folder."""
    for name in TOKENIZER_FILES:
        if (source / name).exists():
            link(source / name, target / name)


def train_bpe(texts: Iterable[str], vocab_size: int, folder: Path, specials: Sequence[str] = SPECIAL_TOKENS) -> None:
    """Train a byte-level BPE. A corpus with too few pairs gives fewer entries than asked."""
    backend = byte_level()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=list(specials),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    # Were a special token also a word of the vocabulary, plain text could turn into it.
    for special in specials:
        ids_as_plain_text = [token.id for token in backend.model.tokenize(special)]
        if backend.token_to_id(special) in ids_as_plain_text:
            raise LehrError(f"the special token '{special}' is also a word of the text. Try '<|{special}|>'.")
    _save(backend, folder)


def save_bytes_tokenizer(folder: Path, specials: Sequence[str] = SPECIAL_TOKENS) -> None:
    """Write a tokenizer whose ids are the bytes themselves, followed by the special tokens."""
    vocabulary = {letter: byte for byte, letter in enumerate(byte_letters())}
    backend = byte_level(models.BPE(vocabulary, merges=[]))
    backend.add_special_tokens(list(specials))
    _save(backend, folder)


def byte_letters() -> list[str]:
    """Return the letter that stands for each byte in a byte-level vocabulary.

    As in GPT-2, a printable byte stands for itself, and the others take the code points from 256 on.
    """
    printable = {ord(letter) for letter in pre_tokenizers.ByteLevel.alphabet() if ord(letter) < 256}
    spare = iter(range(256, 512))
    return [chr(byte if byte in printable else next(spare)) for byte in range(256)]


def byte_level(model: models.Model | None = None) -> tokenizers.Tokenizer:
    """Return a byte-level tokenizer that splits text in lehr's way. Without a model, it has an untrained BPE."""
    backend = tokenizers.Tokenizer(model or models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(SPLIT_PATTERN), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    return backend


def _save(backend: tokenizers.Tokenizer, folder: Path) -> None:
    names = dict.fromkeys(("bos_token", "eos_token", "pad_token"), SPECIAL_TOKENS[0])
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", **names})
    backend.save(str(folder / "tokenizer.json"))


def require_fit(tokenizer: Tokenizer, vocab_size: int) -> None:
    """Refuse a tokenizer of which the model lacks more than added tokens that it can do without.

    Published models lack such tokens, as for an image or for padding. That does no harm until a text holds one.
    """
    added = tokenizer.backend.get_added_tokens_decoder()
    needed = [token_id for token_id in tokenizer.backend.get_vocab().values() if token_id not in added]
    if max(tokenizer.boundary, tokenizer.stop, *needed) >= vocab_size:
        raise LehrError(f"its tokenizer has {tokenizer.size:,} entries, and the model only {vocab_size:,}.")


def text_can_exceed(tokenizer: Tokenizer, vocab_size: int) -> bool:
    """Whether plain text can turn into a token that the model lacks. It never turns into a special one."""
    added = tokenizer.backend.get_added_tokens_decoder()
    return any(token_id >= vocab_size and not token.special for token_id, token in added.items())


def require_embeddings(
    tokenizer: Tokenizer, vocab_size: int, sequences: Iterable[Sequence[int] | NDArray[np.integer]]
) -> None:
    """Stop if a sequence holds a token that the model lacks. On a GPU, the lookup would fail without saying why."""
    if tokenizer.size <= vocab_size:
        return
    for ids in sequences:
        highest = int(np.max(ids, initial=0))
        if highest >= vocab_size:
            token = tokenizer.backend.id_to_token(highest)
            raise LehrError(
                f"the text holds the token {token!r}, whose id is {highest:,}, and the model has embeddings only for "
                f"{vocab_size:,}. Take it out of the text, or give the model more with `resize_token_embeddings`."
            )


def lost_bytes(tokenizer: Tokenizer, texts: Sequence[str], encoded: Sequence[Sequence[int]]) -> int:
    """Count the bytes of some texts that do not come back when their ids are decoded.

    A tokenizer may have an unknown token, or lower-case its text. A model pays no bits for what is lost.
    """
    total = 0
    for text, ids in zip(texts, encoded, strict=True):
        total += min(_missing_bytes(text, decoded) for decoded in _decodings(tokenizer, ids))
    return total


def _decodings(tokenizer: Tokenizer, ids: Sequence[int]) -> Iterator[str]:
    """Yield the text of some ids. A tokenizer that was saved without a decoder loses nothing if a usual one works."""
    yield tokenizer.decode(ids)
    if tokenizer.backend.decoder is None:
        tokens = [tokenizer.backend.id_to_token(token_id) or "" for token_id in ids]
        yield decoders.ByteLevel().decode(tokens)
        yield decoders.Metaspace().decode(tokens)


def _missing_bytes(text: str, decoded: str) -> int:
    """Count the bytes of the characters that occur less often after decoding. That needs no alignment of the two."""
    if decoded == text:
        return 0
    missing = _characters(text) - _characters(decoded)
    return sum(len(character.encode()) * count for character, count in missing.items())


def _characters(text: str) -> Counter[str]:
    # Many sound tokenizers compose accents, or take the space at a text's start for their own mark. Neither is a loss.
    return Counter(unicodedata.normalize("NFC", text).strip())


def vocabulary_digest(tokenizer_json: dict[str, Any]) -> str:
    """Return a hash that two tokenizers share if each id stands for the same text, but for any added tokens."""
    return digest(tokenizer_json["model"]["vocab"])
