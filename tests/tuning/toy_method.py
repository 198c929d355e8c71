"""A toy method: the model continues each prompt, and learns what a teacher would have written at each token of that."""

from functools import partial

import numpy as np
import torch.nn.functional as F

from lehr.data.sft.examples import Example
from lehr.inference.generate import Completion, Sampler, complete
from lehr.methods.fine_tuning import CompletionLoss, FineTuning
from lehr.model.loss import IGNORE
from lehr.params.methods import METHODS
from lehr.train.loaders.feed import OnPolicyFeed
from lehr.train.loaders.pairs_feed import PairsFeed


def run(context):
    settings = METHODS["mimic"].settings.model_validate(context.settings)
    tuning = FineTuning(context, settings)
    feed = tuning.feed(OwnReplies, tokens=settings.sampled_tokens)
    return tuning.tune(feed, partial(divergence, teacher=tuning.other_models["teacher"]), CompletionLoss(tuning))


class OwnReplies(PairsFeed, OnPolicyFeed):
    def __init__(self, examples, *arguments, tokens):
        super().__init__(list(examples), *arguments)
        self.prompts = [example.ids[: example.loss.argmax()].tolist() for example in examples]
        self.sampled_tokens = tokens

    def sample(self, model, step):
        items = self.items(step)
        replies = [Completion(self.prompts[item], self.sampled_tokens, seed=step * 1000 + item) for item in items]
        for item, reply in zip(items, complete(model, replies, sampler=Sampler(temperature=1)), strict=True):
            ids = self.prompts[item] + reply
            self.examples[item] = Example.of(ids, np.arange(len(ids)) >= len(self.prompts[item]))
        return {}


def divergence(model, batch, teacher):
    sampled = batch.targets != IGNORE
    wanted = teacher.batch_logits(batch)[sampled].softmax(-1)
    return F.kl_div(model.batch_logits(batch)[sampled].log_softmax(-1), wanted, reduction="sum"), {}
