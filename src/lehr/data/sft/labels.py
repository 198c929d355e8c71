"""From a conversation to labelled tokens: where its replies lie in what the chat template wrote.

A reply starts where its prompt ends, and goes up to and with the special token that closes it.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from lehr.data.sft.messages import REASONING, Message, is_taught
from lehr.data.sft.parts import Marked, MarkedConversation
from lehr.data.sft.span_tokenizer import unshielded
from lehr.data.sft.taught import Unteachable, check_context, check_reply, check_tokens, left_out

if TYPE_CHECKING:
    from lehr.data.sft.chat import Chat

# A tag, a word or a character. Two texts are compared in these, or `<think>` would share its `<t` with `<tool_call>`.
_ATOM = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)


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


def label(chat: "Chat", messages: Sequence[Message], tools: Any = None) -> Labelled:
    """Return a conversation's tokens with its replies labelled, or raise Unusable if it cannot be taught whole.

    The messages are in the form that messages.py describes. Many templates drop a reply's reasoning once another turn
    follows. Such a reply gets a sequence of its own, in which it comes last, so each reply is taught exactly once.
    """
    chat.require_ends()
    conversation = MarkedConversation(messages, tools)
    waiting = [index for index, message in enumerate(messages) if is_taught(message) and index > 0]
    sequences = []
    call_ends = set()
    notes = _notes(chat, messages)
    while waiting:
        rendering = _Rendering(chat, conversation, messages[: waiting[-1] + 1], tools)
        spans = rendering.whole_replies(waiting)
        waiting = [index for index in waiting if index not in spans]
        text, edges = rendering.text_and_edges(list(spans.values()))
        ids, loss = chat.spans.encode(text, edges)
        plain_edges = [len(unshielded(text[:edge])) for edge in edges]
        notes += check_tokens(chat.spans, unshielded(text), plain_edges, ids, loss)
        sequences.append((ids, loss))
        for index, end in zip(spans, edges[1::2], strict=True):
            closing_token = chat.marker.findall(text, 0, end)[-1] if "tool_calls" in messages[index] else None
            if closing_token and closing_token not in chat.ends:
                call_ends.add(chat.special[closing_token])
    if len(sequences) > 1:
        notes.append("split into several examples, since the chat template drops parts of earlier replies")
    return Labelled(sequences[::-1], call_ends, list(dict.fromkeys(notes)))


def _notes(chat: "Chat", messages: Sequence[Message]) -> list[str]:
    notes = []
    if is_taught(messages[0]):
        notes.append("a reply that opens the conversation has no prompt, and so carries no loss")
    if any(REASONING in message for message in messages) and chat.dialect.reasoning_field is None:
        notes.append(f"the chat template has no place for `{REASONING}`, which is put between <think> tags")
    return notes


class _Rendering:
    """The template's text of a conversation that ends in a reply. Offsets are those of `marked.text`."""

    def __init__(self, chat: "Chat", conversation: MarkedConversation, messages: Sequence[Message], tools: Any) -> None:
        self.chat = chat
        self.conversation = conversation
        self.messages = messages
        self.text = chat.write(messages, tools=tools)
        self.marked = self._write_marked(len(messages))
        self.places = self.marked.places()
        check_context(conversation.parts, messages, self.marked)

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

    def _write_marked(self, count: int, ask: bool = False) -> Marked:
        conversation = self.conversation
        return conversation.read(self.chat.write(conversation.messages[:count], ask, conversation.tools))

    def _span(self, index: int, previous_end: int) -> range:
        parts = self.conversation.parts
        numbers = [number for number, part in enumerate(parts) if part.message == index]
        for number in numbers:
            if number not in self.places:
                raise left_out(parts[number], self.messages)
        first_part = min((self.places[number][0] for number in numbers), default=len(self.marked.text))
        start = self._start(index, first_part)
        last_part = max((self.places[number][1] for number in numbers), default=start)
        end = self._end(index, numbers, last_part)
        if start < previous_end or end is None:
            raise Unteachable(f"the reply in message {index + 1} cannot be found in the chat template's output")
        span = range(start, end)
        check_reply(parts, self.messages, index, self.marked, span)
        return span

    def _start(self, index: int, first_part: int) -> int:
        """Return where the reply starts whose first part is at an offset."""
        text = self.marked.text
        prompt = self._write_marked(index, ask=True)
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
        alone = self.marked if index == len(self.messages) - 1 else self._write_marked(index + 1)
        ends = [end for number, (_, end) in alone.places().items() if number in numbers]
        tail = alone.text[max(ends, default=len(alone.text)) :]
        end_marker = self.chat.end_marker.search(tail)
        if end_marker:
            return tail[: end_marker.end()]
        last_special_token_end = max((match.end() for match in self.chat.marker.finditer(tail)), default=0)
        return tail[:last_special_token_end]


def _shared_length(one: str, other: str) -> int:
    """Count the characters of the whole tags and words with which both texts start."""
    length = 0
    for atom, other_atom in zip(_ATOM.findall(one), _ATOM.findall(other), strict=False):
        if atom != other_atom:
            break
        length += len(atom)
    return length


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
