"""Editing params.yaml, so that every comment and space that was there stays.

ruamel.yaml decodes the file, finds each section's place and writes the new values. The lines are then spliced in,
because its round trip does not give a user's file back. It drops comments above `---` and inside `{...}` or `[...]`
that span lines, indents the whole file by one width, respells values such as `True` and `null`, and puts a new entry
below the comment that introduces the next section.
"""

import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode
from ruamel.yaml.reader import Reader

from lehr.errors import LehrError
from lehr.params.base import merged

_LINE_END = re.compile(r"\r\n?|\n")
_DEFAULT_INDENT = 2


def flow(value: Any) -> str:
    """Write a value as YAML on one line."""
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = True
    yaml.width = 1 << 30
    yaml.allow_unicode = True
    yaml.representer.sort_base_mapping_type_on_output = False
    # Inside a mapping, the value is quoted as a one-line entry needs, and no end-of-document marker follows it.
    out = io.StringIO()
    yaml.dump({"key": value}, out)
    return out.getvalue().strip().removeprefix("{key: ").removesuffix("}")


def add_entries(path: Path, sections: dict[str, dict[str, Any]]) -> None:
    """Append entries to some sections."""
    _edit(path, {section: entries for section, entries in sections.items() if entries})


def set_values(path: Path, keys: list[str], values: dict[str, Any], comment: str) -> None:
    """Merge values into the block at some keys, and put a comment above it, in place of one that starts alike."""
    for key in reversed(keys):
        values = {key: values}
    _edit(path, values, keys, comment)


def _edit(path: Path, sections: dict[str, Any], keys: Sequence[str] = (), comment: str = "") -> None:
    """Merge values into a file, in its own encoding. It is written only if it then loads as what was meant."""
    raw = path.read_bytes()
    encoding = str(Reader(raw).encoding)
    text = raw.decode(encoding)  # A byte-order mark stays in the text.
    if not text.endswith(("\n", "\r")):
        text += _newline(text)
    yaml = YAML(typ="safe", pure=True)
    try:
        old = yaml.load(text) or {}
        for section, values in sections.items():
            if section not in old:
                text += f"{_newline(text)}{section}:{_newline(text)}"
            text = _merged_in(text, [section], old.get(section) or {}, values)
        if comment:
            text = _with_comment(text, keys, comment)
        is_right = yaml.load(text) == merged(old, sections)
    except (YAMLError, KeyError):
        is_right = False
    if not is_right:
        raise LehrError(f"{path.name} has a layout that lehr cannot add to. Use --dry-run, and paste what it prints.")
    target = path.resolve()  # A symbolic link stays one.
    partial = target.with_name(f".{path.name}.tmp")
    partial.write_bytes(text.encode(encoding))
    partial.chmod(path.stat().st_mode)
    partial.replace(target)


def _merged_in(text: str, keys: list[str], old: dict[str, Any], values: dict[str, Any]) -> str:
    """Return the text with values set in the block at `keys`, which holds `old`. Those are changed in their places."""
    items = []
    for name, value in values.items():
        if name not in old:
            items.append(f"{name}: {flow(value)}")
        elif isinstance(value, dict) and isinstance(old[name], dict) and old[name]:
            text = _merged_in(text, [*keys, name], old[name], value)
        else:
            key, body = _find(text, [*keys, name])
            colon = text.index(":", key.end_mark.index)
            end = colon + 1 if _is_left_out(body) else _end_of(body)
            text = f"{text[:colon]}: {flow(value)}{text[end:]}"
    return _with_items(text, keys, items) if items else text


def _with_items(text: str, keys: list[str], items: list[str]) -> str:
    """Return the text with some `key: value` at the end of one block. Only a section may be empty."""
    key, body = _find(text, keys)
    if not isinstance(body, MappingNode) or not body.value:  # It is `{}`, `null` or nothing.
        if not _is_left_out(body):
            text = text[: body.start_mark.index].rstrip(" ") + text[body.end_mark.index :]
        return _insert_below(text, key.end_mark.index, _DEFAULT_INDENT, items)
    (first_key, _), (_, last_value) = body.value[0], body.value[-1]
    if body.flow_style:
        end = last_value.end_mark.index
        return text[:end] + "".join(f", {item}" for item in items) + text[end:]
    return _insert_below(text, _end_of(body), first_key.start_mark.column, items)


def _with_comment(text: str, keys: Sequence[str], comment: str) -> str:
    """Put a comment above a key, unless that stands inside a line."""
    key, _ = _find(text, keys)
    indent = " " * key.start_mark.column
    line_start = key.start_mark.index - len(indent)
    if not text.startswith(indent, line_start):
        return text
    label = comment.partition(":")[0]
    above = re.sub(rf" *# {re.escape(label)}:[^\r\n]*(\r\n?|\n)\Z", "", text[:line_start])
    return f"{above}{indent}# {comment}{_newline(text)}{text[line_start:]}"


def _find(text: str, keys: Sequence[str]) -> tuple[Node, Node]:
    """Return the nodes of the last of some nested keys and of its value, which know their places in the text."""
    body = YAML(typ="safe", pure=True).compose(text)
    for name in keys:
        key, body = {pair[0].value: pair for pair in body.value}[name]
    return key, body


def _newline(text: str) -> str:
    first = _LINE_END.search(text)
    return first[0] if first else "\n"


def _insert_below(text: str, end: int, indent: int, items: list[str]) -> str:
    """Insert lines below the one that holds the character before index `end`."""
    line_end = _LINE_END.search(text, end - 1)
    assert line_end is not None
    lines = "".join(" " * indent + item + _newline(text) for item in items)
    return text[: line_end.end()] + lines + text[line_end.end() :]


def _end_of(node: Node) -> int:
    """Return the index past a node's last character. A block's own end mark lies past the comments that follow it."""
    if isinstance(node, ScalarNode) or node.flow_style:  # type: ignore[attr-defined]
        return node.end_mark.index
    if not isinstance(node, MappingNode):
        return _end_of(node.value[-1])
    key, value = node.value[-1]
    return _end_of(key if _is_left_out(value) else value)


def _is_left_out(value: Node) -> bool:
    return isinstance(value, ScalarNode) and value.value == "" and not value.style
