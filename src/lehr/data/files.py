"""From a `path` setting to the files that it names."""

import glob
import importlib.util
from pathlib import Path

from lehr.errors import LehrError


def list_files(path: str, root: Path) -> dict[str, Path]:
    """The files that a path names, by their names below it, in order. Relative paths start at `root`."""
    if path.startswith("package://"):
        package, _, path = path.removeprefix("package://").partition("/")
        spec = importlib.util.find_spec(package)  # This finds a top-level package without running it.
        if spec is None or not spec.submodule_search_locations:
            raise LehrError(f"the package '{package}' is not installed.")
        root = Path(spec.submodule_search_locations[0])
    target = root / Path(path).expanduser()
    if target.is_file():
        return {target.name: target}
    base, pattern = (target, "**") if target.is_dir() else (root, path)
    names = sorted(glob.glob(pattern, root_dir=base, recursive=True))
    return {name: base / name for name in names if (base / name).is_file()}
