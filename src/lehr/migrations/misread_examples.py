"""Whether commit 13d81cb taught or scored a stored fine-tune wrongly, as far as its files tell without a tokenizer."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from lehr.data.io.files import File
from lehr.data.io.records import Record, as_text
from lehr.data.sft.example_reader import ExampleReader
from lehr.data.sft.messages import Unusable
from lehr.data.sft.pair_shapes import CHAT_FIELDS, Conversation, Pair
from lehr.data.sft.split import Content, Seen, held_out, reader_for, sides_of
from lehr.params.tuning import FINE_TUNES, Dpo, FineTune

_MARKER = r"(<\|(im_start|im_end|endoftext|eot_id|end|end_of_text|begin_of_text)\|>|<(start|end)_of_turn>|</s>)"
_WRITTEN_OUT = re.compile(rf"\A\s*{_MARKER}|{_MARKER}\s*\Z")
_NOTABLE_LEAK = 0.03  # Of the held-out records. One shared greeting is no reason to train again.
_SYSTEM_FIELDS = ("system", "system_prompt")


def misread(kind: str, settings: dict[str, Any], files: list[File]) -> bool:
    """Whether a fine-tune's records held what that commit ignored or spelt out, or its split leaked.

    `settings` are all of the fine-tune's, and `files` are those of its `pairs`.
    """
    entry = FINE_TUNES[kind].model_validate(settings | {"bad_rows": "skip", "split": "hash"})
    reader = reader_for(entry)
    contents = []
    for record in islice(reader.all(files), entry.limit):
        try:
            content = reader.shape(record)
        except Unusable as problem:
            if "would not be taught" in str(problem) or (record.has("output") and "preference file." in str(problem)):
                return True
            continue
        if any(_faults(record, content, entry, reader)):
            return True
        contents.append(content)

    held = held_out(contents, entry)
    seen = Seen(content for index, content in enumerate(contents) if index not in held)
    leaked = sum(seen.unseen(contents[index]) is not contents[index] for index in held)
    return leaked > _NOTABLE_LEAK * len(held)


def _faults(record: Record, content: Content, entry: FineTune, reader: ExampleReader[Any]) -> Iterator[bool]:
    """Yield for each fault of that commit whether it touched a record."""
    side = sides_of(content)[0]
    yield any(_WRITTEN_OUT.search(text) for each in sides_of(content) for text in each.texts())

    texts = [record.get(name, None) for name in ("prompt", "question", "completion", "chosen")]
    has_own_shape = any(record.get(name, None) for name in ("instruction", *CHAT_FIELDS, "preferred_output"))
    is_text = not has_own_shape and all(text is None or _is_plain(text) for text in texts)
    # Raw text had no place for a system message, a history or tools.
    yield is_text and not entry.templated and entry.chat is not True and isinstance(side, Conversation)
    # Under `chat: true`, a prompt that the replies repeat was not taken off them.
    prompt, chosen = texts[0], texts[3]
    yield is_text and entry.chat is True and bool(prompt) and as_text(chosen).startswith(as_text(prompt))

    ignored = _ignored_fields(record, side, entry)
    if ignored:
        as_read = Record({name: value for name, value in record.fields.items() if name not in ignored}, record.where)
        try:
            yield reader.shape(as_read) != content
        except Unusable:
            yield True


def _is_plain(value: Any) -> bool:
    return isinstance(value, str) and not re.match(r"""\s*\[?\s*\{\s*["']""", value)


def _ignored_fields(record: Record, side: Pair | Conversation, entry: FineTune) -> set[str]:
    """Return the fields of a record that are read today, and were not by that commit."""
    names = set()
    if entry.templated:
        if not re.search(r"\{(input|context)\b", "".join(entry.templates), re.IGNORECASE):
            names |= {"input", "context"}
    elif not record.has("instruction") and not record.has("preferred_output"):
        names |= {"input", "context"}
    if isinstance(entry, Dpo):
        if entry.chat is not True and not record.has("instruction"):
            names.add("history")
    elif any(record.get(name, None) for name in CHAT_FIELDS):
        names |= {"chosen", "completion", "output", "response", "answer"}
    system = next(filter(None, (as_text(record.get(name, None)) for name in _SYSTEM_FIELDS)), "")
    if system and side.texts()[0].startswith(f"{system}\n\n"):  # It is joined to the messages' own.
        names.update(_SYSTEM_FIELDS)
    return {name for name in record.fields if name.casefold() in names}
