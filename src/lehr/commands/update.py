"""`lehr init --update`: bringing a project's workflow files up to this release, without losing the user's edits.

It is a three-way merge, by git, of the user's copy, this release's file, and the file that the copy was made from. The
project's stamp holds that last one.
"""

import re
import subprocess
import tempfile
from pathlib import Path

import lehr
from lehr.commands.init import STAMP, STAMP_FORMAT, require_git, template_files, write_stamp
from lehr.disk import read_json
from lehr.errors import LehrError
from lehr.pipeline.store.code_hash import PACKAGE, in_checkout

_FIRST_STAMP = PACKAGE / "migrations" / "first_stamp.json"  # For a project that has no stamp.
_CONFLICT_SUFFIX = ".merge"


def update_project(folder: Path) -> list[str]:
    """Update the files, and return a line on each that changed. A conflict is an error, after all else is done."""
    require_git()
    if not (folder / "params.yaml").is_file():
        raise LehrError(f"{folder} has no params.yaml, so it is no lehr project. `lehr init {folder}` makes one.")
    if in_checkout(folder):
        return ["This is lehr's own checkout, whose workflow files are the originals."]
    old_files, new_files = _originals(folder), template_files()
    _refuse_open_conflicts(folder, list(new_files))

    report = []
    for name, new in new_files.items():
        if old_files.get(name) != new:
            report.append(f"{name}: {_update_file(folder / name, old_files.get(name), new)}")
    for name in old_files:
        if name not in new_files and (folder / name).exists():
            report.append(f"{name}: is no longer part of lehr, and was left as it is")
    write_stamp(folder)  # Last, so that an update that is interrupted can be run again.

    _refuse_open_conflicts(folder, list(new_files), report)
    if not report:
        return ["The workflow files are up to date."]
    return [
        *report,
        f"This trains nothing again. See the changes with `git diff`, and commit them with {STAMP}.",
    ]


def _originals(folder: Path) -> dict[str, str]:
    """The files as lehr last gave them to this project."""
    stamp_file = folder / STAMP if (folder / STAMP).exists() else _FIRST_STAMP
    stamp = read_json(stamp_file, STAMP_FORMAT)
    if _version_numbers(stamp["lehr"]) > _version_numbers(lehr.__version__):
        raise LehrError(f"{stamp_file} is from lehr {stamp['lehr']}, and this is {lehr.__version__}. Upgrade lehr.")
    return {name: "".join(lines) for name, lines in stamp["files"].items()}


def _version_numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def _update_file(file: Path, old: str | None, new: str) -> str:
    """Update one file that lehr has changed or added, and say how that went."""
    if not file.exists():
        if old is not None:
            return "was deleted in this project, and stays deleted"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(new.encode())
        return "added"

    # Bytes, since an editor may have saved a comment in any encoding. Windows' line ends alone are no edit.
    saved = file.read_bytes()
    line_end = b"\r\n" if b"\r\n" in saved else b"\n"
    yours, original = saved.replace(b"\r\n", b"\n"), (old or "").encode()
    # The order of a .gitignore's lines matters little, so there both sides' new lines are kept.
    merged, conflicts = _merge(yours, original, new.encode(), keep_both=file.name == ".gitignore")
    target = _conflict_file(file) if conflicts else file
    partial = file.with_name(f".{file.name}.tmp")
    partial.write_bytes(merged.replace(b"\n", line_end))
    partial.replace(target)
    if conflicts:
        return "not updated, since you and lehr have changed the same lines"
    return "updated" if yours == original else "updated, with your edits kept"


def _merge(yours: bytes, original: bytes, new: bytes, keep_both: bool) -> tuple[bytes, int]:
    """The merged text, and the number of conflicts that are marked in it."""
    versions = {"yours": yours, "lehr-before": original, "lehr-now": new}
    with tempfile.TemporaryDirectory() as scratch:
        for label, content in versions.items():
            Path(scratch, label).write_bytes(content)
        command = ["git", "merge-file", "--stdout", "--union" if keep_both else "--diff3", *versions]
        result = subprocess.run(command, cwd=scratch, capture_output=True, check=False)
    if not 0 <= result.returncode <= 127:  # Up to there, the exit status counts the conflicts.
        raise LehrError(f"`git merge-file` failed: {result.stderr.decode(errors='replace').strip()}")
    return result.stdout, result.returncode


def _conflict_file(file: Path) -> Path:
    return file.with_name(file.name + _CONFLICT_SUFFIX)


def _refuse_open_conflicts(folder: Path, names: list[str], report: list[str] | None = None) -> None:
    problems = [
        f"{name}{_CONFLICT_SUFFIX} shows your lines and lehr's between <<<<<<< and >>>>>>>. "
        f"Keep what you want of them, and move it over {name}, which is still as you left it."
        for name in names
        if _conflict_file(folder / name).exists()
    ]
    if problems:
        raise LehrError("\n".join(["the update needs your choice.", *(report or []), *problems]))
