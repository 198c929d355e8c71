"""Tokenise a source's training split."""

from typing import Any

from lehr.pipeline.context import Context


def run(context: Context) -> dict[str, Any]:
    """Write the shards, unless no mixture reads them."""
    if context.settings.get("unused"):
        return {}
    from lehr.data.corpus import parts, read_part
    from lehr.data.shards import write_shards
    from lehr.data.tokenizer import Tokenizer

    tokenizer = Tokenizer(context.need("tokenizer").folder)
    return write_shards(map(read_part, parts(context.need("source").folder, "train")), tokenizer, context.out)
