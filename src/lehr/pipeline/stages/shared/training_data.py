"""The search of all that a model was trained on for the items of its evaluation."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lehr.console import Progress
from lehr.data.corpus.leaks import Hashes, HashSet, Mask, Words, among, batched, digest_of, distinct
from lehr.data.corpus.parts import parts
from lehr.data.io.files import File
from lehr.data.pieces import in_parallel
from lehr.data.sft.samples import SampleReader
from lehr.data.tokens.shards import Shard, open_shards, read_listing
from lehr.data.tokens.tokenizer import Tokenizer
from lehr.errors import LehrError
from lehr.evaluate.seen import probe_of
from lehr.params.methods import METHODS
from lehr.pipeline.context import Context
from lehr.pipeline.spec import Artefact, Spec, with_secrets
from lehr.pipeline.stages.shared import inputs

_DECODED_AT_ONCE = 1 << 18
_COUNTED_TOKENS = 1 << 22
"""How many of each source's tokens are counted, for the score that counts alone would get."""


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
        self.retold: list[str] = self.lineage.get("retold", [])
        """The sources that synthetic examples were written from. Their held-out text was seen, in other words."""
        self._chunks: list[_Chunk] = []
        for source, gates in self.lineage["sources"].items():
            self._add_source(source, gates)
        self._fine_tunes: list[tuple[SampleReader, list[File]]] = []
        for model in () if context.share else self.lineage["fine_tunes"]:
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
        elif not context.share and (shards := self._local_shards(source)):  # Decoding them takes the model's tokenizer.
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
        method = METHODS[spec.kind]
        settings = method.settings.model_validate(spec.settings | {"bad_rows": "skip"})
        try:
            files, _ = inputs.example_files(self.context, spec, settings)
        except LehrError:  # A clone may have the results without the raw files.
            self.unchecked.append(spec.id)
        else:
            self._fine_tunes.append((method.encoder_class().Reader(settings), files))

    def seen(self, item_sets: Sequence[Sequence[Any]]) -> list[Mask]:
        """Return which passages or questions of each set were seen. Every rank calls this, and searches a share."""
        if not item_sets:
            return []
        probes = [probe_of(items, self.length) for items in item_sets]
        wanted = HashSet(probe.hashes for probe in probes)
        by_digest = {digest_of(probe.hashes): probe.hashes for probe in probes}
        pieces = inputs.pieces(self.context)
        chunks = list(pieces.mine("search", self._chunks)) if pieces.share else self.context.ranks.share(self._chunks)
        progress = Progress(f"{self.context.spec.name}: searching its training text", len(chunks))
        is_found = np.zeros(len(wanted.hashes), bool)
        for done, hashes in enumerate(in_parallel(partial(self._search_chunk, wanted, by_digest), chunks), 1):
            is_found[np.searchsorted(wanted.hashes, hashes)] = True
            progress.update(done)
        pieces.end()
        found_by_rank = self.context.ranks.gather(np.flatnonzero(is_found).tolist())
        in_text = HashSet(wanted.hashes[found] for found in found_by_rank)

        examples = [texts for reader, files in self._fine_tunes for texts in reader.training_texts(files)]
        # A short text may be a whole example, or one of its messages.
        texts = (text for example in examples for text in (" ".join(example), *example))
        in_examples = HashSet([self._search(wanted, batched(texts))])
        return [probe.seen(in_text, in_examples, map(" ".join, examples)) for probe in probes]

    def _search_chunk(self, wanted: HashSet, by_digest: Mapping[str, Hashes], chunk: _Chunk) -> Hashes:
        """Return the wanted hashes that a chunk has.

        Each probe's are cached apart, so that models with other evaluations share them. The chunk is read at most once.
        """
        search = cache(lambda: self._search(wanted, chunk.batches()))

        def of_probe(hashes: Hashes) -> Hashes:
            return search()[among(search(), hashes)]

        pieces = inputs.pieces(self.context)
        return distinct(
            pieces.array(["seen", chunk.identity, probe, self.length], partial(of_probe, hashes))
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
