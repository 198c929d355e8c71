"""The shape of a model, and its size, worked out without building it."""

from typing import Self

from pydantic import PositiveInt, model_validator

from lehr.params.base import Count, KeyProblem, Positive, Settings


class Shape(Settings):
    """The `model` block."""

    layers: PositiveInt = 4
    """Blocks."""
    width: PositiveInt = 128
    """Size of the residual stream."""
    heads: PositiveInt | None = None
    """Query heads. The default is one for each 64 of the width."""
    kv_heads: PositiveInt | None = None
    """Key and value heads, for grouped-query attention. The default is `heads`."""
    feed_forward: PositiveInt | None = None
    """Hidden size of the SwiGLU. The default is three times the width."""
    context: Count = 256
    """Tokens a training sequence."""
    rope_base: Positive = 10_000.0
    """Base of the rotary position frequencies."""
    qk_norm: bool = True
    """Normalise each head's queries and keys, as Qwen3 does. Without it, the model is a Llama."""
    tied_embeddings: bool = False
    """Use the embedding table as the output head."""

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.width % (2 * self.query_heads):
            fits = [heads for heads in range(1, self.width + 1) if self.width % (2 * heads) == 0]
            if not fits:
                raise KeyProblem("width", f"must be even. Try {self.width + 1}.")
            best = min(fits, key=lambda heads: abs(heads - self.query_heads))
            raise KeyProblem("heads", f"must cut the width, {self.width}, into parts of an even size. Try {best}.")
        if self.query_heads % self.key_heads:
            raise KeyProblem("kv_heads", f"must divide heads, {self.query_heads}.")
        return self

    @property
    def query_heads(self) -> int:
        """`heads` as a number."""
        return self.heads or max(1, self.width // 64)

    @property
    def key_heads(self) -> int:
        """`kv_heads` as a number."""
        return self.kv_heads or self.query_heads

    @property
    def head_size(self) -> int:
        """Channels a head."""
        return self.width // self.query_heads

    @property
    def hidden(self) -> int:
        """`feed_forward` as a number."""
        return self.feed_forward or 3 * self.width

    def non_embedding_parameters(self) -> int:
        """Parameters outside the embedding table and the output head."""
        norms = 2 * self.width + (2 * self.head_size if self.qk_norm else 0)
        return self.layers * (self._block_matrices() + norms) + self.width

    def parameters(self, vocab_size: int) -> int:
        """All parameters."""
        return self.non_embedding_parameters() + vocab_size * self.width * (1 if self.tied_embeddings else 2)

    def flops_per_token(self, vocab_size: int) -> int:
        """Training FLOPs a token: 6 for each weight that multiplies, and attention as in PaLM's appendix B."""
        weights = self.layers * self._block_matrices() + vocab_size * self.width
        return 6 * weights + 12 * self.layers * self.width * self.context

    def _block_matrices(self) -> int:
        return self.width * (2 * self.width + 2 * self.key_heads * self.head_size + 3 * self.hidden)
