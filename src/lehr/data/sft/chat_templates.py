"""lehr's own chat templates, and how any template is run.

Templates disagree on what to call a role or a reply's reasoning, and on the type of a call's arguments. Most leave out
in silence what they do not know. So each spelling is tried on a made-up conversation, and the first that works is used.
"""

import json
import re
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property, partial
from typing import Any

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from lehr.data.sft.messages import REASONING, REASONING_FIELDS, Message, Unusable
from lehr.data.tokens.tokenizer import Tokenizer
from lehr.errors import LehrError

THINK = "<think>"
END_THINK = "</think>"
INLINE_REASONING = re.compile(rf"(\s*{THINK})(.*?)({END_THINK})(.*)", re.DOTALL)
"""Matches content that starts with its reasoning: the opening tag, the reasoning, the closing tag and the answer."""
_HIDDEN_END_THINK = "\U0010fffcend of reasoning\U0010fffc"
"""Stands for END_THINK while a template runs that would cut the reasoning off there."""

_PROBE = "lehrprobe"
_QUESTION: Message = {"role": "user", "content": "question"}
_ANSWER: Message = {"role": "assistant", "content": "answer"}
_CALL_ID = "call00001"  # Mistral's templates want nine characters.

TEMPLATE_DATE = datetime(2024, 7, 26)
"""What a template is told is today, or each day would give other examples. Llama 3.1's template has this date too."""
_TODAY = re.compile(r"""\bstrftime_now\(\s*(["'])(.*?)\1\s*\)""")

# Tools and calls are written in the tags that Hermes and Qwen use. llama.cpp runs these templates too, and its Jinja
# has only the commonest filters.
_TOOLS = "{{ '<tools>\\n' }}{% for tool in tools %}{{ tool | tojson }}{{ '\\n' }}{% endfor %}{{ '</tools>' }}"
_CONTENT = (
    "{% if message['content'] %}{{ message['content'] }}{% endif %}"
    "{% if message['tool_calls'] %}{% for call in message['tool_calls'] %}"
    "{% if message['content'] or not loop.first %}{{ '\\n' }}{% endif %}"
    "{{ '<tool_call>\\n{\"name\": ' }}{{ call['function']['name'] | tojson }}"
    "{{ ', \"arguments\": ' }}{{ call['function']['arguments'] | tojson }}{{ '}\\n</tool_call>' }}"
    "{% endfor %}{% endif %}"
)


def _filled(outline: str) -> str:
    return outline.replace("TOOLS", _TOOLS).replace("CONTENT", _CONTENT)


