"""Token ids of text in which some spans carry loss. No token lies across the edge of a span."""

import json
import re
import unicodedata
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby, pairwise
from operator import itemgetter
from typing import Any

import numpy as np
import tokenizers

from lehr.data.sft.messages import Unteachable
from lehr.data.tokens.tokenizer import Tokenizer

_SHIELD = "\U0010fffd"  # A private character, put inside a special token's name to keep it from being read as one.


class SpanTokenizer:
    """Tokenises what a chat template wrote, in which a special token's name is that token unless it is shielded."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._added = {token.content: token for token in tokenizer.backend.get_added_tokens_decoder().values()}
        self.special = special_tokens(tokenizer)
        """The id of each special token, by its name."""
        eos_name = str(tokenizer.backend.id_to_token(tokenizer.stop))
        self.special.setdefault(eos_name, tokenizer.stop)
        self.marker = any_of(sorted(self.special, key=len, reverse=True))
        """Matches the name of any special token."""

    def shielded(self, value: Any) -> Any:
        """Keep the names of special tokens from being read as such, in all strings of a JSON value."""
        if isinstance(value, str):
            escaped = value.replace(_SHIELD, _SHIELD * 2)  # One that the text itself holds must survive.
            return self.marker.sub(lambda match: match[0][0] + _SHIELD + match[0][1:], escaped)
        if isinstance(value, dict):
            return {self.shielded(key): self.shielded(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [self.shielded(inner) for inner in value]
        return value

    def encode(self, text: str, edges: Sequence[int]) -> tuple[list[int], list[bool]]:
        """Return the ids of a text, and for each whether it is in a span: after an odd number of the edges."""
        if _SHIELD not in text:  # In one piece where possible, as other tools encode it.
            encoding = self._backend_with_special_tokens.encode(text, add_special_tokens=False)
            token_starts, token_ends = np.array(encoding.offsets, dtype=np.int64).reshape(-1, 2).T
            edges_up_to_start = np.searchsorted(edges, token_starts, "right")
            edges_before_end = np.searchsorted(edges, token_ends, "left")
            straddles_an_edge = edges_before_end > edges_up_to_start
            if not straddles_an_edge.any():
                return encoding.ids, (edges_before_end % 2 == 1).tolist()
        return self._encode_in_pieces(text, edges)

    def encode_continuation(self, text: str) -> list[int]:
        """Return the ids of plain text that goes on from other text, so without SentencePiece's leading space."""
        return self._continuing_backend.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def check(self, text: str, edges: Sequence[int], ids: Sequence[int], loss: Sequence[bool]) -> list[str]:
        """Check that the tokens with loss decode to the spans between the edges. Return notes on lesser changes."""
        runs = decoded_runs(self.tokenizer, ids, loss)
        sections = [text[start:end] for start, end in pairwise([0, *edges, len(text)])]
        if [run for run, _ in runs] == [section for section in sections if section]:
            return []

        meant = "".join(sections[1::2])
        written = "".join(run for run, carries_loss in runs if carries_loss)
        if _letters(written) != _letters(meant):
            kept = _letters(written)
            lost = next((word for word in re.findall(r"\w+|\S", meant) if _letters(word) not in kept), meant)
            raise Unteachable(f"the tokenizer cannot write {lost[:30]!r}")
        decoded = "".join(run for run, _ in runs)
        if _letters(decoded) != _letters(text):
            return ["the tokenizer cannot write some characters of the prompt"]
        if self._as_written(decoded) != self._as_written(text):
            return ["the tokenizer changes the spacing, the case or the form of some characters"]
        return []

    def _as_written(self, text: str) -> list[str]:
        """Return a text without what makes no difference: how accents are composed, and space by special tokens."""
        return [piece.strip() for piece in self.marker.split(unicodedata.normalize("NFC", text))]

    def _encode_in_pieces(self, text: str, edges: Sequence[int]) -> tuple[list[int], list[bool]]:
        """Cut a text at the edges and around each special token, and encode each piece as it would be in its place."""
        pieces = []
        for section, (start, end) in enumerate(pairwise([0, *edges, len(text)])):
            pieces += [(piece, section % 2 == 1) for piece in self.marker.split(text[start:end]) if piece]
        ids: list[int] = []
        in_span: list[bool] = []
        for index, (piece, piece_in_span) in enumerate(pieces):
            before = pieces[index - 1][0] if index > 0 else ""
            after = pieces[index + 1][0] if index + 1 < len(pieces) else ""
            piece_ids = self._encode_piece(piece, before, after)
            ids += piece_ids
            in_span += [piece_in_span] * len(piece_ids)
        return ids, in_span

    def _encode_piece(self, piece: str, before: str, after: str) -> list[int]:
        if piece in self.special:
            return [self.special[piece]]
        # A special token may be set to swallow the white space beside it.
        if before in self._added and self._added[before].rstrip:
            piece = piece.lstrip()
        if after in self._added and self._added[after].lstrip:
            piece = piece.rstrip()
        starts_anew = not before or (before in self.special and self._starts_anew_after_special_tokens)
        text = unshielded(piece)
        return self.tokenizer.encode(text) if starts_anew else self.encode_continuation(text)

    @cached_property
    def _starts_anew_after_special_tokens(self) -> bool:
        """Whether text after a special token is encoded like the start of a text. Older SentencePiece files do so."""
        after_special = self._backend_with_special_tokens.encode(f"{next(iter(self.special))}a").ids[1:]
        return after_special == self.tokenizer.encode("a")

    @cached_property
    def _backend_with_special_tokens(self) -> tokenizers.Tokenizer:
        """A copy of the tokenizer that reads a special token's name as that token."""
        spec = json.loads(self.tokenizer.backend.to_str())
        spec["post_processor"] = None  # It may trim white space from the tokens' offsets.
        return tokenizers.Tokenizer.from_str(json.dumps(spec))

    @cached_property
    def _continuing_backend(self) -> tokenizers.Tokenizer:
        """A copy of the tokenizer that puts no space before a text."""
        spec = json.loads(self.tokenizer.backend.to_str())
        steps = {name: _without_prefix_space(spec[name]) for name in ("normalizer", "pre_tokenizer")}
        if all(spec[name] == step for name, step in steps.items()):
            return self.tokenizer.backend
        backend = tokenizers.Tokenizer.from_str(json.dumps(spec | steps))
        backend.encode_special_tokens = True
        return backend


