"""The one decoding loop, over token ids, for any number of prompts of any length."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import count

import torch
import torch.nn.functional as F
from torch import Tensor

from lehr.errors import LehrError
from lehr.hardware import CACHED_VALUES, SCORING_TOKENS
from lehr.inference.decoding_graph import DecodingGraph, can_record
from lehr.model.cache import Cache, CachedRow
from lehr.model.devices import varying_shapes
from lehr.model.language_model import LanguageModel

MOST_ROWS = 256
"""The rows of a batch. More would be hardly faster, and each has logits for the whole vocabulary."""
_BLOCK = 128  # Tokens. Most vocabularies are a multiple of this.
_PASS_COST = 1 / 32  # Starting a pass costs about this share of the tokens that a full one reads.
# Recording a CUDA graph takes the time of three steps without one. Many answers end before they would repay that.
_STEPS_BEFORE_A_GRAPH = 2
_STEPS_WORTH_A_GRAPH = 6
_FREE_ROWS = 32  # In a graph, so many rows that have ended cost less than recording it again without them.


class NotFinite(LehrError):
    """The model's logits hold NaN or infinity, so there is nothing to sample from."""


@dataclass(frozen=True)
class Sampler:
    """Draws tokens from logits. Temperature 0 is greedy.

    A `top_p` below 1 is nucleus sampling (Holtzman et al. 2020): only the smallest set of likeliest tokens whose
    probabilities add up to `top_p` can be drawn.
    """

    temperature: float = 0.0
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if not (0 <= self.temperature < math.inf and 0 < self.top_p <= 1):
            raise LehrError("temperature must be 0 or more, and top_p above 0 and at most 1.")

    def log_probabilities(self, logits: Tensor) -> Tensor:
        """Return the distribution that tokens are drawn from, [rows, vocabulary]. A greedy sampler's is the model's."""
        return self._tempered(logits).log_softmax(1)

    def _tempered(self, logits: Tensor) -> Tensor:
        logits = logits.float()
        if self.temperature not in (0, 1):  # The shift and the floor keep a tiny temperature from overflowing.
            logits = (logits - logits.amax(1, keepdim=True)).div_(max(self.temperature, 1e-30))
        if self.temperature and self.top_p < 1:
            probabilities = logits.detach().softmax(1)
            logits = logits.masked_fill(probabilities < _least_in_nucleus(probabilities, self.top_p), -math.inf)
        return logits

    def __call__(self, logits: Tensor, generators: Sequence[torch.Generator]) -> tuple[list[int], list[float]]:
        """Draw a token for each row of logits, by that row's generator. Return them and their log-probabilities."""
        if self.temperature == 0:
            tokens = logits.argmax(1, keepdim=True)
            return tokens.flatten().tolist(), self.log_probabilities(logits).gather(1, tokens).flatten().tolist()
        probabilities = self._tempered(logits).softmax(1)
        tokens = _draw(probabilities, generators)
        chosen = probabilities.gather(1, tokens).log().flatten().tolist()
        if any(map(math.isnan, chosen)):
            raise NotFinite("the model's output is not finite.")
        return tokens.flatten().tolist(), chosen


def _draw(probabilities: Tensor, generators: Sequence[torch.Generator]) -> Tensor:
    """Draw [rows, 1] tokens: first a block of the vocabulary, and then a token in it, which takes few random numbers.

    Each candidate arrives after an exponential time, and the first wins. Unlike a search in cumulative sums, that is
    hardly ever changed by the rounding in which batches of different sizes differ.
    """
    rows, vocab_size = probabilities.shape
    if vocab_size % _BLOCK:
        probabilities = F.pad(probabilities, (0, -vocab_size % _BLOCK))
    blocks = probabilities.view(rows, -1, _BLOCK)
    times = probabilities.new_empty(rows, _BLOCK + blocks.shape[1])
    for of_row, generator in zip(times, generators, strict=True):
        of_row.exponential_(generator=generator)
    block = (blocks.sum(2) / times[:, _BLOCK:]).argmax(1)
    inside = (blocks[torch.arange(rows, device=block.device), block] / times[:, :_BLOCK]).argmax(1)
    return (block * _BLOCK + inside).unsqueeze(1)


def _least_in_nucleus(probabilities: Tensor, top_p: float) -> Tensor:
    """Return the lowest probability in each row's nucleus. That is mostly small, so only its likeliest are sorted."""
    vocab_size = probabilities.shape[1]
    for size in (256, 4096, vocab_size):
        likeliest = probabilities.topk(min(size, vocab_size)).values
        mass = likeliest.cumsum(1)
        if (mass[:, -1] >= top_p).all():
            break
    return likeliest.gather(1, (mass[:, :-1] < top_p).sum(1, keepdim=True))


