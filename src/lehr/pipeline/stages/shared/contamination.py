"""The documents that a gate leaves out of training, since they have held-out text."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from lehr.data.corpus.documents import LONG, cut
from lehr.data.corpus.leaks import (
    COPY_WORDS,
    MOST_CHARACTERS,
    Hashes,
    HashSet,
    Mask,
    Originals,
    Passages,
    among,
    batched,
    digest_of,
    distinct,
    ngrams,
)
from lehr.data.corpus.parts import Part, held_out_hashes, parts
from lehr.data.corpus.split import IN_MEMORY_BYTES
from lehr.data.pieces import in_parallel
from lehr.data.records import Reader
from lehr.disk import digest
from lehr.errors import LehrError
from lehr.params.data import Reading
from lehr.pipeline.context import Context
from lehr.pipeline.stages.shared import inputs


def screen(context: Context) -> tuple[dict[str, dict[str, list[int]]], dict[str, Any]]:
    """Return the numbers of the documents that training must skip, by source and shard, and the gate's facts.

    A document that another source holds out, whole or in part, is skipped. One that only shares an n-gram with
    held-out text is skipped under `overlap: drop`.
    """
    modes, length = context.settings["checks"], context.settings["words"]
    unwanted = HashSet(_held_out_ngrams(context) if "drop" in modes.values() else [])

    def overlaps(texts: list[str]) -> Mask:
        hashes, text_of_ngram = ngrams(texts, length)
        return np.bincount(text_of_ngram[unwanted.has(hashes)], minlength=len(texts)) > 0

    pieces = inputs.pieces(context)
    found = {}
    for name, mode in modes.items():
        source_parts = list(pieces.mine("search", parts(context.need(f"text:{name}").folder)))
        key = ["overlapping", digest_of(unwanted.hashes), length]
        overlapping = list(_search(context, key, source_parts, overlaps)) if mode == "drop" else []
        found[name] = _held_out_by_others(context, name, source_parts), overlapping
    pieces.end()

    skipped: dict[str, dict[str, list[int]]] = {}
    dropped: dict[str, dict[str, int]] = {}
    for name, (skips, overlapping) in found.items():
        counts = Counter({"held out by another source": sum(int(skip.sum()) for skip in skips)})
        for skip, overlaps_in_part in zip(skips, overlapping, strict=False):
            counts["overlaps held-out text"] += int((overlaps_in_part & ~skip).sum())
            skip |= overlaps_in_part
        if all(skip.all() for skip in skips):
            causes = ", ".join(f"{reason}: {count:,}" for reason, count in (+counts).items())
            raise LehrError(f"{context.spec.name}: no document of sources.{name} is left to train on ({causes}).")
        if counts.total():
            dropped[name] = dict(+counts)  # A Counter's unary plus leaves out the zeros.
            skipped[name] = {
                str(shard): np.flatnonzero(skip).tolist() for shard, skip in enumerate(skips) if skip.any()
            }
    return skipped, {"dropped": dropped}


def _held_out_by_others(context: Context, name: str, source_parts: Sequence[Part]) -> list[Mask]:
    """Return which documents of each part another source of the mixture holds out, or has held out a passage of."""
    others = [other for other in context.settings["sources"] if other != name]
    hashes = distinct(held_out_hashes(context.need(f"source:{other}").folder) for other in others)
    whole = [among(part.rows()["hash"], hashes) for part in source_parts]

    texts: list[str] = []
    for other in context.settings.get("divided", ()):
        if other != name and sum(part.bytes for part in parts(context.need(f"text:{other}").folder)) <= IN_MEMORY_BYTES:
            texts += inputs.validation_texts(context, other)
    if not texts or not source_parts or context.settings["checks"][name] == "ignore":
        return whole
    originals = Originals(Passages.in_batches(texts, np.arange(len(texts)), COPY_WORDS))

    def are_copies(batch: list[str]) -> Mask:
        return Passages(batch, np.arange(len(batch)), COPY_WORDS).copies(originals, share=0)

    found = _search(context, ["copies", digest(texts)], source_parts, are_copies)
    either = [copies | mask for copies, mask in zip(found, whole, strict=True)]
    # Rather than lose most of a source, the run trains on those passages, and its scores leave them out.
    return either if np.concatenate(either).mean() <= 0.5 else whole


def _held_out_ngrams(context: Context) -> Iterator[Hashes]:
    """Yield the n-grams of each validation set of a gate's mixture, and of each evaluation."""

    def texts(entry: dict[str, Any]) -> Iterator[str]:
        # A bad row is for the evaluation to report.
        options = Reading.model_validate(entry["reading"] | {"bad_rows": "skip"})
        for key, path in entry["paths"].items():
            for record in Reader(options).all(inputs.files(context, key, path)):
                yield from _strings(record.fields)

    sets = [inputs.validation_texts(context, name) for name in context.settings["sources"]]
    sets += [texts(entry) for entry in context.settings["evals"].values()]
    for held_out in sets:
        for batch in batched(held_out, MOST_CHARACTERS):
            yield ngrams(batch, context.settings["words"])[0]


def _strings(value: Any) -> Iterator[str]:
    """Yield every string in a record, however deep. A long string comes in several passages."""
    if isinstance(value, str):
        yield from cut([value], LONG)
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _strings(inner)


def _search(context: Context, key: object, source_parts: Sequence[Part], test: Callable[..., Mask]) -> Iterator[Mask]:
    """Yield for each part which of its documents pass a test of a batch of texts. That is cached under a key."""
    pieces = inputs.pieces(context)

    def search(part: Part) -> Mask:
        return pieces.array([key, part.digest], lambda: np.concatenate([test(texts) for texts in part.batches()]))

    return in_parallel(search, source_parts)
