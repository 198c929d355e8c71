"""Gated linear attention (Yang et al. 2023)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lehr.model.cache import State
from lehr.model.layers import LayerFactory
from lehr.model.measure import Cost
from lehr.model.mixers.attention import Positions
from lehr.params.model import Shape

_DECAY_RANK = 16  # Of the map from a token to its decays, as in the paper.


def _pairs(blocks: Tensor) -> tuple[Tensor, ...]:
    """Split [..., blocks, rows, columns] into the earlier and the later block of each neighbouring pair."""
    return blocks.unflatten(-3, (-1, 2)).unbind(-3)


def _within_chunks(query: Tensor, key: Tensor, decay: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Work out all that depends on one chunk alone, from tensors of [..., chunk, size]. The results are:

    - the causal scores, [..., chunk, chunk];
    - the queries, decayed from the chunk's start;
    - the keys, decayed to its end;
    - the decay over the whole chunk, [..., 1, size].

    The usual form divides keys by the running decay, which overflows when that is strong. Here blocks are merged in
    pairs, from single tokens up. The later block's queries meet the earlier one's keys at their common border, so
    every factor is a product of decays, and none exceeds 1.
    """
    # At first each token is a block of its own: [..., blocks, 1, size].
    scores = (query * key).sum(-1)[..., None, None]
    query = (query * decay).unsqueeze(-2)
    key = key.unsqueeze(-2)
    decay = decay.unsqueeze(-2)
    while query.shape[-3] > 1:
        early_scores, late_scores = _pairs(scores)
        early_query, late_query = _pairs(query)
        early_key, late_key = _pairs(key)
        early_decay, late_decay = _pairs(decay)

        # The merged block's scores are [[early, 0], [across, late]].
        scores_across = late_query @ early_key.mT
        upper_half = F.pad(early_scores, (0, early_scores.shape[-1]))
        lower_half = torch.cat([scores_across, late_scores], -1)
        scores = torch.cat([upper_half, lower_half], -2)

        query = torch.cat([early_query, late_query * early_decay], -2)
        key = torch.cat([early_key * late_decay, late_key], -2)
        decay = early_decay * late_decay
    return scores.squeeze(-3), query.squeeze(-3), key.squeeze(-3), decay.squeeze(-3)


def gated_linear_attention(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, chunk: int, memory: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the outputs and the last memory of this recurrence over the tokens, computed a chunk at a time:

        memory = decay[:, None] * memory + outer(key, value)
        output = query @ memory

    Tensors are [rows, heads, length, size], decays lie from 0 to 1, and `chunk` is a power of two. The sums are in
    fp32 at least, as half precision cannot tell a decay of 0.999 from none.
    """
    length = query.shape[2]
    dtype = torch.promote_types(query.dtype, torch.float32)
    next_power_of_two = 1 << (length - 1).bit_length()
    chunk = min(chunk, next_power_of_two)

    def chunked(tensor: Tensor, fill: float = 0.0) -> Tensor:
        padded = F.pad(tensor.to(dtype), (0, 0, 0, -length % chunk), value=fill)
        return padded.unflatten(2, (-1, chunk))  # [rows, heads, chunks, chunk, size]

    with torch.autocast(query.device.type, enabled=False):
        # Padding has a key of 0 and a decay of 1, so it leaves the memory as it is.
        scores, query, key, decay = _within_chunks(chunked(query), chunked(key), chunked(decay, fill=1.0))
        value = chunked(value)
        if memory is None:
            memory = value.new_zeros(*value.shape[:2], key.shape[-1], value.shape[-1])  # [rows, heads, key, value]

        chunk_decays = decay.mT.unbind(2)
        chunk_updates = (key.mT @ value).unbind(2)
        memories_at_start = []
        for chunk_decay, chunk_update in zip(chunk_decays, chunk_updates, strict=True):
            memories_at_start.append(memory)
            memory = torch.addcmul(chunk_update, memory, chunk_decay)

        from_own_chunk = scores @ value
        from_earlier_chunks = query @ torch.stack(memories_at_start, 2)
        outputs = from_own_chunk + from_earlier_chunks
    return outputs.flatten(2, 3)[:, :, :length], memory


class GatedLinearAttention(nn.Module):
    """A mixer that keeps a memory of fixed size in place of a KV cache.

    One matrix gives the queries, keys, values, output gates and the decays' low-rank input. Queries and keys are half
    as wide as values.
    """

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        factory = LayerFactory(shape)
        width = shape.width
        self.heads = shape.query_heads
        self.chunk = shape.chunk
        self.sizes = [width // 2, width // 2, width, width, _DECAY_RANK]
        self.inputs = factory.projection(width, sum(self.sizes))
        self.decay = factory.projection(_DECAY_RANK, width // 2)
        self.norm = factory.norm(shape.head_size)
        self.out = factory.projection(width, width, zero=True)
        self.cost = Cost(
            flops=6 * width * shape.head_size,  # Writing and reading the memory.
            flops_per_position=15 * width // 2,  # Half of a chunk's scores, by keys of half the size, and their values.
            reach=shape.chunk,
            fp32_activations=14 * width,  # `_within_chunks` keeps its queries and keys at each size of block.
        )

    def forward(self, inputs: Tensor, places: Positions, state: State | None = None) -> Tensor:
        """Mix [rows, length, width] along the length. In generation, `state` holds the memory."""
        query, key, value, gate, low_rank_decay = self.inputs(inputs).split(self.sizes, -1)
        decay_logits = self.decay(low_rank_decay)
        query = self._split_heads(query)
        key = self._split_heads(key)
        value = self._split_heads(value)
        decay_logits = self._split_heads(decay_logits)

        # In place of a bias, fixed offsets start each head's channels at memories from 2 to 400 tokens long.
        offsets = torch.linspace(0.0, 6.0, decay_logits.shape[-1], device=inputs.device)
        decay = torch.sigmoid(decay_logits + offsets)
        query = query * query.shape[-1] ** -0.5

        memory = state["memory"] if state else None
        mixed, memory = gated_linear_attention(query, key, value, decay, self.chunk, memory)
        if state is not None:
            state["memory"] = memory
        mixed = self.norm(mixed).transpose(1, 2).flatten(2).to(gate.dtype)  # [rows, length, width]
        return self.out(mixed * F.silu(gate))

    def _split_heads(self, tensor: Tensor) -> Tensor:
        """Turn [rows, length, heads * size] into [rows, heads, length, size]."""
        return tensor.unflatten(-1, (self.heads, -1)).transpose(1, 2)
