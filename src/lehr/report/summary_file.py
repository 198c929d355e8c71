"""Reads and writes summary.json, and keeps the text and the file names of the user's data out of it.

That file goes to git. So a summary has all such text in `private`, which is never written there. The terminal and the
dashboard, which stay on the user's machine, put it back with `revealed`.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lehr.analysis.scores import finite
from lehr.analysis.summary import FORMAT, Facts, Summary
from lehr.disk import digest, read_json, write_text
from lehr.errors import LehrError
from lehr.migrations.summaries import migrate

MALFORMED = (LookupError, TypeError, ValueError)
"""What a summary raises whose parts were edited by hand, so that they do not fit together."""
# A string cannot hold a raw line break, so this matches no text of the user's.
_LIST_OF_NUMBERS = re.compile(r"\[\n[-+\d.e,nul\s]+\]")
# Both lists name what may be shown, so that a new setting or fact is private until it is listed.
_PUBLIC_SETTINGS = {
    *("method", "moments", "keep", "targets", "adapt_embeddings", "objective", "runtime.precision"),
    *("format", "encoding", "bad_rows", "csv_delimiter"),
}
_PUBLIC_FACTS = {
    *("task", "match", "language", "split", "metric", "version", "over", "kind", "unchecked"),
    *("device", "hardware", "precision", "parallelism", "moments", "targets", "added_adapters", "revision", "license"),
    *("model", "dtype", "formats", "type"),
}
_STAND_IN = re.compile(r"text:[0-9a-f]{8}")


def write_summary(path: Path, summary: Summary) -> None:
    """Write strict JSON that suits git: each key on a line of its own, and each list of numbers on one line."""
    text = json.dumps(summary.model_dump(), indent=1, allow_nan=False)
    write_text(path, _LIST_OF_NUMBERS.sub(lambda numbers: re.sub(r"\s", "", numbers[0]), text) + "\n")


def load_summary(path: Path) -> Summary:
    """Read a summary.json of any release, given the file or its folder."""
    if path.is_dir():
        path /= "summary.json"
    stored = finite(read_json(path, FORMAT))
    try:
        summary = Summary.model_validate(stored)
        migrate(summary)
    except ValidationError as error:
        problems = [f"`{'.'.join(map(str, each['loc']))}`: {each['msg']}." for each in error.errors()[:5]]
        raise LehrError(" ".join([f"{path} is not a whole summary.json.", *problems])) from None
    except MALFORMED as error:
        raise LehrError(f"{path} is not a whole summary.json: {error!r}.") from None
    return summary


def read_summary(path: str | Path) -> dict[str, Any]:
    """Read a summary.json of any release, given the file or its folder, and return its keys in today's format."""
    return load_summary(Path(path)).model_dump()


def private_facts(summary: Summary) -> Facts:
    """Return what the report's manifest, which stays out of git, keeps for `load_with_text`."""
    return {"private": summary.private, "summary": digest(summary.model_dump())}


def load_with_text(file: Path) -> Summary:
    """Read a summary, with the user's text if the manifest of the report that wrote it lies beside it."""
    summary, manifest = load_summary(file), file.with_name("manifest.json")
    facts = read_json(manifest).get("facts", {}) if manifest.is_file() else {}
    if facts.get("summary") == digest(read_json(file)):  # git may have put another commit's summary there.
        summary.private = facts["private"]
    return summary


def masked(settings: Facts, hidden: dict[str, str]) -> Facts:
    """Put a digest in place of each path, template or message, and keep those in `hidden`. Equal ones stay equal."""

    def mask(value: Any) -> Any:
        if isinstance(value, list):
            return [mask(inner) for inner in value]
        if not isinstance(value, str) or value in ("", "auto"):
            return value
        stand_in = f"text:{digest(value)[:8]}"
        hidden[stand_in] = value
        return stand_in

    return {key: value if key in _PUBLIC_SETTINGS else mask(value) for key, value in settings.items()}


def set_text_apart(summary: Summary, hidden_settings: dict[str, str]) -> Summary:
    """Return a summary with samples, replies and all other text that stages reported moved into its `private`."""
    whole = finite(summary.model_dump())
    places = [place for key in ("sources", "tokenizers", "synthetic", "exports") for place in _texts(whole[key], [key])]
    for name, model in whole["models"].items():
        for key in ("facts", "data", "evals"):
            places += _texts(model[key], ["models", name, key])
        places.append(["models", name, "samples"])  # A model may recite what it trained on.
        if model["against_parent"]:
            places.append(["models", name, "against_parent", "replies"])
    values = []
    for *path, key in places:
        holder = reduce(getitem, path, whole)
        values.append([[*path, key], holder[key]])
        holder[key] = [] if isinstance(holder[key], list) else None
    return Summary(**whole, private={"settings": hidden_settings, "values": values})


def _texts(facts: Mapping[str, Any], place: list[str]) -> Iterator[list[str]]:
    """Yield the keys that lead to each string among some facts, and to each list that holds any."""
    for key, value in facts.items():
        if key == "groups" and place[-2:-1] == ["evals"]:  # Its keys are a field's values, or the names of files.
            yield [*place, key]
        elif isinstance(value, dict):
            yield from _texts(value, [*place, key])
        elif key not in _PUBLIC_FACTS and place[-1] != "cost" and _has_text(value):  # A cost's `text` names sources.
            yield [*place, key]


def _has_text(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    return any(map(_has_text, value)) if isinstance(value, list) else isinstance(value, str)


def revealed(summary: Summary) -> Summary:
    """Return a summary with the user's text in its places. One that comes from git has none to put there."""
    whole = json.loads(with_settings(json.dumps(summary.model_dump()), [summary]))
    for (*path, key), value in summary.private.get("values", []):
        reduce(getitem, path, whole)[key] = value
    return Summary(**whole)


def with_settings(json_text: str, summaries: Iterable[Summary]) -> str:
    """Put the settings that some summaries hide in place of their digests, also where those are part of a label."""
    known = {key: text for summary in summaries for key, text in summary.private.get("settings", {}).items()}
    return _STAND_IN.sub(lambda found: json.dumps(known.get(found[0], found[0]))[1:-1], json_text)
