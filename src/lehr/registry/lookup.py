"""Which files of plug-ins this process may run, running them, and finding a plug-in in them.

A model's config names its plug-ins, and never a file to run. Only `naming` does that, with files that come from the
user: `plugins` in params.yaml, `--plugin`, or an argument of `lehr.load`.
"""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import create_model

from lehr.console import warn
from lehr.disk import digest
from lehr.errors import LehrError, is_out_of_memory, nearest
from lehr.params.base import Settings
from lehr.params.plugin_use import PluginUse, RewardUse
from lehr.plugin import KIND_ATTRIBUTE
from lehr.registry.source_hash import helper_sources, plugin_hash

# The arguments that lehr passes to each kind of plug-in. Those that follow are its settings.
_PASSED = {
    "mixer": ["shape"],
    "feed-forward": ["shape"],
    "optimiser rule": [],
    "objective": ["model", "batch"],
    "reward": ["reply", "record"],
    "text filter": ["text"],
}
_NAMED: ContextVar[tuple[tuple[Path, ...], bool]] = ContextVar("the arguments of `naming`", default=((), False))
_LOADED: dict[str, list["Plugin"]] = {}


class MissingPlugin(LehrError):
    """None of the named files has a plug-in."""


@dataclass(frozen=True)
class Plugin:
    """A class or a function that a decorator of `lehr.plugin` has marked."""

    kind: str
    name: str
    file: Path
    code: str
    """The hash of its code."""
    definition: Callable[..., Any]

    def __str__(self) -> str:
        return f"the {self.kind} {self.name} in {self.file.name}"

    @cached_property
    def schema(self) -> type[Settings]:
        """Its settings, as a block of params.yaml."""
        passed = _PASSED[self.kind]
        has_arguments = not inspect.isclass(self.definition) or self.definition.__init__ is not object.__init__
        with blaming(self.file, f"the arguments of {self} cannot be read"):
            arguments = inspect.signature(self.definition, eval_str=True).parameters if has_arguments else {}
        named = [each for each in arguments.values() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        if len(named) < len(passed):
            raise LehrError(f"{self} must take ({', '.join(passed)}), and then any settings of its own.")
        fields: dict[str, Any] = {}
        for argument in named[len(passed) :]:
            if argument.name in (RewardUse if self.kind == "reward" else PluginUse).model_fields:
                raise LehrError(f"{self} has a setting `{argument.name}`, a key that lehr needs itself. Rename it.")
            fields[argument.name] = _field(argument)
        return create_model(self.name, __base__=Settings, **fields)

    def with_settings(self, use: PluginUse) -> Callable[..., Any]:
        """Its class or function, which now needs only the arguments that lehr passes."""
        return partial(self.definition, **dict(self.schema.model_validate(use.settings)))


def _field(argument: inspect.Parameter) -> tuple[Any, Any]:
    """A setting's type and default, for pydantic. Without an annotation, the default gives the type."""
    default = ... if argument.default is argument.empty else argument.default
    if argument.annotation is not argument.empty:
        return argument.annotation, default
    if default is ... or default is None:
        return Any, default
    return type(default), default


@contextmanager
def naming(files: Iterable[Path | str], allow_edits: bool = False) -> Iterator[None]:
    """Within this block, `find` may run these files. It does so only when a plug-in is asked for.

    With `allow_edits`, a plug-in whose code is not the recorded one is a warning, and not an error.
    """
    paths = tuple(dict.fromkeys(Path(file).expanduser().resolve() for file in files))
    token = _NAMED.set((paths, allow_edits))
    try:
        yield
    finally:
        _NAMED.reset(token)


def named_files() -> tuple[Path, ...]:
    """The files of the `naming` block that the caller is in."""
    return _NAMED.get()[0]


def find(kind: str, use: PluginUse) -> Plugin:
    """The plug-in that a setting names."""
    files, allow_edits = _NAMED.get()
    plugins = [plugin for file in files for plugin in load_file(file)]
    matches = [plugin for plugin in plugins if (plugin.kind, plugin.name) == (kind, use.name)]
    if not matches:
        raise MissingPlugin(f"there is no {kind} '{use.name}'. {_hint(kind, use.name, plugins)}")
    if len(matches) > 1:
        raise LehrError(f"{matches[0].file} and {matches[1].file} both define the {kind} {use.name}. Rename one.")
    plugin = matches[0]
    if use.plugin is not None and use.plugin.code != plugin.code:
        change = f"{plugin} has changed since this model or stage was made with it."
        if not allow_edits:
            raise LehrError(f"{change} Run the pipeline again, or for a `pretrained` model, bring the old code back.")
        warn(f"{change} Its output may differ.")
    return plugin


def _hint(kind: str, name: str, plugins: list[Plugin]) -> str:
    if not plugins:
        return "List the file that defines it under `plugins`."
    for plugin in plugins:
        if plugin.name == name:
            return f"There is {plugin}."
    return nearest(name, [plugin.name for plugin in plugins if plugin.kind == kind])


def load_file(file: Path) -> list[Plugin]:
    """Run a file, and return the plug-ins that it defines. A process runs each version of a file only once."""
    if not file.is_file():
        raise LehrError(f"{file} does not exist. Under `dvc exp run --temp` or `--queue`, git must track it.")
    with blaming(file, "it cannot be loaded"):
        # The text is read once, for both the hash and the module. Importing it could take an older .pyc file.
        source = decode_source(file.read_bytes())
        program = compile(source, file, "exec")
        helpers = helper_sources(source, file.parent)
        module_name = f"lehr_plugins_{digest([str(file), source, list(helpers.values())])}"
        if module_name in _LOADED:
            return _LOADED[module_name]
        module = sys.modules[module_name] = ModuleType(module_name)
        module.__file__ = str(file)
        if str(file.parent) not in sys.path:
            sys.path.append(str(file.parent))  # For its helpers. At the end, it can hide no installed package.
        exec(program, vars(module))
    marked = {name: value for name, value in vars(module).items() if _is_plugin_of(module, value)}
    if not marked:
        raise LehrError(f"{file.name} defines no plug-in. Mark one with a decorator such as @plugin.mixer.")
    _LOADED[module_name] = [
        Plugin(getattr(value, KIND_ATTRIBUTE), name, file, plugin_hash(source, name, marked, helpers), value)
        for name, value in marked.items()
    ]
    return _LOADED[module_name]


def _is_plugin_of(module: ModuleType, value: object) -> bool:
    # `vars` leaves out a mark that a class only inherits.
    is_marked = (inspect.isclass(value) or inspect.isfunction(value)) and KIND_ATTRIBUTE in vars(value)
    return is_marked and value.__module__ == module.__name__


@contextmanager
def blaming(file: Path, what: str) -> Iterator[None]:
    """Turn an error in a user's code into a message with the line of `file` that led to it."""
    try:
        yield
    except Exception as error:
        if isinstance(error, LehrError) or is_out_of_memory(error):
            raise
        if isinstance(error, SyntaxError) and error.lineno:
            place, cause = f"{Path(error.filename or file).name}, line {error.lineno}", error.msg
        else:
            lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
            place, cause = f"{file.name}, line {lines[-1]}" if lines else file.name, str(error)
        raise LehrError(f"{place}: {what}: {type(error).__name__}: {cause}") from None
