"""From a record to a conversation, whichever of the usual shapes the record has.

`ExampleReader` tells the shape. The functions below it read one kind of field each, for preference pairs too.
"""

import json
import re
from collections.abc import Iterator, Sequence

from lehr.data.records import Record, as_text, fields_in, only_names_a_field
from lehr.data.sft.messages import (
    Conversation,
    Message,
    Unusable,
    are_messages,
    exchange,
    is_blank,
    is_taught,
    parse_cell,
    read_messages,
    read_tools,
    reply,
    truth,
)
from lehr.data.sft.samples import Sample, SampleReader
from lehr.params.methods import FineTune, Sft

CHAT_FIELDS = ("messages", "conversations")
SYSTEM_FIELDS = ("system", "system_prompt")
INPUT_FIELDS = ("input", "context")
PROMPT_FIELDS = ("prompt", "instruction", "question", *INPUT_FIELDS, "passage", "document", "article")
REPLY_FIELDS = ("chosen", "completion", "output", "response", "answer")
_REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking")
_VERDICT_FIELDS = ("label", "kto_tag")  # Unpaired preference data says here whether the completion is a good one.
_STARTS_AS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["']""")
LOOKS_LIKE_MESSAGES = re.compile(r"""\s*\[?\s*\{\s*["'](role|from|content|value)["']\s*:""")

Text = str | list[Message]
"""A prompt or a reply as a record has it: raw text, or messages."""


class ExampleReader(SampleReader):
    """Reads records that each hold one conversation, or a prompt and its completion."""

    settings: Sft

    def __init__(self, settings: Sft) -> None:
        super().__init__(settings, wanted_fields(settings, settings.messages))

    def _shape(self, record: Record) -> Sample:
        conversation = self._from_templates(record) if self.settings.templated else self._from_usual_fields(record)
        return Sample((conversation,), conversation.questions())

    def _from_usual_fields(self, record: Record) -> Conversation:
        """`messages` comes first, then ShareGPT, Alpaca, and prompt and completion."""
        for name in _VERDICT_FIELDS:
            if truth(record.get(name, None)) is False:
                raise Unusable(
                    "rejected", f"its field '{name}' is false, by which a preference file marks a bad answer"
                )
        if self.settings.messages:
            return self._checked(messages_in(record, self.settings.messages), record)

        chat_field = next((name for name in CHAT_FIELDS if record.get(name, None)), None)
        if chat_field:
            conversation = self._checked(_with_reply(messages_in(record, chat_field), record), record)
            # Beside a conversation, data sets often keep the question and the answer that it was made from.
            others = [name for name in (*CHAT_FIELDS, *INPUT_FIELDS, "instruction", "output") if name != chat_field]
            way_out = f"To teach the conversation alone, set `messages: {chat_field}`"
        else:
            conversation = self._from_question_and_answer(record)
            others = [*PROMPT_FIELDS, *REPLY_FIELDS, *_REASONING_FIELDS]
            way_out = "Name the fields to teach in the templates `prompt` and `completion`"
        require_read(record, others, conversation, way_out)
        return conversation

    def _from_question_and_answer(self, record: Record) -> Conversation:
        has_answer = any(record.has(name) for name in ("completion", "output", "response"))
        outputs = record.get("output", None)  # Early versions of LLaMA-Factory list the better and the worse reply.
        has_two_outputs = _are_texts(outputs) and len(outputs) == 2
        if (record.has("chosen") and not has_answer) or has_two_outputs:
            raise Unusable(
                "malformed",
                "it is a row of a preference file. To learn from both answers, move the entry to `dpo`. "
                'To teach the better one alone, name its field in a template, such as `completion: "{chosen}"`, '
                "or set `messages: chosen` if that field holds the whole conversation",
            )
        for name in ("output", "response"):  # Alpaca's name, and Dolly's.
            if record.has("instruction") and record.has(name):
                return self._checked([*instruction_turns(record), reply(as_text(record.get(name)))], record)
        if record.has("prompt") or record.has("completion"):
            return self._from_templates(record)  # The default templates name these two fields.

        if any(record.has(name) for name in CHAT_FIELDS):
            raise Unusable("empty", "it has no messages")
        names = list(record.fields)
        raise Unusable(
            "malformed",
            f"its fields are {', '.join(names[:30])}: neither prompt and completion, nor messages, conversations, "
            f'or instruction and output. Give templates, such as `prompt: "{{{names[0]}}}"` and '
            f'`completion: " {{{names[-1]}}}"`',
        )

    def _from_templates(self, record: Record) -> Conversation:
        settings = self.settings
        prompt_template, completion_template = settings.templates
        completion_values = [record.get(name) for name in fields_in(completion_template)]
        prompt_turns = turns_in(record, prompt_template, in_cell=True)
        # After a prompt of plain text, text that looks like messages may be just what the model should write.
        completion_turns = turns_in(record, completion_template, in_cell=prompt_turns is not None)
        question, answer = exchange(prompt_text(record, prompt_template, settings), record.fill(completion_template))
        # The template's own words do not make a completion of fields that are all blank.
        if completion_values and not "".join(map(as_text, completion_values)).strip():
            raise Unusable("empty", "its completion is empty")

        if prompt_turns or completion_turns:
            context = read_messages(prompt_turns or ([question] if question["content"] else []))
            return self._checked(after_context(context, read_messages(completion_turns or [answer])), record)
        if settings.templated:  # The user has said which fields count, and how they are written.
            if settings.chat is True or settings.system:
                return self._checked([question, answer], record)
        elif any(isinstance(record.get(name), list | dict) for name in ("prompt", "completion")):
            raise Unusable("malformed", "its prompt and completion are neither text nor lists of messages")
        elif needs_chat(record, settings):
            return self._checked([*earlier_turns(record), question, answer], record)
        return Conversation([question, answer], form="pair")

    def _checked(self, messages: list[Message], record: Record) -> Conversation:
        """Check that a record's messages have something to teach, and add its system prompt and its tools."""
        if not any(message["role"] == "assistant" for message in messages[1:]):
            raise Unusable("empty", "it has no reply of the assistant")
        replies = [message for message in messages[1:] if is_taught(message)]
        if not replies:
            raise Unusable("empty", "none of its replies is to be taught")
        if not all(each["content"].strip() or each.get("tool_calls") for each in replies):
            raise Unusable("empty", "a reply of the assistant is empty")
        return with_system_and_tools(messages, record, self.settings)


