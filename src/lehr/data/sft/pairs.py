"""Fine-tuning examples: token ids with a loss mask, and a count of the records that gave none."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, Protocol, TypeVar

import numpy as np

from lehr.data.corpus.split import content_hash
from lehr.data.io.files import File
from lehr.data.sft.chat import (
    Chat,
    Refused,
    adds_bos,
    default_system,
    default_template,
    listed_stops,
    own_template,
    with_default_system,
    with_start_token,
)
from lehr.data.sft.labels import Labelled, label
from lehr.data.sft.messages import Unusable
from lehr.data.sft.pair_shapes import Conversation, Pair, exchange, only_names_a_field
from lehr.data.sft.span_tokenizer import SpanTokenizer, decoded_runs
from lehr.data.sft.split import Content, Seen, held_out, reader_for, sides_of
from lehr.data.sft.taught import check_tokens
from lehr.data.tokenizer.text_tokenizer import Tokenizer
from lehr.params.tuning import FineTune

# Text with more characters than this for each token of the limit is overlong, without being tokenised.
_MAX_CHARACTERS_PER_TOKEN = 256
_QUOTED_CHARACTERS = 300
USUAL_MARKER = re.compile(r"<\|\w+\|>|<(?:start|end)_of_turn>")
"""What looks like a chat template's marker, whatever the tokenizer."""


@dataclass(frozen=True)
class Example:
    """One example as the fine-tuning loader batches it."""

    ids: np.ndarray
    loss: np.ndarray
    """The loss mask: for each id, whether predicting it carries loss. The first never does."""
    where: str = ""
    """Its file and line."""
    key: int = 0
    """The hash of its prompt."""
    question: str = ""
    """The end of what its last reply answers, for a report to quote."""

    @classmethod
    def of(
        cls, ids: Iterable[int], loss: Iterable[bool], where: str = "", key: int = 0, question: str = ""
    ) -> "Example":
        """Make an example from lists, which take several times the memory."""
        return cls(np.fromiter(ids, np.int32), np.fromiter(loss, bool), where, key, _shortened(question))

    def marked(self, tokenizer: Tokenizer, before: str = "⟦", after: str = "⟧") -> str:
        """Return the example's text, with brackets around the tokens that carry loss."""
        runs = decoded_runs(tokenizer, self.ids.tolist(), self.loss.tolist())
        return "".join(before + text + after if carries_loss else text for text, carries_loss in runs)


def _shortened(question: str) -> str:
    return question if len(question) <= _QUOTED_CHARACTERS else f"…{question[-_QUOTED_CHARACTERS:]}"


class Keyed(Protocol):
    """An example, or a pair of them."""

    @property
    def key(self) -> int:
        """The hash of its prompt."""


Item = TypeVar("Item", bound=Keyed)


