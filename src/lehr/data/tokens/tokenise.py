"""Tokenising a corpus into shards. Where tiktoken must give the same ids, it does the work, since it is faster."""

import json
import unicodedata
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lehr.console import Progress
from lehr.data.corpus.parts import Part
from lehr.data.pieces import Piece, Pieces, granted_cores, in_parallel, one_ahead
from lehr.data.tokens.shards import dtype_for, write_listing, write_tokens
from lehr.data.tokens.tokenizer import SPLIT_PATTERN, Tokenizer, byte_letters, byte_level
from lehr.disk import file_digest, link

# The kinds of character. _UNSEEN is 0, so a table of zeros has classified nothing yet.
_UNSEEN, _OTHER, _SPACE, _TOO_NEW = range(4)
_CODE_POINTS = 0x110000
_LONGEST_RUN = 10_000  # Characters of one kind in a row. Much longer runs are left to the tokenizers library.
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


def tokenise(parts: Sequence[Part], tokenizer: Tokenizer, pieces: Pieces, label: str) -> list[Piece]:
    """Return a cached piece for each part, with its tokens and the offsets at which its documents start."""
    encoder = BulkEncoder(tokenizer)
    tokenizer_identity = [file_digest(tokenizer.folder / "tokenizer.json"), tokenizer.boundary]
    progress = Progress(label, sum(part.bytes for part in parts))

    def piece_for(part: Part) -> Piece:
        key = ["shard", tokenizer_identity, part.digest]
        return pieces.get(key, lambda folder: _tokenise_part(part, encoder, encoding_pool, folder))

    tokenised = []
    bytes_done = 0
    # The parts' own threads only read and write. They share this pool, so encoding keeps to the granted cores.
    with ThreadPoolExecutor(granted_cores()) as encoding_pool:
        for part, piece in zip(parts, in_parallel(piece_for, parts), strict=True):
            tokenised.append(piece)
            bytes_done += part.bytes
            progress.update(bytes_done)
    return tokenised


def _tokenise_part(part: Part, encoder: "BulkEncoder", pool: Executor, folder: Path) -> dict[str, Any]:
    """Write a part's tokens.npy and starts.npy, and return its count of tokens."""
    dtype = dtype_for(encoder.tokenizer.size)
    document_lengths = [np.zeros(1, np.int64)]  # After a 0, their running sum gives the documents' starts.

    def chunks() -> Iterator[NDArray[np.integer]]:
        for documents in one_ahead(pool, encoder.encode, part.batches()):
            lengths = np.array([len(ids) + 1 for ids in documents], np.int64)
            document_lengths.append(lengths)
            tokens = np.full(lengths.sum(), encoder.tokenizer.boundary, dtype)
            for ids, end in zip(documents, np.cumsum(lengths).tolist(), strict=True):
                tokens[end - len(ids) : end] = ids  # One boundary token stays before each document.
            yield tokens

    count = write_tokens(chunks(), dtype, folder / "tokens.npy")
    starts = np.cumsum(np.concatenate(document_lengths))[:-1]
    np.save(folder / "starts.npy", starts.astype("<u4"))
    return {"tokens": count}


class BulkEncoder:
    """Tokenises a corpus for its shards, with exactly the ids of `Tokenizer.encode_all`. Threads may share one."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.fast = _as_tiktoken(tokenizer)
        """The same vocabulary in tiktoken, or None if tiktoken might give other ids."""
        self._kind_by_code_point = np.zeros(_CODE_POINTS, np.uint8)

    def encode(self, texts: Sequence[str]) -> Sequence[NDArray[np.uint32] | list[int]]:
        """Return the ids of each text."""
        if self.fast is not None and self._suits_tiktoken(texts):
            with suppress(ValueError):  # tiktoken's regular expressions have limits of their own.
                return [self.fast.encode_to_numpy(text, disallowed_special=()) for text in texts]
        return self.tokenizer.encode_all(texts)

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
    return tiktoken.Encoding("lehr", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})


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