def _with_reply(messages: list[Message], record: Record) -> list[Message]:
    """Return a conversation with the reply that a field of its own holds. Earlier replies are then only context."""
    is_answered = bool(messages) and messages[-1]["role"] == "assistant"
    names = ("chosen",) if is_answered else REPLY_FIELDS
    name = next((name for name in names if not is_blank(record.get(name, None))), None)
    if name is None:
        return messages
    turns = read_messages(turns_in(record, f"{{{name}}}", in_cell=True) or [reply(_text(record, name))])
    if is_answered and turns[-1]["content"] == messages[-1]["content"]:
        return messages
    if turns[0]["role"] != "assistant":  # The field holds the whole conversation.
        return after_context(turns[:-1], turns[-1:])
    return after_context(messages[:-1] if is_answered else messages, turns)


def wanted_fields(settings: FineTune, chat_field: str | None = None) -> list[str]:
    """Return the fields that may be read. Of a Parquet file that has them all, no other columns are."""
    named = [name for template in settings.templates for name in fields_in(template)]
    if settings.templated:
        return [*named, *INPUT_FIELDS] if "instruction" in named else named
    return [*named, *filter(None, [chat_field]), *CHAT_FIELDS, "instruction", "output"]


def prompt_of(record: Record, settings: FineTune) -> Text | None:
    """Return what a record has in its fields for a prompt, if anything."""
    template = settings.prompt
    if template is None:
        for name in CHAT_FIELDS:
            if record.get(name, None) and not record.has("prompt"):
                return messages_in(record, name)
        if record.has("instruction"):
            return instruction_turns(record)
        # `question` is Orca's name.
        template = next((f"{{{name}}}" for name in ("prompt", "question") if record.has(name)), "")
    text = record.fill(template)
    prompt = filled(record, template, in_cell=bool(LOOKS_LIKE_MESSAGES.match(text))) if text else ""
    if isinstance(prompt, str):
        prompt = prompt_text(record, template, settings)
    return prompt or None


def filled(record: Record, template: str, in_cell: bool) -> Text:
    """Return the messages in the field that a template names, or else the template's text."""
    if in_cell:
        cells = {name: parse_cell(record.get(name), f"its field '{name}'") for name in fields_in(template)}
        record = Record(cells, record.where)
    turns = turns_in(record, template, in_cell=False)
    if turns:
        return read_messages(turns)
    for name in fields_in(template):
        if isinstance(record.get(name), list | dict):
            raise Unusable("malformed", f"its field '{name}' is neither text nor messages")
    return record.fill(template)


def prompt_text(record: Record, template: str, settings: FineTune) -> str:
    """Fill a prompt's template. An input that no template names goes with the prompt, or with the `{instruction}`."""
    if not settings.templated:
        return _with_input(record.fill(template), record)
    named = {name.casefold() for each in settings.templates for name in fields_in(each)}
    if "instruction" in fields_in(template) and named.isdisjoint(INPUT_FIELDS):
        instruction = _with_input(as_text(record.get("instruction")), record)
        record = Record(record.fields | {"instruction": instruction}, record.where)
    return record.fill(template)


