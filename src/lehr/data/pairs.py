"""Fine-tuning examples."""

from dataclasses import dataclass

from lehr.data.tokenizer import Tokenizer


@dataclass(frozen=True)
class Example:
    """Token ids, and for each whether predicting it carries loss."""

    ids: list[int]
    loss: list[bool]


def encode_pair(prompt: str, completion: str, tokenizer: Tokenizer) -> Example:
    """The two are tokenised apart, so the prompt's ids are those at inference. The stop token ends the completion."""
    before = tokenizer.encode(prompt) or [tokenizer.boundary]
    after = [*tokenizer.encode(completion), tokenizer.stop]
    return Example(before + after, [False] * len(before) + [True] * len(after))
