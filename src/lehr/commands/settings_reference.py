"""The schema of params.yaml as JSON Schema, for editors, and as a page. Both come from the settings' docstrings."""

import ast
import inspect
import json
import re
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import Any, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from lehr.params.base import Settings
from lehr.params.root import Params

Block = type[BaseModel]

_INTRODUCTION = """\
# Settings

This page lists every key of `params.yaml`. You can leave out any section, and any setting that is not required.
`lehr schema --markdown` writes the page, and `lehr schema` writes the JSON Schema with which editors complete the file.

- A name starts with a letter, and holds letters, digits, `-` and `_`. No two models may share one.
- A count can be written `1000000`, `1e6`, `1_000_000` or `1M`, and a size `500MB` or `2GiB`. Token counts are rounded
  to whole steps.
- Runs and phases start from `defaults`. Their `mixture` replaces the one there, and other blocks merge key by key.
- YAML anchors are refused, since `dvc exp run -S` loses or leaks values through them.
"""


def descriptions(block: Block) -> dict[str, str]:
    """Return each setting's description, by its key."""
    return {field.alias or name: _description(block, name) for name, field in block.model_fields.items()}


def blocks(model: Block = Params, key: str = "") -> dict[Block, list[str]]:
    """Return every kind of block, with the dotted keys at which it can stand, such as `runs.NAME.optimizer`."""
    keys_of = {model: [key]}
    for name, field in model.model_fields.items():
        field_key = f"{key}.{field.alias or name}".lstrip(".")
        for inner, named in _nested(field.annotation):
            inner_key = f"{field_key}.NAME" if named else field_key
            for block, keys in blocks(inner, inner_key).items():
                keys_of.setdefault(block, []).extend(keys)
    return keys_of


def json_schema() -> dict[str, Any]:
    """Return the JSON Schema of params.yaml."""
    schema = Params.model_json_schema()
    for block in blocks():
        definition = schema if block is Params else schema["$defs"][block.__name__]
        for key, description in descriptions(block).items():
            setting = definition["properties"][key]
            setting.pop("title", None)
            setting["description"] = description
            if isinstance(setting.get("default"), dict):
                del setting["default"]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def markdown() -> str:
    """Return docs/settings.md. It has a table for each block, and one for each group of settings that blocks share."""
    keys_of = blocks()
    tables = _tables(list(keys_of))
    sections = [_INTRODUCTION]
    for users, rows in tables.items():
        sections.append(f"## {_heading(users, keys_of)}\n")
        shared = [_heading(others, keys_of) for others in tables if set(users) < set(others)]
        if len(users) == 1 and shared:
            links = " and ".join(_link(heading) for heading in shared)
            sections.append(f"This block also takes the settings under {links}.\n")
        if rows:
            sections.append("\n".join(["| key | default | meaning |", "| --- | --- | --- |", *rows, ""]))
    return "\n".join(sections)


def _tables(all_blocks: list[Block]) -> dict[tuple[Block, ...], list[str]]:
    """Return each table's rows, by the blocks that take them. A shared table follows the first block that takes it."""
    tables: dict[tuple[Block, ...], list[str]] = {}
    for block in all_blocks:
        tables[(block,)] = []
        for name, field in block.model_fields.items():
            origin = _declaring_classes(block, name)[0]
            users = tuple(other for other in all_blocks if _declaring_classes(other, name)[:1] == [origin])
            if users[0] is block:
                meaning = _description(block, name).replace("|", "&#124;")
                tables.setdefault(users, []).append(f"| `{field.alias or name}` | {_default(field)} | {meaning} |")
    return tables


def _heading(users: tuple[Block, ...], keys_of: dict[Block, list[str]]) -> str:
    """Name a table by the keys at which its blocks stand."""
    if users == (Params,):
        return "Sections"
    keys = [key for block in users for key in keys_of[block]]
    if len(keys) > 1:  # A block that many entries have goes by its last key alone, such as `optimizer`.
        keys = [key.removesuffix(".NAME").split(".")[-1] for key in keys]
    names = ", ".join(f"`{key}`" for key in dict.fromkeys(keys))
    return f"Shared by {names}" if len(users) > 1 else names


def _link(heading: str) -> str:
    anchor = re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-")
    return f"[{heading}](#{anchor})"


def _description(block: Block, name: str) -> str:
    """Return a field's `description`, or else the docstring of its nearest declaration that has one."""
    docstrings = (_docstrings(cls).get(name) for cls in _declaring_classes(block, name))
    return block.model_fields[name].description or next(filter(None, docstrings), "")


def _declaring_classes(block: Block, name: str) -> list[type]:
    """Return the classes that declare a field, from the block itself to its furthest base."""
    return [cls for cls in block.__mro__ if name in inspect.get_annotations(cls)]


@cache
def _docstrings(cls: type) -> dict[str, str]:
    """Return the docstrings of the fields that a class declares.

    pydantic could read them itself, but it would parse the source at the start of every other command too.
    """
    (definition,) = ast.parse(inspect.getsource(cls)).body
    docstrings = {}
    for statement, following in pairwise(definition.body):  # type: ignore[attr-defined]
        if isinstance(statement, ast.AnnAssign) and isinstance(following, ast.Expr):
            words = ast.literal_eval(following.value).split()
            docstrings[ast.unparse(statement.target)] = " ".join(words)
    return docstrings


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if field.default in (None, {}, []) or isinstance(field.default, BaseModel):
        return ""  # The setting's docstring says what happens.
    return f"`{json.dumps(field.default)}`"


def _nested(annotation: Any, named: bool = False) -> Iterator[tuple[Block, bool]]:
    """Yield each settings class inside a type, and whether it stands in a mapping of names."""
    if inspect.isclass(annotation) and issubclass(annotation, Settings):
        yield annotation, named
    for inner in get_args(annotation):
        yield from _nested(inner, named or get_origin(annotation) is dict)
