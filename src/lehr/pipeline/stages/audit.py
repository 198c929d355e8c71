"""Report how well a tokenizer suits each source and language."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from lehr.data.corpus.parts import documents
from lehr.data.io.text_stream import take
from lehr.data.records import read_lines
from lehr.data.tokens.tokenizer import Tokenizer
from lehr.disk import write_json
from lehr.errors import LehrError
from lehr.pipeline.context import Context
from lehr.pipeline.stages.shared import inputs

SAMPLE_BYTES = 2_000_000
_TEXTS_PER_BATCH = 64


def run(context: Context) -> dict[str, Any]:
    """Write audit.json, which holds the same figures as the facts."""
    tokenizer = Tokenizer(context.need("tokenizer").folder)
    sources = {}
    for name in context.settings["sources"]:
        folder = context.need(f"source:{name}").folder
        figures = _measure(tokenizer, documents(folder, "validation"))  # None if the source holds nothing out.
        sources[name] = figures or _measure(tokenizer, documents(folder, "train"))
    facts = {"vocab_size": tokenizer.size, "sources": sources, "parity": _parity(context, tokenizer)}
    write_json(context.out / "audit.json", {"format": 1, **facts})
    return facts


def _parity(context: Context, tokenizer: Tokenizer) -> dict[str, float]:
    """Compare the tokens that each language takes for the same sentences."""
    key = f"tokenizers.{context.spec.name}.parallel"
    by_language = {}
    for language, path in context.settings["parallel"].items():
        lines = list(read_lines(inputs.files(context, f"{key}.{language}", path)))
        while lines and not lines[-1].strip():  # Blank lines at the end of a file are no sentences.
            lines.pop()
        by_language[language] = lines
    if not by_language:
        return {}
    lengths = {len(lines) for lines in by_language.values()}
    if len(lengths) > 1 or 0 in lengths:
        counts = ", ".join(f"{language} has {len(lines):,}" for language, lines in by_language.items())
        raise LehrError(f"params.yaml: {key}: the files must have the same number of lines, and some. {counts}.")
    tokens = {language: sum(map(len, tokenizer.encode_all(lines))) for language, lines in by_language.items()}
    return {language: count / tokens[context.settings["parity_to"]] for language, count in tokens.items()}


def _measure(tokenizer: Tokenizer, texts: Iterable[str]) -> dict[str, Any] | None:
    """Measure how well a tokenizer suits the start of some texts. White space sets words apart."""
    measured_texts = take(iter(texts), SAMPLE_BYTES, lambda text: len(text.encode()))
    size = sum(len(text.encode()) for text in measured_texts)
    id_is_used = np.zeros(tokenizer.size, bool)
    tokens = 0
    for start in range(0, len(measured_texts), _TEXTS_PER_BATCH):
        for ids in tokenizer.encode_all(measured_texts[start : start + _TEXTS_PER_BATCH]):
            id_is_used[ids] = True
            tokens += len(ids)
    if not tokens:
        return None

    words = sum(len(text.split()) for text in measured_texts)
    return {
        "bytes_per_token": size / tokens,
        "tokens_per_word": tokens / max(words, 1),
        "vocabulary_used": float(id_is_used.mean()),
        "bytes": size,
    }