def _without_prefix_space(step: Any) -> Any:
    """Return a normaliser or pre-tokenizer of tokenizer.json, with each of the three ways to add a space turned off."""
    if isinstance(step, list):
        return [_without_prefix_space(inner) for inner in step]
    if not isinstance(step, dict):
        return step
    if step.get("type") == "Prepend":
        return {"type": "Sequence", "normalizers": []}
    if step.get("type") == "Metaspace":
        return step | {"prepend_scheme": "never"}
    if step.get("add_prefix_space"):
        return step | {"add_prefix_space": False}
    return {key: _without_prefix_space(inner) for key, inner in step.items()}


def _letters(text: str) -> str:
    """Return what any tokenizer must keep of a text: not its white space, its case, or its ligatures and the like."""
    return unicodedata.normalize("NFKC", "".join(unicodedata.normalize("NFKC", text).casefold().split()))


def decoded_runs(tokenizer: Tokenizer, ids: Sequence[int], loss: Sequence[bool]) -> list[tuple[str, bool]]:
    """Return the text of each run of tokens that carry loss or do not, and which of the two it is.

    A run is decoded after the one before it, since some tokenizers drop a space at the start of what they decode.
    """
    runs = []
    before: list[int] = []
    for carries_loss, run in groupby(zip(ids, loss, strict=True), key=itemgetter(1)):
        run_ids = [token for token, _ in run]
        runs.append((tokenizer.decode(before + run_ids)[len(tokenizer.decode(before)) :], carries_loss))
        before = run_ids
    return runs


def unshielded(text: str) -> str:
    """Undo `SpanTokenizer.shielded`: remove each single shield, and turn each doubled one back into one."""
    return re.sub(f"{_SHIELD}({_SHIELD}?)", r"\1", text)


def any_of(names: Sequence[str]) -> re.Pattern[str]:
    """Return a pattern for any of the names. It is a group, so that `split` keeps the names."""
    alternatives = "|".join(map(re.escape, names))
    return re.compile(f"({alternatives})")


def special_tokens(tokenizer: Tokenizer) -> dict[str, int]:
    """Return the id of each special token, by its name."""
    added_tokens = tokenizer.backend.get_added_tokens_decoder()
    return {token.content: token_id for token_id, token in added_tokens.items() if token.special}
