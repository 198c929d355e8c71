"""Tokenising a corpus into shards. Where tiktoken must give the same ids, it does the work, since it is faster."""

import json
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lehr.console import Progress
from lehr.data.corpus.leaks import batched
from lehr.data.corpus.parts import Part
from lehr.data.io.text_stream import take
from lehr.data.pieces import Piece, Pieces
from lehr.data.tokens.shards import dtype_for, write_listing, write_tokens
from lehr.data.tokens.tokenizer import SPLIT_PATTERN, Tokenizer, byte_letters, byte_level
from lehr.disk import file_digest, link

# The kinds of character. _UNSEEN is 0, so a table of zeros has classified nothing yet.
_UNSEEN, _OTHER, _SPACE, _TOO_NEW = range(4)
_CODE_POINTS = 0x110000
_LONGEST_RUN = 10_000  # Characters of one kind in a row. Much longer runs are left to the tokenizers library.
_CHARACTERS_AT_ONCE = 8 << 20
_WORDS_AT_ONCE = 4096
_SEPARATOR = "\uffff"  # Unicode reserves it for such uses.
# By a character's last byte in UTF-8. No white space lies beyond U+3000.
_MAY_END_WHITE_SPACE = np.isin(
    np.arange(256), [chr(code).encode()[-1] for code in range(0x3001) if chr(code).isspace()]
)
_GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def write_shards(
    parts: Sequence[Part], tokenizer: Tokenizer, pieces: Pieces, folder: Path, label: str
) -> dict[str, Any]:
    """Write a shard for each part, and return their counts."""
    shards = []
    for number, piece in enumerate(tokenise(parts, tokenizer, pieces, label)):
        link(piece.folder / "tokens.npy", folder / f"{number:05d}.npy")
        link(piece.folder / "starts.npy", folder / f"{number:05d}.starts.npy")
        shards.append({"file": f"{number:05d}.npy", "tokens": piece.facts["tokens"]})
    facts = write_listing(shards, dtype_for(tokenizer.size).name, tokenizer.size, folder)
    return facts | {"bytes": sum(part.bytes for part in parts)}


def tokenise(parts: Sequence[Part], tokenizer: Tokenizer, pieces: Pieces, label: str) -> Iterator[Piece]:
    """Yield a cached piece for each part, with its tokens and the offsets at which its documents start."""
    encoder = BulkEncoder(tokenizer)
    tokenizer_identity = [file_digest(tokenizer.folder / "tokenizer.json"), tokenizer.boundary]
    progress = Progress(label, sum(part.bytes for part in pieces.mine("tokenise", parts)))
    sizes_done = []

    def piece_for(part: Part) -> Piece:
        piece = pieces.get(["shard", tokenizer_identity, part.digest], partial(_tokenise_part, part, encoder))
        sizes_done.append(part.bytes)
        progress.update(sum(sizes_done))
        return piece

    return pieces.spread("tokenise", piece_for, parts)


def _tokenise_part(part: Part, encoder: "BulkEncoder", folder: Path) -> dict[str, Any]:
    """Write a part's tokens.npy and starts.npy, and return its count of tokens."""
    dtype = dtype_for(encoder.tokenizer.size)
    document_lengths = [np.zeros(1, np.int64)]  # After a 0, their running sum gives the documents' starts.

    def chunks() -> Iterator[NDArray[np.integer]]:
        batches = part.batches()
        while group := take(batches, _CHARACTERS_AT_ONCE, lambda texts: sum(map(len, texts))):
            ids, lengths = encoder.encode([text for texts in group for text in texts])
            document_lengths.append(lengths + 1)
            yield np.insert(ids, np.cumsum(lengths) - lengths, encoder.tokenizer.boundary).astype(dtype)

    count = write_tokens(chunks(), dtype, folder / "tokens.npy")
    starts = np.cumsum(np.concatenate(document_lengths))[:-1]
    np.save(folder / "starts.npy", starts.astype("<u4"))
    return {"tokens": count}


