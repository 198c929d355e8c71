"""Score a model, and draw a few samples."""

from typing import Any

from lehr.data.records import read_records
from lehr.data.tokenizer import Tokenizer
from lehr.disk import write_json
from lehr.evaluate.text import score_text
from lehr.model.generate import generate
from lehr.model.load import load_model
from lehr.params.results import Eval
from lehr.pipeline.context import Context
from lehr.pipeline.inputs import validation_texts


def run(context: Context) -> dict[str, Any]:
    """Write scores.json."""
    folder, ranks = context.need("model").folder, context.ranks
    model, tokenizer = load_model(folder).to(ranks.device), Tokenizer(folder)
    sets = {name: list(validation_texts(context, name)) for name in context.settings["sources"]}
    for name, values in context.settings["evals"].items():
        entry = Eval.model_validate(values)
        sets[name] = [record.get(entry.field) for record in read_records(entry.path, context.project.root)]
    scores = {name: score_text(model, tokenizer, texts, ranks) for name, texts in sets.items() if texts}
    if ranks.leader:
        samples = []
        for prompt in context.settings["prompts"]:
            ids = generate(model, [tokenizer.boundary, *tokenizer.encode(prompt)], 48, [tokenizer.stop], 0.8)
            samples.append({"prompt": prompt, "text": tokenizer.decode(list(ids))})
        write_json(context.out / "scores.json", {"evals": scores, "samples": samples})
    return {}
