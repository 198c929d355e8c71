"""From a record to a fine-tuning example's text, whichever of the usual shapes the record has."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from lehr.data.io.records import Record, as_text
from lehr.data.sft.example_reader import ExampleReader, checked
from lehr.data.sft.messages import (
    Message,
    Unusable,
    are_messages,
    is_blank,
    is_taught,
    parse_cell,
    read_messages,
    read_tools,
    truth,
)
from lehr.params.tuning import FineTune, Sft

CHAT_FIELDS = ("messages", "conversations")
_SYSTEM_FIELDS = ("system", "system_prompt")
_INPUT_FIELDS = ("input", "context")
PROMPT_FIELDS = ("prompt", "instruction", "question", *_INPUT_FIELDS, "passage", "document", "article")
_REPLY_FIELDS = ("chosen", "completion", "output", "response", "answer")
_REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking")
_VERDICT_FIELDS = ("label", "kto_tag")  # Unpaired preference data says here whether the completion is a good one.
_PLACEHOLDER = re.compile(r"\{\{|\{([^{}\"\n]+)\}")
_STARTS_AS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["']""")


@dataclass(frozen=True)
class Pair:
    """An example in raw text, with no chat template: the model learns to continue the prompt with the completion."""

    prompt: str
    completion: str
    is_one_text: bool = False
    """Whether the two were cut from one text, so that they are no question and its answer."""

    def question(self) -> str:
        """Return the text that decides its side of the split, so that two answers to one prompt stay together."""
        return self.prompt or self.completion

    def questions(self) -> list[str]:
        """Return what it asks."""
        return [self.question()]

    def texts(self) -> list[str]:
        """Return all of its text."""
        return [self.prompt, self.completion]

    def last_question(self) -> str:
        """Return what the completion answers."""
        return self.prompt


@dataclass(frozen=True)
class Conversation:
    """An example in messages, for a chat template: the model learns the assistant's replies."""

    messages: list[Message]
    """In the form that messages.py describes."""
    tools: Any = None
    notes: tuple[str, ...] = ()
    """What the user should know of how the record was read. Each goes on from "Kept, though"."""

    def question(self) -> str:
        """Return the text that decides its side of the split: all that the user says."""
        return "\n".join(self.questions())

    def questions(self) -> list[str]:
        """Return the user's messages."""
        return [message["content"] for message in self.messages if message["role"] == "user"]

    def texts(self) -> list[str]:
        """Return the text of each message."""
        return [message["content"] for message in self.messages]

    def last_question(self) -> str:
        """Return the user's last message before the last reply that is taught."""
        last_reply = max(index for index, message in enumerate(self.messages) if is_taught(message))
        questions = [message["content"] for message in self.messages[:last_reply] if message["role"] == "user"]
        return questions[-1] if questions else ""


def wanted_fields(settings: FineTune) -> list[str]:
    """Return the fields that may be read, by which the reader finds a table's header.

    Of a Parquet file that has them all, no other columns are read.
    """
    named = [name for template in settings.templates for name in fields_in(template)]
    if settings.templated:
        return [*named, *_INPUT_FIELDS] if "instruction" in named else named
    own_chat_field = [settings.messages] if isinstance(settings, Sft) and settings.messages else []
    return [*named, *own_chat_field, *CHAT_FIELDS, "instruction", "output"]


