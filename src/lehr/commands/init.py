"""`lehr init`, which makes a project in which both engines run at once, and `lehr init --update`.

A project's Snakefile includes lehr's packaged rules, and its dvc.yaml is written from the table of kinds. The few files
that are copied are the owner's to edit, and an update changes only the lines that are still as a release wrote them.
"""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from lehr.disk import remove, write_json
from lehr.errors import LehrError, nearest
from lehr.migrations.workflow_files import COPIED_RULES, RELEASED, STAMP, has_copied_rules, signature, with_todays_lines
from lehr.pipeline.dvc_file import DEFAULTS_FILE, DVC_FILE, are_edited, lehrs_stages, stages_from_table, write_dvc_file
from lehr.pipeline.project import TEMPLATE, check_folder_name, in_checkout
from lehr.pipeline.store import sources_lock
from lehr.pipeline.store.publishing import back_up

_SCHEMA = "workflow/params.schema.json"
_RULES = "workflow/rules/lehr.smk"
_FORCE_ADVICE = "To take lehr's in place of yours, which is then saved under kept/, add --force."


def presets() -> dict[str, Path]:
    """Each preset's params file."""
    files = sorted(TEMPLATE.glob("workflow/presets/*.yaml"))
    return {"default": TEMPLATE / "params.yaml"} | {file.stem: file for file in files}


def original(name: str) -> Path:
    """Return the file that a project's copy is made from. The checkout's own .gitignore has more lines."""
    return TEMPLATE / ("workflow/gitignore" if name == ".gitignore" else name)


def init_project(folder: Path, preset: str = "default", copy_rules: bool = False) -> None:
    """Make a project. The folder may exist and hold data, but none of the files that this writes."""
    if preset not in presets():
        raise LehrError(f"There is no preset '{preset}'. {nearest(preset, presets())}")
    if shutil.which("git") is None:
        raise LehrError("`lehr init` needs git, which DVC's experiments are built on. Install it first.")
    check_folder_name(folder.absolute())
    if folder.is_file():
        raise LehrError(f"{folder} is a file. Name a folder.")
    copied = [*RELEASED, _SCHEMA]
    written = [*copied, DVC_FILE, DEFAULTS_FILE, "params.yaml", "sources.lock", *([_RULES] if copy_rules else [])]
    for name in written:
        if name != ".gitignore" and (folder / name).exists():
            raise LehrError(
                f"{folder / name} exists, and `lehr init` overwrites nothing. Name another folder, or to bring a "
                "project's workflow files up to this release, add --update."
            )
    for name in copied:
        file = folder / name
        earlier = file.read_bytes() + b"\n" if file.exists() else b""  # A .gitignore's last line may lack its end.
        _write(file, earlier + original(name).read_bytes())
    if copy_rules:
        _copy_rules(folder)
    write_dvc_file(folder)
    shutil.copyfile(presets()[preset], folder / "params.yaml")
    if (script := presets()[preset].with_suffix(".py")).exists():  # It writes the preset's data.
        subprocess.run([sys.executable, script], cwd=folder, check=True)
    write_json(folder / "sources.lock", {"format": sources_lock.FORMAT, "paths": {}})
    set_up_engines(folder, written)


def _copy_rules(folder: Path) -> str:
    """Have the Snakefile include a copy of the packaged rules, and return a line that says so."""
    snakefile = (folder / "Snakefile").read_bytes() if (folder / "Snakefile").exists() else b""
    if b"include: PACKAGED_RULES" not in snakefile or (folder / _RULES).exists():
        return f"{_RULES}: not copied, since the project has rules of its own, or no Snakefile that includes lehr's"
    _write(folder / _RULES, original(_RULES).read_bytes())
    _write(folder / "Snakefile", snakefile.replace(b"include: PACKAGED_RULES", f'include: "{_RULES}"'.encode()))
    return f"{_RULES}: added, and yours to edit"


def _write(file: Path, content: bytes) -> None:
    """Replace a file in one step. It is never written through, since its backup is a hard link."""
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f".{file.name}.tmp")
    partial.write_bytes(content)
    partial.replace(file)


