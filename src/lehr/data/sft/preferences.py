"""Preference pairs: a prompt with a better and a worse reply, in the shapes of TRL, LLaMA-Factory and OpenAI."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from lehr.data.records import Record, fields_in
from lehr.data.sft.chat import adds_bos
from lehr.data.sft.examples import Encoder, Example
from lehr.data.sft.labels import Labelled
from lehr.data.sft.messages import (
    Conversation,
    Message,
    Unteachable,
    Unusable,
    exchange,
    is_taught,
)
from lehr.data.sft.samples import Sample, SampleReader
from lehr.data.sft.shapes import (
    CHAT_FIELDS,
    LOOKS_LIKE_MESSAGES,
    PROMPT_FIELDS,
    Text,
    after_context,
    earlier_turns,
    filled,
    needs_chat,
    prompt_of,
    require_read,
    wanted_fields,
    with_system_and_tools,
)
from lehr.data.tokens.tokenizer import Tokenizer
from lehr.params.methods import Dpo

_NO_PROMPT = 'it has no prompt. Name its field in a template, such as `prompt: "{query}"`'


class PreferenceReader(SampleReader):
    """Reads records that each hold one prompt and two replies. The better reply is a sample's first side."""

    settings: Dpo

    def __init__(self, settings: Dpo) -> None:
        super().__init__(settings, wanted_fields(settings))

    def _shape(self, record: Record) -> Sample:
        record = _with_usual_fields(record)
        sample = self._preference(record)
        if not self.settings.templated:
            way_out = "Name the fields of the prompt in the template `prompt`"
            require_read(record, (*PROMPT_FIELDS, *CHAT_FIELDS), sample.sides[0], way_out)
        return sample

    def _preference(self, record: Record) -> Sample:
        chosen, rejected = self._replies(record)
        if chosen == rejected:
            raise Unusable("tied", "its two replies are the same")
        prompt = prompt_of(record, self.settings)
        if isinstance(prompt, str) and isinstance(chosen, str) and isinstance(rejected, str):
            if chosen.startswith(prompt) and rejected.startswith(prompt):  # Each repeats the prompt first.
                chosen, rejected = chosen.removeprefix(prompt), rejected.removeprefix(prompt)
            if not needs_chat(record, self.settings):
                pairs = (Conversation(exchange(prompt, text), form="pair") for text in (chosen, rejected))
                return Sample(tuple(pairs), [prompt])
        if isinstance(prompt, str):
            prompt = [*earlier_turns(record), *_as_messages(prompt, "user")]
        if isinstance(prompt, list) or isinstance(chosen, list) or isinstance(rejected, list):
            sides = [_as_messages(reply, "assistant") for reply in (chosen, rejected)]
            return self._in_messages(prompt or [], sides, record)
        return self._in_whole_texts(chosen, rejected, record)

    def _replies(self, record: Record) -> tuple[Text, Text]:
        templates = (self.settings.chosen_template, self.settings.rejected_template)
        if templates == ("{chosen}", "{rejected}") and not (record.has("chosen") and record.has("rejected")):
            names = list(record.fields)
            raise Unusable(
                "malformed",
                f"its fields are {', '.join(names[:30])}, and not chosen and rejected. Name the better and the worse "
                f'reply in templates, such as `chosen: "{{{names[-1]}}}"`',
            )
        for name in (name for template in templates for name in fields_in(template)):
            if record.get(name) is None:  # An empty text is a reply, but a null is a missing one.
                raise Unusable("empty", f"its field '{name}' is null")
        # A table's cell holds messages as text. But a lone reply that looks so may be just what the model wrote.
        in_cells = all(LOOKS_LIKE_MESSAGES.match(record.fill(template)) for template in templates)
        chosen, rejected = (filled(record, template, in_cells) for template in templates)
        return chosen, rejected

    def _in_messages(self, prompt: list[Message], sides: list[list[Message]], record: Record) -> Sample:
        have_own_prompt = not prompt or all(side[0]["role"] != "assistant" for side in sides)
        if have_own_prompt:
            instructions = [message for message in prompt if message["role"] == "system"]
            shared = takewhile(lambda turns: turns[0] == turns[1], zip(*sides, strict=False))
            prompt = [message for message, _ in shared]
            sides = [side[len(prompt) :] for side in sides]
            if prompt and prompt[0]["role"] != "system":
                prompt = instructions + prompt
        elif prompt[-1:] in sides:  # The conversation of an SFT data set ends with one of the two replies.
            prompt = prompt[:-1]

        if not all(any(is_taught(message) for message in side) for side in sides):
            raise Unusable("empty", "one of its two sides has no reply of the assistant")
        if any(side[0]["role"] != "assistant" for side in sides):
            raise Unusable("malformed", "its two conversations differ before the assistant's reply")
        if not prompt:
            raise Unusable("malformed", _NO_PROMPT)
        if prompt[-1]["role"] == "assistant":
            raise Unusable("malformed", "its prompt ends with a reply of the assistant")
        conversations = (with_system_and_tools(after_context(prompt, side), record, self.settings) for side in sides)
        return Sample(tuple(conversations), Conversation(prompt).questions())

    def _in_whole_texts(self, chosen: str, rejected: str, record: Record) -> Sample:
        """Take the words that two texts begin with for their prompt."""
        shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 (these are no paths)
        # The cut is before the last space, so that no word is tokenised in two parts.
        spaces = [space.start() for space in re.finditer(r"\s+", shared)]
        prompt = shared[: spaces[-1]] if spaces else ""
        if not prompt:
            raise Unusable("malformed", _NO_PROMPT)
        # Two replies may well begin with the same few words, while their prompt is in a field of another name.
        whole_lines = prompt.rpartition("\n")[0]
        others = [name for name, value in record.fields.items() if value not in (chosen, rejected)]
        if others and not whole_lines and self.settings.prompt is None:
            raise Unusable("malformed", f'{_NO_PROMPT}. If both replies begin with it, set `prompt: ""`')
        if needs_chat(record, self.settings):
            cause = "its prompt and replies are one text, which has no place for `chat: true`, `system` or `history`"
            raise Unusable("malformed", cause)
        halves = (Conversation(exchange(prompt, text.removeprefix(prompt)), form="text") for text in (chosen, rejected))
        # The last line may hold the replies' own first words, which differ in another pair of this prompt.
        return Sample(tuple(halves), [whole_lines or prompt])


