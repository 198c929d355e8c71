"""Fine-tuning examples: token ids with a loss mask, in a training and a validation set."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np

from lehr.data.io.files import File
from lehr.data.pieces import Pieces
from lehr.data.records import only_names_a_field
from lehr.data.sft.chat import (
    ADD_BOS,
    Chat,
    adds_bos,
    default_system,
    default_template,
    generation_config,
    listed_stops,
    own_template,
    with_default_system,
    with_start_token,
)
from lehr.data.sft.encoded import Encoded, all_encoded
from lehr.data.sft.labels import Labelled, label
from lehr.data.sft.messages import Conversation, Unusable
from lehr.data.sft.samples import Sample, SampleReader, Seen, held_out
from lehr.data.sft.shapes import ExampleReader
from lehr.data.sft.span_tokenizer import SpanTokenizer, decoded_runs
from lehr.data.tokens.tokenizer import Tokenizer
from lehr.disk import write_json
from lehr.params.methods import FineTune

# Text with more characters than this for each token of the limit is overlong, without being tokenised.
_MAX_CHARACTERS_PER_TOKEN = 256
_QUOTED_CHARACTERS = 300
_USUAL_MARKER = re.compile(r"<\|\w+\|>|<(?:start|end)_of_turn>")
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
    start: int = 0
    """The position of its first id. A branch starts later, and reads what lies before that in its row."""

    @classmethod
    def of(
        cls, ids: Iterable[int], loss: Iterable[bool], where: str = "", key: int = 0, question: str = ""
    ) -> "Example":
        """Make an example from lists, which take several times the memory."""
        quoted = question if len(question) <= _QUOTED_CHARACTERS else f"…{question[-_QUOTED_CHARACTERS:]}"
        return cls(np.fromiter(ids, np.int32), np.fromiter(loss, bool), where, key, quoted)

    @classmethod
    def after(cls, prompt: Sequence[int], reply: Sequence[int], **fields: Any) -> Self:
        """Teach a reply. The mask goes by position, so an end token counts even where it is also the padding."""
        ids = np.array([*prompt, *reply], np.int32)
        return cls(ids, np.arange(len(ids)) >= len(prompt), **fields)

    @property
    def sides(self) -> tuple["Example"]:
        """Itself, so that examples and preference pairs can be treated alike."""
        return (self,)

    def marked(self, tokenizer: Tokenizer) -> str:
        """Return the example's text, with brackets around the tokens that carry loss."""
        runs = decoded_runs(tokenizer, self.ids.tolist(), self.loss.tolist())
        return "".join(f"⟦{text}⟧" if carries_loss else text for text, carries_loss in runs)


Item = TypeVar("Item")
"""What an encoder gives, such as an example or a pair. It has the `key` of its prompt, and examples as `sides`."""


