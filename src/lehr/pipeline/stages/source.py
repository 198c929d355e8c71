"""Read a source and split it."""

from typing import Any

from lehr.data.corpus import write_corpus
from lehr.data.records import read_records
from lehr.params.data import Source
from lehr.pipeline.context import Context


def run(context: Context) -> dict[str, Any]:
    """Write the source's documents, split by their hashes."""
    source = Source.model_validate(context.settings)
    texts = (record.get(source.field) for record in read_records(source.path, context.project.root))
    return write_corpus(texts, source.validation, context.out)