def _shape(record: Record, settings: Sft) -> Pair | Conversation:
    """The user's templates come first, then `messages`, ShareGPT, Alpaca, and prompt and completion."""
    if settings.templated:
        return _from_templates(record, settings)
    for name in _VERDICT_FIELDS:
        if truth(record.get(name, None)) is False:
            raise Unusable("rejected", f"its field '{name}' is false, by which a preference file marks a bad answer")
    if settings.messages:
        return _conversation(messages_in(record, settings.messages), record, settings)

    chat_field = next((name for name in CHAT_FIELDS if record.get(name, None)), None)
    if chat_field:
        conversation = _conversation(_with_reply(messages_in(record, chat_field), record), record, settings)
        # Beside a conversation, data sets often keep the question and the answer that it was made from.
        way_out = f"To teach the conversation alone, set `messages: {chat_field}`"
        others = [name for name in (*CHAT_FIELDS, *_INPUT_FIELDS, "instruction", "output") if name != chat_field]
        require_read(record, others, conversation.texts(), way_out)
        return conversation
    example = _from_fields(record, settings)
    way_out = "Name the fields to teach in the templates `prompt` and `completion`"
    require_read(record, (*PROMPT_FIELDS, *_REPLY_FIELDS, *_REASONING_FIELDS), example.texts(), way_out)
    return example


def _from_fields(record: Record, settings: Sft) -> Pair | Conversation:
    has_answer = any(record.has(name) for name in ("completion", "output", "response"))
    if (record.has("chosen") and not has_answer) or _has_two_outputs(record):
        raise Unusable(
            "malformed",
            "it is a row of a preference file. To learn from both answers, move the entry to `dpo`. "
            'To teach the better one alone, name its field in a template, such as `completion: "{chosen}"`, '
            "or set `messages: chosen` if that field holds the whole conversation",
        )
    if record.has("instruction"):
        for answer_field in ("output", "response"):
            if record.has(answer_field):
                return _from_alpaca(record, answer_field, settings)
    if record.has("prompt") or record.has("completion"):
        return _from_templates(record, settings)  # The default templates name these two fields.

    if any(record.has(name) for name in CHAT_FIELDS):
        raise Unusable("empty", "it has no messages")
    names = list(record.fields)
    raise Unusable(
        "malformed",
        f"its fields are {', '.join(names[:30])}: neither prompt and completion, nor messages, conversations, "
        f'or instruction and output. Give templates, such as `prompt: "{{{names[0]}}}"` and '
        f'`completion: " {{{names[-1]}}}"`',
    )


def _has_two_outputs(record: Record) -> bool:
    """Early versions of LLaMA-Factory list the better and the worse reply in `output`."""
    outputs = record.get("output", None)
    return isinstance(outputs, list) and len(outputs) == 2 and all(isinstance(each, str) for each in outputs)


def messages_in(record: Record, name: str) -> list[Message]:
    """Return the conversation in a field."""
    return read_messages(parse_cell(record.get(name), f"its field '{name}'"))


def _with_reply(messages: list[Message], record: Record) -> list[Message]:
    """Return a conversation with the reply that a field of its own holds. Earlier replies are then only context."""
    is_answered = bool(messages) and messages[-1]["role"] == "assistant"
    names = ("chosen",) if is_answered else _REPLY_FIELDS
    name = next((name for name in names if not is_blank(record.get(name, None))), None)
    if name is None:
        return messages
    turns = turns_in(record, f"{{{name}}}", in_cell=True)
    reply = read_messages(turns or [{"role": "assistant", "content": as_text(record.get(name))}])
    if is_answered and reply[-1]["content"] == messages[-1]["content"]:
        return messages
    if reply[0]["role"] != "assistant":  # The field holds the whole conversation.
        return after_context(reply[:-1], reply[-1:])
    return after_context(messages[:-1] if is_answered else messages, reply)


def require_read(record: Record, names: Sequence[str], taught: Sequence[str], way_out: str) -> None:
    """Refuse a record if an example's texts lack what one of these fields says, or a turn of its conversation."""
    whole = _letters("".join(taught))
    for name, text in _texts_in(record, names):
        if _letters(text) not in whole:
            raise Unusable("malformed", f"its field '{name}' holds text that would not be taught. {way_out}")


