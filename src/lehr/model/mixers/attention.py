"""Causal attention with rotary positions (RoPE), QK-norm, grouped-query heads and an optional sliding window."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lehr.model.cache import KeyValues, State
from lehr.model.kernels.fused import is_eager_cpu
from lehr.model.layers import LayerFactory
from lehr.model.measure import Cost
from lehr.params.model import Shape

_QUERY_BLOCK = 256  # Smaller blocks would skip more of the masked scores, but take longer in calls.
_HEAD_ALIGNMENT = 8  # A GPU's fused kernels take heads whose size is a multiple of this. Zeros change no score.
_WIDEST_FLASH_HEAD = 256
# On a CPU, two plain products beat torch's kernel up to these lengths, as it gains little from bf16 units. They keep
# their scores for the backward pass, so longer rows need the kernel.
_LONGEST_PLAIN = {torch.float32: 128, torch.bfloat16: 1024}


@dataclass(frozen=True)
class Positions:
    """RoPE's angles (Su et al. 2021) and the attention mask of one forward pass, worked out once for all layers."""

    cos: Tensor
    """[rows or 1, length, 1, head size]"""
    sin: Tensor
    """Like `cos`, with the first half of the channels negated."""
    mask: Tensor | None
    """Which token may see which, in packed rows or in a cache of unequal rows. None is plain causal order."""

    @classmethod
    def of(cls, shape: Shape, positions: Tensor, mask: Tensor | None = None) -> "Positions":
        """Build it from each token's position, [rows or 1, length]."""
        even_channels = torch.arange(0, shape.head_size, 2, device=positions.device, dtype=torch.float32)
        frequencies = 1.0 / shape.rope_base ** (even_channels / shape.head_size)
        angles = positions[:, :, None, None].float() * frequencies
        cos = angles.cos()
        sin = angles.sin()
        return cls(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1), mask)

    def rotate(self, heads: Tensor) -> Tensor:
        """Apply RoPE to [rows, length, heads, size], pairing each channel with the one half a head away."""
        cos, sin = self.cos, self.sin
        if is_eager_cpu(heads):  # It vectorises only long runs of one type, which a single head is too short for.
            cos, sin = (each.to(heads.dtype).repeat(1, 1, heads.shape[2], 1) for each in (cos, sin))
        first, second = heads.chunk(2, -1)
        return torch.addcmul(heads * cos, torch.cat([second, first], -1), sin).to(heads.dtype)


def packing_mask(positions: Tensor) -> Tensor:
    """Return which token may see which, [rows, 1, length, length]. A token hides the earlier ones from its position on.

    So a position of 0 starts a new example, and any other step back starts a branch that shares what lies before it.
    """
    hides = (positions[:, :, None] <= positions[:, None, :]).tril(-1)
    return (hides.cumsum(1, dtype=torch.int32) == 0).tril()[:, None]


def can_share_keys(query: Tensor, mask: Tensor | None) -> bool:
    """Whether a fused kernel here lets several query heads share a key and a value head.

    On a GPU only flash attention does, and torch would else take the math kernel, which keeps every score. Flash needs
    half precision, no mask, and a card that has bf16, which a T4 does not.
    """
    if query.device.type != "cuda":
        return query.device.type == "cpu"
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else query.dtype
    return dtype == torch.bfloat16 and mask is None and query.shape[-1] <= _WIDEST_FLASH_HEAD


def _fused_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool = True) -> Tensor:
    """Call torch's attention on inputs that one of its fused kernels accepts. A mask takes the place of `causal`."""
    queries_per_key = query.shape[1] // key.shape[1]
    if queries_per_key > 1 and not can_share_keys(query, mask):
        key = key.repeat_interleave(queries_per_key, 1)
        value = value.repeat_interleave(queries_per_key, 1)
        queries_per_key = 1
    options: dict[str, Any] = {"is_causal": causal and mask is None, "enable_gqa": queries_per_key > 1}

    head_size = query.shape[-1]
    if query.device.type != "cuda" or head_size % _HEAD_ALIGNMENT == 0:
        return F.scaled_dot_product_attention(query, key, value, mask, **options)
    padding = (0, -head_size % _HEAD_ALIGNMENT)
    query = F.pad(query, padding)
    key = F.pad(key, padding)
    value = F.pad(value, padding)
    outputs = F.scaled_dot_product_attention(query, key, value, mask, scale=head_size**-0.5, **options)
    return outputs[..., :head_size]


