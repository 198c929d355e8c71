"""The summaries that `lehr dashboard` is given by name: files, folders, git revisions and DVC experiments."""

import os
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lehr.disk import digest, read_json
from lehr.errors import LehrError
from lehr.report.summary import read_summary

_SUMMARY = Path("results/summary.json")
_WORKSPACE = "workspace"  # DVC's name for the files as they are now.


def read_named(names: Sequence[Path]) -> dict[str, dict[str, Any]]:
    """Read each summary, and return them by their labels."""
    files = {name: _file(name) for name in names if _names_a_file(name)}
    revisions = {str(name) for name in names if name not in files}
    distinct_files = list(dict.fromkeys(files.values()))
    label_of = dict(zip(distinct_files, _labels(distinct_files), strict=True))
    summaries = {}
    for name in names:
        if name in files:
            label = label_of[files[name]]
            if label in revisions:  # Such as main.json beside the branch main.
                label = str(name)
            summaries[label] = _with_private_text(files[name])
        elif str(name) == _WORKSPACE:
            summaries[_WORKSPACE] = _with_private_text(_SUMMARY)
        else:
            summaries[str(name)] = _at_revision(str(name))
    return summaries


def _with_private_text(file: Path) -> dict[str, Any]:
    """Read a summary, with the user's text if the manifest of the report that wrote it lies beside it."""
    summary = read_summary(file)
    manifest = file.with_name("manifest.json")
    facts = read_json(manifest).get("facts", {}) if manifest.is_file() else {}
    # git may have put another commit's summary there since.
    return summary | {"private": facts["private"]} if facts.get("summary") == digest(summary) else summary


def _names_a_file(name: Path) -> bool:
    """A folder counts only if it holds a summary, since a branch may be called `data` too."""
    return _file(name).is_file() or name.suffix == ".json" or name.is_absolute()


def _file(path: Path) -> Path:
    if (path / _SUMMARY).is_file():  # A project's folder.
        path = path / _SUMMARY
    elif path.is_dir():
        path = path / "summary.json"
    return Path(os.path.abspath(path))


def _labels(files: list[Path]) -> list[str]:
    """Label each file by the parts of its path that set it apart, or if those are not enough, by its whole path."""
    parts = [file.with_suffix("").parts for file in files]
    labels = []
    for file, own in zip(files, parts, strict=True):
        distinct = [part for part in own if not all(part in others for others in parts)]
        labels.append("/".join(distinct) or file.parent.name)
    if len(set(labels)) < len(labels):
        return [os.path.relpath(file) for file in files]
    return labels


def _at_revision(revision: str) -> dict[str, Any]:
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
            return read_summary(file)
        except LehrError as error:
            raise LehrError(str(error).replace(str(file), f"{revision}:{_SUMMARY}")) from None
