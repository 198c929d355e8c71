"""The shape of a model, as params.yaml gives it, and the profile that says how large any model is."""

import math
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from lehr.params.base import Count, KeyProblem, Positive, Settings
from lehr.params.plugin_use import Use

MIXERS = {
    "A": "attention",
    "W": "sliding-window attention",
    "S": "spectral",
    "L": "gated linear attention",
    "N": "no mixer",
    "X": "the plug-in that `mixer` names",
}
USUAL_LENGTH = 2048
"""The most tokens that estimates expect in a sequence of unknown length. Few fill a context of 128,000."""

# What other tools can load. These are allow-lists, so a new layer is refused until it is known to export.
_EXPORTED_MIXERS = "AW"
# Qwen3 and Llama can express these at any value, or the value matters only together with a setting that is refused.
_EXPORTED_SETTINGS = {
    *("layers", "width", "heads", "kv_heads", "feed_forward", "context", "rope_base", "qk_norm", "tied_embeddings"),
    *("pattern", "window", "modes", "chunk", "active_experts", "expert_width", "expert_passes", "codes", "group"),
    "weights",  # Ternary weights are exported as the floats that they equal.
}


class Shape(Settings):
    """The `model` block."""

    layers: PositiveInt = 4
    """The number of blocks."""
    width: PositiveInt = 128
    """Size of the residual stream."""
    heads: PositiveInt | None = None
    """Query heads. The default is one for each 64 of the width."""
    kv_heads: PositiveInt | None = None
    """Key and value heads, for grouped-query attention. The default is `heads`."""
    feed_forward: PositiveInt | None = None
    """Hidden size of the SwiGLU. The default is three times the width."""
    context: Count = 256
    """Tokens per training sequence."""
    rope_base: Positive = 10_000.0
    """Base of the rotary position frequencies."""
    qk_norm: bool = True
    """Normalise each head's queries and keys, as Qwen3 does. Without it, the model is a Llama."""
    tied_embeddings: bool = False
    """Use the embedding table as the output head."""
    pattern: str = "A"
    """Each layer's mixer, repeated: `A` attention, `W` sliding window, `S` spectral, `L` gated linear, `N` none,
    `X` the plug-in that `mixer` names. With a `mixer`, the default is `X`."""
    window: Count = 128
    """Tokens that a `W` layer sees, counting the current one."""
    modes: Count = 64
    """Taps of each channel's filter in an `S` layer."""
    chunk: Count = 64
    """Tokens that an `L` layer takes at once, a power of two. It changes the speed, and not the function."""
    experts: NonNegativeInt = 0
    """Routed experts in each feed-forward. 0 or 1 is a dense one."""
    active_experts: PositiveInt | None = None
    """Experts that each token goes to. The default is 2, or 1 of two experts."""
    expert_width: PositiveInt | None = None
    """Hidden size of one expert. The default shares `feed_forward` between the active experts."""
    expert_passes: int = Field(1, ge=1, le=16)
    """The most times that a token goes through a layer's experts. The router decides when it stops."""
    codebook: NonNegativeInt = 0
    """Entries of a vector-quantised bottleneck after half of the layers. 0 is no bottleneck."""
    codes: PositiveInt | None = None
    """Codebook entries that stand for one token. The default is one for each 8 of the width."""
    weights: Literal["float", "ternary"] = "float"
    """`ternary` keeps every weight as -1, 0 or 1 times its group's scale, and trains without floats."""
    group: PositiveInt = 32
    """Ternary weights that share a scale."""
    mixer: Use | None = None
    """A mixer from `plugins`, for the `X` layers of `pattern`: its name, or a block of `name` and its own settings."""
    mlp: Use | None = None
    """A feed-forward from `plugins`, in place of the SwiGLU."""

    @model_validator(mode="before")
    @classmethod
    def _plugin_in_every_layer(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("mixer") is not None:
            return {"pattern": "X"} | values
        return values

    @field_validator("pattern")
    @classmethod
    def _known_mixers(cls, pattern: str) -> str:
        if not pattern or set(pattern.upper()) - set(MIXERS):
            letters = ", ".join(f"{letter} ({name})" for letter, name in MIXERS.items())
            raise ValueError(f"{pattern!r} is not a row of the letters {letters}. Try SSSL.")
        return pattern.upper()

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        nearest_power = 2 ** round(math.log2(self.chunk))
        if self.chunk != nearest_power:
            raise KeyProblem("chunk", f"must be a power of two. Try {nearest_power}.")
        if self.routed and self.chosen_experts > self.experts:
            raise KeyProblem("active_experts", f"must be at most experts, {self.experts}.")
        if self.codebook == 1:
            raise KeyProblem("codebook", "of one entry lets nothing through. Try 256, or 0 for no bottleneck.")
        return self

    @model_validator(mode="after")
    def _plugins_fit(self) -> Self:
        if "X" in self.pattern and self.mixer is None:
            raise KeyProblem("mixer", "is required, since `pattern` has X layers. Name a mixer from `plugins`.")
        if self.mixer is not None and "X" not in self.mixers:
            raise KeyProblem("pattern", f"gives no layer an X, so {self.mixer.name} would go unused. Try X, or XA.")
        if self.mlp is not None and self.routed:
            raise KeyProblem("mlp", "cannot go with `experts`, which are lehr's own feed-forwards.")
        if (self.mixer or self.mlp) and self.weights == "ternary":
            raise KeyProblem("weights", "cannot be ternary in a model with plug-in layers, whose weights are floats.")
        return self

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.width % (2 * self.query_heads):  # Rotary positions turn a head's channels in pairs.
            fits = [heads for heads in range(1, self.width + 1) if self.width % (2 * heads) == 0]
            if not fits:
                raise KeyProblem("width", f"must be even. Try {self.width + 1}.")
            best = min(fits, key=lambda heads: abs(heads - self.query_heads))
            raise KeyProblem("heads", f"must cut the width, {self.width}, into parts of an even size. Try {best}.")
        if self.query_heads % self.key_heads:
            raise KeyProblem("kv_heads", f"must divide heads, {self.query_heads}.")
        return self

    def full(self) -> dict[str, Any]:
        """Return every setting, as config.json has them. It names a plug-in only where there is one."""
        unnamed = [key for key in ("mixer", "mlp") if getattr(self, key) is None]
        return {key: value for key, value in super().full().items() if key not in unnamed}

    @property
    def query_heads(self) -> int:
        """`heads`, or its default."""
        return self.heads or max(1, self.width // 64)

    @property
    def key_heads(self) -> int:
        """`kv_heads`, or its default."""
        return self.kv_heads or self.query_heads

    @property
    def head_size(self) -> int:
        """The number of channels in a head."""
        return self.width // self.query_heads

    @property
    def hidden(self) -> int:
        """`feed_forward`, or its default."""
        return self.feed_forward or 3 * self.width

    @property
    def routed(self) -> bool:
        """Whether the feed-forwards are mixtures of experts."""
        return self.experts > 1

    @property
    def chosen_experts(self) -> int:
        """`active_experts`, or its default."""
        return self.active_experts or min(2, self.experts - 1)

    @property
    def expert_hidden(self) -> int:
        """`expert_width`, or its default."""
        return self.expert_width or max(1, self.hidden // self.chosen_experts)

    @property
    def mixers(self) -> str:
        """The letter of each layer."""
        return "".join(self.pattern[layer % len(self.pattern)] for layer in range(self.layers))

    def export_obstacle(self, format: str) -> str | None:
        """Say why `hf`, `gguf` or `adapter` cannot express this shape. Return None if it can."""
        target = "GGUF" if format == "gguf" else "transformers"
        unexported = set(self.mixers) - set(_EXPORTED_MIXERS)
        foreign = [f"{letter} ({name})" for letter, name in MIXERS.items() if letter in unexported]
        if foreign:
            return f"model.pattern has {' and '.join(foreign)} layers, which no architecture of {target} matches"
        if "W" in self.mixers and format == "gguf":
            return "model.pattern has W layers, and GGUF's qwen3 and llama have no sliding window"
        if "W" in self.mixers and not self.qk_norm:
            return "model.pattern has W layers, and without model.qk_norm this is a Llama, which has no sliding window"
        if self.routed:
            return f"model.experts is {self.experts}, and no architecture of {target} routes as lehr does"
        if self.codebook:
            return f"model.codebook adds a bottleneck, which no architecture of {target} has"
        for key in self.chosen():
            if key not in (*_EXPORTED_SETTINGS, "experts"):
                return f"model.{key} is set, and no architecture of {target} has such a layer"
        return None


class Matrices(NamedTuple):
    """The matrices of one shape in a model's blocks."""

    rows: int
    columns: int
    stored: int
    used: int
    """How many of them a token goes through, which is fewer where they are experts."""


class Profile(Settings):
    """A model's sizes, which `lehr.model.measure` reads off the model itself. It is not written by users."""

    parameters: int
    non_embedding_parameters: int
    """Those outside the embedding tables, the head and the adapters for media."""
    active_parameters: int
    """All but those of the experts that a token's pass leaves out."""
    layers: int
    width: int
    vocab_size: int
    flops: int
    """The training FLOPs per token that neither the head nor attention takes, with every pass through the experts."""
    attention: tuple[tuple[int, int | None], ...] = ()
    """For each kind of attention, the FLOPs for one position that a token attends to, and the most such positions."""
    expert_passes: int = 1
    expert_pass_flops: int = 0
    """The part of `flops` for one of those passes."""
    matrices: tuple[Matrices, ...] = ()
    fp32_activations: int = 0
    """The values that a token saves for the backward pass in fp32, beside `activations`."""
    ternary_group: int | None = None
    """The weights that share a scale, if they are ternary."""
    transformers: bool = False
    overflows_fp16: bool = False
    media: bool = False
    """Whether it has adapters for images, audio or video."""

    @property
    def activations(self) -> int:
        """The values that a token saves for the backward pass: the inputs and outputs of the blocks' matrices."""
        return sum(each.used * (each.rows + each.columns) for each in self.matrices)

    @property
    def takes_four_bits(self) -> bool:
        """Whether `quantize: nf4` is open to it. bitsandbytes has no layer for transformers' stacks of experts."""
        return self.transformers and self.active_parameters == self.parameters

    def attention_flops(self, length: int) -> int:
        """Count the training FLOPs per token of attention, in sequences of this length."""
        return sum(flops * min(length, reach or length) for flops, reach in self.attention)

    def flops_per_token(self, length: int) -> int:
        """Count the training FLOPs per token, in sequences of this length."""
        return self.flops + 6 * self.vocab_size * self.width + self.attention_flops(length)