def _texts_in(record: Record, names: Sequence[str]) -> Iterator[tuple[str, str]]:
    instruction = as_text(record.get("instruction", None))
    for name in names:
        value = record.get(name, None)
        if name in CHAT_FIELDS and value:
            yield from ((name, each["content"]) for each in messages_in(record, name) if each["role"] == "user")
        elif name == "prompt" and instruction and instruction in as_text(value):
            continue  # It is the instruction, set in some model's template.
        elif isinstance(value, str) and not _STARTS_AS_MESSAGES.match(value):
            yield name, value
        elif isinstance(value, list) and all(isinstance(each, str) for each in value):
            yield from ((name, each) for each in value if json.dumps(each, ensure_ascii=False) == f'"{each}"')
    yield from (("history", message["content"]) for message in earlier_turns(record))


def _letters(text: str) -> str:
    return "".join(text.split())


def _from_alpaca(record: Record, answer_field: str, settings: Sft) -> Conversation:
    """Read Alpaca's instruction, input and output, or Dolly's instruction, context and response."""
    answer = as_text(record.get(answer_field))
    return _conversation(earlier_turns(record) + exchange(instruction_of(record), answer), record, settings)


def instruction_of(record: Record) -> str:
    """Return a record's instruction, with its input or context as a further paragraph."""
    paragraphs = [as_text(record.get(name, None)) for name in ("instruction", *_INPUT_FIELDS)]
    return "\n\n".join(paragraph for paragraph in paragraphs if paragraph.strip())


def prompt_text(record: Record, template: str, settings: FineTune) -> str:
    """Fill a prompt's template. An input that no template names goes with the prompt, or with the `{instruction}`."""
    if not settings.templated:
        return _with_input(record.fill(template), record)
    named = {name.casefold() for each in settings.templates for name in fields_in(each)}
    if "instruction" in fields_in(template) and named.isdisjoint(_INPUT_FIELDS):
        instruction = _with_input(as_text(record.get("instruction")), record)
        record = Record(record.fields | {"instruction": instruction}, record.where)
    return record.fill(template)


def _with_input(prompt: str, record: Record) -> str:
    """Return a prompt with the record's input or context as a further paragraph, unless it has that already."""
    inputs = [as_text(record.get(name, None)) for name in _INPUT_FIELDS]
    paragraphs = [prompt, *(text for text in inputs if _letters(text) not in _letters(prompt))]
    return "\n\n".join(filter(None, paragraphs))


def _from_templates(record: Record, settings: Sft) -> Pair | Conversation:
    prompt_template, completion_template = settings.templates
    completion_values = [record.get(name) for name in fields_in(completion_template)]
    prompt_turns = turns_in(record, prompt_template, in_cell=True)
    # After a prompt of plain text, text that looks like messages may be just what the model should write.
    completion_turns = turns_in(record, completion_template, in_cell=prompt_turns is not None)
    prompt = prompt_text(record, prompt_template, settings)
    completion = record.fill(completion_template)
    # The template's own words do not make a completion of fields that are all blank.
    if completion_values and not "".join(map(as_text, completion_values)).strip():
        raise Unusable("empty", "its completion is empty")

    if prompt_turns or completion_turns:
        question, answer = exchange(prompt, completion)
        context = read_messages(prompt_turns or ([question] if prompt else []))
        return _conversation(after_context(context, read_messages(completion_turns or [answer])), record, settings)
    if settings.templated:  # The user has said which fields count, and how they are written.
        if settings.chat is True or settings.system:
            return _conversation(exchange(prompt, completion), record, settings)
        return Pair(prompt, completion)
    if any(isinstance(record.get(name), list | dict) for name in ("prompt", "completion")):
        raise Unusable("malformed", "its prompt and completion are neither text nor lists of messages")
    if needs_chat(record, settings):
        return _conversation(earlier_turns(record) + exchange(prompt, completion), record, settings)
    return Pair(prompt, completion)