class Encoder(ABC, Generic[Item]):
    """Turns files into what a training method trains on, with at most `limit` tokens in a sequence.

    A method's subclass names its `Reader`, and says in `_items` what the labelled sides of a sample become.
    """

    Reader: Callable[[Any], SampleReader]
    SIDES: ClassVar[tuple[str, ...]] = ("",)
    """What to call each side of an item."""

    def __init__(self, settings: FineTune, tokenizer: Tokenizer, limit: int) -> None:
        self.settings = settings
        self.tokenizer = tokenizer
        self.limit = limit
        self.reader = self.Reader(settings)
        """It counts the records that give nothing."""
        self.bos = adds_bos(tokenizer) if settings.bos == "auto" else settings.bos
        """Whether a raw prompt begins with the start token."""
        self.seen = 0
        """The held-out records that are left out of the score, since they are trained on too."""
        self.chatted = False
        """Whether any example was a conversation."""
        self._pairs_chat = False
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

    def save(self, folder: Path) -> None:
        """Write how a model is prompted that was taught the examples, beside its copy of the tokenizer."""
        if self.chatted or self.settings.chat_template or default_system(own_template(self.tokenizer)):
            self.chat.save(folder)
        prompting: dict[str, Any] = {"eos_token_id": self.stops()}
        if self.settings.bos is True or not self.chatted:
            prompting[ADD_BOS] = self.bos
        write_json(folder / "generation_config.json", generation_config(self.tokenizer.folder) | prompting)

    def examples(self, files: Sequence[File]) -> Iterator[Item]:
        """Yield what each usable record gives."""
        for sample, where in self._read(files):
            yield from self._kept(sample, where, self._encoded(sample))

    def sets(
        self, files: Sequence[File], validation_files: Sequence[File], pieces: Pieces | None = None
    ) -> tuple[list[Item], list[Item]]:
        """Return the training set and the validation set, which has no loss on a reply that is trained on."""
        rows = self._rows(self._read(files), pieces)
        if self.settings.split == "hash":  # It must not pick a dropped record as the only one to hold out.
            rows = [row for row in rows if row[2]]
        held = held_out([sample for sample, _, _ in rows], self.settings)
        training = [row for index, row in enumerate(rows) if index not in held and row[2]]
        candidates = [rows[index] for index in sorted(held)]
        candidates += self._rows(list(self.reader.contents(validation_files)), pieces)

        seen = Seen(sample for sample, _, _ in training)
        validation = []
        for sample, where, items in candidates:
            unseen = seen.unseen(sample) if items else sample
            if unseen is None:
                self.seen += 1
            elif unseen is sample:
                validation += items
            else:
                validation += self._items(unseen, where, [self._encode(side) for side in unseen.sides])
        return [item for _, _, items in training for item in items], validation

    @abstractmethod
    def _items(self, sample: Sample, where: str, sides: Sequence[Labelled]) -> list[Item]:
        """Return what an encoded sample gives, or raise Unusable."""

    def _read(self, files: Sequence[File]) -> list[tuple[Sample, str]]:
        """Read the records, and decide whether those in raw text are taught under the chat template."""
        records = list(self.reader.contents(files))
        self._pairs_chat = pairs_chat(self.settings, records, model_chats=bool(own_template(self.tokenizer)))
        return records

    def _rows(self, records: list[tuple[Sample, str]], pieces: Pieces | None) -> list[tuple[Sample, str, list[Item]]]:
        outcomes = all_encoded([sample for sample, _ in records], self._encoded, pieces)
        return [(*record, self._kept(*record, sides)) for record, sides in zip(records, outcomes, strict=True)]

    def _encoded(self, sample: Sample) -> Encoded:
        try:
            return [self._encode(side) for side in sample.sides]
        except Unusable as problem:
            return problem

    def _kept(self, sample: Sample, where: str, sides: Encoded) -> list[Item]:
        """Return what a sample gives, and take note of it. One that cannot be taught is dropped, and gives nothing."""
        try:
            if isinstance(sides, Unusable):
                raise sides
            items = self._items(sample, where, sides)
        except Unusable as problem:
            self.reader.drop(problem.kind, f"{where}: {problem}.")
            return []
        for labelled in sides:
            self._call_ends |= labelled.call_ends
            self.chatted = self.chatted or labelled.chats
        for note in dict.fromkeys(note for labelled in sides for note in labelled.notes):
            self.reader.note(note, where)
        return items

    def _encode(self, side: Conversation) -> Labelled:
        texts = side.texts()
        characters = sum(map(len, texts))
        if characters > _MAX_CHARACTERS_PER_TOKEN * self.limit:
            raise Unusable("overlong", f"it has {characters:,} characters, and the limit is {self.limit:,} tokens")
        if side.raw and self._is_written_out(*texts):
            labelled = self._encode_written_out(*texts)
        elif side.form == "chat" or (side.form == "pair" and self._pairs_chat and texts[0]):
            labelled = self._encode_conversation(side)
        else:
            labelled = self._encode_raw(*texts)
        longest = max(len(ids) for ids, _ in labelled.sequences)
        if longest > self.limit:
            raise Unusable("overlong", f"it has {longest:,} tokens, and the limit is {self.limit:,}")
        return labelled

    def _encode_conversation(self, conversation: Conversation) -> Labelled:
        # In a message to which the template has been applied already, its markers would be taught as letters.
        for number, text in enumerate(conversation.texts(), 1):
            is_whole_turn = self._spans.marker.match(text) and self.chat.end_marker.search(text)
            if self.chat.ends and (is_whole_turn or text.rstrip().endswith(tuple(self.chat.ends))):
                way_out = "Remove them, or give the prompt in text, without `chat: true` or `system`"
                raise Unusable("malformed", f"message {number} holds the chat template's own markers. {way_out}")
        labelled = label(self.chat, conversation.messages, conversation.tools)
        for ids, loss in labelled.sequences:
            if loss[0]:  # Nothing comes before the first token to predict it from.
                ids.insert(0, self.tokenizer.boundary)
                loss.insert(0, False)
        return labelled

    def _is_written_out(self, prompt: str, completion: str) -> bool:
        """Whether a template has been applied to a text already, so that a special token's name is that token."""
        if completion.rstrip().endswith(tuple(self._spans.special)):
            return True
        if prompt.lstrip().startswith(("<", "[")) and self._spans.marker.search(prompt.lstrip()):
            return True
        foreign = _USUAL_MARKER.match(prompt.lstrip())
        if foreign and not self.settings.templated:
            cause = f"its prompt begins with {foreign[0]}, which is no token of this model. Give it as messages"
            raise Unusable("malformed", f'{cause}, or set `prompt: "{{prompt}}"` to teach it as text')
        return False

    def _encode_written_out(self, prompt: str, completion: str) -> Labelled:
        text = prompt + completion
        asking = self.chat.write([{"role": "user", "content": "QUESTION"}], ask=True).rpartition("QUESTION")[2]
        chats = bool(self.chat.ends) and asking.strip() in text
        if text.rstrip().endswith(tuple(self._spans.special)) and completion.strip():
            text = text.rstrip()
        else:
            text += self.chat.ends[0] if chats else str(self.tokenizer.backend.id_to_token(self.tokenizer.stop))
        edges = [len(prompt), len(text)]
        ids, loss = self._spans.encode(text, edges)
        notes = self._spans.check(text, edges, ids, loss)
        if loss[0] or (self.bos and ids[0] != self.tokenizer.boundary):
            ids, loss = [self.tokenizer.boundary, *ids], [False, *loss]
        return Labelled([(ids, loss)], set(), notes, chats)

    def _encode_raw(self, prompt: str, completion: str) -> Labelled:
        # The two are tokenised apart, so that the prompt's ids are those at inference, whatever the completion is.
        prompt_ids = self.tokenizer.encode(prompt)
        encode_completion = self._spans.encode_continuation if prompt_ids else self.tokenizer.encode
        completion_ids = encode_completion(completion)
        loss = [False] * len(prompt_ids) + [True] * len(completion_ids)
        notes = self._spans.check(prompt + completion, [len(prompt)], prompt_ids + completion_ids, loss)

        start = [self.tokenizer.boundary] if self.bos or not prompt_ids else []
        ids = [*start, *prompt_ids, *completion_ids, self.tokenizer.stop]
        return Labelled([(ids, [False] * len(start) + loss + [True])], set(), notes, chats=False)


class ExampleEncoder(Encoder[Example]):
    """Turns files into the examples of supervised fine-tuning."""

    Reader = ExampleReader

    def _items(self, sample: Sample, where: str, sides: Sequence[Labelled]) -> list[Example]:
        """A conversation may give several examples: see `label`."""
        *earlier, last = sides[0].sequences
        examples = [Example.of(ids, loss, where, sample.key) for ids, loss in earlier]
        return [*examples, Example.of(*last, where, sample.key, sample.sides[0].last_question())]


def pairs_chat(settings: FineTune, records: Sequence[tuple[Sample, str]], model_chats: bool) -> bool:
    """Whether `chat: auto` puts the prompts and completions among some records under the chat template."""
    if settings.chat != "auto" or not all(map(only_names_a_field, settings.templates)):
        return False
    return model_chats or bool(settings.chat_template) or not all(sample.sides[0].raw for sample, _ in records)
