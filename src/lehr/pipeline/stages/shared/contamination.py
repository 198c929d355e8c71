"""Held-out text in the training data: a gate leaves documents out for it, and an evaluation finds what was seen."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lehr.console import Progress
from lehr.data.corpus.adjust_split import IN_MEMORY_BYTES
from lehr.data.corpus.corpus_files import Part, held_out_hashes, parts
from lehr.data.corpus.leaks import (
    COPY_WORDS,
    MOST_CHARACTERS,
    HashSet,
    Mask,
    Originals,
    Passages,
    among,
    batched,
    distinct,
)
from lehr.data.corpus.ngrams import Hashes, Words, ngrams
from lehr.data.corpus.read_documents import LONG, cut
from lehr.data.io.files import File
from lehr.data.io.pieces import Pieces, in_parallel
from lehr.data.sft.split import taught_texts
from lehr.data.tokenizer.text_tokenizer import Tokenizer
from lehr.data.tokens.shard_files import Shard, open_shards, read_listing
from lehr.disk import digest
from lehr.errors import LehrError
from lehr.evaluate.seen import Probe
from lehr.params.data import Reading
from lehr.params.tuning import FINE_TUNES
from lehr.pipeline.context import Context
from lehr.pipeline.spec import Artefact, Spec
from lehr.pipeline.stage_secrets import with_secrets
from lehr.pipeline.stages.shared import inputs

_DECODED_AT_ONCE = 1 << 18
_COUNTED_TOKENS = 1 << 22
"""How many of each source's tokens are counted, for the score that counts alone would get."""


def screen(context: Context) -> tuple[dict[str, dict[str, list[int]]], dict[str, Any]]:
    """Return the numbers of the documents that training must skip, by source and shard, and the gate's facts.

    A document that another source holds out, whole or in part, is skipped. One that only shares an n-gram with
    held-out text is skipped under `overlap: drop`.
    """
    modes, length = context.settings["checks"], context.settings["words"]
    unwanted = HashSet(_held_out_ngrams(context) if "drop" in modes.values() else [])
    skipped: dict[str, dict[str, list[int]]] = {}
    dropped: dict[str, dict[str, int]] = {}
    for name, mode in modes.items():
        source_parts = parts(context.need(f"text:{name}").folder)
        skips = _held_out_by_others(context, name, source_parts)
        counts = Counter({"held out by another source": sum(int(skip.sum()) for skip in skips)})
        if mode == "drop":
            search = partial(_overlapping, unwanted, length, inputs.pieces(context))
            for skip, overlapping in zip(skips, in_parallel(search, source_parts), strict=True):
                counts["overlaps held-out text"] += int((overlapping & ~skip).sum())
                skip |= overlapping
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
    if not texts or context.settings["checks"][name] == "ignore":
        return whole
    originals = Originals(Passages.in_batches(texts, np.arange(len(texts)), COPY_WORDS))
    key = ["copies", digest(texts)]

    def search(part: Part) -> Mask:
        batches = (Passages(batch, np.arange(len(batch)), COPY_WORDS) for batch in part.batches())
        return np.concatenate([batch.copies(originals, share=0) for batch in batches])

    def cached(part: Part) -> Mask:
        return _cached(inputs.pieces(context), [key, part.digest], partial(search, part))

    either = [copies | mask for copies, mask in zip(in_parallel(cached, source_parts), whole, strict=True)]
    # Rather than lose most of a source, the run trains on those passages, and its scores leave them out.
    return either if np.concatenate(either).mean() <= 0.5 else whole


def _held_out_ngrams(context: Context) -> Iterator[Hashes]:
    """Yield the n-grams of each validation set of a gate's mixture, and of each evaluation."""

    def texts(entry: dict[str, Any]) -> Iterator[str]:
        # A bad row is for the evaluation to report.
        options = Reading.model_validate(entry["reading"] | {"bad_rows": "skip"})
        for key, path in entry["paths"].items():
            for record in inputs.records(context, key, path, options):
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


def _overlapping(unwanted: HashSet, length: int, pieces: Pieces, part: Part) -> Mask:
    """Return which of a part's documents have an unwanted n-gram."""

    def search() -> Mask:
        masks = []
        for texts in part.batches():
            hashes, text_of_ngram = ngrams(texts, length)
            masks.append(np.bincount(text_of_ngram[unwanted.has(hashes)], minlength=len(texts)) > 0)
        return np.concatenate(masks)

    return _cached(pieces, ["overlapping", part.digest, _digest(unwanted.hashes), length], search)


def _digest(hashes: Hashes) -> str:
    return hashlib.sha256(hashes.tobytes()).hexdigest()


def _cached(pieces: Pieces, key: object, compute: Callable[[], NDArray[Any]]) -> NDArray[Any]:
    def build(folder: Path) -> dict[str, Any]:
        np.save(folder / "array.npy", compute())
        return {}

    return np.load(pieces.get(key, build).folder / "array.npy")


class _Chunk(NamedTuple):
    """A part or a shard of the training text."""

    identity: object
    batches: Callable[[], Iterable[list[str]]]


