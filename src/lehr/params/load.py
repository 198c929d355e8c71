"""Reading params.yaml, and saying what is wrong with it."""

import codecs
import re
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.events import AliasEvent, CollectionEndEvent, CollectionStartEvent

from lehr.errors import LehrError, nearest
from lehr.params.base import KeyProblem, merged
from lehr.params.root import Params

MAX_BYTES = 4_000_000
MAX_DEPTH = 32

# A space that YAML takes for text, in an indent or after a colon.
_ODD_SPACE = re.compile(r"(^ *|:)[\xa0\u2007\u202f\u3000]", re.MULTILINE)
# pydantic puts the names of a union's sides, such as `int` or `list[str]`, among an error's keys.
_UNION_SIDE = re.compile(r"\[|^constrained-|^(int|float|bool|str)$")
_NUMBER_OR_CONSTANT = re.compile(r"[-+]?[\d.][\d._]*(e[-+]?\d+)?|true|false|null", re.IGNORECASE)


def load_params(path: str | Path, overrides: dict[str, Any] | None = None) -> Params:
    """Read and check a params file. `overrides` is what Snakemake's `--config` gave."""
    file = Path(path)
    return check_params(merged(read_yaml(file), _retyped(overrides or {})), file.name)


def read_yaml(path: Path, anchors: bool = False) -> dict[str, Any]:
    """Read YAML 1.2 as DVC does, in which 3e-4 is a number and `no` is a word. `anchors` allows & and *."""
    if not path.is_file():
        raise LehrError(f"{path} does not exist. Run this in a project's folder, or make one with `lehr init DIR`.")
    if path.stat().st_size > MAX_BYTES:
        raise LehrError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes.")
    text = _read_text(path)
    try:
        if not anchors:
            _check_structure(text, path.name)
        values = YAML(typ="safe", pure=True).load(text)
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path.name}, line {mark.line + 1}" if mark else path.name
        problem = getattr(error, "problem", None) or error
        raise LehrError(f"{where}: {problem}.{_hint(text, str(error))}") from None
    except (ValueError, TypeError) as error:  # Such as a date that does not exist, or a block used as a key.
        raise LehrError(f"{path.name}: a value cannot be read: {error}. If it is text, put it in quotes.") from None
    if not isinstance(values, dict | None):
        raise LehrError(f"{path.name} must hold sections such as `sources:` and `runs:`.")
    return values or {}


def _read_text(path: Path) -> str:
    """Read a file as UTF-8, or as UTF-16 if it starts with that byte-order mark, as PowerShell's output does."""
    raw = path.read_bytes()
    is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return raw.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise LehrError(f"{path.name}, line {line}: this is not UTF-8. Save the file as UTF-8.") from None


def _hint(text: str, error: str) -> str:
    """Name the usual cause of a syntax error, where the parser's own words do not give it."""
    if "'\\t'" in error:
        return " Indent with spaces, not tabs."
    odd_space = _ODD_SPACE.search(text)
    if odd_space:
        line = text.count("\n", 0, odd_space.end()) + 1
        return f" Line {line} has a no-break or wide space, as text copied from a page does. Type a plain one."
    if "escape" in error:
        return " Write a path with forward slashes, or in single quotes."
    if "mapping values" in error or "block end" in error:
        return " Put a value that holds `: `, `{` or `*` in quotes."
    return ""


def check_params(values: dict[str, Any], file: str = "params.yaml") -> Params:
    """Turn plain values into settings."""
    try:
        return Params.model_validate(values, by_name=False)  # dvc.yaml reads only `from`, and not Python's `origin`.
    except ValidationError as error:
        problems = _problems_by_key(error)
        lines = []
        for key, message in problems.items():
            # A fault in `defaults` or in a `runtime` comes up again in every entry that inherits it.
            if not _inherited(key, message, problems, values):
                lines.append(f"{file}: {key}: {message}")
        raise LehrError("\n".join(lines)) from None


