"""Train or fetch a tokenizer."""

from typing import Any

from lehr.data.corpus import documents
from lehr.data.tokenizer import Tokenizer, save_bytes_tokenizer, train_bpe
from lehr.params.data import TokenizerSettings
from lehr.pipeline.context import Context


def run(context: Context) -> dict[str, Any]:
    """Write tokenizer.json and its config."""
    settings = TokenizerSettings.model_validate(context.settings)
    if settings.kind == "bytes":
        save_bytes_tokenizer(context.out)
    else:
        folders = [context.project.folder(f"sources/{name}") for name in settings.train_on]
        train_bpe((text for f in folders for text in documents(f, "train")), settings.asked_size(), context.out)
    return {"vocab_size": Tokenizer(context.out).size}
