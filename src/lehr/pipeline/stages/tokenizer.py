"""Train or fetch a tokenizer."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from lehr.data.corpus.documents import cut
from lehr.data.corpus.parts import Part, parts
from lehr.data.hashing import permutation
from lehr.data.io.files import local_path
from lehr.data.model_files import hub_tokenizer, install_tokenizer, local_tokenizer, tokenizer_on_hub
from lehr.data.tokens.tokenizer import Tokenizer, save_bytes_tokenizer, train_bpe
from lehr.errors import about
from lehr.params.data import DISTINCT_WORD_BYTES, TokenizerSettings
from lehr.pipeline.context import Context

_CHUNK_CHARACTERS = 4096  # Text is sampled in chunks, so that one long document cannot fill the sample.
# BPE's trainer is quadratic in the length of a word, so longer words than this are cut.
_LONGEST_WORD = 256
_LETTERS_ALONE = bytes(byte if byte > 127 or chr(byte).isalpha() else ord(" ") for byte in range(256))
_ENDLESS_WORD = re.compile(rf"(?<!\S)\S{{{_LONGEST_WORD},}}")


def run(context: Context) -> dict[str, Any]:
    """Write tokenizer.json and its config."""
    settings = TokenizerSettings.model_validate(context.settings)
    key = f"tokenizers.{context.spec.name}"
    with about(key):
        if settings.origin is not None:
            commit = context.spec.files[f"{key}.from"].get("revision")  # Only a tokenizer from the Hub has one.
            if commit:
                files = hub_tokenizer(tokenizer_on_hub(settings.origin), commit)
            else:
                files = local_tokenizer(local_path(settings.origin, context.project.home))
            install_tokenizer(files, settings.eos_token, context.out)
        elif settings.kind == "bytes":
            save_bytes_tokenizer(context.out, settings.specials())
        else:
            folders = {name: context.gated[name].folder for name in settings.train_on}
            weights = settings.train_on if isinstance(settings.train_on, dict) else None
            sampled = partial(sample, folders, weights)
            train_bpe(
                sampled(affordable_bytes(sampled, settings.sample_bytes)),
                settings.asked_size(),
                context.out,
                settings.specials(),
            )
    size = Tokenizer(context.out).size
    if settings.train_on and size < settings.asked_size():
        notice = f"{key}: the text has enough pairs for {size:,} entries, not {settings.asked_size():,}."
        return {"vocab_size": size, "message": f"{notice} Models get the smaller vocabulary."}
    return {"vocab_size": size}


def affordable_bytes(sampled: Callable[[int], Iterable[str]], most: int) -> int:
    """Return how large a sample may be, so that its distinct words fit the trainer's memory."""
    while most > DISTINCT_WORD_BYTES:
        words: set[bytes] = set()
        text_bytes = distinct_bytes = 0
        for text in sampled(most):
            data = text.encode()
            new_words = set(data.translate(_LETTERS_ALONE).split()) - words
            words |= new_words
            text_bytes += len(data)
            distinct_bytes += sum(map(len, new_words))
            if distinct_bytes > DISTINCT_WORD_BYTES:
                break
        else:
            break
        # The rest of the sample may be of another kind, so it shrinks by at most half at a time.
        most = max(DISTINCT_WORD_BYTES, most // 2, int(0.9 * text_bytes))
    return most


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
    for text in (text for part in chosen_parts for texts in part.batches() for text in texts):
        for chunk in cut([text], _CHUNK_CHARACTERS):
            size = len(chunk.encode())
            copies, credit = divmod(credit + size * rate, size)
            yield from [chunk] * int(copies)
