"""Low-rank adapters (Hu et al. 2021): peft's on a transformers model, and a wrapper on lehr's own projections."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from lehr.errors import LehrError, nearest
from lehr.model.kernels.matmul import Linear, Projection, plus_linear
from lehr.model.language_model import LanguageModel
from lehr.model.measure import expert_stacks


@dataclass(frozen=True)
class Lora:
    """Which adapters a model gets."""

    rank: int
    alpha: float
    dropout: float = 0.0
    targets: tuple[str, ...] = ()
    """The projections to adapt, each by the end of its name. Empty means every one that can take an adapter."""
    embeddings: bool = False
    """Also adapt the embedding table and the head."""
    experts: bool = True
    """Count a transformers model's stacks of experts among its projections."""


class Adapted(nn.Module):
    """A frozen projection plus a trained one of low rank."""

    def __init__(self, base: Projection | nn.Linear, lora: Lora) -> None:
        super().__init__()
        self.base = base
        self.scale = lora.alpha / lora.rank
        self.dropout = nn.Dropout(lora.dropout)
        self.lora_a = Linear(base.in_features, lora.rank)
        self.lora_b = Linear(lora.rank, base.out_features, zero=True)

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the sum of both projections."""
        narrow = self.lora_a(self.dropout(inputs)) * self.scale
        if isinstance(self.base, Linear) and narrow.dtype != torch.float32:
            # A small update would vanish in outputs that are rounded already. The frozen product sums it in fp32.
            return plus_linear(self.lora_b(narrow), inputs, self.base.weight)
        return plus_linear(self.base(inputs), narrow, self.lora_b.weight)

    def merged(self) -> nn.Module:
        """Fold the trained projection into the frozen one, and return that."""
        up = self.scale * self.lora_b.weight
        down = self.lora_a.weight
        if isinstance(self.base, Projection):
            self.base.absorb(up, down)
        else:  # It is torch's own Linear, in a plug-in layer.
            self.base.weight.addmm_(up, down)
        return self.base


class AdaptedTable(nn.Module):
    """Stands in for the weight of an embedding table or a head. Tied ones share it, and so stay tied when merged."""

    def __init__(self, weight: Tensor, lora: Lora) -> None:
        super().__init__()
        entries, width = weight.shape
        self.scale = lora.alpha / lora.rank
        self.lora_a = Linear(width, lora.rank)
        self.lora_b = Linear(lora.rank, entries, zero=True)

    def forward(self, weight: Tensor) -> Tensor:
        """Return the table with its update."""
        update = self.lora_b.weight @ (self.lora_a.weight * self.scale)
        return weight + update.to(weight.dtype)


def add_adapters(model: LanguageModel, lora: Lora) -> None:
    """Freeze a model, and give it adapters in fp32 that change nothing yet."""
    device = model.head_weight().device
    names = _targets(model, lora)
    model.requires_grad_(False)
    if hasattr(model, "inject_adapters"):  # A transformers model takes peft's.
        model.inject_adapters(names, lora)  # type: ignore[operator]
    else:
        for name in names:
            model.set_submodule(name, Adapted(model.get_submodule(name), lora))  # type: ignore[arg-type]
    if lora.embeddings:
        shared: dict[Tensor, AdaptedTable] = {}
        for table in model.token_tables():
            update = shared.setdefault(table.weight, AdaptedTable(table.weight, lora))
            parametrize.register_parametrization(table, "weight", update, unsafe=True)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.to(device, torch.float32)
    model.train(model.training)  # New modules start in training mode, whatever the model's.


def adapters(model: LanguageModel) -> dict[str, tuple[Tensor, Tensor]]:
    """Return each adapter's two matrices, [rank, inputs] and [outputs, rank], by the name of the module that it adapts.

    For a stack of experts, the rank is that of all its experts together.
    """
    found: dict[str, tuple[Tensor, Tensor]] = {}
    module: Any
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Adapted | AdaptedTable):
            found[name.partition(".parametrizations")[0]] = module.lora_a.weight, module.lora_b.weight
        elif hasattr(module, "lora_A"):
            found[name] = module.lora_A["default"].weight, module.lora_B["default"].weight
    return found


def expert_adapters(model: LanguageModel) -> dict[str, str]:
    """Map the name of each adapter on a stack of experts to the name that the stack has in the plain model."""
    stacks = {}
    for name, module in model.named_modules():
        if hasattr(module, "lora_A") and hasattr(module, "parameter_name"):
            # peft wraps a module once for each of its stacks, and each wrapper calls what it holds `base_layer`.
            stacks[name] = f"{name.replace('.base_layer', '')}.{module.parameter_name}"
    return stacks


@torch.no_grad()
def merge_adapters(model: LanguageModel) -> None:
    """Fold the adapters into the weights, which leaves a plain model."""
    tables = [table for table in model.token_tables() if parametrize.is_parametrized(table)]
    merged = [table.weight for table in tables]  # Read first: tied tables would get their update twice.
    for table, weight in zip(tables, merged, strict=True):
        parametrize.remove_parametrizations(table, "weight", leave_parametrized=False)
        table.weight.copy_(weight)
    module: Any
    for name, module in reversed(list(model.named_modules())):  # Inner wrappers go before those that hold them.
        if isinstance(module, Adapted):
            model.set_submodule(name, module.merged())
        elif hasattr(module, "lora_A"):
            base = module.get_base_layer()
            if isinstance(base, Projection):
                up = module.scaling["default"] * module.lora_B["default"].weight
                base.absorb(up, module.lora_A["default"].weight)
            else:
                module.merge()
            model.set_submodule(name, base)


def is_mamba(module: nn.Module) -> bool:
    """Whether a module is a Mamba mixer."""
    return "Mamba" in type(module).__name__ and hasattr(module, "in_proj")


def is_router(name: str) -> bool:
    """Whether a projection chooses experts, or mixes Gemma 3n's residual streams. Such a one is best left alone.

    A change moves many tokens between experts at once. Gemma 3n reads its weights directly, and so past any adapter.
    """
    return bool({"router", "gate", "altup"} & set(name.split(".")))


def _projections(model: LanguageModel) -> Iterator[str]:
    """Yield the names of the linear layers in the blocks."""
    in_blocks = {module for layer in model.layers() for module in layer.modules()}
    for name, module in model.named_modules():
        is_linear = isinstance(module, Projection | nn.Linear) or _is_transposed_linear(module)
        if is_linear and module in in_blocks:
            yield name


def stack_names(model: nn.Module) -> list[str]:
    """List the parameters in which transformers keeps one matrix of each of a layer's experts."""
    return [f"{prefix}.{name}" for prefix, module in model.named_modules() for name, _ in expert_stacks(module)]


