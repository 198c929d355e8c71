"""From a conversation to labelled tokens: where its replies lie in what the chat template wrote.

A reply starts where its prompt ends, and goes up to and with the special token that closes it. A search for its text
would not do: a reply such as "user" or "4" is found in a template's own words. So the conversation is rendered a second
time, with a numbered mark before and after each of its parts.

The marks also show that nothing was lost. Every part of a reply must lie in the reply's span, and no other part may.
The rest of the record must be there as context.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property
from itertools import accumulate, takewhile
from typing import Any

from lehr.data.sft.chat import Chat
from lehr.data.sft.chat_templates import END_THINK, THINK
from lehr.data.sft.messages import REASONING, Message, Unteachable, is_taught
from lehr.data.sft.span_tokenizer import unshielded
from lehr.errors import LehrError

# A tag, a word or a character. Two texts are compared in these, or `<think>` would share its `<t` with `<tool_call>`.
_ATOM = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)
_THINK_TAG = re.compile(f"({THINK}|{END_THINK})")
# Text that some data sets keep beside the content, already written out for their own model's template.
_OTHER_TEXT_FIELDS = ("functions", "function_calls")


@dataclass(frozen=True)
class Labelled:
    """A conversation as it is taught."""

    sequences: list[tuple[list[int], list[bool]]]
    """Token ids, and for each whether it carries loss. There are several if no one text holds every reply whole."""
    call_ends: set[int]
    """The tokens that close its tool calls, at which generation must stop too."""
    notes: list[str]
    """What the user should know of how it is taught. Each goes on from "Kept, though"."""
    chats: bool = True
    """Whether it is in the form of the chat template, and not raw text."""


def label(chat: Chat, messages: Sequence[Message], tools: Any = None) -> Labelled:
    """Return a conversation's tokens with its replies labelled, or raise Unusable if it cannot be taught whole.

    The messages are in the form that messages.py describes. Many templates drop a reply's reasoning once another turn
    follows. Such a reply gets a sequence of its own, in which it comes last, so each reply is taught exactly once.
    """
    if not chat.ends:
        raise LehrError(
            "the chat template ends a reply with no special token, so a model could not learn to stop. "
            "Give one that writes {{ eos_token }} there, as `chat_template`."
        )
    conversation = _MarkedConversation(chat, messages, tools)
    waiting = [index for index, message in enumerate(messages) if is_taught(message) and index > 0]
    sequences = []
    call_ends = set()
    notes = list(_notes(chat, messages))
    while waiting:
        rendering = _Rendering(conversation, messages[: waiting[-1] + 1], tools)
        spans = rendering.whole_replies(waiting)
        waiting = [index for index in waiting if index not in spans]
        text, edges = rendering.text_and_edges(list(spans.values()))
        ids, loss = chat.spans.encode(text, edges)
        plain_edges = [len(unshielded(text[:edge])) for edge in edges]
        notes += chat.spans.check(unshielded(text), plain_edges, ids, loss)
        sequences.append((ids, loss))
        for index, end in zip(spans, edges[1::2], strict=True):
            closing_token = chat.spans.marker.findall(text, 0, end)[-1] if "tool_calls" in messages[index] else None
            if closing_token and closing_token not in chat.ends:
                call_ends.add(chat.spans.special[closing_token])
    if len(sequences) > 1:
        notes.append("split into several examples, since the chat template drops parts of earlier replies")
    return Labelled(sequences[::-1], call_ends, notes)


def _notes(chat: Chat, messages: Sequence[Message]) -> Iterator[str]:
    if any(message["role"] == "user" and not message["content"].strip() for message in messages):
        yield "a message of the user is empty"
    if is_taught(messages[0]):
        yield "a reply that opens the conversation has no prompt, and so carries no loss"
    if any(REASONING in message for message in messages) and chat.template.reasoning_field is None:
        yield f"the chat template has no place for `{REASONING}`, which is put between <think> tags"


@dataclass(frozen=True)
class _Part:
    """A piece of a conversation that must come through the template. Its white space at either end need not."""

    message: int | None
    """The index of its message, or None for a tool's definition."""
    kind: str
    """What it is, for the user: `text`, `reasoning`, `tool call`, and so on."""
    text: str
    details: tuple[str, ...] = ()
    """Text that cannot be marked, and must be near it: the keys and values of a call's arguments."""


