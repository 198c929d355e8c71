"""Low-rank adapters (Hu et al. 2021) for lehr's own models."""

import torch
from torch import Tensor, nn

from lehr.model.base import LanguageModel
from lehr.model.matmul import Linear, Projection


class Adapted(nn.Module):
    """A frozen projection plus a trained one of low rank."""

    def __init__(self, base: Projection, rank: int, alpha: float) -> None:
        super().__init__()
        self.base, self.scale = base, alpha / rank
        self.lora_a, self.lora_b = Linear(base.in_features, rank), Linear(rank, base.out_features, zero=True)

    def forward(self, inputs: Tensor) -> Tensor:
        """Both projections, added."""
        return self.base(inputs) + self.lora_b(self.lora_a(inputs) * self.scale)


def add_adapters(model: LanguageModel, rank: int, alpha: float) -> None:
    """Freeze the model, and adapt every projection of its blocks."""
    model.requires_grad_(False)
    for layer in model.layers():
        for name, module in list(layer.named_modules()):
            if isinstance(module, Projection):
                layer.set_submodule(name, Adapted(module, rank, alpha))


@torch.no_grad()
def merge_adapters(model: LanguageModel) -> None:
    """Fold the adapters into the weights, which leaves a plain model."""
    for name, module in list(model.named_modules()):
        if isinstance(module, Adapted):
            module.base.absorb(module.scale * module.lora_b.weight, module.lora_a.weight)
            model.set_submodule(name, module.base)
