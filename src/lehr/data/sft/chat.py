"""A model's chat template with its tokenizer: the prompts that it writes, and the tokens at which replies end."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from lehr.data.sft.chat_templates import CHATML, HEADINGS, INLINE_REASONING, PLAIN, ChatTemplate
from lehr.data.sft.messages import Message, read_message, read_tools
from lehr.data.sft.span_tokenizer import SpanTokenizer, any_of, special_tokens
from lehr.data.tokens.tokenizer import Tokenizer
from lehr.disk import read_json, write_text
from lehr.migrations.older_values import stored_system

TEMPLATE_FILE = "chat_template.jinja"
ADD_BOS = "lehr_add_bos"
"""The key of generation_config.json that says whether a fine-tune's prompts began with the start token."""
_DEFAULT_SYSTEM = re.compile(r"""^\{% set lehr_system = ("(?:[^"\\]|\\.)*") %\}.*?\{\{ '' \}\}""")


def own_template(tokenizer: Tokenizer) -> str | None:
    """Return the chat template that comes with a tokenizer, if any. PLAIN does not count as one."""
    file = tokenizer.folder / TEMPLATE_FILE
    source = tokenizer.config.get("chat_template")
    if file.exists():
        source = file.read_text(encoding="utf-8")
    elif isinstance(source, list):  # Several templates, by name.
        source = next((named["template"] for named in source if named["name"] == "default"), None)
    if source is None or source == PLAIN:
        return None
    return source if default_system(source) else with_default_system(tokenizer, source, stored_system(tokenizer.folder))


def with_default_system(tokenizer: Tokenizer, source: str, system: str | None) -> str:
    """Return a template that gives a conversation this system message, or none, if it has none of its own.

    The message is in the template, so that other tools and the model's descendants give it too.
    """
    source = _DEFAULT_SYSTEM.sub("", source)
    if not system:
        return source
    wants_parts = ChatTemplate(source, tokenizer).wants_parts
    content = "[{'type': 'text', 'text': lehr_system}]" if wants_parts else "lehr_system"
    return (
        f"{{% set lehr_system = {json.dumps(system, ensure_ascii=False)} %}}"
        "{% if messages and messages[0]['role'] not in ['system', 'developer'] %}"
        f"{{% set messages = [{{'role': 'system', 'content': {content} }}] + messages %}}"
        "{% endif %}{{ '' }}"  # Jinja would trim a line break that came straight after the block.
    ) + source


def default_system(source: str | None) -> str | None:
    """Return the system message that `with_default_system` gave a template."""
    match = _DEFAULT_SYSTEM.match(source or "")
    return json.loads(match[1]) if match else None


def default_template(tokenizer: Tokenizer) -> str:
    """Return the template under which a model without one is taught to chat."""
    has_chatml_markers = {"<|im_start|>", "<|im_end|>"} <= special_tokens(tokenizer).keys()
    source = CHATML if has_chatml_markers else HEADINGS
    return with_start_token(tokenizer, source) if adds_bos(tokenizer) else source


def with_start_token(tokenizer: Tokenizer, source: str) -> str:
    """Return a template that begins with the start token. It is in the template, so that other tools write it too."""
    start_token = str(tokenizer.backend.id_to_token(tokenizer.boundary))
    template = ChatTemplate(source, tokenizer)
    if template.write([{"role": "user", "content": "question"}], ask=True).startswith(start_token):
        return source
    # Only tokenizer_config.json is sure to give the variable to every tool.
    named = template.tokens.get("bos_token") == start_token
    expression = "bos_token" if named else json.dumps(start_token, ensure_ascii=False)
    return "{{ " + expression + " }}" + source


def generation_config(folder: Path) -> dict[str, Any]:
    """Return a model's generation_config.json, or an empty dict if it has none."""
    file = folder / "generation_config.json"
    return read_json(file) if file.exists() else {}


def listed_stops(tokenizer: Tokenizer) -> list[int]:
    """Return the tokens at which a model's own files say that it stops."""
    listed = generation_config(tokenizer.folder).get("eos_token_id")
    stops = [tokenizer.stop, *(listed if isinstance(listed, list) else [listed])]
    return [token for token in dict.fromkeys(stops) if token is not None]


