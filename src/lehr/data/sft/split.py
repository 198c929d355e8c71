"""Which records a fine-tune trains on, and which it is scored on. It takes no tokenizer to tell."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from lehr.data.corpus.split import content_hash
from lehr.data.io.files import File
from lehr.data.sft.example_reader import ExampleReader
from lehr.data.sft.messages import is_taught
from lehr.data.sft.pair_shapes import Conversation, Pair, PairReader, exchange
from lehr.data.sft.preference_shapes import Preference, PreferenceReader
from lehr.params.tuning import Dpo, FineTune, Sft

Content = Pair | Conversation | Preference

_STOCK_CONTEXTS = 4  # A question that follows, or opens, this many others may be a stock phrase.


def reader_for(settings: FineTune) -> ExampleReader[Any]:
    """Return the reader of a fine-tune's records."""
    if isinstance(settings, Dpo):
        return PreferenceReader(settings)
    assert isinstance(settings, Sft)
    return PairReader(settings)


def sides_of(content: Content) -> tuple[Pair | Conversation, ...]:
    """Return an example, or the two sides of a preference."""
    return (content.chosen, content.rejected) if isinstance(content, Preference) else (content,)


def taught_texts(settings: FineTune, files: Sequence[File]) -> Iterator[list[str]]:
    """Yield the prompt and the completion, or each message, of every sequence that a fine-tune trains on.

    `files` are those of `pairs`. A record that only the tokenizer drops, such as an overlong one, is among them.
    """
    reader = reader_for(settings.model_copy(update={"bad_rows": "skip"}))
    contents = [content for content, _ in reader.contents(files)]
    held = held_out(contents, settings)
    for index, content in enumerate(contents):
        if index not in held:
            yield from (side.texts() for side in sides_of(content))


def held_out(contents: Sequence[Content], settings: FineTune) -> set[int]:
    """Return the indices of the records that a share in `validation` holds out."""
    share = settings.validation
    if isinstance(share, str) or not share or not contents:
        return set()
    if settings.split == "hash":
        keys = [content_hash(content.question()) for content in contents]
        threshold = min(max(int(share * 2**64), min(keys) + 1), max(keys))  # Each side gets a prompt, if there are two.
        return {index for index, key in enumerate(keys) if key < threshold}

    groups = _groups(contents)
    fewest = 3 if len(groups) >= 20 else 2 if len(groups) >= 5 else 1  # An interval takes two groups or more.
    wanted = share * len(contents)
    # A group that would far outweigh the rest is trained on. So is the last, so that something always is.
    largest = max(wanted, 2 * len(contents) / len(groups))
    groups.sort(key=lambda group: len(group) > largest)
    held: set[int] = set()
    for count, group in enumerate(groups[:-1]):
        if count >= fewest and len(held) + len(group) / 2 > wanted:
            break
        held.update(group)
    return held


def _groups(contents: Sequence[Content]) -> list[list[int]]:
    """Return the indices of records that share a question, group by group, in the order of their hashes."""
    questions = [[_hash(text) for text in content.questions()] for content in contents]
    stock = _stock_questions(questions)
    leaders: dict[int, int] = {}  # A union-find forest over the hashes.

    def leader(key: int) -> int:
        while leaders.setdefault(key, key) != key:
            leaders[key] = leaders[leaders[key]]
            key = leaders[key]
        return key

    keys = [_hash(content.question()) for content in contents]
    for key, asked in zip(keys, questions, strict=True):
        for question in set(asked) - stock:
            lower, higher = sorted((leader(key), leader(question)))
            leaders[higher] = lower
    groups: dict[int, list[int]] = {}
    for index, key in enumerate(keys):
        groups.setdefault(leader(key), []).append(index)
    return [groups[key] for key in sorted(groups)]


def _stock_questions(conversations: Sequence[Sequence[int]]) -> set[int]:
    """Return phrases such as "Hi" and "Go on", which stand beside so many questions that they would join them all."""
    neighbours = {pair for questions in conversations for pair in pairwise(questions)}
    follows = Counter(later for _, later in neighbours)
    opens = Counter(earlier for earlier, _ in neighbours)
    # A conversation may well branch several ways. Only a greeting leads to a large share of all the records.
    many = max(_STOCK_CONTEXTS, len(conversations) // 5)
    stock = {question for question, count in follows.items() if count >= _STOCK_CONTEXTS}
    return stock | {question for question, count in opens.items() if count >= many}


class Seen:
    """The prompts that training answers, so that the score can leave out the replies to them."""

    def __init__(self, training: Iterable[Content]) -> None:
        self._prompts = {prompt for content in training for prompt in _prompts(content).values()}

    def unseen(self, content: Content) -> Content | None:
        """Return a held-out record with no loss on the replies that were trained on, or None if that leaves none."""
        prompts = _prompts(content)
        seen = {index for index, prompt in prompts.items() if prompt in self._prompts}
        if not seen:
            return content
        if len(seen) == len(prompts) or not isinstance(content, Conversation):
            return None
        messages = [each | {"weight": 0} if index in seen else each for index, each in enumerate(content.messages)]
        return replace(content, messages=messages)


def _prompts(content: Content) -> dict[int, int]:
    """Return a hash of all that comes before each taught reply, by the reply's place."""
    side = sides_of(content)[0]
    if isinstance(side, Pair):
        side = Conversation(exchange(side.question(), side.completion))
    prompts = {}
    so_far = 0
    for index, message in enumerate(side.messages):
        if index and is_taught(message):
            prompts[index] = so_far
        so_far = _hash(f"{so_far} {message['content']}")
    return prompts


def _hash(text: str) -> int:
    """Return a hash that is blind to case and spacing."""
    return content_hash(" ".join(text.casefold().split()))