def _with_input(prompt: str, record: Record) -> str:
    """Return a prompt with the record's input or context as a further paragraph, unless it has that already."""
    inputs = [_text(record, name) for name in INPUT_FIELDS]
    paragraphs = [prompt, *(text for text in inputs if _letters(text) not in _letters(prompt))]
    return "\n\n".join(filter(None, paragraphs))


def messages_in(record: Record, name: str) -> list[Message]:
    """Return the conversation in a field."""
    return read_messages(parse_cell(record.get(name), f"its field '{name}'"))


def turns_in(record: Record, template: str, in_cell: bool) -> list[Message] | None:
    """Return the turns in the field that a template names, if it is just that. With `in_cell`, they may be in text."""
    if not only_names_a_field(template.strip()):
        return None
    (name,) = fields_in(template)
    value = record.get(name)
    if in_cell and isinstance(value, str) and _STARTS_AS_MESSAGES.match(value):
        try:
            value = parse_cell(value, f"its field '{name}'")
        except Unusable:
            if re.search(r"""["']role["']:""", value):
                raise
    if isinstance(value, dict) and ("content" in value or "value" in value):  # It may be a single turn.
        value = [value]
    return value if are_messages(value) else None


def instruction_turns(record: Record) -> list[Message]:
    """Return Alpaca's history, and then its instruction, with any input or context as a further paragraph."""
    paragraphs = [_text(record, name) for name in ("instruction", *INPUT_FIELDS)]
    return [*earlier_turns(record), {"role": "user", "content": "\n\n".join(filter(str.strip, paragraphs))}]


def earlier_turns(record: Record) -> list[Message]:
    """Return the earlier turns of a record, which Alpaca's `history` holds as pairs of a question and its answer."""
    value = record.get("history", None)
    history = [] if is_blank(value) else parse_cell(value, "its field 'history'")
    if are_messages(history):
        return read_messages(history)
    if not (isinstance(history, list) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history)):
        raise Unusable("malformed", "its history is not a list of pairs of a question and its answer")
    return [message for question, answer in history for message in exchange(as_text(question), as_text(answer))]


def after_context(context: list[Message], completion: list[Message]) -> list[Message]:
    """Join a prompt's messages, whose replies are not taught, and a completion's, which may repeat them first."""
    if completion[: len(context)] == context:
        completion = completion[len(context) :]
    untaught = [message | {"weight": 0} if is_taught(message) else message for message in context]
    return untaught + completion


def needs_chat(record: Record, settings: FineTune) -> bool:
    """Whether a prompt in text must become a message: it is asked to, or comes with what raw text has no place for."""
    fields = (_text(record, name) for name in (*SYSTEM_FIELDS, "history", "tools"))
    return settings.chat is True or bool(settings.system) or any(text.strip() not in ("", "[]") for text in fields)


def system_prompt_of(record: Record) -> str:
    """Return the system prompt that a record has in a field of its own, or else the empty text."""
    return next(filter(None, (_text(record, name) for name in SYSTEM_FIELDS)), "")


def with_system_and_tools(messages: list[Message], record: Record, settings: FineTune) -> Conversation:
    """Return a conversation of some messages, with the record's system prompt and tools."""
    own = system_prompt_of(record)
    if messages[0]["role"] in ("system", "developer"):
        if own.strip() not in messages[0]["content"]:
            messages[0] = messages[0] | {"content": f"{own}\n\n{messages[0]['content']}"}
    elif own or settings.system:
        messages.insert(0, {"role": "system", "content": own or settings.system})
    return Conversation(messages, read_tools(record.get("tools", None)) or read_tools(record.get("functions", None)))


def require_read(record: Record, names: Sequence[str], conversation: Conversation, way_out: str) -> None:
    """Refuse a record if its conversation lacks what one of these fields says, or a turn of its history."""
    whole = _letters("".join(conversation.texts()))
    for name, text in _texts_in(record, names):
        if _letters(text) not in whole:
            raise Unusable("malformed", f"its field '{name}' holds text that would not be taught. {way_out}")


def _texts_in(record: Record, names: Sequence[str]) -> Iterator[tuple[str, str]]:
    instruction = _text(record, "instruction")
    for name in names:
        value = record.get(name, None)
        if name in CHAT_FIELDS and value:
            yield from ((name, each["content"]) for each in messages_in(record, name) if each["role"] == "user")
        elif name == "prompt" and instruction and instruction in as_text(value):
            continue  # It is the instruction, set in some model's template.
        elif isinstance(value, str) and not _STARTS_AS_MESSAGES.match(value):
            yield name, value
        elif _are_texts(value):
            yield from ((name, each) for each in value if json.dumps(each, ensure_ascii=False) == f'"{each}"')
    yield from (("history", message["content"]) for message in earlier_turns(record))


def _text(record: Record, name: str) -> str:
    return as_text(record.get(name, None))


def _are_texts(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(each, str) for each in value)


def _letters(text: str) -> str:
    return "".join(text.split())
