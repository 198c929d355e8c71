"""A setting that names a plug-in: `ShortConv`, or with settings of its own, `{name: ShortConv, kernel: 3}`."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema, model_validator


class PluginRecord(BaseModel):
    """What the plan found out about a plug-in. With it, no later step has to run the plug-in to know its size."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    code: str
    """The hash of its code."""
    parameters: int = 0
    """Those of one layer, for a mixer or a feed-forward."""
    flops_per_token: int = 0


class PluginUse(BaseModel):
    """A plug-in's name and settings. Only the plug-in knows which settings it has, so the plan checks those."""

    model_config = ConfigDict(extra="allow", frozen=True, defer_build=True)

    name: str
    plugin: PluginRecord | None = None
    """The plan fills this in, and so it reaches fingerprints, checkpoints' names and the model's config.json."""

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @property
    def settings(self) -> dict[str, Any]:
        """The plug-in's own settings."""
        return dict(self.model_extra or {})


_BLOCK_SCHEMA = {"type": "object", "required": ["name"], "properties": {"name": {"type": "string"}}}
Use = Annotated[PluginUse, WithJsonSchema({"anyOf": [{"type": "string"}, _BLOCK_SCHEMA]})]


class RewardUse(PluginUse):
    """One of the rewards that are added up. `answer` is lehr's own, and any other is a plug-in."""

    weight: float = Field(1.0, allow_inf_nan=False)

    @property
    def is_built_in(self) -> bool:
        """Whether it is 1 for a reply that matches the answer, and else 0."""
        return self.name == "answer"


def _listed(value: Any) -> Any:
    if isinstance(value, dict) and "name" not in value:
        return [{"name": name, "weight": weight} for name, weight in value.items()]
    return value if isinstance(value, list) else [value]


_REWARDS_SCHEMA = {"type": ["string", "object", "array"]}
Rewards = Annotated[list[RewardUse], Field(min_length=1), BeforeValidator(_listed), WithJsonSchema(_REWARDS_SCHEMA)]
