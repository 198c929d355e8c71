"""Causal attention with rotary positions, QK-norm and grouped-query heads."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lehr.model.matmul import Linear
from lehr.model.norm import RMSNorm
from lehr.params.model import Shape

State = dict[str, Tensor]
"""What one layer remembers between the steps of generation."""


@dataclass(frozen=True)
class Places:
    """Where the tokens of a pass stand, worked out once for all layers."""

    cos: Tensor
    sin: Tensor
    mask: Tensor | None
    """Which token may see which, for packed rows. None is plain causal order."""

    @classmethod
    def of(cls, shape: Shape, positions: Tensor, packed: bool) -> "Places":
        """From each token's position, [rows or 1, length]."""
        pairs = torch.arange(0, shape.head_size, 2, device=positions.device, dtype=torch.float32)
        angles = positions[:, :, None, None].float() * (1.0 / shape.rope_base ** (pairs / shape.head_size))
        mask = None
        if packed:
            example = (positions == 0).cumsum(1)
            mask = (example[:, None, :, None] == example[:, None, None, :]).tril()
        cos, sin = angles.cos(), angles.sin()
        return cls(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1), mask)

    def rotate(self, heads: Tensor) -> Tensor:
        """Apply RoPE to [rows, length, heads, size], pairing each channel with the one half a head away."""
        first, second = heads.chunk(2, -1)
        return torch.addcmul(heads * self.cos, torch.cat([second, first], -1), self.sin).to(heads.dtype)


class Attention(nn.Module):
    """Queries, keys and values come from one matrix, stacked in that order."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.heads = [shape.query_heads, shape.key_heads, shape.key_heads]
        self.qkv = Linear(shape.width, sum(self.heads) * shape.head_size)
        self.out = Linear(shape.width, shape.width, zero=True)
        self.q_norm = RMSNorm(shape.head_size) if shape.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(shape.head_size) if shape.qk_norm else nn.Identity()

    def forward(self, inputs: Tensor, places: Places, state: State | None = None) -> Tensor:
        """Mix [rows, length, width] along the length."""
        query, key, value = self.qkv(inputs).unflatten(-1, (sum(self.heads), -1)).split(self.heads, 2)
        query, key = places.rotate(self.q_norm(query)), places.rotate(self.k_norm(key))
        query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        mask = places.mask
        if state is not None:
            if state:
                key, value = torch.cat([state["key"], key], 2), torch.cat([state["value"], value], 2)
                new, total = query.shape[2], key.shape[2]
                mask = torch.ones(new, total, dtype=torch.bool, device=key.device).tril(total - new)
            state.update(key=key, value=value)
        mixed = F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, enable_gqa=self.heads[0] != self.heads[1]
        )
        return self.out(mixed.transpose(1, 2).flatten(2))
