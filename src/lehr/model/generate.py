"""Sampling tokens from a model."""

from collections.abc import Collection, Iterator, Sequence

import torch

from lehr.model.base import LanguageModel


@torch.no_grad()
def generate(
    model: LanguageModel,
    prompt: Sequence[int],
    max_tokens: int,
    stop: Collection[int] = (),
    temperature: float = 0.0,
    seed: int = 0,
) -> Iterator[int]:
    """Yield up to `max_tokens` ids after a prompt, ending before a stop token. Temperature 0 is greedy."""
    device = model.head_weight().device
    generator = torch.Generator().manual_seed(seed)
    ids, cache = list(prompt), None
    for _ in range(max_tokens):
        logits, cache = model.decode(torch.tensor([ids], device=device), cache)
        scores = logits[0].float().cpu()
        if temperature > 0:
            token = int(torch.multinomial((scores / temperature).softmax(0), 1, generator=generator))
        else:
            token = int(scores.argmax())
        if token in stop:
            return
        yield token
        ids = [token]