@dataclass(frozen=True)
class _MarkedText:
    """A template's text with the marks taken out, and where they were."""

    text: str
    starts: list[tuple[int, int]]
    """The number of a part and the offset at which it starts, in the order of the text. A part may be repeated."""
    ends: list[tuple[int, int]]
    """The same for the parts' ends."""

    @cached_property
    def places(self) -> dict[int, range]:
        """Where each part that is there first occurs, by its number."""
        starts = dict(reversed(self.starts))
        ends = dict(reversed(self.ends))
        return {number: range(start, ends[number]) for number, start in starts.items() if number in ends}


class _MarkedConversation:
    """A copy of a conversation with marks around its parts."""

    def __init__(self, chat: Chat, messages: Sequence[Message], tools: Any) -> None:
        self.chat = chat
        # Marks are made of what no filter changes, be it `upper`, `escape` or `tojson`.
        self.fence = "~^~"
        whole_text = repr([messages, tools])
        while self.fence in whole_text:
            self.fence += "^~"
        self.parts: list[_Part] = []
        """A part's number is its index here."""
        self.messages = [self._marked_message(message, index) for index, message in enumerate(messages)]
        self.tools = [self._marked_tool(tool) for tool in tools] if tools else tools

    def write(self, count: int, ask: bool = False) -> _MarkedText:
        """Have the template write the first `count` messages, and take the marks out again."""
        fence = re.escape(self.fence)
        text, *rest = re.split(f"{fence}([0-9]+[01]){fence}", self.chat.write(self.messages[:count], ask, self.tools))
        starts: list[tuple[int, int]] = []
        ends: list[tuple[int, int]] = []
        for mark, following_text in zip(rest[::2], rest[1::2], strict=True):
            number, is_end = divmod(int(mark), 10)
            (ends if is_end else starts).append((number, len(text)))
            text += following_text
        return _MarkedText(text, starts, ends)

    def _marked_message(self, message: Message, index: int) -> Message:
        marked = dict(message)
        if REASONING in message:
            marked[REASONING] = self._marked_around_tags(message[REASONING], index, "reasoning")
        if message["role"] == "assistant":  # Templates take such content apart at the tags.
            reasoning, end_tag, answer = message["content"].rpartition(END_THINK)
            marked_reasoning = self._marked_around_tags(reasoning, index, "reasoning")
            marked["content"] = marked_reasoning + end_tag + self._marked_around_tags(answer, index, "text")
        else:
            marked["content"] = self._marked(message["content"], index, "text")
        for field in _OTHER_TEXT_FIELDS:
            if isinstance(message.get(field), str):
                marked[field] = self._marked(message[field], index, f"field '{field}'")
        if "tool_calls" in message:
            marked["tool_calls"] = [self._marked_call(call, index) for call in message["tool_calls"]]
        return marked

    def _marked_call(self, call: dict[str, Any], index: int) -> dict[str, Any]:
        function = call["function"]
        name = self._marked(function["name"], index, "tool call", tuple(_keys_and_values(function["arguments"])))
        return call | {"function": function | {"name": name}}

    def _marked_tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        function = tool.get("function")
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            return tool  # One that is built into a model, such as a code interpreter.
        return tool | {"function": function | {"name": self._marked(function["name"], None, "tool")}}

    def _marked_around_tags(self, text: str, index: int, kind: str) -> str:
        pieces = _THINK_TAG.split(text)
        pieces[::2] = [self._marked(piece, index, kind) for piece in pieces[::2]]
        return "".join(pieces)

    def _marked(self, text: str, index: int | None, kind: str, details: tuple[str, ...] = ()) -> str:
        """Make a part of a text. The marks go inside any white space, so that a template can still trim that."""
        core = text.strip()
        if not core:
            return text
        number = len(self.parts)
        self.parts.append(_Part(index, kind, core, details))
        space_before, _, space_after = text.partition(core)
        fence = self.fence
        return f"{space_before}{fence}{number}0{fence}{core}{fence}{number}1{fence}{space_after}"


