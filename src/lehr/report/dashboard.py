"""The dashboard: one page that draws itself from the summaries inside it, and asks no server for anything."""

import base64
import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lehr.disk import write_text
from lehr.errors import LehrError
from lehr.report.summary import read_summary

_FILES = Path(__file__).with_name("dashboard_files")
_SCRIPTS = ("parts.js", "chart.js", "answer.js", "training.js", "models.js", "data.js", "main.js")


def page(summaries: Mapping[str, dict[str, Any]]) -> str:
    """The page for some summaries, by label."""
    script = "\n".join(['"use strict";', *((_FILES / name).read_text(encoding="utf-8") for name in _SCRIPTS)])
    parts = {
        "style": (_FILES / "style.css").read_text(encoding="utf-8"),
        "script": script,
        # The page's policy lets no script run but this one.
        "hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # Without a `<`, no text can end the element that holds it.
        "data": json.dumps(list(summaries.items()), allow_nan=False, separators=(",", ":")).replace("<", "\\u003c"),
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda match: parts[match[1]], (_FILES / "page.html").read_text(encoding="utf-8"))


def write_dashboard(paths: Sequence[Path], out: Path) -> None:
    """Write the page for some summary files, each labelled by the part of its path that sets it apart."""
    files = list(dict.fromkeys(Path(os.path.abspath(p / "summary.json" if p.is_dir() else p)) for p in paths))
    if out.suffix.lower() not in (".html", ".htm"):
        raise LehrError(f"--out must name an .html file, not {out}.")
    shared = set.intersection(*(set(file.with_suffix("").parts) for file in files))
    labels = ["/".join(part for part in file.with_suffix("").parts if part not in shared) for file in files]
    labels = [label or file.parent.name for label, file in zip(labels, files, strict=True)]
    if len(set(labels)) < len(labels):
        labels = [os.path.relpath(file) for file in files]
    text = page(dict(zip(labels, map(read_summary, files), strict=True)))
    try:
        write_text(out, text)
    except OSError as error:
        raise LehrError(f"cannot write {out}: {error.strerror}.") from None
