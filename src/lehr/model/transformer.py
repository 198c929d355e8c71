"""lehr's own model: a pre-norm transformer in the layout of Qwen3, whose parts the shape can swap."""

import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn

from lehr.disk import write_json
from lehr.model.bottleneck import Bottleneck
from lehr.model.cache import Cache, State
from lehr.model.devices import seed_generators
from lehr.model.kernels.fused import working_dtype
from lehr.model.kernels.grouped import has_grouped_mm
from lehr.model.kernels.matmul import Linear
from lehr.model.kernels.stacks import is_plain
from lehr.model.language_model import Batch, LanguageModel
from lehr.model.layers import LayerFactory, Table
from lehr.model.measure import measure, weights_of
from lehr.model.mixers.attention import Attention, Positions, packing_mask
from lehr.model.mixers.gla import GatedLinearAttention
from lehr.model.mixers.spectral import Spectral
from lehr.model.moe import Experts, FeedForward, expert_statistics
from lehr.model.plugin_layers import PluginLayer, RecordedLayer
from lehr.model.ternary.layers import Ternary, TernaryEmbedding, TernaryLinear, refresh_copies
from lehr.params.modalities import MODALITIES
from lehr.params.model import Profile, Shape
from lehr.params.plugin_use import PluginRecord, PluginUse
from lehr.registry.lookup import find

FORMAT = 1

_MIXERS: dict[str, Callable[[Shape], nn.Module]] = {
    "A": Attention,
    "W": lambda shape: Attention(shape, shape.window),
    "S": Spectral,
    "L": GatedLinearAttention,
    "X": lambda shape: _plugin_layer("mixer", shape.mixer, shape),
}
"""How to build the mixer of each letter in `model.pattern`. `params.model` has their names."""
_KEEP_PACKED_EXAMPLES_APART = set("AWN")


def _plugin_layer(kind: str, use: PluginUse | None, shape: Shape) -> nn.Module:
    assert use is not None
    if torch.get_default_device().type == "meta":
        return RecordedLayer(use.plugin or PluginRecord(code=""), shape)
    return PluginLayer(find(kind, use), use, shape)


def _feed_forward(shape: Shape) -> nn.Module:
    if shape.mlp is not None:
        return _plugin_layer("feed-forward", shape.mlp, shape)
    return Experts(shape) if shape.routed else FeedForward(shape, shape.hidden)


def _dropout(values: Tensor, share: float, training: bool, masks: Tensor | None, place: int) -> Tensor:
    """Zero a share of the values: by the mask at a place in `masks`, or else by the device's generator."""
    if masks is None:
        return F.dropout(values, share, training)
    return values * masks[place] / (1 - share)


class Block(nn.Module):
    """A mixer across positions, then a feed-forward, each added to the residual stream."""

    def __init__(self, shape: Shape, letter: str) -> None:
        super().__init__()
        factory = LayerFactory(shape)
        has_mixer = letter != "N"
        self.mixer_norm = factory.norm(shape.width) if has_mixer else nn.Identity()
        self.mixer = _MIXERS[letter](shape) if has_mixer else None
        self.feed_forward_norm = factory.norm(shape.width)
        self.feed_forward = _feed_forward(shape)
        self.dropout = 0.0

    def forward(
        self, stream: Tensor, places: Positions, state: State | None = None, masks: Tensor | None = None
    ) -> Tensor:
        """Return the residual stream after this block. `masks` are its two of dropout."""
        if self.mixer is not None:
            mixed = self.mixer(self.mixer_norm(stream), places, state)
            stream = stream + _dropout(mixed, self.dropout, self.training, masks, 0)
        transformed = self.feed_forward(self.feed_forward_norm(stream))
        return stream + _dropout(transformed, self.dropout, self.training, masks, 1)