def _with_usual_fields(record: Record) -> Record:
    """Return a record of OpenAI's, or of early versions of LLaMA-Factory, with the fields that the others have."""
    if record.has("preferred_output"):
        fields = {
            "prompt": record.get("input.messages"),
            "tools": record.get("input.tools", None),
            "chosen": record.get("preferred_output"),
            "rejected": record.get("non_preferred_output"),
        }
        return Record(record.fields | fields, record.where)
    outputs = record.get("output", None)
    if isinstance(outputs, list) and len(outputs) == 2 and not record.has("chosen"):
        return Record(record.fields | {"chosen": outputs[0], "rejected": outputs[1]}, record.where)
    return record


def _as_messages(text: Text, role: str) -> list[Message]:
    return [{"role": role, "content": text}] if isinstance(text, str) else text


@dataclass(frozen=True)
class PreferencePair:
    """A prompt with its better reply, and the same prompt with its worse one."""

    chosen: Example
    rejected: Example

    @property
    def key(self) -> int:
        """The hash of its prompt."""
        return self.chosen.key

    @property
    def sides(self) -> tuple[Example, Example]:
        """The better and the worse."""
        return self.chosen, self.rejected


class PreferenceEncoder(Encoder[PreferencePair]):
    """Turns files into preference pairs. A reply may be empty, which teaches when not to fall silent."""

    Reader = PreferenceReader
    SIDES = ("chosen", "rejected")

    def __init__(self, settings: Dpo, tokenizer: Tokenizer, limit: int) -> None:
        super().__init__(settings, tokenizer, limit)
        self.bos = self.bos or adds_bos(tokenizer)  # The reference must read its prompts as the model has so far.

    def _items(self, sample: Sample, where: str, sides: Sequence[Labelled]) -> list[PreferencePair]:
        if any(len(labelled.sequences) > 1 for labelled in sides):
            raise Unteachable("one side has several replies, and the chat template drops parts of the earlier")
        chosen, rejected = (
            Example.of(*labelled.sequences[0], where, sample.key, side.last_question())
            for side, labelled in zip(sample.sides, sides, strict=True)
        )
        return [PreferencePair(chosen, rejected)]

    def _encode_conversation(self, conversation: Conversation) -> Labelled:
        """TRL counts what a template writes after a reply's end marker, often a line break, as part of the reply."""
        labelled = super()._encode_conversation(conversation)
        ids, loss = labelled.sequences[-1]
        whole, _ = self.chat.spans.encode(self.chat.write(conversation.messages, tools=conversation.tools), [])
        if whole[: len(ids)] == ids and is_taught(conversation.messages[-1]):
            labelled.sequences[-1] = (whole, loss + [True] * (len(whole) - len(ids)))
        return labelled
