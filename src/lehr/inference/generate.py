"""The decoding loops, over token ids: one stream that samples, and a batch of greedy answers."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lehr.data.tokens.tokenizer import Tokenizer
from lehr.errors import LehrError
from lehr.model.devices import varying_shapes
from lehr.model.language_model import LanguageModel


class Sampler:
    """Draws tokens from logits. Temperature 0 is greedy.

    A `top_p` below 1 is nucleus sampling (Holtzman et al. 2020): only the smallest set of likeliest tokens whose
    probabilities add up to `top_p` can be drawn.
    """

    def __init__(self, temperature: float = 0.0, top_p: float = 1.0, seed: int = 0) -> None:
        if not (0 <= temperature < math.inf and 0 < top_p <= 1 and 0 <= seed < 2**63):
            raise LehrError("temperature and seed must be 0 or more, and top_p above 0 and at most 1.")
        self.temperature = temperature
        self.top_p = top_p
        self.generator = torch.Generator().manual_seed(seed)

    def __call__(self, logits: Tensor) -> int:
        """Return a token, given the logits of the whole vocabulary."""
        logits = logits.float().cpu()
        if self.temperature == 0:
            return int(logits.argmax())
        shifted = (logits - logits.max()).double()  # So that a tiny temperature cannot overflow.
        probabilities = (shifted / self.temperature).softmax(0)
        if self.top_p < 1:
            sorted_probabilities, sorted_ids = probabilities.sort(descending=True, stable=True)
            # A token is out once the likelier ones have reached `top_p`. The likeliest always stays.
            mass_before = sorted_probabilities.cumsum(0)[:-1]
            outside_nucleus = sorted_ids[1:][mass_before >= self.top_p]
            probabilities[outside_nucleus] = 0
        return int(torch.multinomial(probabilities, 1, generator=self.generator))


_GREEDY = Sampler()


@torch.no_grad()
def generate(
    model: LanguageModel, prompt: Sequence[int], max_tokens: int, stop: Collection[int] = (), sample: Sampler = _GREEDY
) -> Iterator[int]:
    """Yield up to `max_tokens` ids after a prompt, ending before a stop token.

    The model never reads more than its context. Of a longer prompt it reads the end. When the context fills up, it
    forgets the older half and goes on.
    """
    device = model.head_weight().device
    window = list(prompt)[-model.context :]
    unread = window  # The ids that the cache has not seen yet.
    cache = None
    for _ in range(max_tokens):
        with varying_shapes():
            logits, cache = model.decode(torch.tensor([unread], device=device), cache)
        token = sample(logits[0])
        if token in stop:
            return
        yield token
        window = [*window, token]
        unread = [token]
        if len(window) > model.context:
            kept = max(1, model.context // 2)
            window = window[-kept:]
            unread = window
            cache = None


class Ending(NamedTuple):
    """Where an answer ends: at the first of these."""

    max_tokens: int
    tokens: Sequence[int]
    texts: Sequence[str]


def equal_length_batches(prompts: list[list[int]], new_tokens: int, tokens_per_batch: int) -> list[list[int]]:
    """Group the prompts' indices by length. Such batches need no padding, which not every model could mask."""
    indices_by_length = defaultdict(list)
    for index, ids in enumerate(prompts):
        indices_by_length[len(ids)].append(index)
    batches = []
    for length, indices in sorted(indices_by_length.items()):
        batch_size = max(1, tokens_per_batch // (length + new_tokens))
        for start in range(0, len(indices), batch_size):
            batches.append(indices[start : start + batch_size])
    return batches


@torch.no_grad()
def greedy_answers(model: LanguageModel, tokenizer: Tokenizer, prompts: list[list[int]], ending: Ending) -> list[str]:
    """Continue prompts of equal length, each up to its ending. The context must have room for that."""
    answer_ids: list[list[int]] = [[] for _ in prompts]
    answers = [""] * len(prompts)
    unfinished = set(range(len(prompts)))

    ids = torch.tensor(prompts, device=model.head_weight().device)  # [rows, prompt length], and then [rows, 1].
    cache = None
    for _ in range(ending.max_tokens):
        logits, cache = model.decode(ids, cache)
        ids = logits.argmax(1, keepdim=True)
        for row, token in enumerate(ids.flatten().tolist()):
            if token in ending.tokens:
                unfinished.discard(row)
            if row not in unfinished:
                continue
            answer_ids[row].append(token)
            text = tokenizer.decode(answer_ids[row])
            end = min((text.find(stop) for stop in ending.texts if stop in text), default=len(text))
            answers[row] = text[:end]
            if end < len(text):
                unfinished.discard(row)
        if not unfinished:
            break
    return answers