class Transformer(LanguageModel):
    """Token embeddings, the blocks, a norm and a head. A shape with a codebook has a bottleneck halfway through."""

    def __init__(self, shape: Shape, vocab_size: int) -> None:
        super().__init__()
        self.shape = shape
        self.vocab_size = vocab_size
        self.context = self.training_length = shape.context
        self.isolates = set(shape.mixers) <= _KEEP_PACKED_EXAMPLES_APART
        self.takes_branches = set(shape.mixers) == {"A"}  # A window goes by columns, and not by positions.
        self.parts = LayerFactory(shape)
        self.dropout = self.embedding_dropout = 0.0
        self.dropout_seed: int | None = None

        # The order in which the layers draw their weights decides what a seed gives, so it must stay.
        width = shape.width
        tied = shape.tied_embeddings
        self.embed = self.parts.embedding(vocab_size, width)
        self.blocks = nn.ModuleList(Block(shape, letter) for letter in shape.mixers)
        self.bottleneck = Bottleneck(shape) if shape.codebook else None
        self.norm = self.parts.norm(width)
        self.head: Linear | Ternary | None = None
        # A head near zero starts at the loss of guessing. Untied embeddings keep their unit variance.
        if not self.parts.ternary:
            self.head = None if tied else Linear(width, vocab_size)
            nn.init.normal_(self.head_weight(), std=0.02 if tied else 0.001)
        elif tied:
            self.embed = TernaryEmbedding(vocab_size, width, shape.group, 0.02)
        else:
            self.head = Ternary(vocab_size, width, shape.group, 0.5 * width**-0.5, zero=True)
        self.profile = self.measure()

    def measure(self) -> Profile:
        """Return the model's profile. Any adapters for media count as its embeddings do."""
        adapters = [child for name, child in self.named_children() if name in MODALITIES]
        (head,) = weights_of(self.head or self.embed)
        top_k = self.shape.chosen_experts if self.shape.routed else 0
        profile = measure(self, self.layers(), weights_of(self.embed, *adapters), head, top_k)
        group = self.shape.group if self.parts.ternary else None
        return profile.model_copy(update={"ternary_group": group, "media": bool(adapters)})

    def head_weight(self) -> Tensor:
        """Return the head's matrix, or the embedding table when they are tied."""
        return self.embed.weight if self.head is None else self.head.weight

    def hidden(self, batch: Batch) -> Tensor:
        """Return the normalised residual stream after the last block."""
        masks = self._dropout_masks(batch.inputs)
        embedded = _dropout(self.embed(batch.inputs), self.embedding_dropout, self.training, masks, -1)
        return self.transform(embedded, batch.positions, masks=masks)

    def set_dropout(self, in_blocks: float, of_embeddings: float, seed: int | None = None) -> None:
        """Set the dropout of training. It is no part of the shape, since it leaves no trace in a saved model.

        With a seed, a sequence's masks follow from that and its tokens, whichever rank and pass it is in.
        """
        self.dropout, self.embedding_dropout, self.dropout_seed = in_blocks, of_embeddings, seed
        for module in self.blocks:
            if isinstance(module, Block):
                module.dropout = in_blocks

    def _dropout_masks(self, inputs: Tensor) -> Tensor | None:
        """Return a seeded dropout's masks, each [rows, length, width]: two for each block, then the embeddings'."""
        if self.dropout_seed is None or not self.training or not (self.dropout or self.embedding_dropout):
            return None
        rows, length = inputs.shape
        masks = inputs.new_empty((rows, 2 * len(self.blocks) + 1, length, self.shape.width), dtype=torch.bool)
        for of_row, ids in zip(masks, inputs.cpu().numpy(), strict=True):
            seed_generators(inputs.device, self.dropout_seed + zlib.crc32(ids.tobytes()))
            of_row[:-1].bernoulli_(1 - self.dropout)
            of_row[-1].bernoulli_(1 - self.embedding_dropout)
        return masks.transpose(0, 1)

    def transform(
        self, stream: Tensor, positions: Tensor | None = None, cache: Cache | None = None, masks: Tensor | None = None
    ) -> Tensor:
        """Run embedded inputs through the blocks and the last norm."""
        rows, length = stream.shape[:2]
        mask = None
        if cache:
            positions, mask = cache.advance(rows, length, stream.device)
        elif positions is None:
            positions = torch.arange(length, device=stream.device)[None]
        elif self.isolates:
            mask = packing_mask(positions)
        else:
            raise ValueError("S, L and X layers cannot keep packed examples apart.")
        if torch.is_autocast_enabled(stream.device.type):
            stream = stream.to(working_dtype(stream.device))
        if not is_plain(stream.device):
            self._prepare_blocks(stream)
        shared_positions = Positions.of(self.shape, positions, mask)
        for index, block in enumerate(self.blocks):
            if self.bottleneck is not None and index == len(self.blocks) // 2:
                stream = self.bottleneck(stream)
            state = cache.states[index] if cache else None
            stream = block(stream, shared_positions, state, None if masks is None else masks[2 * index : 2 * index + 2])
        return self.norm(stream)

    def _prepare_blocks(self, stream: Tensor) -> None:
        """Do what a pass on a GPU needs, and a compiled block cannot do for itself."""
        if self.parts.ternary:
            refresh_copies(self, stream)
        if self.shape.routed:
            available = has_grouped_mm(stream.device)
            for layer in self._expert_layers():
                layer.has_grouped_mm = available

    def _expert_layers(self) -> list[Experts]:
        return [module for module in self.modules() if isinstance(module, Experts)]

    def new_cache(self) -> Cache:
        """Return a cache that has read nothing."""
        return Cache(separable="X" not in self.shape.mixers, takes_padding=self.isolates)

    def decode(self, ids: Tensor, cache: Cache, last: Tensor | None = None) -> Tensor:
        """Read ids into a cache, and return the logits that follow them."""
        return self.last_logits(self.transform(self.embed(ids), cache=cache), last)

    @property
    def is_recordable(self) -> bool:
        """A plug-in's layer may do anything in Python, which a graph would not do again."""
        return super().is_recordable and not self.shape.mlp

    def decode_in_bf16(self) -> None:
        """Leave a plug-in's layers in fp32, which is all that their author may have tried."""
        if not (self.shape.mixer or self.shape.mlp):
            super().decode_in_bf16()

    def layers(self) -> Sequence[nn.Module]:
        """Return the blocks."""
        return list(self.blocks)

    def token_tables(self) -> list[Any]:
        """Return the embeddings, and the head unless they are tied."""
        return [self.embed] if self.head is None else [self.embed, self.head]

    def extend_context(self, context: int) -> None:
        """Take longer sequences. Rotary positions have no table, so any length works with the same weights."""
        super().extend_context(context)
        if context > self.context:
            self.shape = self.shape.model_copy(update={"context": context})
            self.context = context

    def role(self, name: str, parameter: Tensor) -> str:
        """Count filters and codebooks as vectors. They are not linear maps, so Muon does not suit them."""
        owner = self.get_submodule(name.rpartition(".")[0])
        if isinstance(owner, Table):
            return "vector"
        return super().role(name, parameter)

    def statistics(self) -> dict[str, Tensor]:
        """Return the experts' load and the codebook's use in the last step. A frozen part has no probe to count it."""
        figures: dict[str, Tensor] = {}
        if self.shape.routed:
            trained = [layer for layer in self._expert_layers() if layer.balance.probe is not None]
            if trained:
                figures |= expert_statistics(trained)
        if self.bottleneck is not None and self.bottleneck.tally.probe is not None:
            figures |= self.bottleneck.statistics()
        return figures

    def sizes(self) -> dict[str, Any]:
        """Return the counts and, for a ternary model, the bits that its file takes for each weight."""
        sizes = super().sizes()
        if self.parts.ternary:
            stored_bits = 8 * sum(tensor.nbytes for tensor in self.state_dict().values())
            sizes["bits_per_weight"] = round(stored_bits / self.profile.parameters, 3)
        return sizes

    def save(self, folder: Path) -> None:
        """Write config.json and model.safetensors."""
        config = {"format": FORMAT, "model_type": "lehr", "vocab_size": self.vocab_size, "model": self.shape.full()}
        # These serve only the message that asks for them. Loading never runs a file because a config names it.
        plugin_files = sorted({layer.file_name for layer in self.modules() if isinstance(layer, PluginLayer)})
        if plugin_files:
            config["plugin_files"] = plugin_files
        write_json(folder / "config.json", config)
        weights = {name: value.cpu().contiguous() for name, value in self.state_dict().items()}
        save_file(weights, folder / "model.safetensors")


@torch.no_grad()
def as_floats(model: Transformer) -> Transformer:
    """Return the float model that equals a dense ternary one, for other tools to load. Its norms' gains stay 1."""
    plain = Transformer(model.shape.model_copy(update={"weights": "float"}), model.vocab_size)
    for name, layer in model.named_modules():
        if isinstance(layer, Ternary):
            weight = layer.dense(torch.float32)
            if isinstance(layer, TernaryLinear) and layer.adapter is not None:
                down, up = layer.adapter
                weight = weight + up @ down
            plain.get_parameter(f"{name}.weight").copy_(weight)
    return plain.eval()
