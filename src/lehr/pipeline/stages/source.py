"""Read a source of text or ready-made tokens, and split it into a training set and a validation set."""

from collections import Counter
from typing import Any

from lehr.data.corpus.build import write_corpus
from lehr.data.tokens.ready_made import TokenSource
from lehr.errors import about
from lehr.params.data import Source
from lehr.pipeline.context import Context
from lehr.pipeline.stages.shared import inputs
from lehr.pipeline.store.sources_lock import content_ids


def run(context: Context) -> dict[str, Any]:
    """Write the source's documents or tokens, split."""
    source = Source.model_validate(context.settings)
    dropped: Counter[str] = Counter()
    files, validation_files = inputs.source_files(context, source, dropped)
    ids: dict[str, str] = {}  # Of each file's content, under which the work on that file is cached.
    for path, listed in ((source.path, files), (str(source.validation), validation_files)):
        if listed:
            ids.update(zip([file.location for file in listed], content_ids(context.project, path, listed), strict=True))
    pieces, label = inputs.pieces(context), context.spec.id
    with about(f"sources.{context.spec.name}"):
        if source.kind == "tokens":
            return TokenSource(source, ids, pieces, context.out).write(files, validation_files, label, dropped)
        return write_corpus(source, files, validation_files, ids, pieces, context.out, label, dropped)