def _plain_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    """Apply attention as two batched products."""
    rows, heads, length, size = query.shape
    # The heads that share a key stand below each other, as one longer column of queries.
    grouped = (query * size**-0.5).reshape(rows, key.shape[1], -1, size)
    scores = (grouped @ key.mT).view(rows, heads, length, -1)
    weights = (scores + torch.where(mask, 0, -torch.inf).to(scores.dtype)).softmax(-1)
    return (weights.view(*grouped.shape[:3], -1) @ value).view(rows, heads, length, -1)


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, window: int | None = None) -> Tensor:
    """Apply causal attention to [rows, heads, length, size]. The queries stand at the last of the keys' positions.

    Queries go in blocks that each meet only the keys in reach. So with a window, the cost is linear in the length.
    """
    query_count = query.shape[2]
    key_count = key.shape[2]
    reach = key_count if window is None else min(window, key_count)  # The most keys that one query sees.
    is_plain = query.device.type == "cpu" and reach <= _LONGEST_PLAIN.get(value.dtype, 0)
    if query_count == key_count == reach and not is_plain:
        return _fused_attention(query, key, value, mask)

    kernel = _plain_attention if is_plain else _fused_attention
    block_size = _QUERY_BLOCK if is_plain else max(reach, _QUERY_BLOCK)
    outputs = []
    start = key_count - query_count  # The position of the block's first query.
    for block in query.split(block_size, 2) if query_count > block_size else [query]:
        end = start + block.shape[2]
        first_key = max(0, start - reach + 1)
        # A query sees a band of keys: its own, which lies on this diagonal, and the `reach - 1` before it.
        diagonal = start - first_key
        visible = torch.ones(end - start, end - first_key, dtype=torch.bool, device=key.device)
        visible = visible.tril(diagonal).triu(diagonal - reach + 1)
        if mask is not None:
            visible = visible & mask[:, :, start:end, first_key:end]
        outputs.append(kernel(block, key[:, :, first_key:end], value[:, :, first_key:end], visible))
        start = end
    return torch.cat(outputs, 2) if len(outputs) > 1 else outputs[0]


def attend_with_cache(
    query: Tensor, key: Tensor, value: Tensor, state: State, mask: Tensor | None, window: int | None
) -> Tensor:
    """Add the keys and values to a layer's cache, and attend to that. `mask` is that of `Cache.advance`."""
    query, key = query.to(value.dtype), key.to(value.dtype)  # Under autocast, RoPE may have left them in fp32.
    if state:
        key, value = state["cached"].extend(key, value)
    else:
        state["cached"] = KeyValues([key.contiguous(), value.contiguous()], key.shape[2], window)
    rows, heads, count, size = query.shape
    if count > 1:
        return attend(query, key, value, window=window)
    # The heads that share a key stand in for a row of queries. So the cache is read once, and never repeated.
    grouped = query.reshape(rows, key.shape[1], -1, size)
    if mask is not None:
        # A window makes the keys fewer than its columns, and dropping the longest row makes them more.
        columns = min(key.shape[2], mask.shape[-1])
        key, value, mask = key[:, :, -columns:], value[:, :, -columns:], mask[..., -columns:]
    return _fused_attention(grouped, key, value, mask, causal=False).reshape(rows, heads, 1, -1)


class Attention(nn.Module):
    """The default mixer. Queries, keys and values come from one matrix, stacked in that order."""

    def __init__(self, shape: Shape, window: int | None = None) -> None:
        super().__init__()
        factory = LayerFactory(shape)
        self.window = window
        self.cost = Cost(flops_per_position=12 * shape.width, reach=window)  # As in PaLM's appendix B.
        self.heads = [shape.query_heads, shape.key_heads, shape.key_heads]
        self.qkv = factory.projection(shape.width, sum(self.heads) * shape.head_size)
        self.out = factory.projection(shape.width, shape.width, zero=True)
        self.q_norm = factory.norm(shape.head_size) if shape.qk_norm else nn.Identity()
        self.k_norm = factory.norm(shape.head_size) if shape.qk_norm else nn.Identity()

    def forward(self, inputs: Tensor, places: Positions, state: State | None = None) -> Tensor:
        """Mix [rows, length, width] along the length. In generation, `state` is the KV cache."""
        all_heads = self.qkv(inputs).unflatten(-1, (sum(self.heads), -1))  # [rows, length, heads, head size]
        query, key, value = all_heads.split(self.heads, 2)
        query = places.rotate(self.q_norm(query))
        key = places.rotate(self.k_norm(key))

        query = query.transpose(1, 2)  # [rows, heads, length, head size]
        key = key.transpose(1, 2)
        value = value.transpose(1, 2)
        if state is None:
            mixed = attend(query, key, value, places.mask, self.window)
        else:
            mixed = attend_with_cache(query, key, value, state, places.mask, self.window)
        return self.out(mixed.transpose(1, 2).flatten(2))
