"""Ollama's Modelfile, with the chat template and the stop tokens.

Ollama's templates are in Go's language, and a model's are in Jinja. So the Jinja is shown made-up conversations, and
what it writes between their messages becomes the Go template's text.
"""

import json
import re
from dataclasses import dataclass

from lehr.data.sft.chat import Chat, adds_bos, default_system, with_default_system
from lehr.data.sft.chat_templates import PLAIN
from lehr.data.sft.messages import Unusable

# A made-up conversation is spelt by the letters of its roles, as in "SUAU". Its second message reads MESSAGEU1.
_ROLES = {"S": "system", "U": "user", "A": "assistant"}
_PLACEHOLDER = re.compile(r"MESSAGE([SUA])\d")
_DEFAULT_CONTEXT = 4096  # Ollama's own. A model that was trained on less must be told so.


@dataclass(frozen=True)
class _Layout:
    """What a template writes around the messages. An opening is what comes before a user's message."""

    first_opening: str
    later_opening: str
    before_reply: str
    ask: str
    """What ends the prompt, after the user's last message."""
    around_system: tuple[str, str]
    """The two parts of the opening that holds a system message."""
    system_comes_last: bool
    """Whether that is the last opening, as in Mistral's template, and not the first."""

    def text(self, roles: str) -> str:
        """Write what the Go template would for the conversation of `_written`."""
        system_place = len(roles) - 1 if self.system_comes_last else 1
        text = ""
        for index, role in enumerate(roles):
            if role == "A":
                text += self.before_reply
            elif role == "S":
                continue
            elif roles[0] == "S" and index == system_place:
                text += "MESSAGES0".join(self.around_system)
            else:
                text += self.later_opening if text else self.first_opening
            text += f"MESSAGE{role}{index}"
        return text + self.ask


def modelfile(chat: Chat, gguf_name: str, context: int, temperature: float | None = None) -> tuple[str, bool]:
    """Return the Modelfile, and whether it has the template. Without one, Ollama guesses among those that it knows."""
    lines = [f"FROM ./{gguf_name}"]
    system = default_system(chat.source)
    if system and '"""' not in system:  # A Modelfile cannot quote those. The message then stays in the template.
        lines.append(f'SYSTEM """{system}"""')
        chat = Chat(chat.tokenizer, with_default_system(chat.tokenizer, chat.source, None))
    layout = None if chat.source == PLAIN else _layout(chat)
    if layout is not None:
        lines.append(f'TEMPLATE """{_go_template(layout)}"""')
    elif chat.source == PLAIN:
        lines.append('TEMPLATE """{{ .Prompt }}"""')
    for token in chat.stops():
        lines.append(f'PARAMETER stop "{chat.tokenizer.backend.id_to_token(token)}"')
    if context < _DEFAULT_CONTEXT:
        lines.append(f"PARAMETER num_ctx {context}")
    if temperature is not None:
        lines.append(f"PARAMETER temperature {temperature:g}")
    lines.append("PARAMETER repeat_penalty 1")  # Ollama's default would change even a greedy reply.
    return "\n".join(lines) + "\n", layout is not None or chat.source == PLAIN


def _written(chat: Chat, roles: str) -> str:
    """Return the prompt for a conversation with these roles, without the start token if Ollama will add that."""
    messages = [{"role": _ROLES[role], "content": f"MESSAGE{role}{index}"} for index, role in enumerate(roles)]
    text = chat.write(messages, ask=True)
    start_token = str(chat.tokenizer.backend.id_to_token(chat.tokenizer.boundary))
    return text.removeprefix(start_token) if adds_bos(chat.tokenizer) else text


def _layout(chat: Chat) -> _Layout | None:
    """Find the layout of a template, or return None if no layout gives its text."""
    try:
        # The split gives the texts between the messages, with each message's letter in between.
        first_opening, before_reply, later_opening, ask = _PLACEHOLDER.split(_written(chat, "UAU"))[::2]
    except (Unusable, ValueError):
        return None
    checks = ["U", "UAUAU"]
    try:
        pieces = _PLACEHOLDER.split(_written(chat, "SUAU"))
        place = pieces.index("S")
        around_system, system_comes_last = (pieces[place - 1], pieces[place + 1]), place > 1
        checks.append("SUAUAU")
    except (Unusable, ValueError):  # It has no place for a system message, which then leads the first question.
        around_system, system_comes_last = (first_opening, "\n\n"), False
    layout = _Layout(first_opening, later_opening, before_reply, ask, around_system, system_comes_last)
    return layout if all(layout.text(roles) == _written(chat, roles) for roles in checks) else None


def _go_template(layout: _Layout) -> str:
    def literal(text: str) -> str:
        return "{{ " + json.dumps(text, ensure_ascii=False) + " }}"  # Go reads JSON's escapes.

    before_system, after_system = layout.around_system
    system_opening = literal(before_system) + "{{ $.System }}" + literal(after_system)
    holds_system = "$first"
    if layout.system_comes_last:
        holds_system = "(eq (len (slice $.Messages $i)) 1)"
        # In a conversation of one question, that opening is the first too.
        tail = before_system.removeprefix(layout.later_opening)
        opening = "{{ if $first }}" + literal(layout.first_opening + tail) + "{{ else }}" + literal(before_system)
        system_opening = opening + "{{ end }}{{ $.System }}" + literal(after_system)
    lines = [
        "{{- $first := true }}",
        "{{- range $i, $message := .Messages }}",
        '{{- if eq .Role "user" }}',
        "{{- if and $.System " + holds_system + " }}" + system_opening,
        "{{- else if $first }}" + literal(layout.first_opening),
        "{{- else }}" + literal(layout.later_opening),
        "{{- end }}{{ .Content }}{{ $first = false }}",
        '{{- else if eq .Role "assistant" }}' + literal(layout.before_reply) + "{{ .Content }}",
        "{{- end }}",
        "{{- end }}" + literal(layout.ask),
    ]
    return "\n".join(lines)
