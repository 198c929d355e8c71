"""What a plan must know of lm-evaluation-harness: its version, its tasks' names, and the files of a user's tasks."""

import os
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from lehr.errors import LehrError, missing_extra

Config = dict[str, Any]


def harness_version() -> str:
    """Return the version that is installed. Its prompts change between versions, and so do the scores."""
    try:
        return metadata.version("lm_eval")
    except metadata.PackageNotFoundError:
        raise missing_extra("lm-eval", "`task: lm_eval`") from None


def built_in_names() -> list[str]:
    """List the harness's own tasks, groups and tags. This takes seconds, as it has thousands of files."""
    from lm_eval.tasks import TaskManager

    return TaskManager().all_tasks


class OwnTasks:
    """The task files in a user's folder. Reading them runs none of the code that they may name."""

    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise LehrError(f"{folder} is not a folder. Name the one that holds the tasks' .yaml files.")
        self.by_name: dict[str, list[Config]] = {}
        """The files of each task, group and tag."""
        for file in sorted(folder.rglob("*.yaml")):
            config = _with_includes(file)
            for name in _texts([config.get("group") or config.get("task"), config.get("tag")]):
                self.by_name.setdefault(name, []).append(config)

    def reached_from(self, names: Iterable[str]) -> set[str]:
        """Return some names together with those of their groups' members, at any depth."""
        reached: set[str] = set()
        waiting = list(names)
        while waiting:
            name = waiting.pop()
            if name not in reached:
                reached.add(name)
                groups = [config for config in self.by_name.get(name, []) if "group" in config]
                waiting += _texts([group.get("task") for group in groups])
        return reached

    def data_files(self, names: Iterable[str], root: Path) -> dict[str, list[str]]:
        """Return, by task, the files or the folder that its questions are in. Paths start at `root`."""
        configs = [config for name in sorted(self.reached_from(names)) for config in self.by_name.get(name, [])]
        return {str(config.get("task")): paths for config in configs if (paths := _data_paths(config, root))}


def _data_paths(config: Config, root: Path) -> list[str]:
    """`dataset_path` is a folder, a format such as `json`, or a data set on the Hub, which has no paths."""
    dataset, arguments = str(config.get("dataset_path") or ""), config.get("dataset_kwargs")
    if dataset and (root / dataset).is_dir():  # Any other paths lie inside it.
        return [dataset]
    if "/" in dataset or not isinstance(arguments, dict):
        return []
    folder, files = arguments.get("data_dir") or "", sorted(set(_texts(arguments.get("data_files"))))
    if not files:
        return [folder] if folder else []
    return [file if "://" in file else os.path.join(folder, file) for file in files]


def _with_includes(file: Path, inside: tuple[Path, ...] = ()) -> Config:
    """Read a task file on top of those that it names under `include`."""
    yaml = YAML(typ="base")  # This loader passes over tags, such as `!function`.
    yaml.allow_duplicate_keys = True  # As the harness does.
    try:
        config = yaml.load(file)
    except (YAMLError, OSError) as error:
        raise LehrError(f"{file} cannot be read as YAML: {' '.join(str(error).split())}") from None
    if not isinstance(config, dict) or file.resolve() in inside:
        return {}
    included: Config = {}
    for name in _texts(config.get("include")):
        included |= _with_includes(file.parent / name, (*inside, file.resolve()))
    return included | config


def _texts(value: Any) -> Iterator[str]:
    """Yield the strings in nested lists and mappings."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _texts(inner)
