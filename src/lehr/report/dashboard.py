"""The dashboard: one page that draws itself from the summaries inside it, and asks no server for anything."""

import base64
import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import vl_convert

from lehr.analysis.summary import LawFit, Summary
from lehr.disk import cache_folder, write_text
from lehr.errors import LehrError
from lehr.report import charts, scaling
from lehr.report.answers import answers_of
from lehr.report.before_and_after import caveats, own_estimates, own_label, trained_further
from lehr.report.layout import Answer, Table
from lehr.report.rankings import experiments_answer
from lehr.report.summary_file import MALFORMED, load_summary, load_with_text, revealed, with_settings
from lehr.report.tables import groups_table

_SUMMARY = Path("results/summary.json")
_FILES = Path(__file__).with_name("dashboard_files")
_SCRIPTS = ("parts", "choices", "table", "chart", "answer", "scaling", "tuning", "training", "models", "data", "main")


def page(summaries: Mapping[str, Summary]) -> str:
    """Build the page for some summaries, which are given by their labels."""
    scripts = {"vega": _vega(), "script": "\n".join(_read(f"{name}.js") for name in _SCRIPTS)}
    hashes = [base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts.values()]
    data = json.dumps(page_data(summaries), allow_nan=False, separators=(",", ":"), default=_as_json)
    # Experiments' settings were compared by their digests, since a summary from git has nothing else.
    data = with_settings(data, summaries.values())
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


def write_page(summaries: Mapping[str, Summary], out: Path) -> None:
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


# What the page's script is given


def page_data(summaries: Mapping[str, Summary]) -> dict[str, Any]:
    """Return some summaries, with their answers in words and their charts' definitions."""
    studies = [{"label": label, **_study(revealed(summary))} for label, summary in summaries.items()]
    sound = {study["label"]: summaries[study["label"]] for study in studies if "error" not in study}
    if len(sound) < 2:
        return {"studies": studies, "ranking": None}
    answer = experiments_answer(sound)
    ranking = vars(answer) | {"charts": [charts.experiments_chart(answer.table)] if answer.table else []}
    return {"studies": studies, "ranking": ranking}


def _as_json(value: Any) -> Any:
    return value.for_page() if isinstance(value, Table) else vars(value)


def _study(summary: Summary) -> dict[str, Any]:
    # The answers and charts already have what is left out here, which would make up most of a large study's page.
    left_out = {"sweeps": True, "ranking": {"__all__": {"behind"}}, "models": {"__all__": {"curve", "blocks"}}}
    left_out |= {"rankings": True, "mixture_law": True}
    slim = summary.model_dump(exclude=left_out)  # type: ignore[arg-type]
    for model in slim["models"].values():
        if model["kind"] == "cooldown":
            del model["against_parent"]
    try:
        return {
            "summary": slim,
            "answers": [_with_charts(summary, answer) for answer in answers_of(summary)],
            "laws": [_law(summary, number) for number in range(1, len(summary.laws) + 1)],
            "curves": list(charts.curve_charts(summary).items()),
            "groups": groups_table(summary),
        }
    except MALFORMED as error:  # The page shows the parts that it can.
        return {"summary": slim, "error": f"{type(error).__name__}: {error}", "answers": [], "laws": [], "curves": []}


def _with_charts(summary: Summary, answer: Answer) -> dict[str, Any]:
    shown = dict(vars(answer))
    if answer.kind == "sweep":
        (sweep,) = [each for each in summary.sweeps if each.factor == answer.factor]
        shown["charts"] = list(charts.sweep_charts(summary, sweep).items())
    elif answer.kind == "mixture":
        shown["charts"] = charts.mixture_charts(summary)
    elif answer.kind == "tuning":
        shown["charts"] = charts.fine_tune_charts(summary)
        shown["models"] = [
            [name, own_estimates(summary.models[name]) + caveats(against), own_label(summary.models[name])]
            for name, against in trained_further(summary).items()
        ]
    return shown


def _law(summary: Summary, number: int) -> dict[str, Any]:
    law = summary.laws[number - 1]
    shown = vars(scaling.law_answer(summary, law)) | {"charts": charts.law_charts(summary, number)}
    shown["predicted"] = scaling.check_sentences(summary, law)
    if isinstance(law.fit, LawFit) and law.fit.verdict == "pinned":
        ahead = [optimum for optimum in law.frontier if optimum.times > 0.99]
        largest = scaling.largest_run(summary, law)
        shown["budgets"] = [{"times": each.times, "lines": scaling.advice_lines(each, True, largest)} for each in ahead]
        shown["command"] = scaling.add_command(summary, law)
        shown |= {"formula": scaling.formula(law.fit), "checks": scaling.check_lines(law.fit)}
    return shown


# The summaries that `lehr dashboard` is given by name


def read_named(names: Sequence[Path]) -> dict[str, Summary]:
    """Read summary files, folders that hold one, git revisions and DVC experiments, and return them by labels."""
    files = {name: file for name in names if (file := _file(name))}
    revisions = {str(name) for name in names if name not in files}
    labels = _labels(list(dict.fromkeys(files.values())))
    summaries = {}
    for name in names:
        if name in files:
            label = labels[files[name]]
            # A label may be taken, as that of main.json is beside the branch main.
            summaries[str(name) if label in revisions else label] = load_with_text(files[name])
        elif str(name) == "workspace":  # DVC's name for the files as they are now.
            summaries["workspace"] = load_with_text(_SUMMARY)
        else:
            summaries[str(name)] = _at_revision(str(name))
    return summaries


def _file(name: Path) -> Path | None:
    """Return the file that a name stands for. A folder counts only if it holds one: a branch may be `data` too."""
    inside = _SUMMARY if (name / _SUMMARY).is_file() else _SUMMARY.name
    file = Path(os.path.abspath(name / inside if name.is_dir() else name))
    return file if file.is_file() or name.suffix == ".json" or name.is_absolute() else None


def _labels(files: list[Path]) -> dict[Path, str]:
    """Label each file by the parts of its path that set it apart, or if those are not enough, by its whole path."""
    parts = {file: file.with_suffix("").parts for file in files}
    shared = {part for own in parts.values() for part in own if all(part in others for others in parts.values())}
    labels = {file: "/".join(part for part in parts[file] if part not in shared) or file.parent.name for file in files}
    return labels if len(set(labels.values())) == len(files) else {file: os.path.relpath(file) for file in files}


def _at_revision(revision: str) -> Summary:
    """Read this project's summary as a commit, a branch, a tag or a DVC experiment has it."""
    import dvc.api
    from dvc.exceptions import DvcException, PathMissingError

    try:
        stored = dvc.api.read(_SUMMARY.as_posix(), rev=revision, mode="rb")
    except PathMissingError:
        raise LehrError(f"{revision} has no {_SUMMARY}. Commit that file after a run, to compare with it.") from None
    except DvcException as error:
        raise LehrError(
            f"{revision} is no summary or folder that holds one, and no git revision or DVC experiment: {error}"
        ) from None
    with TemporaryDirectory() as folder:
        file = Path(folder) / "summary.json"
        file.write_bytes(stored)
        try:
            return load_summary(file)
        except LehrError as error:
            raise LehrError(str(error).replace(str(file), f"{revision}:{_SUMMARY}")) from None
