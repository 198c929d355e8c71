"""The schema of params.yaml as JSON Schema, for editors, and as a page. Both come from the settings' docstrings."""

import ast
import inspect
import json
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from lehr.params.base import Settings
from lehr.params.root import Params

_INTRODUCTION = """\
# Settings

Every key of `params.yaml`. Any section may be left out, and any setting that has a default. `lehr schema --markdown`
writes this page, and `lehr schema` the JSON Schema with which editors complete the file.

- Names start with a letter, and hold letters, digits, `-` and `_`. Every model needs its own, whatever its section.
- Counts may read `1000000`, `1e6`, `1_000_000` or `1M`, and sizes `500MB` or `2GiB`. Token counts snap to whole steps,
  and `lehr plan` prints what they became.
- Runs and phases start from `defaults`. Their `mixture` replaces the one there, and other blocks merge key by key.
- A cooldown, a phase or a fine-tune inherits the `runtime` of the model that it starts from, key by key.
- YAML anchors are refused, since `dvc exp run -S` loses or leaks values through them.
"""


def descriptions(model: type[BaseModel]) -> dict[str, str]:
    """Return each setting's docstring, by its key.

    pydantic could read them itself, but it would parse the source at the start of every other command too.
    """
    docstrings: dict[str, str] = {}
    classes = [cls for cls in model.__mro__ if cls.__module__.startswith("lehr.") and cls is not Params]
    for cls in reversed(classes):  # A subclass's docstring replaces its base's.
        (definition,) = ast.parse(inspect.getsource(cls)).body
        for statement, following in pairwise(definition.body):  # type: ignore[attr-defined]
            if isinstance(statement, ast.AnnAssign) and isinstance(following, ast.Expr):
                words = ast.literal_eval(following.value).split()
                docstrings[ast.unparse(statement.target)] = " ".join(words)
    fields = model.model_fields
    return {field.alias or name: field.description or docstrings.get(name, "") for name, field in fields.items()}


def blocks(model: type[BaseModel] = Params, key: str = "") -> dict[type[BaseModel], list[str]]:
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
    """Return the settings reference, docs/settings.md, which has a table for each kind of block."""
    sections = [_INTRODUCTION]
    for block, keys in blocks().items():
        heading = "Sections" if block is Params else _heading(keys)
        rows = [f"## {heading}", "", "| key | default | meaning |", "| --- | --- | --- |"]
        for (key, meaning), field in zip(descriptions(block).items(), block.model_fields.values(), strict=True):
            rows.append(f"| `{key}` | {_default(field)} | {meaning.replace('|', '&#124;')} |")
        sections.append("\n".join(rows) + "\n")
    return "\n".join(sections)


def _heading(keys: list[str]) -> str:
    """Name a block by its keys. A block that many entries share goes by its last key alone, such as `optimizer`."""
    names = []
    for key in keys:
        is_shared = len(keys) > 1 and not key.endswith("NAME")
        names.append(key.split(".")[-1] if is_shared else key)
    return ", ".join(f"`{name}`" for name in dict.fromkeys(names))


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if field.default in (None, {}, []) or isinstance(field.default, BaseModel):
        return ""  # The setting's docstring says what happens.
    return f"`{json.dumps(field.default)}`"


def _nested(annotation: Any, named: bool = False) -> Iterator[tuple[type[BaseModel], bool]]:
    """Yield each settings class inside a type, and whether it stands in a mapping of names."""
    if inspect.isclass(annotation) and issubclass(annotation, Settings):
        yield annotation, named
    for inner in get_args(annotation):
        yield from _nested(inner, named or get_origin(annotation) is dict)