CHATML = _filled(
    "{% if tools %}{{ '<|im_start|>system\\n' }}TOOLS{{ '<|im_end|>\\n' }}{% endif %}"
    "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\\n' }}CONTENT{{ '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
HEADINGS = _filled(
    "{% if tools %}{{ '### System:\\n' }}TOOLS{{ '\\n' }}{% endif %}"
    "{% for message in messages %}{{ '### ' + message['role'] | capitalize + ':\\n' }}CONTENT"
    "{{ eos_token + '\\n' if message['role'] == 'assistant' else '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
)
"""For a tokenizer without ChatML's markers, to which none can be added without changing its files."""
PLAIN = (
    "{% for message in messages %}{{ message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}{% endfor %}"
)
"""For a model that was never taught to chat: it continues what the user wrote."""


class _Generation(Extension):
    """transformers' `{% generation %}` tags. Replies are found without them, so they only have to parse."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class ChatTemplate:
    """A compiled chat template, and what it takes to write messages under it."""

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        """A download is a stranger's program, so it runs in a sandbox, as in transformers."""
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
        )
        jinja.filters["tojson"] = partial(json.dumps, ensure_ascii=False)  # Jinja's escapes HTML, and all but ASCII.
        jinja.globals["raise_exception"] = _refuse
        jinja.globals["strftime_now"] = TEMPLATE_DATE.strftime
        try:
            self._compiled = jinja.from_string(source)
        except TemplateError as error:
            raise LehrError(f"the chat template is not valid Jinja: {error}") from None
        self.tokens = {"eos_token": tokenizer.backend.id_to_token(tokenizer.stop)}
        """The variables by which a template names special tokens, such as `bos_token`."""
        for key, value in tokenizer.config.items():
            if key.endswith("_token") and value:
                self.tokens[key] = value["content"] if isinstance(value, dict) else value

    def render(self, messages: Sequence[Message], ask: bool = False, tools: Any = None, **switches: Any) -> str:
        """Return the text of messages as they are. With `ask`, it ends where a reply would start."""
        variables = self.tokens | switches
        try:
            return self._compiled.render(messages=messages, add_generation_prompt=ask, tools=tools, **variables)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise Unusable("malformed", f"the chat template refuses it: {error}") from None

    def write(self, messages: Sequence[Message], ask: bool = False, tools: Any = None, direct: bool = False) -> str:
        """Render messages in the template's own spelling. What is not in the form of messages.py passes as it is.

        With `direct`, the reply that is asked for starts with its answer. Reasoning is switched off or, under a
        template that always opens it, closed at once.
        """
        turns = [self._respelled(message, index == len(messages) - 1) for index, message in enumerate(messages)]
        switches = {"enable_thinking": False} if direct else {}
        text = self.render(turns, ask, tools, **switches).replace(_HIDDEN_END_THINK, END_THINK)
        return f"{text.rstrip()}\n\n{END_THINK}\n\n" if direct and text.rstrip().endswith(THINK) else text

    def _respelled(self, original: Message, is_last: bool) -> Message:
        message = dict(original)
        if message["role"] == "developer":
            message["role"] = self.developer_role
        elif message["role"] == "tool":
            message["role"] = self.tool_role
        if not isinstance(message["content"], str):
            return message

        if message["role"] == "assistant":
            message = self._with_reasoning_placed(message)
            # In earlier replies the template may cut it off, as it will when the model is used.
            if is_last and END_THINK in message["content"] and self.cuts_reasoning:
                message["content"] = message["content"].replace(END_THINK, _HIDDEN_END_THINK)
            if message.get("tool_calls"):
                message = _with_calls_spelled(message, *self.call_spelling)
        return _in_parts(message) if self.wants_parts else message

    def _with_reasoning_placed(self, original: Message) -> Message:
        """Put a reply's reasoning into the template's field for it, or else between tags before its content."""
        message = dict(original)
        reasoning = message.pop(REASONING, None)
        inline = INLINE_REASONING.fullmatch(message["content"])
        if inline and not reasoning and self.reasoning_field:  # Or it might follow an empty block of the template's.
            reasoning = inline[2].strip("\n")
            message["content"] = inline[4].lstrip("\n")
        if reasoning and self.reasoning_field:
            message[self.reasoning_field] = reasoning
        elif reasoning:
            message["content"] = f"{THINK}\n{reasoning}\n{END_THINK}\n\n{message['content']}"
        return message

    @cached_property
    def wants_parts(self) -> bool:
        """Whether content must be a list of typed parts, as in the templates of some models that also see images."""
        conversation = [_QUESTION, _ANSWER | {"content": _PROBE}]
        return _PROBE not in self._tried(conversation, False) and _PROBE in self._tried(conversation, True)

    @cached_property
    def developer_role(self) -> str:
        """The role of OpenAI's `developer`, which most templates know only as `system`."""
        return "developer" if self._writes({"role": "developer", "content": _PROBE}, _QUESTION, _ANSWER) else "system"

    @cached_property
    def tool_role(self) -> str:
        """The role of a tool's result."""
        call = _with_calls_spelled(_call("argument"), *self.call_spelling)
        for role in ("tool", "ipython", "environment", "observation", "function"):
            result = {"role": role, "content": _PROBE, "name": "function", "tool_call_id": _CALL_ID}
            if self._writes(_QUESTION, call, result, _ANSWER):
                return role
        return "tool"

    @cached_property
    def reasoning_field(self) -> str | None:
        """The field from which the template takes a reply's reasoning. Without one, it goes into the content."""
        return next((field for field in REASONING_FIELDS if self._writes(_QUESTION, _ANSWER | {field: _PROBE})), None)

    @cached_property
    def cuts_reasoning(self) -> bool:
        """Whether the template cuts the reasoning from the content of even the last reply, as DeepSeek-R1's does."""
        return not self._writes(_QUESTION, _ANSWER | {"content": f"{THINK}\n{_PROBE}\n{END_THINK}\n\nanswer"})

    @cached_property
    def call_spelling(self) -> tuple[bool, bool]:
        """Whether a call's arguments must be JSON in a string, and whether empty content beside it must be null."""
        for arguments_as_text in (False, True):
            lengths = {}
            for null_content in (False, True):
                call = _with_calls_spelled(_call(_PROBE), arguments_as_text, null_content)
                text = self._tried([_QUESTION, call], self.wants_parts)
                printed_as_python = f"{{'key': '{_PROBE}'}}" in text
                encoded_twice = f'\\"{_PROBE}' in text
                if _PROBE in text and not printed_as_python and not encoded_twice:
                    lengths[null_content] = len(text)
            if lengths:  # The longer text has "None" for null content, or an empty block for empty content.
                return arguments_as_text, min(lengths, key=lengths.__getitem__)
        return False, False

    def _writes(self, *messages: Message) -> bool:
        return _PROBE in self._tried(messages, self.wants_parts)

    def _tried(self, messages: Sequence[Message], in_parts: bool) -> str:
        """Return the text of a made-up conversation, or an empty one if the template refuses it."""
        try:
            return self.render([_in_parts(message) if in_parts else message for message in messages])
        except Unusable:
            return ""


def with_fixed_date(source: str) -> str:
    """Return a template that writes TEMPLATE_DATE in any program, and does not ask it for the date."""
    source = _TODAY.sub(lambda call: json.dumps(TEMPLATE_DATE.strftime(call[2]), ensure_ascii=False), source)
    return re.sub(r"\bstrftime_now is defined\b", "true", source)


def past_reasoning(prompt: str, reply: str) -> str:
    """Return the answer in a reply, given the end of its prompt. Reasoning that has not ended gives none."""
    if END_THINK in reply:
        return reply.partition(END_THINK)[2].lstrip()
    return "" if reply.lstrip().startswith(THINK) or prompt.rstrip().endswith(THINK) else reply


def _refuse(message: str) -> None:
    raise TemplateError(message)


def _call(argument: str) -> Message:
    function = {"name": "function", "arguments": {"key": argument}}
    return _ANSWER | {"content": "", "tool_calls": [{"id": _CALL_ID, "type": "function", "function": function}]}


def _with_calls_spelled(message: Message, arguments_as_text: bool, null_content: bool) -> Message:
    calls = []
    for call in message["tool_calls"]:
        arguments = call.get("function", {}).get("arguments")
        if arguments_as_text and isinstance(arguments, dict):
            text = json.dumps(arguments, ensure_ascii=False, default=str)
            calls.append(call | {"function": call["function"] | {"arguments": text}})
        else:
            calls.append(call)
    content = None if null_content and not message["content"] else message["content"]
    return message | {"content": content, "tool_calls": calls}


def _in_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"] or ""}]}
