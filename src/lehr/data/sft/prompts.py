"""Prompts that a model answers while it trains, in any shape that examples have. A record needs no reply."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lehr.data.records import Record, as_text, fields_in
from lehr.data.sft.answers import answers_in
from lehr.data.sft.examples import Encoder, Example
from lehr.data.sft.labels import Labelled
from lehr.data.sft.messages import Conversation, Unusable, exchange, is_blank, read_messages, reply
from lehr.data.sft.samples import Sample, SampleReader
from lehr.data.sft.shapes import (
    CHAT_FIELDS,
    PROMPT_FIELDS,
    after_context,
    earlier_turns,
    needs_chat,
    prompt_of,
    require_read,
    turns_in,
    with_system_and_tools,
)
from lehr.params.methods import OnPolicy

_ANSWER_FIELDS = ("answer", "completion", "output", "response")
_SHOWN_CHARACTERS = 40


@dataclass(frozen=True, slots=True)
class PromptSample(Sample):
    """Its one side ends with the start of the first answer. That is only shown, and is never trained on."""

    answers: tuple[str, ...]
    fields: dict[str, Any]


class PromptReader(SampleReader):
    """Reads records that each hold a prompt, and perhaps its right answers."""

    settings: OnPolicy

    def __init__(self, settings: OnPolicy) -> None:
        super().__init__(settings, wanted=())  # A plug-in's reward may read any field.

    def _shape(self, record: Record) -> Sample:
        settings = self.settings
        prompt = prompt_of(record, settings)
        if prompt is None and not settings.templated and list(record.fields) == ["text"]:  # A prompt on each line.
            prompt = record.text("text")
        if not prompt:
            names = list(record.fields)
            if settings.templated or any(map(record.has, (*PROMPT_FIELDS, *CHAT_FIELDS))):
                raise Unusable("empty", "its prompt is empty")
            cure = f'Name the prompt in a template, such as `prompt: "{{{names[0]}}}"`'
            raise Unusable("malformed", f"its fields are {', '.join(names[:30])}. {cure}")
        last_reply = []
        if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":  # It is an example, with its reply.
            prompt, last_reply = prompt[:-1], [prompt[-1]["content"]]
        answers = tuple(answer for answer in self._answers(record) or last_reply if answer.strip())
        if settings.needs_answers and not answers:
            if any(map(record.has, fields_in(settings.answer_template or "") or _ANSWER_FIELDS)):
                raise Unusable("empty", "its answer is empty")
            raise Unusable("malformed", "it has no answer. Name its field in `answer`, or give a `reward` of your own")

        shown = answers[0][:_SHOWN_CHARACTERS] if answers else "?"
        if isinstance(prompt, str) and not needs_chat(record, settings):
            side = Conversation(exchange(prompt, shown), form="pair")
        else:
            turns = [*earlier_turns(record), exchange(prompt, "")[0]] if isinstance(prompt, str) else prompt
            if not turns:
                raise Unusable("empty", "its prompt is empty")
            side = with_system_and_tools(after_context(turns, [reply(shown)]), record, settings)
        if not settings.templated:
            require_read(record, PROMPT_FIELDS, side, "Name the fields of the prompt in the template `prompt`")
        return PromptSample((side,), side.questions(), answers, record.fields)

    def _answers(self, record: Record) -> list[str]:
        usual = (f"{{{name}}}" for name in _ANSWER_FIELDS if not is_blank(record.get(name, None)))
        template = self.settings.answer_template or next(usual, None)
        if template is None:
            return []
        if turns := turns_in(record, template, in_cell=False):
            return [as_text(read_messages(turns)[-1]["content"])]
        return answers_in(record, template, self.settings)


@dataclass(frozen=True)
class Prompt:
    """A prompt as the model reads it, and what its replies are judged by."""

    example: Example
    """With the start of its answer, for the report and for `lehr examples`."""
    answers: tuple[str, ...]
    fields: dict[str, Any]

    @property
    def ids(self) -> list[int]:
        """Those after which the model writes."""
        return self.example.ids[: self.example.loss.argmax()].tolist()

    @property
    def key(self) -> int:
        """The hash of its text."""
        return self.example.key

    @property
    def sides(self) -> tuple[Example]:
        """As other items have them."""
        return (self.example,)


class PromptEncoder(Encoder[Prompt]):
    """Turns files into prompts."""

    Reader = PromptReader
    settings: OnPolicy

    def _items(self, sample: Sample, where: str, sides: Sequence[Labelled]) -> list[Prompt]:
        assert isinstance(sample, PromptSample)
        example = Example.of(*sides[0].sequences[-1], where, sample.key, sample.sides[0].last_question())
        return [Prompt(example, sample.answers, sample.fields)]

    def _encode_conversation(self, conversation: Conversation) -> Labelled:
        """The prompt is the one that an evaluation gives."""
        *turns, last = conversation.messages
        prompt = self.chat.prompt(turns, conversation.tools, direct=not self.settings.reasoning)
        answer = self.tokenizer.encode(last["content"])
        return Labelled([(prompt + answer, [False] * len(prompt) + [True] * len(answer))], set(), [])
