"""Report how well a tokenizer suits each source and language."""

from typing import Any

from lehr.data.corpus.parts import documents
from lehr.data.tokenizer.sample import measure, parity
from lehr.data.tokenizer.tokenizer import Tokenizer
from lehr.disk import write_json
from lehr.errors import LehrError
from lehr.pipeline.context import Context
from lehr.pipeline.stages.shared import inputs

SAMPLE_BYTES = 2_000_000


def run(context: Context) -> dict[str, Any]:
    """Write audit.json, which holds the same figures as the facts."""
    tokenizer = Tokenizer(context.need("tokenizer").folder)
    sources = {}
    for name in context.settings["sources"]:
        folder = context.need(f"source:{name}").folder
        figures = measure(tokenizer, documents(folder, "validation"), SAMPLE_BYTES)
        if not figures:  # The source holds nothing out.
            figures = measure(tokenizer, documents(folder, "train"), SAMPLE_BYTES)
        sources[name] = figures
    facts = {"vocab_size": tokenizer.size, "sources": sources, "parity": _parity(context, tokenizer)}
    write_json(context.out / "audit.json", {"format": 1, **facts})
    return facts


def _parity(context: Context, tokenizer: Tokenizer) -> dict[str, float]:
    """Compare the tokens that each language takes for the same sentences."""
    key = f"tokenizers.{context.spec.name}.parallel"
    by_language = {}
    for language, path in context.settings["parallel"].items():
        lines = list(inputs.lines(context, f"{key}.{language}", path))
        while lines and not lines[-1].strip():  # Blank lines at the end of a file are no sentences.
            lines.pop()
        by_language[language] = lines
    if not by_language:
        return {}
    lengths = {len(lines) for lines in by_language.values()}
    if len(lengths) > 1 or 0 in lengths:
        counts = ", ".join(f"{language} has {len(lines):,}" for language, lines in by_language.items())
        raise LehrError(f"params.yaml: {key}: the files must have the same number of lines, and some. {counts}.")
    return parity(tokenizer, by_language, context.settings["parity_to"])