def needs_chat(record: Record, settings: FineTune) -> bool:
    """Whether a prompt in text must become a message: it is asked to, or comes with what raw text has no place for."""
    fields = (as_text(record.get(name, None)) for name in (*_SYSTEM_FIELDS, "history", "tools"))
    return settings.chat is True or bool(settings.system) or any(text.strip() not in ("", "[]") for text in fields)


def only_names_a_field(template: str) -> bool:
    """Whether a template has no words of its own."""
    names = fields_in(template)
    return len(names) == 1 and template == f"{{{names[0]}}}"


def turns_in(record: Record, template: str, in_cell: bool) -> list[Any] | None:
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
    if isinstance(value, dict) and are_messages([value]) and ("content" in value or "value" in value):
        return [value]
    return value if are_messages(value) else None


def after_context(context: list[Message], completion: list[Message]) -> list[Message]:
    """Join a prompt's messages, whose replies are not taught, and a completion's, which may repeat them first."""
    if completion[: len(context)] == context:
        completion = completion[len(context) :]
    untaught = [message | {"weight": 0} if is_taught(message) else message for message in context]
    return untaught + completion


def fields_in(template: str) -> list[str]:
    """Return the names between a template's braces."""
    return [name for name in _PLACEHOLDER.findall(template) if name]


def exchange(question: str, answer: str) -> list[Message]:
    """Return a user's message and the reply to it."""
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def earlier_turns(record: Record) -> list[Message]:
    """Return the earlier turns of a record, which Alpaca's `history` holds as pairs of a question and its answer."""
    value = record.get("history", None)
    history = [] if is_blank(value) else parse_cell(value, "its field 'history'")
    if are_messages(history):
        return read_messages(history)
    if not (isinstance(history, list) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history)):
        raise Unusable("malformed", "its history is not a list of pairs of a question and its answer")
    return [message for question, answer in history for message in exchange(as_text(question), as_text(answer))]


def _conversation(messages: list[Message], record: Record, settings: Sft) -> Conversation:
    """Check a record's messages, and add its system prompt and its tools."""
    if not any(message["role"] == "assistant" for message in messages[1:]):
        raise Unusable("empty", "it has no reply of the assistant")
    replies = [message for message in messages[1:] if is_taught(message)]
    if not replies:
        raise Unusable("empty", "none of its replies is to be taught")
    if not all(reply["content"].strip() or reply.get("tool_calls") for reply in replies):
        raise Unusable("empty", "a reply of the assistant is empty")
    return with_system_and_tools(messages, record, settings)


def with_system_and_tools(messages: list[Message], record: Record, settings: FineTune) -> Conversation:
    """Return a conversation of some messages, with the record's system prompt and tools."""
    notes = []
    if any(message["role"] == "user" and not message["content"].strip() for message in messages):
        notes.append("a message of the user is empty")
    own_system_prompt = _first_text(record, _SYSTEM_FIELDS)
    system_prompt = own_system_prompt or settings.system
    if messages[0]["role"] in ("system", "developer"):
        if own_system_prompt.strip() not in messages[0]["content"]:
            messages[0] = messages[0] | {"content": f"{own_system_prompt}\n\n{messages[0]['content']}"}
    elif system_prompt:
        messages.insert(0, {"role": "system", "content": system_prompt})
    tools = read_tools(record.get("tools", None)) or read_tools(record.get("functions", None))
    return Conversation(messages, tools, tuple(notes))


def _first_text(record: Record, names: Sequence[str]) -> str:
    texts = (as_text(record.get(name, None)) for name in names)
    return next(filter(None, texts), "")


class PairReader(ExampleReader[Pair | Conversation]):
    """Reads the records of a supervised fine-tune."""

    def __init__(self, settings: Sft) -> None:
        super().__init__(settings, wanted_fields(settings))
        self.settings = settings

    def shape(self, record: Record) -> Pair | Conversation:
        """Return the example in a record, or raise Unusable."""
        return checked(partial(_shape, settings=self.settings), record)
