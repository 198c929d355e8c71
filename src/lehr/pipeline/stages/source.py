"""Read a source and split it."""

from collections import Counter
from typing import Any

from lehr.data.corpus import write_corpus
from lehr.data.files import File, without
from lehr.data.token_source import TokenSource
from lehr.errors import LehrError
from lehr.params.data import Source
from lehr.pipeline import inputs
from lehr.pipeline.context import Context
from lehr.pipeline.lock import content_ids


def run(context: Context) -> dict[str, Any]:
    """Write the source's documents or tokens, split."""
    source, key = Source.model_validate(context.settings), f"sources.{context.spec.name}"
    dropped: Counter[str] = Counter()
    ids: dict[str, str] = {}

    def listed(setting: str, path: str) -> list[File]:
        files = inputs.files(context, f"{key}.{setting}", path, dropped)
        ids.update(zip((file.location for file in files), content_ids(context.project, path, files), strict=True))
        return files

    own = listed("validation", source.validation) if isinstance(source.validation, str) else []
    held = {file.location for file in own}
    every = [file for file in listed("path", source.path) if file.location not in held]
    files = without(every, source.exclude)
    dropped["excluded file"] += len(every) - len(files)
    try:
        if not files:
            raise LehrError("`exclude` and `validation` leave none of its files to train on.")
        pieces, label = inputs.pieces(context), context.spec.id
        if source.kind == "tokens":
            return TokenSource(source, ids, pieces, context.out).write(files, own, label, dropped)
        return write_corpus(source, files, own, ids, pieces, context.out, label, dropped)
    except LehrError as error:
        raise LehrError(f"{key}: {error}") from None
