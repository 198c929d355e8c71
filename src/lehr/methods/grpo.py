"""Group relative policy optimisation (Shao et al. 2024), with TRL's default loss.

The model writes a group of replies to each prompt. A reply's advantage is its reward less the group's mean, over the
group's standard deviation, and each of its tokens is made likelier by so much. Each step samples anew, so there is no
older policy to clip against. There is no KL term, and so no second model.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

from lehr.analysis.intervals import Array
from lehr.analysis.scores import Score
from lehr.console import printable
from lehr.data.sft.answers import KnownAnswers
from lehr.data.sft.prompts import Prompt
from lehr.errors import LehrError
from lehr.evaluate.items import accepted, is_right
from lehr.inference.generate import Sampler
from lehr.methods.fine_tuning import FineTuning, disable_dropout
from lehr.methods.on_policy import (
    HeldOutReplies,
    RepliesFeed,
    Reply,
    Weighted,
    WeightedBatch,
    Writer,
    loss_of_logits,
    paired_change,
    paired_score,
)
from lehr.model.language_model import Batch, LanguageModel
from lehr.params.methods import Grpo
from lehr.params.plugin_use import RewardUse
from lehr.pipeline.context import Context
from lehr.registry.lookup import blaming, find
from lehr.train.job import idle_loss

# Of a supervised fine-tune's rate, which for lehr's own models is high. At a quarter of it, a tiny one collapsed.
_LR_SHARE_OF_DOWNLOAD, _LR_SHARE_OF_OWN = 0.25, 0.04
_LEAST_SPREAD = 1e-4  # As in TRL.
_ROOM = 4  # A reply gets so many times `max_tokens` to show that it knows the answer.


def run(context: Context) -> dict[str, Any]:
    """Write the tuned model, with any LoRA adapters merged in, and its score on the held-out prompts."""
    settings = Grpo.model_validate(context.settings)
    tuning = FineTuning(context, settings)
    disable_dropout(tuning.model)
    writer, judge = Writer(tuning, settings), Judge(tuning, settings)
    feed = tuning.feed(GroupFeed, writer=writer, judge=judge)
    lr_share = _LR_SHARE_OF_DOWNLOAD if tuning.model.profile.transformers else _LR_SHARE_OF_OWN
    return tuning.tune(feed, partial(policy_loss, sampler=writer.sampler), HeldOut(writer, judge), lr_share)


class Judge:
    """Gives rewards. A reply is only ever compared or handed to the user's function as text, and is never run."""

    def __init__(self, tuning: FineTuning, settings: Grpo) -> None:
        self.matching = settings.as_eval(tuning.encoder.chatted)
        self.rewards = [(use.weight, self.is_right if use.is_built_in else _plugin(use)) for use in settings.reward]
        prompts: list[Prompt] = tuning.training + tuning.held_out
        for prompt in prompts if settings.needs_answers else ():
            if not self._accepted(prompt):
                cause = f"`pattern` and `ignore` leave nothing of the answer of {prompt.example.where}"
                raise LehrError(f"params.yaml: {tuning.key}: {cause}. They apply to answers as well as to replies.")
        self.known = KnownAnswers(answer for prompt in prompts for answer in self._accepted(prompt))

    def _accepted(self, prompt: Prompt) -> list[str]:
        return accepted(self.matching, prompt.answers)

    def reward(self, prompt: Prompt, reply: str) -> float:
        """Return the weighted sum of the rewards."""
        return sum(weight * reward(prompt, reply) for weight, reward in self.rewards)

    def is_right(self, prompt: Prompt, reply: str) -> bool:
        """Match as an evaluation does. Under `contains`, listing all the answers would pay, so only one counts."""
        return is_right(self.matching, reply, prompt.answers, self.known, prompt.example.question)

    def has_answer(self, prompt: Prompt, reply: str) -> bool:
        """Whether a reply has the answer in any form: as the one that it gives, or the first that is news."""
        known, question = self.known, prompt.example.question
        asked = known.named_in(question)
        news = [answer for answer in known.named_in(reply) if answer not in asked]
        return any(
            known.is_among(each, self._accepted(prompt)) for each in (*news[:1], known.given_in(reply, question))
        )


def _plugin(use: RewardUse) -> Callable[[Prompt, str], float]:
    plugin = find("reward", use)
    function = plugin.with_settings(use)

    def reward(prompt: Prompt, reply: str) -> float:
        with blaming(plugin.file, f"{plugin.name} fails on a reply to {prompt.example.where}"):
            value = function(reply, dict(prompt.fields))
        if not isinstance(value, Real | np.bool_) or not math.isfinite(value):
            raise LehrError(f"{plugin} must return a finite number, and gave {value!r:.60} for {prompt.example.where}.")
        return float(value)

    return reward


def advantages(rewards: Array) -> Array:
    """Return those of one group. Equal rewards give exactly 0, which their rounded mean might not."""
    if rewards.min() == rewards.max():
        return np.zeros(len(rewards))
    return (rewards - rewards.mean()) / (rewards.std(ddof=1) + _LEAST_SPREAD)