def _keys_and_values(value: Any) -> Iterator[str]:
    """Yield the keys, texts and numbers in a JSON value. Templates have their own words for true, false and null."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield str(key)
            yield from _keys_and_values(inner)
    elif isinstance(value, list):
        for inner in value:
            yield from _keys_and_values(inner)
    elif value is not None and not isinstance(value, bool):
        yield str(value).strip()


class _Rendering:
    """The template's text of a conversation that ends in a reply. Offsets are those of `marked.text`."""

    def __init__(self, conversation: _MarkedConversation, messages: Sequence[Message], tools: Any) -> None:
        self.conversation = conversation
        self.chat = conversation.chat
        self.messages = messages
        self.text = self.chat.write(messages, tools=tools)
        self.marked = conversation.write(len(messages))
        self._check_context()

    def whole_replies(self, indices: Sequence[int]) -> dict[int, range]:
        """Return the span of each of these replies that is whole in this text. The last one must be."""
        spans = {}
        previous_end = 0
        for index in indices:
            try:
                span = self._span(index, previous_end)
            except Unteachable:
                if index == indices[-1]:
                    raise
            else:
                spans[index] = span
                previous_end = span.stop
        return spans

    def text_and_edges(self, spans: Sequence[range]) -> tuple[str, list[int]]:
        """Return the text up to the end of the last span, and the start and the end of each span in turn."""
        edges = [edge for span in spans for edge in (span.start, span.stop)]
        if self.text != self.marked.text:  # The template acts on what a message says, and a mark was in its way.
            edges = _same_places(edges, self.marked.text, self.text)
            for span, start, end in zip(spans, edges[::2], edges[1::2], strict=True):
                if self.text[start:end].split() != self.marked.text[span.start : span.stop].split():
                    raise Unteachable("the chat template rewrites a reply. Give another as `chat_template`")
        return self.text[: edges[-1]], edges

    def _check_context(self) -> None:
        """Check that the template wrote the tools, and the messages that are not taught."""
        messages = self.messages
        instructions = "".join(each["content"] for each in messages if each["role"] in ("system", "developer"))
        for number, part in enumerate(self.conversation.parts):
            if part.message is None:
                needed = part.text not in instructions  # Some data sets also list the tools in the system message.
            else:
                # A template that drops an earlier reply's reasoning will do so when the model is used, too.
                is_context = part.message < len(messages) and not is_taught(messages[part.message])
                needed = is_context and part.kind != "reasoning"
            if needed and number not in self.marked.places:
                raise self._left_out(part)

    def _span(self, index: int, previous_end: int) -> range:
        """Return where the reply in a message lies. The span holds all of that message, and no other."""
        places = self.marked.places
        parts = {number: part for number, part in enumerate(self.conversation.parts) if part.message == index}
        for number, part in parts.items():
            if number not in places:
                raise self._left_out(part)
        start = self._start(index, min((places[number].start for number in parts), default=len(self.marked.text)))
        end = self._end(index, list(parts), max((places[number].stop for number in parts), default=start))
        if start < previous_end or end is None:
            raise Unteachable(f"the reply in message {index + 1} cannot be found in the chat template's output")

        text = unshielded(self.marked.text[start:end])
        for part in parts.values():
            if not all(_is_written(words, text) for words in (part.text, *part.details)):
                raise self._left_out(part)
        inside = {number for number, offset in self.marked.starts if start <= offset < end}
        inside |= {number for number, offset in self.marked.ends if start < offset <= end}
        if inside - parts.keys():
            raise Unteachable(f"the chat template writes other messages inside the reply in message {index + 1}")
        return range(start, end)

    def _start(self, index: int, first_part: int) -> int:
        """Return where the reply starts whose first part is at an offset."""
        text = self.marked.text
        prompt = self.conversation.write(index, ask=True)
        if text.startswith(prompt.text) and len(prompt.text) <= first_part:
            return len(prompt.text)

        # Some templates write a turn differently once another follows, so the prompt is not a prefix. The two texts
        # then meet again at the end of the prompt's last part, and after each end marker that follows it.
        in_prompt = 0
        in_text = 0
        ends_before_reply = {number: end for number, end in self.marked.ends if end <= first_part}
        for number, end in prompt.ends:
            if number in ends_before_reply:
                in_prompt = end
                in_text = ends_before_reply[number]
        markers_in_prompt = self.chat.end_marker.finditer(prompt.text, in_prompt)
        markers_in_text = self.chat.end_marker.finditer(text, in_text, first_part)
        for prompt_marker, text_marker in zip(markers_in_prompt, markers_in_text, strict=False):
            in_prompt = prompt_marker.end()
            in_text = text_marker.end()
        # What is left of the prompt is the reply's heading, of which the text may keep only the first part.
        return in_text + _shared_length(prompt.text[in_prompt:], text[in_text:first_part])

    def _end(self, index: int, numbers: Sequence[int], last_part: int) -> int | None:
        """Return where the reply ends whose last part ends at an offset, if anywhere."""
        text = self.marked.text
        if "tool_calls" in self.messages[index]:
            closing = self._closing_of_call(index, numbers)
            if closing and text.startswith(closing, last_part):
                return last_part + len(closing)
        end_marker = self.chat.end_marker.search(text, last_part)
        return end_marker.end() if end_marker else None

    def _closing_of_call(self, index: int, numbers: Sequence[int]) -> str:
        """Return what follows the last part of a reply with tool calls, which may have an end marker of their own."""
        alone = self.marked if index == len(self.messages) - 1 else self.conversation.write(index + 1)
        ends = [place.stop for number, place in alone.places.items() if number in numbers]
        tail = alone.text[max(ends, default=len(alone.text)) :]
        end_marker = self.chat.end_marker.search(tail)
        if end_marker:
            return tail[: end_marker.end()]
        last_special_token_end = max((match.end() for match in self.chat.spans.marker.finditer(tail)), default=0)
        return tail[:last_special_token_end]

    def _left_out(self, part: _Part) -> Unteachable:
        if part.message is None:
            what = f"the definition of the tool '{part.text}'"
        else:
            what = f"the {part.kind} of message {part.message + 1} ({self.messages[part.message]['role']})"
        return Unteachable(f"the chat template leaves out or changes {what}. Give another as `chat_template`")