def _targets(model: LanguageModel, lora: Lora) -> list[str]:
    """Return the names of the projections to adapt."""
    # Fused Mamba kernels read every weight but `in_proj`'s directly, so an adapter there would silently do nothing.
    mamba_prefixes = tuple(f"{name}." for name, module in model.named_modules() if is_mamba(module))
    names = [name for name in _projections(model) if not name.startswith(mamba_prefixes) or name.endswith(".in_proj")]
    if lora.experts:
        names += stack_names(model)
    if not lora.targets:
        return [name for name in names if not is_router(name)]

    in_mamba = [name for name, _ in model.named_modules() if name.startswith(mamba_prefixes)]
    for target in lora.targets:
        if any(_is_named(name, target) for name in names):
            continue
        if any(_is_named(name, target) for name in in_mamba):
            raise LehrError(f"targets: Mamba's kernels read the raw weights of '{target}', so it takes no adapter.")
        choices = dict.fromkeys(name.removesuffix(".weight").rpartition(".")[2] for name in names)
        raise LehrError(f"targets: the model has no projection '{target}'. {nearest(target, choices)}")
    return [name for name in names if any(_is_named(name, target) for target in lora.targets)]


def _is_named(name: str, target: str) -> bool:
    """Whether a target stands for a projection. A stack that is its module's `weight` goes by the module's name."""
    return name.removesuffix(".weight").endswith(f".{target}")


def stores_transposed(model: LanguageModel) -> bool:
    """Whether a model's projections are stored as [inputs, outputs]."""
    return any(_is_transposed_linear(module) for module in model.modules())


def _is_transposed_linear(module: nn.Module) -> bool:
    """Recognise GPT-2's Conv1D by its attribute for the number of outputs, as transformers may not be installed."""
    return hasattr(module, "nf")