def seeded(seed: int, device: torch.device) -> torch.Generator:
    """Return the source of one row's random draws."""
    if not 0 <= seed < 2**63:
        raise LehrError("seed must be 0 or more.")
    return torch.Generator(device).manual_seed(seed)


@dataclass(eq=False)
class Completion:
    """A prompt, and what the model has written after it so far. That depends on its seed, and not on its batch."""

    prompt: Sequence[int]
    max_tokens: int
    seed: int = 0
    ids: list[int] = field(default_factory=list)
    """The new tokens, without the stop token."""
    stop: int | None = None
    """The stop token that ended it, if one did."""
    log_probabilities: list[float] = field(default_factory=list)
    """Those of `ids` and then of `stop`, under the sampler's temperature and `top_p`."""

    @property
    def tokens_left(self) -> int:
        """The most tokens that it may still get."""
        return self.max_tokens - len(self.ids)

    @property
    def is_over(self) -> bool:
        """Whether it has met a stop token, or has all the tokens that it may."""
        return self.stop is not None or self.tokens_left == 0

    @property
    def with_stop(self) -> list[int]:
        """All that the model wrote, as it is trained on."""
        return self.ids if self.stop is None else [*self.ids, self.stop]

    def add(self, token: int, log_probability: float, stop: Collection[int]) -> bool:
        """Record a token that was drawn, and return whether the text has grown by it."""
        self.log_probabilities.append(log_probability)
        if token in stop:
            self.stop = token
        else:
            self.ids.append(token)
        return self.stop is None


@dataclass
class _Row:
    """An unfinished completion, with the ids that the model is to read first."""

    completion: Completion
    window: tuple[int, ...]
    generator: torch.Generator

    @property
    def most_tokens(self) -> int:
        return len(self.window) + self.completion.tokens_left


GREEDY = Sampler()


def sample(
    model: LanguageModel,
    completions: Sequence[Completion],
    stop: Collection[int] = (),
    sampler: Sampler = GREEDY,
    is_complete: Callable[[Completion], bool] | None = None,
) -> Iterator[Completion]:
    """Write the completions, and yield one whenever it has gained a token.

    Each ends at a stop token, at its `max_tokens`, or when `is_complete` says so. The model never reads more than its
    context. Of a longer prompt it reads the end. When the context fills up, it forgets the older half and goes on.
    """
    # Inference mode is faster, but whatever a layer keeps from it could never be used in training.
    # As a decorator, either mode ends at each `yield`, and so does not reach the caller's code.
    without_gradients = torch.inference_mode() if model.decoding_weights else torch.no_grad()
    return without_gradients(_sample)(model, completions, stop, sampler, is_complete)