class Encoded(NamedTuple):
    """The ids of some texts, one text after another."""

    ids: NDArray[np.uint32]
    lengths: NDArray[np.int64]

    @classmethod
    def of(cls, by_text: Sequence[Sequence[int]]) -> "Encoded":
        """Join a list of ids for each text."""
        return cls(np.fromiter(chain.from_iterable(by_text), np.uint32), np.fromiter(map(len, by_text), np.int64))


class BulkEncoder:
    """Tokenises a corpus for its shards, with exactly the ids of `Tokenizer.encode_all`. Threads may share one."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.fast = _as_tiktoken(tokenizer)
        """The same vocabulary in tiktoken, or None if tiktoken might give other ids."""
        self._kind_by_code_point = np.zeros(_CODE_POINTS, np.uint8)

    def encode(self, texts: Sequence[str]) -> Encoded:
        """Return the ids of the texts. Most words recur, so each distinct one is encoded once."""
        if self.fast is None:  # Its tokens may span words. The library takes much memory for each character.
            encoded = [Encoded.of(self.tokenizer.encode_all(batch)) for batch in batched(texts)]
            return Encoded(*map(np.concatenate, zip(*encoded, strict=True)))
        words, first_words = _words(texts)
        table = words.dictionary_encode()
        starts = range(0, len(table.dictionary), _WORDS_AT_ONCE)
        encoded = [self._encode_words(table.dictionary.slice(start, _WORDS_AT_ONCE).to_pylist()) for start in starts]
        ids, lengths = map(np.concatenate, zip(*encoded, Encoded.of([]), strict=True))

        entries = np.frombuffer(table.indices.buffers()[1], np.int32, len(words))
        counts = lengths.astype(np.int32)[entries]
        ends = np.cumsum(counts, dtype=np.int32)
        # Each id of the result lies as far from its word's end as it does among the ids of the distinct words.
        places = np.repeat(np.cumsum(lengths, dtype=np.int32)[entries] - ends, counts)
        places += np.arange(len(places), dtype=np.int32)
        return Encoded(ids[places], np.diff(np.append(0, ends)[first_words]))

    def _encode_words(self, words: list[str]) -> Encoded:
        joined = _SEPARATOR.join([*words, ""])
        if joined.count(_SEPARATOR) == len(words) and self._suits_tiktoken(words):
            with suppress(ValueError):  # tiktoken's regular expressions have limits of their own.
                ids = self.fast.encode_to_numpy(joined, allowed_special="all")
                is_separator = ids == self.tokenizer.size
                return Encoded(ids[~is_separator], np.diff(np.flatnonzero(is_separator), prepend=-1) - 1)
        return Encoded.of(self.tokenizer.encode_all(words))

    def _suits_tiktoken(self, texts: Sequence[str]) -> bool:
        """Whether there is no endless word or gap, and no character that the two libraries might class differently."""
        kinds = self._character_kinds(" ".join(texts))
        if kinds.max(initial=0) >= _TOO_NEW:
            return False
        # Any run of twice _LONGEST_RUN characters covers a whole row, and that row then holds only one kind.
        whole_rows = len(kinds) // _LONGEST_RUN
        rows = kinds[: whole_rows * _LONGEST_RUN].reshape(-1, _LONGEST_RUN)
        has_endless_run = (rows.min(axis=1) == rows.max(axis=1)).any()
        return not has_endless_run

    def _character_kinds(self, text: str) -> NDArray[np.uint8]:
        """Return the kind of each character. A character is classified when it is first seen."""
        code_points = np.frombuffer(text.encode("utf-32-le"), "<u4")
        kinds = self._kind_by_code_point.take(code_points)
        if kinds.all():
            return kinds
        for code_point in np.unique(code_points[kinds == _UNSEEN]).tolist():
            self._kind_by_code_point[code_point] = _kind(chr(code_point))
        return self._kind_by_code_point.take(code_points)


def _words(texts: Sequence[str]) -> tuple[pa.Array, NDArray[np.int64]]:
    """Cut texts before each space that follows no white space. Both split patterns start a token there.

    Also return the number of each text's first word, and after those the number of words.
    """
    encoded = [text.encode() for text in texts]
    text_starts = np.cumsum([0, *map(len, encoded)])
    data = np.frombuffer(b"".join(encoded), np.uint8)
    starts_word = np.append(data == ord(" "), True)
    spaces = np.flatnonzero(starts_word[1:-1])
    starts_word[spaces[_MAY_END_WHITE_SPACE[data[spaces]]] + 1] = False
    starts_word[text_starts] = True
    offsets = np.flatnonzero(starts_word).astype(np.int32)
    words = pa.StringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(data))
    return words, np.searchsorted(offsets, text_starts)


def _kind(character: str) -> int:
    # Each library has its own edition of Unicode's tables. They agree on all that Python 3.11 knows, up to 14.0.
    # A later Python knows more, so its letters, marks and numbers are looked up in 3.2, the one old edition it keeps.
    category = unicodedata.category(character)
    if unicodedata.unidata_version != "14.0.0" and category[0] in "LMN":
        category = unicodedata.ucd_3_2_0.category(character)
    if category == "Cn":  # Unassigned.
        return _TOO_NEW
    return _SPACE if character.isspace() else _OTHER


def _as_tiktoken(tokenizer: Tokenizer) -> Any:
    """Return the same vocabulary in tiktoken, or None unless the two libraries must agree.

    tokenizers merges the pairs on its list, and tiktoken any pair that spells a token. That comes to the same if
    each token has one merge, in the order of the ids, and is what its own text encodes to.
    """
    saved = json.loads(tokenizer.backend.to_str())
    pattern = _split_pattern(saved["pre_tokenizer"] or {})
    if pattern is None or not _is_plain_bpe(saved):
        return None

    vocabulary = saved["model"]["vocab"]
    letters = byte_letters()
    if not all(letter in vocabulary for letter in letters):
        return None

    merged_tokens = ["".join(pair) for pair in saved["model"]["merges"]]
    merged_ids = [vocabulary.get(token, -1) for token in merged_tokens]
    one_merge_each_in_order = merged_ids == sorted(set(merged_ids))
    if not one_merge_each_in_order:
        return None

    byte_of_letter = {letter: byte for byte, letter in enumerate(letters)}
    model = tokenizer.backend.model
    for token in merged_tokens:
        spells_bytes = set(token) <= byte_of_letter.keys()
        if not spells_bytes or len(model.tokenize(token)) != 1:
            return None

    import tiktoken

    ranks = {}
    for token in (*letters, *merged_tokens):
        token_bytes = bytes(byte_of_letter[letter] for letter in token)
        ranks[token_bytes] = vocabulary[token]
    return tiktoken.Encoding(
        "lehr", pat_str=pattern, mergeable_ranks=ranks, special_tokens={_SEPARATOR: tokenizer.size}
    )


def _split_pattern(pre_tokenizer: dict[str, Any]) -> str | None:
    """Return the regular expression by which a pre-tokenizer splits text, if that is lehr's or GPT-2's."""
    if pre_tokenizer == json.loads(byte_level().to_str())["pre_tokenizer"]:
        return SPLIT_PATTERN
    is_byte_level = pre_tokenizer.get("type") == "ByteLevel"
    if is_byte_level and pre_tokenizer["use_regex"] and not pre_tokenizer["add_prefix_space"]:
        return _GPT2_PATTERN
    return None


def _is_plain_bpe(saved: dict[str, Any]) -> bool:
    """Whether a tokenizer.json is a BPE with no option set, no normalizer, and no added tokens but special ones."""
    options = {key: value for key, value in saved["model"].items() if value and key not in ("vocab", "merges")}
    if options != {"type": "BPE"} or saved["normalizer"] is not None:
        return False
    return all(token["special"] for token in saved["added_tokens"])
