"""Tokenise a source's training split."""

from typing import Any

from lehr.errors import about
from lehr.pipeline.context import Context


def run(context: Context) -> dict[str, Any]:
    """Write the shards, unless no mixture reads them."""
    if context.settings.get("unused"):
        return {}
    from lehr.data.corpus.parts import parts
    from lehr.data.tokens.ready_made import adopt_tokens
    from lehr.data.tokens.tokenise import write_shards
    from lehr.data.tokens.tokenizer import Tokenizer
    from lehr.pipeline.stages.shared.inputs import pieces

    tokenizer = Tokenizer(context.need("tokenizer").folder)
    source = context.need("source").folder
    if context.settings.get("ready"):  # The source is ready-made tokens.
        with about(f"sources.{context.spec.name}"):
            return adopt_tokens(source, tokenizer, context.out)
    return write_shards(parts(source), tokenizer, pieces(context), context.out, context.spec.id)