def _sample(
    model: LanguageModel,
    completions: Sequence[Completion],
    stop: Collection[int],
    sampler: Sampler,
    is_complete: Callable[[Completion], bool] | None,
) -> Iterator[Completion]:
    device = model.device
    unfinished = [each for each in completions if each.max_tokens > 0]
    waiting = [_Row(each, tuple(each.prompt[-model.context :]), seeded(each.seed, device)) for each in unfinished]
    while waiting:
        rows = _take_batch(model, waiting)
        logits, cache = _prefill(model, [row.window for row in rows])
        ended: set[int] = set()  # The places of rows that are done, but stay in a graph or an inseparable cache.
        graph: DecodingGraph | None = None
        for step in count():
            tokens, log_probabilities = sampler(logits, [row.generator for row in rows])
            for place in set(range(len(rows))) - ended:
                row, completion = rows[place], rows[place].completion
                if completion.add(tokens[place], log_probabilities[place], stop):
                    yield completion
                if completion.is_over or (is_complete and is_complete(completion)):
                    ended.add(place)
                elif cache.lengths[place] == model.context:
                    newer_half = (*completion.prompt, *completion.ids)[-max(1, model.context // 2) :]
                    waiting.append(_Row(completion, newer_half, row.generator))
                    row.generator = seeded(0, device)  # The row may stay in this batch, and must not use up its draws.
                    ended.add(place)
            if len(ended) == len(rows):
                break
            if graph and graph.steps_left and len(ended) <= max(_FREE_ROWS, len(rows) // 2):
                logits = graph.read(tokens)
                continue
            while ended and cache.separable:
                ended.remove(place := max(ended))
                cache.drop(place)
                rows[place], tokens[place] = rows[-1], tokens[-1]
                del rows[-1], tokens[-1]
            most_steps = max(row.completion.tokens_left for row in rows) if step >= _STEPS_BEFORE_A_GRAPH else 0
            if most_steps >= _STEPS_WORTH_A_GRAPH and can_record(model):
                graph = DecodingGraph(model, cache, most_steps)
                logits = graph.read(tokens)
            else:
                graph = None
                logits = _read(model, [[token] for token in tokens], cache)


def complete(
    model: LanguageModel,
    completions: Sequence[Completion],
    stop: Collection[int] = (),
    sampler: Sampler = GREEDY,
    is_complete: Callable[[Completion], bool] | None = None,
) -> list[list[int]]:
    """Write the completions to their ends, as `sample` does, and return each one's ids."""
    for _ in sample(model, completions, stop, sampler, is_complete):
        pass
    return [completion.ids for completion in completions]


def generate(
    model: LanguageModel,
    prompt: Sequence[int],
    max_tokens: int,
    stop: Collection[int] = (),
    sampler: Sampler = GREEDY,
    seed: int = 0,
) -> Iterator[int]:
    """Yield the ids after one prompt as they come."""
    return (completion.ids[-1] for completion in sample(model, [Completion(prompt, max_tokens, seed)], stop, sampler))


def _take_batch(model: LanguageModel, waiting: list[_Row]) -> list[_Row]:
    """Remove the longest rows from those that wait, as many as may be in one cache."""
    waiting.sort(key=lambda row: len(row.window))
    batch = [waiting.pop()]
    device_type = model.device.type
    separable = model.new_cache().separable
    # A cache that is not separable reads all of its prompts in one pass.
    room = CACHED_VALUES[device_type] // model.cached_values() if separable else 4 * SCORING_TOKENS[device_type]
    columns = batch[0].most_tokens
    while waiting and len(batch) < MOST_ROWS:
        columns = min(max(columns, waiting[-1].most_tokens), model.context)
        if (len(batch) + 1) * columns > room or not (separable or len(waiting[-1].window) == len(batch[0].window)):
            break
        batch.append(waiting.pop())
    return batch


def _prefill(model: LanguageModel, prompts: list[tuple[int, ...]]) -> tuple[Tensor, Cache]:
    """Read prompts, which come longest first. Return the logits after each, and one cache of them all.

    Equal prompts are read once, and so is a start that all share.
    """
    start = model.new_cache()
    if len(prompts) == 1 or not start.separable:
        return _read(model, prompts, start), start
    pass_tokens = SCORING_TOKENS[model.device.type]
    distinct = list(dict.fromkeys(prompts))
    shortest = len(prompts[-1]) - 1  # Each prompt keeps its last id, since logits must follow something.
    shared = next((place for place in range(shortest) if len({each[place] for each in distinct}) > 1), shortest)
    if shared * (len(distinct) - 1) > _PASS_COST * pass_tokens:
        _read(model, [prompts[0][:shared]], start)
    else:
        shared = 0

    read: dict[tuple[int, ...], tuple[Tensor, CachedRow]] = {}
    for group in _passes(distinct, shared, pass_tokens, start.takes_padding):
        cache = Cache.joined([CachedRow(start, 0)] * len(group)) if shared else model.new_cache()
        logits = _read(model, [prompt[shared:] for prompt in group], cache)
        for place, prompt in enumerate(group):
            read[prompt] = logits[place], CachedRow(cache, place, padding=len(group[0]) - len(prompt))
    all_logits, rows = zip(*(read[prompt] for prompt in prompts), strict=True)
    return torch.stack(all_logits), Cache.joined(rows)


def _passes(
    prompts: list[tuple[int, ...]], shared: int, pass_tokens: int, takes_padding: bool
) -> Iterator[list[tuple[int, ...]]]:
    """Group prompts, longest first, for as long as their padding costs less than another pass would."""
    most_padding = _PASS_COST * pass_tokens if takes_padding else 0
    group = prompts[:1]
    padding = 0
    for prompt in prompts[1:]:
        padding += len(group[0]) - len(prompt)
        if padding > most_padding or (len(group) + 1) * (len(group[0]) - shared) > pass_tokens:
            yield group
            group, padding = [], 0
        group.append(prompt)
    yield group


def _read(model: LanguageModel, rows: Sequence[Sequence[int]], cache: Cache) -> Tensor:
    """Let the model read ids, of which the first row has the most. Return the logits after each row's last."""
    device = model.device
    length = len(rows[0])
    ids = torch.tensor([[*row, *[0] * (length - len(row))] for row in rows], device=device)
    last = torch.tensor([len(row) - 1 for row in rows], device=device) if len(rows[-1]) < length else None
    with varying_shapes(), model.decoding_weights.in_use() if model.decoding_weights else nullcontext():
        return model.decode(ids, cache, last)