class GroupFeed(RepliesFeed):
    """Weighs each reply by its advantage."""

    def __init__(self, *arguments: Any, writer: Writer, judge: Judge) -> None:
        super().__init__(*arguments, writer=writer)
        self.judge = judge
        self.last_reply: tuple[Prompt, Reply] | None = None

    def weighed(self, groups: dict[int, list[Reply]]) -> tuple[dict[int, list[Weighted]], dict[str, float]]:
        """Equal replies take one pass together, and those without an advantage take none. The gradient is the same."""
        ranks, prompts = self.writer.tuning.context.ranks, self.examples
        mine = ranks.share(list(groups))  # A plug-in may be slow, or not give every rank the same.
        judged = {item: [self.judge.reward(prompts[item], reply.text) for reply in groups[item]] for item in mine}
        rewards = {item: np.array(each) for of_rank in ranks.gather(judged) for item, each in of_rank.items()}
        taught = {}
        for item, group in groups.items():
            weights: dict[tuple[int, ...], float] = defaultdict(float)
            for reply, advantage in zip(group, advantages(rewards[item]), strict=True):
                weights[tuple(reply.ids)] += advantage
            prompt = prompts[item].ids
            taught[item] = [Weighted.after(prompt, ids, weight=weight) for ids, weight in weights.items() if weight]
            self.last_reply = prompts[item], group[0]
        no_signal = [not sequences for sequences in taught.values()]
        return taught, {"reward": np.mean([rewards[item] for item in groups]), "no_signal": np.mean(no_signal)}

    def why_no_signal(self) -> str:
        """Show a reply, and say what to try."""
        text = f"params.yaml: {self.writer.tuning.key}: all replies to each prompt have had the same reward so far, so "
        text += "there is nothing to learn from."
        if self.last_reply:
            prompt, reply = self.last_reply
            reward = self.judge.reward(prompt, reply.text)
            wanted = f", where the answer is {prompt.answers[0]!r:.60}" if prompt.answers else ""
            text += printable(f" For {prompt.example.where} it wrote {reply.text!r:.200}{wanted}, and got {reward:g}.")
            text += " That reply was cut off: raise `max_tokens`." if reply.is_cut_off else ""
        return (
            f"{text} If the replies are all wrong, check `match` and `pattern`, or first teach the task by `sft`. "
            "If they are all right or all the same, give harder prompts or a higher `temperature`."
        )


def policy_loss(model: LanguageModel, batch: Batch, sampler: Sampler) -> tuple[Tensor, dict[str, Tensor]]:
    """The objective. Its value is minus the sum of the tokens' advantages, and its gradient the policy's."""
    if not isinstance(batch, WeightedBatch):
        return idle_loss(model, batch), {}
    targets = batch.targets.flatten()[batch.labelled]

    def loss(logits: Tensor, tokens: Tensor) -> Tensor:
        # These are of the distribution that was sampled from, with its temperature and its nucleus.
        log_probabilities = sampler.log_probabilities(logits).gather(1, targets[tokens, None])[:, 0]
        # Rounding may have put a token just outside the nucleus.
        log_probabilities = log_probabilities.masked_fill(log_probabilities.isneginf(), 0)
        return -(batch.weights[tokens] * (log_probabilities - log_probabilities.detach()).exp()).sum()

    return loss_of_logits(model, batch, loss), {}


class HeldOut(HeldOutReplies):
    """Scores the greedy replies to held-out prompts, and tells a gain in their answers from one in their format."""

    def __init__(self, writer: Writer, judge: Judge) -> None:
        super().__init__(writer)
        self.judge = judge

    def scores(self, model: LanguageModel) -> dict[str, float]:
        """Return the fixed sample's mean reward, negated since a lower score is better."""
        prompts = self.tuning.scored_in_training
        replies = self.writer.replies(model, prompts, None)
        rewards = [self.judge.reward(prompt, reply.text) for prompt, reply in zip(prompts, replies, strict=True)]
        return {"minus reward": self.tuning.context.ranks.lead(lambda: -float(np.mean(rewards)))}

    def score(self, before: Array, after: Array) -> Score:
        """Return the accuracy if the entry has answers, and else the reward."""
        (reward_before, right_before, known_before), (reward, right, known) = before, after
        settings = self.writer.settings
        if not (settings.needs_answers or settings.answer_template) or not all(each.answers for each in self.prompts):
            return paired_score("reward", reward_before, reward)
        parts = {
            "change_in_answers": paired_change(known_before, known),
            "change_in_format": paired_change(right_before - known_before, right - known),
        }
        if not np.array_equal([reward_before, reward], [right_before, right]):
            parts["change_in_reward"] = paired_change(reward_before, reward)
        return paired_score("accuracy", right_before, right, **parts)

    def measure(self, model: LanguageModel, prompts: Sequence[Prompt]) -> Array:
        """Return [3, prompts]: the reward, whether the reply is right, and whether it has the answer in any form."""
        judge, replies = self.judge, self.writer.replies(model, prompts, None)
        cut_off = [number for number, reply in enumerate(replies) if reply.is_cut_off and prompts[number].answers]
        room = _ROOM * self.writer.settings.max_tokens
        longer = dict(zip(cut_off, self.writer.replies(model, [prompts[n] for n in cut_off], None, room), strict=True))
        marks = []
        for number, (prompt, reply) in enumerate(zip(prompts, replies, strict=True)):
            is_right = judge.is_right(prompt, reply.text)
            knows = is_right or any(judge.has_answer(prompt, each.text) for each in (reply, longer.get(number, reply)))
            marks.append((judge.reward(prompt, reply.text), is_right, knows))
        return np.array(marks, dtype=float).reshape(-1, 3).T