def set_up_engines(folder: Path, files: list[str]) -> None:
    """Give a folder git, DVC and the first commit that `dvc exp run` needs."""
    if not (folder / ".git").exists():
        _git(folder, "init", "--quiet", "--initial-branch=main")
    # This is all that `dvc init` writes. Running it would report the event before analytics could be switched off.
    if not (folder / ".dvc").exists():
        (folder / ".dvc").mkdir()
        shutil.copyfile(TEMPLATE / "workflow" / "dvc.config", folder / ".dvc" / "config")
        (folder / ".dvc" / ".gitignore").write_text("/config.local\n/tmp\n/cache\n")
    for key, value in (("user.name", "lehr"), ("user.email", "lehr@localhost")):
        if subprocess.run(["git", "config", key], cwd=folder, capture_output=True, check=False).returncode:
            _git(folder, "config", key, value)
            print(f"git has no {key}, so this project's is '{value}'.", file=sys.stderr)
    files = [*files, ".dvc/config", ".dvc/.gitignore"]
    _git(folder, "add", "--force", "--", *files)
    _git(folder, "commit", "--quiet", "--message", "Start a lehr project", "--", *files)


def _git(folder: Path, *arguments: str) -> None:
    result = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, text=True, check=False)
    if result.returncode:
        raise LehrError(f"`git {arguments[0]}` failed in {folder}: {result.stderr.strip() or result.stdout.strip()}")


def update_project(folder: Path, copy_rules: bool = False, force: bool = False) -> list[str]:
    """Bring the workflow files up to this release, and return a line on each that changed, or that was held back.

    A file that the owner has deleted stays deleted. With `force`, edited rules and DVC stages give way to lehr's.
    """
    if not (folder / "params.yaml").is_file():
        raise LehrError(f"{folder} has no params.yaml, so it is no lehr project. `lehr init {folder}` makes one.")
    report = list(_update_dvc_file(folder, force))
    if not in_checkout(folder):  # Its other files are the originals.
        report += [*_update_rules(folder, force), *_update_copies(folder)]
        remove(folder / STAMP)
    if copy_rules:
        report.append(_copy_rules(folder))
    if not report:
        return ["The workflow files are up to date."]
    return [*report, "This trains nothing again. See the changes with `git diff`, and commit them."]


def _update_dvc_file(folder: Path, force: bool) -> Iterator[str]:
    if not (folder / DVC_FILE).exists() or (stages := lehrs_stages(folder)) == stages_from_table():
        return
    if are_edited(stages) and not force:
        yield f"{DVC_FILE}: stays as it is, since you have changed lehr's stages. {_FORCE_ADVICE}"
        return
    back_up(folder, DVC_FILE)
    write_dvc_file(folder)
    yield f"{DVC_FILE}: updated"


def _update_rules(folder: Path, force: bool) -> Iterator[str]:
    """Put the packaged rules in place of the copies that an earlier release made. They go all together, or all stay."""
    snakefile = folder / "Snakefile"
    if not snakefile.exists() or not has_copied_rules(snakefile.read_bytes()):
        return
    today = original("Snakefile").read_bytes()
    updated = with_todays_lines("Snakefile", snakefile.read_bytes(), today)
    rules = {name: (folder / name).read_bytes().splitlines() for name in COPIED_RULES if (folder / name).exists()}
    edited = [name for name, lines in rules.items() if signature(lines) not in COPIED_RULES[name]]
    if updated is None:
        edited.append("Snakefile")
    if edited and not force:
        yield f"{', '.join(edited)}: has your edits, so the project keeps its copy of the rules. {_FORCE_ADVICE}"
        return
    for name in edited:
        back_up(folder, name)
    _write(snakefile, updated or today)
    yield "Snakefile: updated, to include lehr's packaged rules"
    for name in rules:
        remove(folder / name)
        yield f"{name}: removed"


def _update_copies(folder: Path) -> Iterator[str]:
    for name in (*RELEASED, _SCHEMA):
        saved = (folder / name).read_bytes() if (folder / name).exists() else None
        if saved is None or (name == "Snakefile" and has_copied_rules(saved)):
            continue
        today = original(name).read_bytes()
        updated = today if name == _SCHEMA else with_todays_lines(name, saved, today)
        if updated is None:
            if len(RELEASED[name]) > 1 and name != "Snakefile":  # Lest the owner miss a change of lehr's.
                yield f"{name}: has your edits, and stays as it is. This release's is {original(name)}"
        elif updated.splitlines() != saved.splitlines():
            _write(folder / name, updated)
            yield f"{name}: updated"