class TrainingData:
    """All that an evaluation's model and its ancestors were trained on, as `result_specs` lists it."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.lineage = context.settings["trained_on"]
        self.length: int = self.lineage["words"]
        """The words in an n-gram."""
        self.unchecked: list[str] = list(self.lineage["unchecked"])
        """The stages whose training data cannot be searched."""
        self._chunks: list[_Chunk] = []
        for source, gates in self.lineage["sources"].items():
            self._add_source(source, gates)
        self._fine_tunes: list[tuple[Any, list[File]]] = []
        for model in self.lineage["fine_tunes"]:
            self._add_fine_tune(context.need(f"tuned:{model}"))

    def _add_source(self, source: str, gates: Sequence[str]) -> None:
        context = self.context
        if f"sources/{source}" in self.unchecked:
            return
        if f"text:{source}" in context.spec.needs:
            skip_lists = [inputs.skipped_documents(context.need(f"gate:{gate}")).get(source, {}) for gate in gates]
            for number, part in enumerate(parts(context.need(f"text:{source}").folder)):
                skipped = sorted(set.intersection(*(set(each.get(str(number), ())) for each in skip_lists)))
                self._chunks.append(_Chunk([part.digest, skipped], partial(part.batches, skipped)))
        elif shards := self._local_shards(source):
            tokenizer = Tokenizer(context.need("model").folder)
            for number, shard in enumerate(shards):
                identity = [context.digest(f"shards:{source}"), number]
                self._chunks.append(_Chunk(identity, partial(_decoded, shard, tokenizer)))
        else:
            self.unchecked.append(f"sources/{source}")

    def _local_shards(self, source: str) -> list[Shard]:
        folder = self.context.need(f"shards:{source}").folder
        return [] if "url" in read_listing(folder)["shards"][0] else open_shards(folder)

    def _add_fine_tune(self, model: Artefact) -> None:
        project = self.context.project
        spec = Spec.from_essence(with_secrets(project, model.manifest["spec"]))
        settings = FINE_TUNES[spec.kind].model_validate(spec.settings)
        key = f"{spec.kind}.{spec.name}"
        try:
            files = inputs.pinned_files(project, spec, f"{key}.pairs", settings.pairs)
            if isinstance(settings.validation, str):  # Those files may lie in the folder that `pairs` names.
                held_out = inputs.pinned_files(project, spec, f"{key}.validation", settings.validation)
                locations = {file.location for file in held_out}
                files = [file for file in files if file.location not in locations]
        except LehrError:  # A clone may have the results without the raw files.
            self.unchecked.append(spec.id)
        else:
            self._fine_tunes.append((settings, files))

    def _examples(self) -> Iterator[list[str]]:
        for settings, files in self._fine_tunes:
            yield from taught_texts(settings, files)

    def seen(self, probes: Mapping[str, Probe]) -> dict[str, Mask]:
        """Return which items of each probe were seen. Every rank calls this, and searches a share of the text."""
        wanted = HashSet(probe.hashes for probe in probes.values())
        by_digest = {_digest(probe.hashes): probe.hashes for probe in probes.values()}
        chunks = self.context.ranks.share(self._chunks)
        progress = Progress(f"{self.context.spec.name}: searching its training text", len(chunks))
        is_found = np.zeros(len(wanted.hashes), bool)
        for done, hashes in enumerate(in_parallel(partial(self._search_chunk, wanted, by_digest), chunks), 1):
            is_found[np.searchsorted(wanted.hashes, hashes)] = True
            progress.update(done)
        for packed in self.context.ranks.gather(np.packbits(is_found).tobytes().hex()):
            is_found |= np.unpackbits(np.frombuffer(bytes.fromhex(packed), np.uint8), count=len(is_found)).view(bool)
        in_text = HashSet([wanted.hashes[is_found]])

        # A short text may be a whole example, or one of its messages.
        texts = (text for example in self._examples() for text in (" ".join(example), *example))
        in_examples = HashSet([self._search(wanted, batched(texts))])
        return {
            name: probe.seen(in_text, in_examples, map(" ".join, self._examples())) for name, probe in probes.items()
        }

    def _search_chunk(self, wanted: HashSet, by_digest: Mapping[str, Hashes], chunk: _Chunk) -> Hashes:
        """Return the wanted hashes that a chunk has.

        Each probe's are cached apart, so that models with other evaluations share them. The chunk is read at most once.
        """
        search = cache(lambda: self._search(wanted, chunk.batches()))

        def of_probe(hashes: Hashes) -> Hashes:
            return search()[among(search(), hashes)]

        pieces = inputs.pieces(self.context)
        return distinct(
            _cached(pieces, ["seen", chunk.identity, probe, self.length], partial(of_probe, hashes))
            for probe, hashes in by_digest.items()
        )

    def _search(self, wanted: HashSet, batches: Iterable[list[str]]) -> Hashes:
        is_found = np.zeros(len(wanted.hashes), bool)
        for texts in batches:
            hashes = Words(texts).fingerprints(self.length)
            is_found[np.searchsorted(wanted.hashes, hashes[wanted.has(hashes)])] = True
        return wanted.hashes[is_found]

    def token_counts(self, vocab_size: int) -> NDArray[np.int64] | None:
        """Count each token in a sample of the sources. Returns None if none of them has shards on this machine."""
        counts = np.zeros(vocab_size, np.int64)
        for source in self.lineage["sources"]:
            shards = self._local_shards(source)
            for shard in shards:
                counts += np.bincount(shard.read(0, _COUNTED_TOKENS // len(shards)), minlength=vocab_size)
        return counts if counts.any() else None


def _decoded(shard: Shard, tokenizer: Tokenizer) -> Iterator[list[str]]:
    """Yield the documents of a shard of ready-made tokens, a batch at a time."""
    for start in range(0, len(shard), _DECODED_AT_ONCE):
        ids = shard.read(start, start + _DECODED_AT_ONCE)
        documents = np.split(ids, np.flatnonzero(np.isin(ids, [tokenizer.boundary, tokenizer.stop])))
        yield tokenizer.backend.decode_batch([document.tolist() for document in documents])
