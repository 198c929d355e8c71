"""Whether commit 13d81cb taught or scored a stored fine-tune wrongly, as far as its files tell without a tokenizer."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from lehr.data.io.files import File
from lehr.data.records import Record, as_text
from lehr.data.sft.messages import Unusable
from lehr.data.sft.samples import Sample, SampleReader, Seen, held_out
from lehr.data.sft.shapes import CHAT_FIELDS, INPUT_FIELDS, REPLY_FIELDS, SYSTEM_FIELDS, system_prompt_of
from lehr.params.methods import METHODS, FineTune

_MARKER = r"(<\|(im_start|im_end|endoftext|eot_id|end|end_of_text|begin_of_text)\|>|<(start|end)_of_turn>|</s>)"
_WRITTEN_OUT = re.compile(rf"\A\s*{_MARKER}|{_MARKER}\s*\Z")
_NOTABLE_LEAK = 0.03  # Of the held-out records. One shared greeting is no reason to train again.


def misread(kind: str, settings: dict[str, Any], files: list[File]) -> bool:
    """Whether a fine-tune's records held what that commit ignored or spelt out, or its split leaked.

    `settings` are all of the fine-tune's, and `files` are those of its `pairs`.
    """
    method = METHODS[kind]
    entry = method.settings.model_validate(settings | {"bad_rows": "skip", "split": "hash"})
    reader = method.encoder_class().Reader(entry)
    samples = []
    for record in islice(reader.all(files), entry.limit):
        try:
            sample = reader.shape(record)
        except Unusable as problem:
            if "would not be taught" in str(problem) or (record.has("output") and "preference file." in str(problem)):
                return True
            continue
        if any(_faults(record, sample, reader)):
            return True
        samples.append(sample)

    held = held_out(samples, entry)
    seen = Seen(sample for index, sample in enumerate(samples) if index not in held)
    leaked = sum(seen.unseen(samples[index]) is not samples[index] for index in held)
    return leaked > _NOTABLE_LEAK * len(held)


def _faults(record: Record, sample: Sample, reader: SampleReader) -> Iterator[bool]:
    """Yield for each fault of that commit whether it touched a record."""
    entry = reader.settings
    yield any(_WRITTEN_OUT.search(text) for each in sample.sides for text in each.texts())

    texts = [record.get(name, None) for name in ("prompt", "question", "completion", "chosen")]
    has_own_shape = any(record.get(name, None) for name in ("instruction", *CHAT_FIELDS, "preferred_output"))
    is_text = not has_own_shape and all(text is None or _is_plain(text) for text in texts)
    # Raw text had no place for a system message, a history or tools.
    yield is_text and not entry.templated and entry.chat is not True and not sample.sides[0].raw
    # Under `chat: true`, a prompt that the replies repeat was not taken off them.
    prompt, chosen = texts[0], texts[3]
    yield is_text and entry.chat is True and bool(prompt) and as_text(chosen).startswith(as_text(prompt))

    ignored = _ignored_fields(record, sample, entry)
    if ignored:
        as_read = Record({name: value for name, value in record.fields.items() if name not in ignored}, record.where)
        try:
            yield reader.shape(as_read) != sample
        except Unusable:
            yield True


def _is_plain(value: Any) -> bool:
    return isinstance(value, str) and not re.match(r"""\s*\[?\s*\{\s*["']""", value)


def _ignored_fields(record: Record, sample: Sample, entry: FineTune) -> set[str]:
    """Return the fields of a record that are read today, and were not by that commit."""
    names: set[str] = set()
    if entry.templated:
        if not re.search(r"\{(input|context)\b", "".join(entry.templates), re.IGNORECASE):
            names.update(INPUT_FIELDS)
    elif not record.has("instruction") and not record.has("preferred_output"):
        names.update(INPUT_FIELDS)
    if len(sample.sides) > 1:  # A preference pair.
        if entry.chat is not True and not record.has("instruction"):
            names.add("history")
    elif any(record.get(name, None) for name in CHAT_FIELDS):
        names.update(REPLY_FIELDS)
    system = system_prompt_of(record)
    if system and sample.sides[0].texts()[0].startswith(f"{system}\n\n"):  # It is joined to the messages' own.
        names.update(SYSTEM_FIELDS)
    return {name for name in record.fields if name.casefold() in names}
