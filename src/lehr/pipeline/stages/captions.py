"""Tokenise the captions of a source of media."""

from typing import Any

import numpy as np

from lehr.data.media.clips import Clips, Ragged
from lehr.data.tokens.tokenizer import Tokenizer
from lehr.pipeline.context import Context


def run(context: Context) -> dict[str, Any]:
    """Write each training part's captions as ids, in the order of its matrices."""
    clips = Clips(context.need("source").folder)
    tokenizer = Tokenizer(context.need("tokenizer").folder)
    tokens = 0
    for part in clips.parts["train"]:
        captions = [np.array(ids, np.uint32) for ids in tokenizer.encode_all(clips.captions(part))]
        Ragged.write(captions, context.out, part)
        tokens += sum(map(len, captions))
    return {"tokens": tokens, "bytes": None, "dtype": "uint32"}
