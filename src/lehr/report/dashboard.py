"""The dashboard: one page that draws itself from the summaries inside it, and asks no server for anything."""

import base64
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import vl_convert

from lehr.disk import cache_folder, write_text
from lehr.errors import LehrError
from lehr.report.named_summaries import read_named
from lehr.report.page_data import page_data

_FILES = Path(__file__).with_name("dashboard_files")
_SCRIPTS = ("parts", "choices", "table", "chart", "answer", "scaling", "tuning", "training", "models", "data", "main")


def page(summaries: Mapping[str, dict[str, Any]]) -> str:
    """Build the page for some summaries, which are given by their labels."""
    scripts = {"vega": _vega(), "script": "\n".join(_read(f"{name}.js") for name in _SCRIPTS)}
    hashes = [base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts.values()]
    data = json.dumps(page_data(summaries), allow_nan=False, separators=(",", ":"))
    parts = {
        "style": _read("style.css"),
        **scripts,
        # The page's content security policy lets no script run but these.
        "hashes": " ".join(f"'sha256-{each}'" for each in hashes),
        # Without a `<`, no text can end the element that holds it.
        "data": data.replace("<", "\\u003c"),
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda placeholder: parts[placeholder[1]], _read("page.html"))


@cache
def _vega() -> str:
    """Return the script that draws Vega-Lite. Putting it together takes two seconds, so it is kept for next time."""
    file = cache_folder() / f"vega-{vl_convert.__version__}.js"  # type: ignore[attr-defined]
    with suppress(OSError):
        return file.read_text(encoding="utf-8")
    script = vl_convert.javascript_bundle()  # type: ignore[call-arg]
    with suppress(OSError):  # A cluster's nodes may have no home folder to write in.
        write_text(file, script)
    return script


def write_dashboard(paths: Sequence[Path], out: Path) -> None:
    """Write the page for some summary files, folders that hold one, git revisions or DVC experiments."""
    write_page(read_named(paths), out)


def write_page(summaries: Mapping[str, dict[str, Any]], out: Path) -> None:
    """Write the page for some summaries, which are given by their labels."""
    if out.suffix.lower() not in (".html", ".htm"):
        raise LehrError(f"--out must name an .html file, not {out}.")
    text = page(summaries)
    try:
        write_text(out, text)
    except OSError as error:
        raise LehrError(f"cannot write {out}: {error.strerror}.") from None


def _read(name: str) -> str:
    return (_FILES / name).read_text(encoding="utf-8")