def adds_bos(tokenizer: Tokenizer) -> bool:
    """Whether a raw prompt begins with the start token (BOS): as in fine-tuning, or else as in other tools."""
    as_fine_tuned = generation_config(tokenizer.folder).get(ADD_BOS)
    if as_fine_tuned is not None:
        return as_fine_tuned
    ids_added_by_default = tokenizer.backend.encode("").ids
    return ids_added_by_default[:1] == [tokenizer.boundary]


class Chat:
    """A chat template with its tokenizer. Fine-tuning and generation both use it, so their prompts agree.

    Only the template can write a special token. In a message, a special token's name is plain text.
    """

    def __init__(self, tokenizer: Tokenizer, source: str) -> None:
        self.tokenizer = tokenizer
        self.source = source
        self.template = ChatTemplate(source, tokenizer)
        self.spans = SpanTokenizer(tokenizer)

    @cached_property
    def ends(self) -> list[str]:
        """The special tokens that close a reply: the last of a conversation, and an earlier one."""
        # Render a made-up conversation, and see what the template writes after each of its two replies.
        roles = ("user", "assistant", "user", "assistant")
        text = self.write([{"role": role, "content": f"turn{index}"} for index, role in enumerate(roles)])
        after_last_reply = self._first_special_tokens(text.partition("turn3")[2])
        after_earlier_reply = self._first_special_tokens(text.partition("turn1")[2].partition("turn2")[0])
        if not after_last_reply:
            return []
        # Of several in a row, the first may close only a block of the reply. Then the model's files name the real end.
        stops = listed_stops(self.tokenizer)
        listed = [
            name for name in after_last_reply if self.spans.special[name] in stops and name in after_earlier_reply
        ]
        last_end = (listed or after_last_reply)[0]
        if after_earlier_reply and last_end not in after_earlier_reply:
            return [last_end, after_earlier_reply[0]]
        return [last_end]

    @cached_property
    def end_marker(self) -> re.Pattern[str]:
        """Matches any of `ends`."""
        return any_of(self.ends)

    def stops(self) -> list[int]:
        """Return every token at which generation should stop."""
        end_of_reply = [self.spans.special[name] for name in self.ends[:1]]
        return list(dict.fromkeys(listed_stops(self.tokenizer) + end_of_reply))

    def save(self, folder: Path) -> None:
        """Put the template beside a copy of the tokenizer, unless it came with that."""
        if self.source != own_template(self.tokenizer) or default_system(self.source):
            write_text(folder / TEMPLATE_FILE, self.source)

    def write(self, messages: Sequence[Message], ask: bool = False, tools: Any = None, direct: bool = False) -> str:
        """Return the text that `spans` encodes. The options are those of `ChatTemplate.write`."""
        shielded = [self._shielded(message) for message in messages]
        return self.template.write(shielded, ask, self.spans.shielded(tools), direct)

    def prompt(self, messages: Sequence[Message], tools: Any = None, direct: bool = False) -> list[int]:
        """Return the ids after which the model writes its reply. Earlier replies and tools are read as in training."""
        turns = list(messages)
        for index, turn in enumerate(turns):
            if turn["role"] == "assistant":  # Other turns may have a role that only this template knows.
                turns[index] = read_message(turn, f"message {index + 1}")
        ids, _ = self.spans.encode(self.write(turns, ask=True, tools=read_tools(tools), direct=direct), [])
        return ids

    def _first_special_tokens(self, text: str) -> list[str]:
        """Return the first special token in a text, and those that follow it directly."""
        run = re.search(f"{self.spans.marker.pattern}+", text)
        return self.spans.marker.findall(run[0]) if run else []

    def _shielded(self, message: Message) -> Message:
        """Shield all of a message but the tags around a reply's reasoning, which are the model's own."""
        shielded = self.spans.shielded(message)
        is_reply = message["role"] == "assistant" and isinstance(message["content"], str)
        match = INLINE_REASONING.fullmatch(message["content"]) if is_reply else None
        if match:
            start_tag, reasoning, end_tag, answer = match.groups()
            shielded["content"] = start_tag + self.spans.shielded(reasoning) + end_tag + self.spans.shielded(answer)
        return shielded
