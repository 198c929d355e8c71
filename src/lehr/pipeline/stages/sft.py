"""Fine-tune a model on prompts and completions."""

from collections.abc import Sequence
from typing import Any

import torch

from lehr.data.pairs import Example, encode_pair
from lehr.data.records import read_records
from lehr.data.split import held_out
from lehr.data.tokenizer import Tokenizer, copy_tokenizer
from lehr.errors import LehrError
from lehr.model.base import LanguageModel
from lehr.model.load import load_model
from lehr.model.lora import add_adapters, merge_adapters
from lehr.params.optimizer import OptimizerSettings
from lehr.params.schedule import Schedule
from lehr.params.tuning import Sft
from lehr.pipeline.context import Context
from lehr.pipeline.training import train_stage
from lehr.train.job import Job
from lehr.train.pairs_feed import PairsFeed, collate
from lehr.train.ranks import Ranks


def run(context: Context) -> dict[str, Any]:
    """Write the tuned model, with any adapters merged in."""
    settings, base, ranks = Sft.model_validate(context.settings), context.need("model").folder, context.ranks
    tokenizer, model = Tokenizer(base), load_model(base).to(ranks.device)
    training: list[Example] = []
    validation: list[Example] = []
    overlong = 0
    for record in read_records(settings.pairs, context.project.root):
        prompt = record.fill(settings.prompt)
        example = encode_pair(prompt, record.fill(settings.completion), tokenizer)
        if len(example.ids) > model.context + 1:
            overlong += 1
        else:
            (validation if held_out(prompt, settings.validation) else training).append(example)
    if not training:
        raise LehrError(f"sft.{context.spec.name}.pairs: no example is left to train on; {overlong} are too long.")
    before = _completion_loss(model, validation, ranks)
    torch.manual_seed(settings.seed)
    if settings.method == "lora":
        add_adapters(model, settings.rank, 2 * settings.rank)
    feed = PairsFeed(training, settings.epochs, settings.batch_examples, settings.seed)
    curve = Schedule(name="cosine", warmup=0.03, floor=0.1).curve(feed.steps, 1)
    optimizer = OptimizerSettings(name="adamw", lr=settings.lr, clip=1.0)
    identity = [context.spec.essence(), context.digest("model")]
    facts = train_stage(context, Job(context.spec.name, model, feed, optimizer, curve, identity, settings.seed))
    if facts["status"] == "done":
        merge_adapters(model)
        facts["completion_loss"] = {"before": before, "after": _completion_loss(model.eval(), validation, ranks)}
        if ranks.leader:
            model.save(context.out)
            copy_tokenizer(base, context.out)
    examples = {"train": len(training), "validation": len(validation), "dropped": {"overlong": overlong}}
    return facts | model.sizes() | {"examples": examples}


@torch.no_grad()
def _completion_loss(model: LanguageModel, examples: Sequence[Example], ranks: Ranks) -> float | None:
    if not examples:
        return None
    nats = sum(float(model(collate([each]).to(ranks.device), per_token=True).sum()) for each in ranks.share(examples))
    return sum(ranks.gather(nats)) / sum(sum(each.loss) for each in examples)
