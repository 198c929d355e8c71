"""Settings of downloaded models, fine-tunes and exports."""

from typing import Literal

from pydantic import Field, PositiveInt

from lehr.params.base import Fraction, Name, Positive, Seed, Settings
from lehr.params.runtime import Runtime


class Pretrained(Settings):
    """An entry of `pretrained`."""

    origin: str = Field(alias="from")
    """A Hub name, with or without `@REVISION`, or a folder."""
    revision: str | None = None
    """A branch, tag or commit on the Hub. sources.lock keeps the commit that it stood for when first planned."""
    runtime: Runtime = Runtime()
    """Overrides of the top-level `runtime`."""


class Sft(Settings):
    """An entry of `sft`."""

    origin: Name = Field(alias="from")
    """The model to fine-tune."""
    pairs: str
    """The file of examples."""
    prompt: str = "{prompt}"
    """A template over the file's fields."""
    completion: str = "{completion}"
    """A template over the file's fields. Only this part carries loss."""
    validation: Fraction = 0.1
    """The share of examples that is held out."""
    method: Literal["lora", "full"] = "lora"
    """Train adapters, or every weight."""
    rank: PositiveInt = 16
    """LoRA's rank."""
    lr: Positive = 1e-3
    """AdamW's peak rate."""
    epochs: Positive = 1
    """Passes over the examples."""
    batch_examples: PositiveInt = 16
    """Examples a step."""
    seed: Seed = 0
    """Seed of the adapters and of the order of examples."""
    runtime: Runtime = Runtime()
    """Overrides of the top-level `runtime`."""


class Export(Settings):
    """An entry of `exports`."""

    origin: Name = Field(alias="from")
    """The model to export."""
