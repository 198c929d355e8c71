"""Resolving the settings that name plug-ins, before any stage is planned."""

from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from lehr.errors import LehrError
from lehr.params.load import explain
from lehr.params.model import Shape
from lehr.params.plugin_use import PluginRecord, PluginUse, RewardUse
from lehr.params.root import Params
from lehr.pipeline.plan.draft import problem
from lehr.pipeline.project import Project
from lehr.registry.lookup import Plugin, blaming, find, named_files, naming

# The kind of plug-in that each setting takes.
_KINDS = {
    "mixer": "mixer",
    "mlp": "feed-forward",
    "rule": "optimiser rule",
    "objective": "objective",
    "reward": "reward",
    "filters": "text filter",
}
Value = TypeVar("Value")


def with_plugin_records(params: Params, project: Project) -> Params:
    """params.yaml with each plug-in's settings checked and completed, and its `PluginRecord` beside them."""
    with naming(project.root / file for file in params.plugins):
        for file in named_files():
            if not file.is_file():
                raise problem("plugins", f"{file} does not exist. Under `dvc exp run --temp`, git must track it.")
        resolver = _Resolver()
        # `defaults` is not a run, and each run has its part of it already.
        sections = {name: resolver.visit(value, name, params) for name, value in params if name != "defaults"}
    return _changed(params, sections)


class _Resolver:
    """Walks the settings, and replaces each `PluginUse`."""

    def __init__(self) -> None:
        self.layers: dict[str, PluginRecord] = {}  # A sweep's many runs have few different layers.

    def visit(self, value: Any, key: str, block: BaseModel) -> Any:
        """The value at `key`, resolved. `block` is the settings block that holds it."""
        if isinstance(value, RewardUse) and value.is_built_in:
            return value
        if isinstance(value, PluginUse):
            return self._resolve(value, key, block)
        if isinstance(value, BaseModel):
            return _changed(value, {name: self.visit(inner, f"{key}.{name}", value) for name, inner in value})
        if isinstance(value, dict):
            return {name: self.visit(inner, f"{key}.{name}", block) for name, inner in value.items()}
        if isinstance(value, list):
            return [self.visit(inner, key, block) for inner in value]
        return value

    def _resolve(self, use: PluginUse, key: str, block: BaseModel) -> PluginUse:
        try:
            plugin = find(_KINDS[key.rpartition(".")[2]], use.model_copy(update={"plugin": None}))
            schema = plugin.schema
            with blaming(plugin.file, f"the settings of {plugin.name} must be values that YAML can hold"):
                try:  # With all defaults filled in, writing one out changes no fingerprint.
                    settings = schema.model_validate(use.settings).full()
                except ValidationError as error:
                    setting, message = explain(dict(error.errors()[0]))
                    key = f"{key}.{setting}"
                    raise LehrError(message) from None
            record = PluginRecord(code=plugin.code)
            if isinstance(block, Shape):
                record = self._layer(plugin, PluginUse(name=use.name, **settings), block)
        except LehrError as error:
            raise problem(key, str(error)) from None
        return type(use)(**use.model_dump(exclude=set(use.settings)) | {"plugin": record}, **settings)

    def _layer(self, plugin: Plugin, use: PluginUse, shape: Shape) -> PluginRecord:
        from lehr.model.plugin_layers import examine  # It needs torch, which the plug-in has imported by now.

        key = repr((plugin.kind, use, shape))
        if key not in self.layers:
            self.layers[key] = examine(plugin, use, shape)
        return self.layers[key]


def _changed(block: Value, values: dict[str, Any]) -> Value:
    """A block with new values. Equal ones are left out, since pydantic would count them as written by the user."""
    changes = {name: value for name, value in values.items() if value != getattr(block, name)}
    return block.model_copy(update=changes) if changes else block  # type: ignore[attr-defined]
