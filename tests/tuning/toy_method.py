"""A toy method: the model continues each prompt, and learns what a teacher would have written at each token of that."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

from lehr.data.sft.examples import Example
from lehr.methods.fine_tuning import CompletionLoss, FineTuning
from lehr.model.loss import IGNORE
from lehr.params.methods import METHODS
from lehr.train.loaders.feed import OnPolicyFeed
from lehr.train.loaders.pairs_feed import PairsFeed


def run(context):
    settings = METHODS["mimic"].settings.model_validate(context.settings)
    tuning = FineTuning(context, settings)
    feed = tuning.feed(OwnReplies, tokens=settings.sampled_tokens)
    return tuning.tune(feed, partial(divergence, teacher=tuning.other_model("teacher")), CompletionLoss(tuning))


class OwnReplies(PairsFeed, OnPolicyFeed):
    def __init__(self, examples, *arguments, tokens):
        super().__init__(list(examples), *arguments)
        self.prompts = [example.ids[: example.loss.argmax()].tolist() for example in examples]
        self.sampled_tokens = tokens

    def sample(self, model, step):
        for item in self.items(step):
            ids = list(self.prompts[item])
            for _ in range(self.sampled_tokens):
                logits = model.logits(torch.tensor([ids], device=model.head_weight().device))
                ids.append(int(torch.multinomial(logits[0, -1].float().softmax(0), 1)))
            self.examples[item] = Example.of(ids, np.arange(len(ids)) >= len(self.prompts[item]))


def divergence(model, batch, teacher):
    sampled = batch.targets != IGNORE
    wanted = teacher.batch_logits(batch)[sampled].softmax(-1)
    return F.kl_div(model.batch_logits(batch)[sampled].log_softmax(-1), wanted, reduction="sum"), {}
