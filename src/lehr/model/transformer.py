"""lehr's own model: a pre-norm transformer in the layout of Qwen3."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn

from lehr.disk import write_json
from lehr.model.attention import Attention, Places, State
from lehr.model.base import Batch, LanguageModel
from lehr.model.matmul import Linear
from lehr.model.norm import RMSNorm
from lehr.params.model import Shape

FORMAT = 1


class FeedForward(nn.Module):
    """SwiGLU. The gate and the value come from one matrix, stacked in that order."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate_up = Linear(width, 2 * hidden)
        self.down = Linear(hidden, width, zero=True)

    def forward(self, inputs: Tensor) -> Tensor:
        """Transform each position on its own."""
        gate, value = self.gate_up(inputs).chunk(2, -1)
        return self.down(F.silu(gate) * value)


class Block(nn.Module):
    """A mixer across positions, then a feed-forward, each added to the residual stream."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.mixer_norm, self.mixer = RMSNorm(shape.width), Attention(shape)
        self.feed_forward_norm, self.feed_forward = RMSNorm(shape.width), FeedForward(shape.width, shape.hidden)

    def forward(self, stream: Tensor, places: Places, state: State | None = None) -> Tensor:
        """The residual stream after this block."""
        stream = stream + self.mixer(self.mixer_norm(stream), places, state)
        return stream + self.feed_forward(self.feed_forward_norm(stream))


@dataclass
class Cache:
    """What generation has seen so far."""

    states: list[State]
    length: int = 0


class Transformer(LanguageModel):
    """Embeddings, blocks, a norm and a head."""

    isolates = True

    def __init__(self, shape: Shape, vocab_size: int) -> None:
        super().__init__()
        self.shape, self.vocab_size, self.context = shape, vocab_size, shape.context
        self.embed = nn.Embedding(vocab_size, shape.width)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = RMSNorm(shape.width)
        self.head = None if shape.tied_embeddings else Linear(shape.width, vocab_size)
        # A head near zero starts at the loss of guessing. Untied embeddings keep their unit variance.
        nn.init.normal_(self.head_weight(), std=0.02 if shape.tied_embeddings else 0.001)

    def head_weight(self) -> Tensor:
        """The head, or the embedding table when they are tied."""
        return self.embed.weight if self.head is None else self.head.weight

    def hidden(self, batch: Batch) -> Tensor:
        """The normalised residual stream after the last block."""
        return self.transform(self.embed(batch.inputs), batch.positions)

    def transform(self, stream: Tensor, positions: Tensor | None = None, cache: Cache | None = None) -> Tensor:
        """Run embedded inputs through the blocks and the last norm."""
        packed, start = positions is not None, cache.length if cache else 0
        if positions is None:
            positions = torch.arange(start, start + stream.shape[1], device=stream.device)[None]
        places = Places.of(self.shape, positions, packed)
        for index, block in enumerate(self.blocks):
            stream = block(stream, places, cache.states[index] if cache else None)
        if cache:
            cache.length += stream.shape[1]
        return self.norm(stream)

    def new_cache(self) -> Cache:
        """A cache that has seen nothing."""
        return Cache([{} for _ in self.blocks])

    def decode(self, ids: Tensor, cache: Cache | None = None) -> tuple[Tensor, Cache]:
        """The logits after the last id, and the cache."""
        cache = cache or self.new_cache()
        return self.transform(self.embed(ids), cache=cache)[:, -1] @ self.head_weight().T, cache

    def layers(self) -> Sequence[nn.Module]:
        """The blocks."""
        return list(self.blocks)

    def sizes(self) -> dict[str, int]:
        """Parameter and FLOP counts."""
        return {
            "parameters": self.shape.parameters(self.vocab_size),
            "non_embedding_parameters": self.shape.non_embedding_parameters(),
            "flops_per_token": self.shape.flops_per_token(self.vocab_size),
        }

    def save(self, folder: Path) -> None:
        """Write config.json and model.safetensors."""
        config = {"format": FORMAT, "model_type": "lehr", "vocab_size": self.vocab_size, "model": self.shape.full()}
        write_json(folder / "config.json", config)
        weights = {name: value.cpu().contiguous() for name, value in self.state_dict().items()}
        save_file(weights, folder / "model.safetensors")
