"""Keeps the text and the file names of the user's data out of the files that go to git.

A summary holds none of either, but for its key `private`, which is never written to summary.json. The terminal and the
dashboard, which stay on the user's machine, put that part back with `revealed`.
"""

import copy
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import reduce
from operator import getitem
from typing import Any

from lehr.analysis.recipe import Step
from lehr.disk import digest
from lehr.params.tuning import FINE_TUNES

# Both lists name what may be shown, so that a new setting or fact is private until it is listed.
_PUBLIC_SETTINGS = {
    *("method", "moments", "keep", "targets", "adapt_embeddings", "objective", "runtime.precision"),
    *("format", "encoding", "bad_rows", "csv_delimiter"),
}
_PUBLIC_FACTS = {
    *("task", "language", "split", "metric", "version", "over", "kind", "unchecked"),
    *("device", "hardware", "precision", "parallelism", "moments", "targets", "added_adapters", "revision", "license"),
    *("model", "dtype", "formats", "type"),
}
_STAND_IN = re.compile(r"text:[0-9a-f]{8}")

Place = list[str]
"""The keys that lead to a value in a summary."""


class PrivateText:
    """Takes the user's text out of a summary while that is made, and keeps it."""

    def __init__(self) -> None:
        self._settings: dict[str, str] = {}

    def masked(self, step: Step, is_local_download: bool) -> Step:
        """Put a digest in place of each path, template or message among a step's settings. Equal ones stay equal."""
        if step.kind not in FINE_TUNES and not is_local_download:
            return step
        hidden = {key: self._mask(value) for key, value in step.settings.items() if key not in _PUBLIC_SETTINGS}
        return replace(step, settings=step.settings | hidden)

    def _mask(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._mask(inner) for inner in value]
        if not isinstance(value, str) or value in ("", "auto"):
            return value
        stand_in = f"text:{digest(value)[:8]}"
        self._settings[stand_in] = value
        return stand_in

    def set_apart(self, summary: dict[str, Any]) -> dict[str, Any]:
        """Move samples, replies and all other text that stages reported into the summary's `private`."""
        places = [place for key in ("sources", "tokenizers", "exports") for place in _texts(summary[key], [key])]
        for name, model in summary["models"].items():
            for key in ("facts", "data", "evals"):
                places += _texts(model[key], ["models", name, key])
            places.append(["models", name, "samples"])  # A model may recite what it trained on.
            if model["against_parent"]:
                places.append(["models", name, "against_parent", "replies"])
        values = []
        for *path, key in places:
            holder = reduce(getitem, path, summary)
            values.append([[*path, key], holder[key]])
            holder[key] = [] if isinstance(holder[key], list) else None
        return summary | {"private": {"settings": self._settings, "values": values}}


def _texts(facts: Mapping[str, Any], place: Place) -> Iterator[Place]:
    """Yield the place of each string among some facts, and of each list that holds any."""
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


def revealed(summary: Mapping[str, Any]) -> dict[str, Any]:
    """Return a summary with the user's text in its places. One that comes from git has none to put there."""
    whole = copy.deepcopy(dict(summary))
    private = whole.pop("private", {"settings": {}, "values": []})
    whole = with_settings(whole, private["settings"])
    for (*path, key), value in private["values"]:
        reduce(getitem, path, whole)[key] = value
    return whole


def with_settings(value: Any, settings: Mapping[str, str]) -> Any:
    """Return a JSON value with some settings in place of their digests, also where those are part of a label."""
    if isinstance(value, dict):
        return {key: with_settings(inner, settings) for key, inner in value.items()}
    if isinstance(value, list):
        return [with_settings(inner, settings) for inner in value]
    if isinstance(value, str):
        return _STAND_IN.sub(lambda found: settings.get(found[0], found[0]), value)
    return value
