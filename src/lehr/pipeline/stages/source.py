"""Read a source of text or ready-made tokens, and split it into a training set and a validation set."""

from collections import Counter
from typing import Any

from lehr.data.corpus.build import write_corpus
from lehr.data.io.files import File
from lehr.data.tokens.ready_made import TokenSource
from lehr.errors import LehrError
from lehr.params.data import Source
from lehr.pipeline.context import Context
from lehr.pipeline.stages.shared import inputs
from lehr.pipeline.store.sources_lock import content_ids


def run(context: Context) -> dict[str, Any]:
    """Write the source's documents or tokens, split."""
    source = Source.model_validate(context.settings)
    dropped: Counter[str] = Counter()
    files, validation_files = inputs.source_files(context, source, dropped)
    ids = _ids_by_location(context, source.path, files)
    if validation_files:
        ids |= _ids_by_location(context, str(source.validation), validation_files)
    try:
        pieces, label = inputs.pieces(context), context.spec.id
        if source.kind == "tokens":
            return TokenSource(source, ids, pieces, context.out).write(files, validation_files, label, dropped)
        return write_corpus(source, files, validation_files, ids, pieces, context.out, label, dropped)
    except LehrError as error:
        raise LehrError(f"sources.{context.spec.name}: {error}") from None


def _ids_by_location(context: Context, path: str, files: list[File]) -> dict[str, str]:
    """Return an id of each file's content, under which the work on that file is cached."""
    locations = [file.location for file in files]
    return dict(zip(locations, content_ids(context.project, path, files), strict=True))
