"""The text that a tokenizer is trained on, and the figures that it is judged by."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lehr.data.corpus.documents import cut
from lehr.data.corpus.parts import Part, parts
from lehr.data.hashing import permutation
from lehr.data.io.text_stream import take
from lehr.data.tokenizer.tokenizer import Tokenizer

_CHUNK_CHARACTERS = 4096  # Text is sampled in chunks, so that one long document cannot fill the sample.
_TEXTS_PER_BATCH = 64
# BPE's trainer is quadratic in the length of a word, so longer words than this are cut.
_LONGEST_WORD = 256
_ENDLESS_WORD = re.compile(rf"(?<!\S)\S{{{_LONGEST_WORD},}}")


def sample(folders: Mapping[str, Path], weights: Mapping[str, float] | None, most: int) -> Iterator[str]:
    """Yield at most `most` bytes of training text, spread evenly over each source.

    Without weights, the sources count by their sizes. With them, a source that is short of its share is repeated.
    """
    parts_by_source = {name: parts(folder) for name, folder in sorted(folders.items())}
    sizes = {name: sum(part.bytes for part in source_parts) for name, source_parts in parts_by_source.items()}
    shares = weights or sizes
    total_bytes = min(most, sum(sizes.values()))

    for name, source_parts in parts_by_source.items():
        quota = total_bytes * shares[name] / sum(shares.values())
        for text in _sample_source(source_parts, quota):
            if _ENDLESS_WORD.search(text):
                yield from cut([text], _LONGEST_WORD)
            else:
                yield text


def _sample_source(source_parts: Sequence[Part], quota: float) -> Iterator[str]:
    """Yield about `quota` bytes of a source, in chunks at even intervals."""
    chosen_parts: list[Part] = []
    chosen_bytes = 0
    for number in permutation(len(source_parts), "sample").tolist():
        if chosen_bytes < 16 * quota or len(chosen_parts) < 32:  # No need to read all of a huge source.
            chosen_parts.append(source_parts[number])
            chosen_bytes += source_parts[number].bytes

    # Every byte that is read earns `rate` bytes of credit, and a copy of a chunk costs the chunk's size.
    rate = quota / chosen_bytes
    credit = 0.5
    for chunk in _chunks(chosen_parts):
        size = len(chunk.encode())
        copies, credit = divmod(credit + size * rate, size)
        for _ in range(int(copies)):
            yield chunk


def _chunks(source_parts: Sequence[Part]) -> Iterator[str]:
    for part in source_parts:
        for texts in part.batches():
            for text in texts:
                yield from cut([text], _CHUNK_CHARACTERS)


def measure(tokenizer: Tokenizer, texts: Iterable[str], most: int) -> dict[str, Any] | None:
    """Measure how well a tokenizer suits the first `most` bytes of some texts. White space sets words apart."""
    measured_texts = take(iter(texts), most, lambda text: len(text.encode()))
    size = sum(len(text.encode()) for text in measured_texts)
    id_is_used = np.zeros(tokenizer.size, bool)
    tokens = 0
    for start in range(0, len(measured_texts), _TEXTS_PER_BATCH):
        for ids in tokenizer.encode_all(measured_texts[start : start + _TEXTS_PER_BATCH]):
            id_is_used[ids] = True
            tokens += len(ids)
    if not tokens:
        return None

    words = sum(len(text.split()) for text in measured_texts)
    return {
        "bytes_per_token": size / tokens,
        "tokens_per_word": tokens / max(words, 1),
        "vocabulary_used": float(id_is_used.mean()),
        "bytes": size,
    }


def parity(tokenizer: Tokenizer, lines: Mapping[str, Sequence[str]], reference: str) -> dict[str, float]:
    """Return the tokens that each language needs for the same sentences, relative to the reference language."""
    tokens = {language: sum(map(len, tokenizer.encode_all(sentences))) for language, sentences in lines.items()}
    return {language: count / tokens[reference] for language, count in tokens.items()}