class BaseEncoder(ABC, Generic[Item]):
    """Turns files into what a fine-tune trains on, with at most `limit` tokens in a sequence.

    Its reader counts the records that give nothing.
    """

    def __init__(self, settings: FineTune, tokenizer: Tokenizer, limit: int) -> None:
        self.settings = settings
        self.tokenizer = tokenizer
        self.limit = limit
        self.reader = reader_for(settings)
        self.bos = adds_bos(tokenizer) if settings.bos == "auto" else settings.bos
        """Whether a raw prompt begins with the start token."""
        self.seen = 0
        """The held-out records that are left out of the score, since they are trained on too."""
        self._pairs_chat = False
        self.chatted = False
        """Whether any example was a conversation."""
        self._call_ends: set[int] = set()
        self._spans = SpanTokenizer(tokenizer)

    @cached_property
    def chat(self) -> Chat:
        """The template that was given, or the model's own, or the default."""
        settings, tokenizer = self.settings, self.tokenizer
        own = own_template(tokenizer)
        source = with_default_system(tokenizer, settings.chat_template or own or default_template(tokenizer), None)
        if settings.bos is True:
            source = with_start_token(tokenizer, source)
        system = default_system(own) if settings.system is None else settings.system
        return Chat(tokenizer, with_default_system(tokenizer, source, system))

    def stops(self) -> list[int]:
        """Return every token at which a model should stop that was taught the examples so far."""
        if not self.chatted:
            return listed_stops(self.tokenizer)
        return list(dict.fromkeys([*self.chat.stops(), *sorted(self._call_ends)]))

    def examples(self, files: Sequence[File]) -> Iterator[Item]:
        """Yield what each usable record gives."""
        for content, where in self._read(files):
            yield from self._kept(content, where)

    def sets(self, files: Sequence[File], validation_files: Sequence[File]) -> tuple[list[Item], list[Item]]:
        """Return the training set and the validation set, which has no loss on a reply that is trained on."""
        records = self._read(files)
        rows = [(content, where, self._kept(content, where)) for content, where in records]
        if self.settings.split == "hash":  # It must not pick a dropped record as the only one to hold out.
            rows = [row for row in rows if row[2]]
        held = held_out([content for content, _, _ in rows], self.settings)
        training = [row for index, row in enumerate(rows) if index not in held and row[2]]
        candidates = [rows[index] for index in sorted(held)]
        for content, where in self.reader.contents(validation_files):
            candidates.append((content, where, self._kept(content, where)))

        seen = Seen(content for content, _, _ in training)
        validation = []
        for content, where, items in candidates:
            unseen = seen.unseen(content) if items else content
            if unseen is None:
                self.seen += 1
            else:
                validation += items if unseen is content else self._items(unseen, where, self._encode_sides(unseen))
        return [item for _, _, items in training for item in items], validation

    @abstractmethod
    def _items(self, content: Content, where: str, sides: Sequence[Labelled]) -> list[Item]:
        """Return what an encoded record gives, or raise Unusable."""

    def _read(self, files: Sequence[File]) -> list[tuple[Content, str]]:
        """Read the records, and decide whether those in raw text are taught under the chat template."""
        settings = self.settings
        records = list(self.reader.contents(files))
        if settings.chat == "auto" and all(map(only_names_a_field, settings.templates)):
            has_conversations = any(isinstance(sides_of(content)[0], Conversation) for content, _ in records)
            self._pairs_chat = bool(has_conversations or settings.chat_template or own_template(self.tokenizer))
        return records

    def _kept(self, content: Content, where: str) -> list[Item]:
        """Return what a record gives, and take note of it. One that cannot be taught is dropped, and gives nothing."""
        try:
            sides = self._encode_sides(content)
            items = self._items(content, where, sides)
        except Unusable as problem:
            self.reader.drop(problem.kind, f"{where}: {problem}.")
            return []
        notes = [note for side in sides_of(content) if isinstance(side, Conversation) for note in side.notes]
        for labelled in sides:
            self._call_ends |= labelled.call_ends
            self.chatted = self.chatted or labelled.chats
            notes += labelled.notes
        for note in dict.fromkeys(notes):
            self.reader.note(note, where)
        return items

    def _encode_sides(self, content: Content) -> list[Labelled]:
        return [self._encode(side) for side in sides_of(content)]

    def _encode(self, content: Pair | Conversation) -> Labelled:
        characters = sum(len(text) for text in content.texts())
        if characters > _MAX_CHARACTERS_PER_TOKEN * self.limit:
            raise Unusable("overlong", f"it has {characters:,} characters, and the limit is {self.limit:,} tokens")
        if isinstance(content, Conversation):
            labelled = self._encode_conversation(content)
        elif self._is_written_out(content):
            labelled = self._encode_written_out(content)
        elif self._pairs_chat and content.prompt and not content.is_one_text:
            labelled = self._encode_conversation(Conversation(exchange(content.prompt, content.completion)))
        else:
            labelled = self._encode_pair(content)
        longest = max(len(ids) for ids, _ in labelled.sequences)
        if longest > self.limit:
            raise Unusable("overlong", f"it has {longest:,} tokens, and the limit is {self.limit:,}")
        return labelled

    def _encode_conversation(self, conversation: Conversation) -> Labelled:
        try:
            self._refuse_markers(conversation)
            labelled = label(self.chat, conversation.messages, conversation.tools)
        except Refused as error:
            raise Unusable("malformed", str(error)) from None
        for ids, loss in labelled.sequences:
            if loss[0]:  # Nothing comes before the first token to predict it from.
                ids.insert(0, self.tokenizer.boundary)
                loss.insert(0, False)
        return labelled

    def _refuse_markers(self, conversation: Conversation) -> None:
        """Refuse a message to which the template has been applied already. Its markers would be taught as letters."""
        for number, text in enumerate(conversation.texts(), 1):
            is_whole_turn = self._spans.marker.match(text) and self.chat.end_marker.search(text)
            if self.chat.ends and (is_whole_turn or text.rstrip().endswith(tuple(self.chat.ends))):
                way_out = "Remove them, or give the prompt in text, without `chat: true` or `system`"
                raise Unusable("malformed", f"message {number} holds the chat template's own markers. {way_out}")

    def _is_written_out(self, pair: Pair) -> bool:
        """Whether a template has been applied to a text already, so that a special token's name is that token."""
        prompt, completion = pair.prompt.lstrip(), pair.completion.rstrip()
        if completion.endswith(tuple(self._spans.special)):
            return True
        if prompt.startswith(("<", "[")) and self._spans.marker.search(prompt):
            return True
        foreign = USUAL_MARKER.match(prompt)
        if foreign and not self.settings.templated:
            cause = f"its prompt begins with {foreign[0]}, which is no token of this model. Give it as messages"
            raise Unusable("malformed", f'{cause}, or set `prompt: "{{prompt}}"` to teach it as text')
        return False

    def _encode_written_out(self, pair: Pair) -> Labelled:
        text = pair.prompt + pair.completion
        asking = self.chat.write([{"role": "user", "content": "QUESTION"}], ask=True).rpartition("QUESTION")[2]
        chats = bool(self.chat.ends) and asking.strip() in text
        if text.rstrip().endswith(tuple(self._spans.special)) and pair.completion.strip():
            text = text.rstrip()
        else:
            text += self.chat.ends[0] if chats else str(self.tokenizer.backend.id_to_token(self.tokenizer.stop))
        edges = [len(pair.prompt), len(text)]
        ids, loss = self._spans.encode(text, edges)
        notes = check_tokens(self._spans, text, edges, ids, loss)
        if loss[0] or (self.bos and ids[0] != self.tokenizer.boundary):
            ids, loss = [self.tokenizer.boundary, *ids], [False, *loss]
        return Labelled([(ids, loss)], set(), notes, chats)

    def _encode_pair(self, pair: Pair) -> Labelled:
        # The two are tokenised apart, so that the prompt's ids are those at inference, whatever the completion is.
        prompt = self.tokenizer.encode(pair.prompt)
        encode_completion = self._spans.encode_continuation if prompt else self.tokenizer.encode
        completion = encode_completion(pair.completion)
        text = pair.prompt + pair.completion
        loss = [False] * len(prompt) + [True] * len(completion)
        notes = check_tokens(self._spans, text, [len(pair.prompt)], prompt + completion, loss)

        start = [self.tokenizer.boundary] if self.bos or not prompt else []
        ids = [*start, *prompt, *completion, self.tokenizer.stop]
        return Labelled([(ids, [False] * len(start) + loss + [True])], set(), notes, chats=False)


class Encoder(BaseEncoder[Example]):
    """Turns files into the examples of an SFT stage."""

    def _items(self, content: Content, where: str, sides: Sequence[Labelled]) -> list[Example]:
        """A conversation may give several examples: see `label`."""
        key = content_hash(content.question())
        *earlier, last = sides[0].sequences
        examples = [Example.of(ids, loss, where, key) for ids, loss in earlier]
        return [*examples, Example.of(*last, where, key, sides_of(content)[0].last_question())]