def _is_written(words: str, text: str) -> bool:
    """Whether a text holds some words, as they are or as they stand in a string of JSON or Python."""
    if words in text:
        return True
    in_strings = (json.dumps(words, ensure_ascii=False), json.dumps(words), repr(words), repr(f'{words}"')[:-1])
    return any(quoted[1:-1] in text for quoted in in_strings)


def _shared_length(one: str, other: str) -> int:
    """Count the characters of the whole tags and words with which both texts start."""
    atoms = zip(_ATOM.findall(one), _ATOM.findall(other), strict=False)
    return sum(len(atom) for atom, _ in takewhile(lambda pair: pair[0] == pair[1], atoms))


def _same_places(offsets: Sequence[int], source: str, target: str) -> list[int]:
    """Return the offsets in one text that match those in another that is much like it."""
    source_atoms = _ATOM.findall(source)
    target_atoms = _ATOM.findall(target)
    source_offsets = list(accumulate(map(len, source_atoms), initial=0))
    target_offsets = list(accumulate(map(len, target_atoms), initial=0))
    blocks = SequenceMatcher(None, source_atoms, target_atoms).get_matching_blocks()
    places = []
    for offset in offsets:
        # The first block of shared text that reaches the offset. The last block is empty, and at the end of both.
        block = next(block for block in blocks if source_offsets[block.a + block.size] >= offset)
        places.append(target_offsets[block.b] + max(0, offset - source_offsets[block.a]))
    return places
