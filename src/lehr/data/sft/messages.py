"""A conversation's turns and tools, from the spellings that data sets use into the one form that the rest reads.

That form is transformers': each message has a `role`, and a text as `content`. A reply may have `reasoning_content`,
`tool_calls` whose `arguments` are a dictionary, and `weight: 0` if it is only context. Other fields stay as they are.
"""

import ast
import json
import math
import re
import warnings
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from lehr.data.records import as_text
from lehr.errors import LehrError

Message = dict[str, Any]

REASONING = "reasoning_content"
REASONING_FIELDS = (REASONING, "thinking", "reasoning", "thought", "tool_plan")
"""The names that data sets and templates have for a reply's reasoning."""

_CALL = "function_call"  # Not a role of the result: such a turn becomes a tool call of the assistant.
_ROLES = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    # ShareGPT's roles, and their variants.
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": _CALL,
    "tool_call": _CALL,
    # Other names for a tool's result.
    "observation": "tool",
    "function": "tool",
    "function_response": "tool",
    "tool_response": "tool",
    "ipython": "tool",
    "environment": "tool",
}
_CONTENT_FIELDS = ("content", "value", "refusal")
_WEIGHT_FIELDS = ("weight", "loss_weight", "loss", "train", "training")
_TEXT_PARTS = (None, "text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("reasoning", "thinking")
# A Python string or the end of a dictionary, and any gap after it that numpy leaves in place of a comma.
_VALUE_AND_GAP = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\})(\s+(?=['"{]))?""")


class Unusable(LehrError):
    """Why messages cannot be used. `kind` is empty, malformed, rejected, tied, unteachable or overlong."""

    def __init__(self, kind: str, cause: str) -> None:
        super().__init__(cause)
        self.kind = kind


class Unteachable(Unusable):
    """A record of which the template or the tokenizer loses a part."""

    def __init__(self, cause: str) -> None:
        super().__init__("unteachable", cause)


@dataclass(frozen=True, slots=True)
class Conversation:
    """What a record of any shape becomes. The model learns the assistant's replies."""

    messages: list[Message]
    tools: Any = None
    form: Literal["chat", "pair", "text"] = "chat"
    """A `pair` is a prompt and its completion, which may be taught as raw text. So is a `text` that was cut in two,
    which is no question and its answer, and never goes under a chat template."""

    @property
    def raw(self) -> bool:
        """Whether the record has it as two texts, and not as messages."""
        return self.form != "chat"

    def texts(self) -> list[str]:
        """Return the text of each message."""
        return [message["content"] for message in self.messages]

    def questions(self) -> list[str]:
        """Return the user's messages. Raw text without a prompt is its own question."""
        prompt, *rest = self.texts()
        if self.raw and not prompt:
            return rest
        return [message["content"] for message in self.messages if message["role"] == "user"]

    def last_question(self) -> str:
        """Return the user's last message before the last reply that is taught."""
        last_reply = max(index for index, message in enumerate(self.messages) if is_taught(message))
        questions = [message["content"] for message in self.messages[:last_reply] if message["role"] == "user"]
        return questions[-1] if questions else ""


def exchange(question: str, answer: str) -> list[Message]:
    """Return a user's message and the reply to it."""
    return [{"role": "user", "content": question}, reply(answer)]


def reply(text: str) -> Message:
    """Return a message of the assistant."""
    return {"role": "assistant", "content": text}


def is_taught(message: Message) -> bool:
    """Whether a message is a reply that should carry loss."""
    return message["role"] == "assistant" and message.get("weight") != 0


def is_blank(value: Any) -> bool:
    """Whether a value is how some format spells an empty cell."""
    return value is None or value == "" or (isinstance(value, float) and math.isnan(value))


def truth(value: Any) -> bool | None:
    """Return a boolean, also from a table's cell that spells one. Any other value gives None."""
    return {"true": True, "false": False}.get(str(value).strip().lower())


def parse_cell(value: Any, name: str) -> Any:
    """Return the list or dictionary in a table's cell: JSON, or Python as pandas writes it. `name` is for the error.

    A value that is not text is returned as it is.
    """
    if not isinstance(value, str):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    source = _VALUE_AND_GAP.sub(lambda match: match[1] + ("," if match[2] else ""), value.strip())
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("error")  # Python only warns of an unknown escape.
        return ast.literal_eval(source)
    way_out = ""
    if "array(" in value:
        way_out = ". It is Python's text of a numpy array: save the table with `to_parquet` or `to_json` instead"
    raise Unusable("malformed", f"{name} is not a list, nor JSON{way_out}")


def are_messages(value: Any) -> bool:
    """Whether a value is a list of turns, and not just any list."""
    if not (isinstance(value, list) and value):
        return False
    return all(isinstance(turn, dict) and ("role" in turn or "from" in turn) for turn in value)


def read_messages(turns: Any) -> list[Message]:
    """Return a list of turns as messages, or raise Unusable."""
    if turns and not isinstance(turns, list):
        raise Unusable("malformed", "its messages are not a list")
    messages: list[Message] = []
    for number, turn in enumerate(turns or (), 1):
        message = read_message(turn, f"message {number}")
        if message["role"] == _CALL:
            message["role"] = "assistant"
            if messages and _goes_on(messages[-1], message):
                messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
                continue
        messages.append(message)
    return messages


def read_message(turn: Any, name: str) -> Message:
    """Return a turn with `role` and `content`, which ShareGPT calls `from` and `value`. `name` is for errors."""
    fields = {}
    if isinstance(turn, dict):
        # Parquet gives every turn all the fields that any turn has, with nulls for those that it lacks.
        fields = {key: value for key, value in turn.items() if value is not None}
    sender = fields.pop("role", None) or fields.pop("from", None)
    if sender is None or not any(key in turn for key in (*_CONTENT_FIELDS, "tool_calls", "function_call")):
        raise Unusable("malformed", f"{name} has neither role and content, nor from and value")
    role = _ROLES.get(str(sender).strip().lower())
    if role is None:
        raise Unusable("malformed", f"{name} has the unknown role '{sender}'")

    content = _pop_first(fields, _CONTENT_FIELDS)
    weight = _pop_first(fields, _WEIGHT_FIELDS)
    calls = _pop_first(fields, ("tool_calls", "function_call"))
    reasoning_fields = tuple(key for key in REASONING_FIELDS if not isinstance(fields.get(key), bool))  # Not a switch.
    reasoning = as_text(_pop_first(fields, reasoning_fields))
    if role == _CALL and not calls:
        reasoning_in_turn, calls = _split_call_turn(content)
        reasoning += reasoning_in_turn
        content = ""
    elif isinstance(content, list) and (role != "tool" or _are_parts(content)):  # A tool may well return a list.
        content, reasoning_in_parts, calls_in_parts = _read_parts(content, name)
        reasoning += reasoning_in_parts
        calls = calls or calls_in_parts

    message = fields | {"role": role, "content": as_text(content)}
    tool_calls = _tool_calls(calls, name)
    if role not in ("assistant", _CALL):
        if tool_calls or reasoning.strip():
            raise Unusable("malformed", f"{name} has tool calls or reasoning, and is not the assistant's")
        return message
    if role == _CALL and not tool_calls:
        raise Unusable("malformed", f"{name} should be a tool call, and is empty")
    if reasoning.strip():
        message[REASONING] = reasoning
    if tool_calls:  # Some templates take an empty list for a call.
        message["tool_calls"] = tool_calls
    if not _carries_loss(weight, name):
        message["weight"] = 0
    return message


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    """Return a record's tools as OpenAI spells them, or None if it has none."""
    if is_blank(value):
        return None
    tools = []
    for entry in _as_list(parse_cell(value, "its field 'tools'")):
        tool = parse_cell(entry, "one of its tools")
        if not isinstance(tool, dict):
            raise Unusable("malformed", f"its tools should be functions with a name, not {tool!r:.60}")
        if "function" not in tool and "name" in tool:
            tool = {"type": "function", "function": {key: inner for key, inner in tool.items() if key != "type"}}
        tools.append(tool)
    return tools or None


def _goes_on(previous: Message, call: Message) -> bool:
    """Whether a turn of tool calls is part of the reply before it. Some formats give each call a turn of its own."""
    same_role = previous["role"] == "assistant" and is_taught(previous) == is_taught(call)
    return same_role and REASONING not in call


def _pop_first(fields: dict[str, Any], names: tuple[str, ...]) -> Any:
    """Remove the fields that are names for one thing, and return the first value that is not blank."""
    values = [fields.pop(name, None) for name in names]
    return next((value for value in values if not is_blank(value)), None)


def _carries_loss(weight: Any, name: str) -> bool:
    if weight in (None, 1, "1") or truth(weight) is True:
        return True
    if weight in (0, "0") or truth(weight) is False:
        return False
    raise Unusable("malformed", f"{name} has the weight {weight!r:.60}, and a weight must be 0 or 1")


def _are_parts(content: list[Any]) -> bool:
    return all(
        isinstance(part, dict) and part.keys() <= {"type", "text", "value"} and "type" in part for part in content
    )


def _read_parts(parts: list[Any], name: str) -> tuple[str, str, list[Any]]:
    """Return the text, the reasoning and the tool calls of content that is a list of typed parts."""
    text = ""
    reasoning = ""
    calls = []
    for entry in parts:
        part = {"text": entry} if isinstance(entry, str) else entry
        if not isinstance(part, dict):
            raise Unusable("malformed", f"{name} has a part that is not text")
        kind = part.get("type")
        if kind not in (*_TEXT_PARTS, *_REASONING_PARTS, "tool_call"):
            raise Unusable("malformed", f"{name} has a part that is not text, but {kind!r:.60}")
        words = _pop_first(dict(part), ("text", "value", "content", str(kind)))
        if kind == "tool_call":
            calls.append(words or part)
        elif words is None and ("text" in part or "value" in part):
            continue
        elif not isinstance(words, str):
            raise Unusable("malformed", f"{name} has a part with no text under the key 'text'")
        elif kind in _REASONING_PARTS:
            reasoning += words
        else:
            text += words
    return text, reasoning, calls


def _split_call_turn(content: Any) -> tuple[str, Any]:
    """Return the reasoning and the calls of a ShareGPT turn, whose text is JSON, perhaps after `<think>` tags."""
    match = re.fullmatch(r"\s*<think>(.*?)</think>(.*)", content, re.DOTALL) if isinstance(content, str) else None
    return (match[1].strip("\n"), match[2]) if match else ("", content)


def _tool_calls(value: Any, name: str) -> list[dict[str, Any]]:
    calls = []
    for entry in _as_list(parse_cell(value, f"the tool call in {name}")):
        call = parse_cell(entry, f"a tool call in {name}")
        function = call.get("function", call) if isinstance(call, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str) and function["name"].strip()):
            raise Unusable("malformed", f"a tool call in {name} has no name")
        arguments = _arguments(_pop_first(dict(function), ("arguments", "parameters", "args", "input")), name)
        call_id = {"id": call["id"]} if call.get("id") else {}
        calls.append(call_id | {"type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return calls


def _arguments(value: Any, name: str) -> dict[str, Any]:
    """OpenAI's files hold a call's arguments as JSON in a string, which a template would encode a second time."""
    with suppress(ValueError, RecursionError):
        while isinstance(value, str):
            value = json.loads(value)
    if value is None or value == []:  # An empty map of Arrow's is a list.
        return {}
    if not isinstance(value, dict):
        raise Unusable("malformed", f"the arguments of a tool call in {name} are not a JSON object: {value!r:.60}")
    return value


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
