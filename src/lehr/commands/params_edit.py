"""Editing params.yaml, with its comments kept.

The section that changes takes a round trip through ruamel.yaml, and the rest of the file stays as it is. A round trip
of the whole file would put a new entry below the comment that introduces the next section.
"""

import io
import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.reader import Reader
from ruamel.yaml.representer import SafeRepresenter
from ruamel.yaml.util import load_yaml_guess_indent

from lehr.errors import LehrError
from lehr.params.base import merged

_NO_WRAPPING = 1 << 30


def flow(value: Any) -> str:
    """Write a value as YAML on one line."""
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = True
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.representer.ignore_aliases = lambda _: True  # A block that comes twice would get an anchor.
    # Inside a mapping, the value is quoted as a one-line entry needs, and no end-of-document marker follows it.
    return _dumped(yaml, {"key": value}).strip().removeprefix("{key: ").removesuffix("}")


def add_entries(path: Path, sections: dict[str, dict[str, Any]], comment: str = "") -> None:
    """Merge entries into some sections, each below a comment that takes the place of one that starts alike."""
    raw = path.read_bytes()
    encoding = str(Reader(raw).encoding)
    old = raw.decode(encoding)
    text = re.sub(r"\r\n?", "\n", old).rstrip("\n") + "\n"
    load = YAML(typ="safe", pure=True).load
    try:
        for section, entries in sections.items():
            text = _with_entries(text, section, entries, comment)
        # The round trip drops the comments inside braces or brackets that span lines.
        is_right = load(text) == merged(load(old) or {}, sections) and text.count("#") >= old.count("#")
    except YAMLError:
        is_right = False
    if not is_right:
        raise LehrError(f"{path.name} has a layout that lehr cannot add to. Use --dry-run, and paste what it prints.")
    target = path.resolve()  # A symbolic link stays one.
    partial = target.with_name(f".{path.name}.tmp")
    partial.write_text(text, encoding, newline="\r\n" if "\r\n" in old else "\n")
    partial.chmod(path.stat().st_mode)
    partial.replace(target)


def _with_entries(text: str, section: str, entries: dict[str, Any], comment: str) -> str:
    # A section's lines end with the last one that is indented, and is no comment.
    found = re.search(rf"(?m)(?:^|(?<=\ufeff)){section} *:.*\n(?:(?: *(?:#.*)?\n)* +[^\s#].*\n)*", text)
    if not found:
        return _with_entries(f"{text}\n{section}:\n", section, entries, comment)
    yaml = YAML()
    yaml.preserve_quotes = True
    if "null" in found[0]:  # The round trip would write it as nothing.
        with_null = yaml.representer.yaml_representers | {type(None): SafeRepresenter.represent_none}
        yaml.representer.yaml_representers = with_null
    document, list_indent, dash_offset = load_yaml_guess_indent(found[0], yaml=yaml)
    indent = document[section].lc.col if document[section] and not document[section].fa.flow_style() else 2
    yaml.indent(mapping=indent, sequence=list_indent, offset=dash_offset)
    document[section] = document[section] or {}
    _update(document[section], yaml.load(flow(entries)))
    lines = _dumped(yaml, document)
    for name in entries if comment else ():
        above_entry = rf"(?m)^(?: *# {re.escape(comment.partition(':')[0])}:.*\n)?(?= {{{indent}}}{name}:)"
        lines = re.sub(above_entry, f"{' ' * indent}# {comment}\n", lines, count=1)
    return text[: found.start()] + lines + text[found.end() :]


def _update(block: dict[str, Any], values: dict[str, Any]) -> None:
    """Do what `merged` does, in place, where the comments are."""
    for key, value in values.items():
        if isinstance(value, dict) and isinstance(block.get(key), dict):
            _update(block[key], value)
        else:
            block[key] = value


def _dumped(yaml: YAML, value: Any) -> str:
    yaml.width = _NO_WRAPPING
    out = io.StringIO()
    yaml.dump(value, out)
    return out.getvalue()
