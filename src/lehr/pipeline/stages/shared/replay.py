"""Replay: a model goes on training on what it wrote before, so that it keeps what the new data does not practise.

Its own writing needs no download, suits its template and its level, and teaches it nothing new.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lehr.console import say
from lehr.data.sft.chat import Chat, listed_stops, own_template
from lehr.data.sft.examples import Example
from lehr.data.sft.ordinary_prompts import BRIEF, ordinary_prompts
from lehr.disk import digest, read_json, write_json
from lehr.evaluate.scorer import in_turns
from lehr.inference.generate import Completion, Sampler, complete
from lehr.pipeline.stages.shared.trainer import Trainer

_MAX_TOKENS = 32  # The loss is a mean over tokens, so longer replies would drown short examples.
_SAMPLER = Sampler(temperature=0.7)  # Greedy replies would teach it to repeat itself.
_AT_ONCE = 64


def own_replies(trainer: Trainer, chat: Chat, count: int, longest: int, if_it_chats: bool) -> list[Example]:
    """Return up to `count` ordinary prompts with the model's replies, of at most `longest` tokens together."""
    if if_it_chats and own_template(trainer.tokenizer) is None:
        return []
    prompts = [
        chat.prompt([{"role": "user", "content": text}], direct=True)
        for text in ordinary_prompts()[: max(count, len(BRIEF))]
    ]
    fitting = [prompt for prompt in prompts if len(prompt) < longest]
    examples = _continued(trainer, fitting, longest, chat.stops())
    ends = {chat.spans.special[name] for name in chat.ends}
    # A base model may come with a chat template. It shows by not ending its replies as that template's turns do.
    if if_it_chats and not any(example.ids[-1] in ends for example in examples[: len(BRIEF)]):
        say(f"{trainer.context.spec.name}: no replay, since its parent does not end its replies to ordinary prompts")
        return []
    return examples


def own_text(trainer: Trainer, count: int, if_it_chats: bool) -> "TokensInMemory":
    """Return general text for a phase: the starts of documents and, from a model that chats, as many conversations."""
    tokenizer, longest = trainer.tokenizer, trainer.model.context
    template = own_template(tokenizer)
    examples = own_replies(trainer, Chat(tokenizer, template), count, longest, True) if template else []
    if examples or not if_it_chats:
        examples += _continued(trainer, [[tokenizer.boundary]] * count, longest, listed_stops(tokenizer))
    # Every other one is a conversation, so that each window has both.
    mixed = sorted(enumerate(examples), key=lambda numbered: numbered[0] % count)
    return TokensInMemory(np.concatenate([np.empty(0, np.int32), *(example.ids for _, example in mixed)]))


class TokensInMemory:
    """A shard that has no file."""

    def __init__(self, ids: NDArray[np.int32]) -> None:
        self.ids = ids

    def __len__(self) -> int:
        return len(self.ids)

    def read(self, start: int, stop: int) -> NDArray[np.integer]:
        """Return the tokens in a range."""
        return self.ids[start:stop]


def _continued(trainer: Trainer, prompts: Sequence[list[int]], longest: int, stops: list[int]) -> list[Example]:
    """Return each prompt with the model's continuation. One that was cut off gets no stop token."""
    context, rows = trainer.context, range(len(prompts))

    def write(numbers: list[int]) -> list[list[int]]:
        batch = [Completion(prompts[row], min(_MAX_TOKENS, longest - len(prompts[row])), row) for row in numbers]
        return _cached_ids(trainer, batch, stops)

    batches = [list(rows[start : start + _AT_ONCE]) for start in rows[::_AT_ONCE]]
    written = in_turns(context.ranks, write, batches, f"{context.spec.name}, writing its replay")
    return [Example.after(prompt, ids, where="the replay") for prompt, ids in zip(prompts, written, strict=True)]


def _cached_ids(trainer: Trainer, batch: list[Completion], stops: list[int]) -> list[list[int]]:
    """The cache serves a resume, and the other runs of a sweep."""
    context, model = trainer.context, trainer.model
    parent = context.digest("base" if "base" in context.spec.needs else "model")
    rounding = [model.device.type, str(model.head_weight().dtype), context.settings.get("quantize")]
    asked = [[each.prompt, each.max_tokens, each.seed] for each in batch]
    file = context.project.work / "cache" / f"replay-{digest([parent, rounding, asked, stops])}.json"
    if not file.exists():
        complete(model.eval(), batch, stops, _SAMPLER)
        write_json(file, [each.with_stop for each in batch], indent=None)
    return read_json(file)