def _problems_by_key(error: ValidationError) -> dict[str, str]:
    """Return one message for each wrong key."""
    problems: dict[str, str] = {}
    for detail in error.errors():
        key, message = explain(dict(detail))
        # A value that fits no side of a union fails once for each. Of the later sides, only fixed words are of help.
        if key not in problems:
            problems[key] = message
        elif detail["type"] == "literal_error":
            problems[key] += f" It can also be {detail['ctx']['expected']}."
    return problems


def _inherited(key: str, message: str, problems: dict[str, str], values: dict[str, Any]) -> bool:
    """Whether a problem is also reported at the key where the setting was written."""
    inner = key.split(".", 2)[-1]  # Without the section and the entry's name.
    origins = [inner, f"defaults.{inner}"]
    if inner.startswith("runtime.") and not _written(key, values):  # It may come from an earlier model.
        origins += [other for other in problems if other.endswith(f".{inner}") and _written(other, values)]
    return any(origin != key and problems.get(origin) == message for origin in origins)


def _written(key: str, values: Any) -> bool:
    """Whether the user wrote a dotted key in just that place."""
    for part in key.split("."):
        if not isinstance(values, dict):  # The rest of the key is a place in a list.
            break
        if part not in values:
            return False
        values = values[part]
    return True


def explain(detail: dict[str, Any]) -> tuple[str, str]:
    """Return the key that one of pydantic's errors is about, and the problem in plain words."""
    path = [str(part) for part in detail["loc"] if not _UNION_SIDE.search(str(part))]
    context = detail.get("ctx", {})
    given = detail["input"]
    cause = context.get("error")  # What one of lehr's own validators raised.
    if isinstance(cause, KeyProblem):
        path.append(cause.key)
    if cause is not None:
        message = str(cause)
    elif detail["type"] == "missing":
        message = "is required."
    elif detail["type"] == "extra_forbidden":  # A setting's name in Python. `Settings` has refused all others.
        message = "unknown setting. Did you mean 'from'?" if path[-1] == "origin" else "unknown setting."
    elif detail["type"] == "string_type" and isinstance(given, dict) and set(given.values()) == {None}:
        message = f'YAML reads braces as a block. Put the template in quotes: "{{{next(iter(given))}}}".'
    elif detail["type"] == "literal_error":
        choices = re.findall(r"'([^']*)'", context["expected"])
        message = f"{given!r} is not valid. {nearest(given, choices)}"
    else:
        expected = re.sub(r"a valid dictionary( or instance of \w+)?", "a block of `key: value`", detail["msg"])
        first_clause = expected.replace("Input should", "should", 1).split(", ")[0]
        message = f"{first_clause}, not {given!r:.80}."
    return ".".join(path), message


def _check_structure(text: str, file: str) -> None:
    """Refuse anchors, and nesting so deep that reading it would overflow the stack."""
    depth = 0
    for event in YAML(typ="safe", pure=True).parse(text):
        if isinstance(event, CollectionStartEvent):
            depth += 1
        elif isinstance(event, CollectionEndEvent):
            depth -= 1
        where = f"{file}, line {event.start_mark.line + 1}"
        if depth > MAX_DEPTH:
            raise LehrError(f"{where}: nested deeper than the limit of {MAX_DEPTH}.")
        if isinstance(event, AliasEvent) or getattr(event, "anchor", None):
            raise LehrError(
                f"{where}: YAML anchors (& and *) lose or leak values under `dvc exp run -S`. "
                "Put shared settings in `defaults`, and quote a glob that starts with *."
            )


def _retyped(value: Any) -> Any:
    """Restore numbers, booleans and nulls, as Snakemake hands over the leaves of a nested `--config` as strings."""
    if isinstance(value, dict):
        return {key: _retyped(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_retyped(inner) for inner in value]
    if isinstance(value, str) and _NUMBER_OR_CONSTANT.fullmatch(value):
        return YAML(typ="safe", pure=True).load(value)
    return value
