"""Reading a model's `Profile` off its modules. The same rules serve lehr's own models, plug-ins and downloads.

A weight that multiplies costs 6 FLOPs for each token that goes through it, and saves its inputs and outputs for the
backward pass. So a new layer is counted as it is. One that does much else says so in a `Cost`.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from torch import Tensor, nn

from lehr.model.layers import RMSNorm, Table
from lehr.model.ternary.layers import Ternary
from lehr.params.model import Matrices, Profile

Weight = Tensor | Ternary


@dataclass(frozen=True)
class Cost:
    """What a layer takes for each token in training, beside multiplying by its weights. It is the layer's `cost`."""

    flops: int = 0
    flops_per_position: int = 0
    """For each position that a token attends to."""
    reach: int | None = None
    """The most positions that it attends to. None is the whole sequence."""
    fp32_activations: int = 0
    """The values that it saves for the backward pass in fp32, whatever the precision."""


def measure(
    model: nn.Module, blocks: Sequence[nn.Module], embeddings: Collection[Weight], head: Weight, top_k: int
) -> Profile:
    """Count a model that has no LoRA adapters. It may be on the meta device, and `blocks` may repeat one module.

    `embeddings` are the weights that are no part of the network between them. `top_k` is the experts of one token.
    """
    vocab_size, width = head.shape
    copies = {module: count for block, count in Counter(blocks).items() for module in block.modules()}
    shares = _expert_shares(model, top_k)
    passes = _expert_passes(model)

    # An expert's share of the tokens is a fraction, so the sums are exact only as fractions.
    sizes: defaultdict[str, Fraction] = defaultdict(Fraction)
    stored: Counter[tuple[int, int]] = Counter()
    used: defaultdict[tuple[int, int], Fraction] = defaultdict(Fraction)
    for weight, module in _weights(model).items():
        count = copies.get(module, 1) * math.prod(weight.shape)
        active = count * shares.get(module, Fraction(1))
        sizes["parameters"] += count
        sizes["active_parameters"] += active
        if weight is head or weight in embeddings:
            continue
        sizes["non_embedding_parameters"] += count
        if _multiplies(module):
            sizes["flops"] += 6 * active * passes.get(module, 1)
            sizes["expert_pass_flops"] += 6 * active * (module in passes)
        if module in copies and count and len(weight.shape) > 1:
            matrix = weight.shape[-2], weight.shape[-1]  # The leading dimensions make a stack of such matrices.
            stored[matrix] += count // math.prod(matrix)
            used[matrix] += active * passes.get(module, 1) / math.prod(matrix)

    attention: Counter[int | None] = Counter()
    for module in model.modules():
        cost = _cost_of(module, width)
        count = copies.get(module, 1)
        sizes["flops"] += count * cost.flops
        sizes["fp32_activations"] += count * cost.fp32_activations
        attention[cost.reach] += count * cost.flops_per_position

    return Profile(
        **{name: round(size) for name, size in sizes.items()},  # type: ignore[arg-type]
        layers=len(blocks) or 1,
        width=width,
        vocab_size=vocab_size,
        attention=tuple((flops, reach) for reach, flops in attention.items() if flops),
        matrices=tuple(Matrices(*matrix, stored[matrix], round(used[matrix])) for matrix in stored),
        expert_passes=max(passes.values(), default=1),
    )


def weights_of(*modules: nn.Module) -> set[Weight]:
    """Return all the weights in some modules, be they floats or trits."""
    return {weight for module in modules for weight in _weights(module)}


def _weights(model: nn.Module) -> dict[Weight, nn.Module]:
    """Map each weight to the module that holds it. A tied one counts once."""
    holders: dict[Weight, nn.Module] = {}
    for module in model.modules():
        for weight in [module] if isinstance(module, Ternary) else module.parameters(recurse=False):
            holders[weight] = module
    return holders


def _multiplies(module: nn.Module) -> bool:
    """Whether a module's weights go into matrix products. Those of lehr's norms, filters and codebooks do not."""
    return not isinstance(module, RMSNorm | Table) and type(module) is not Ternary


def _cost_of(module: nn.Module, width: int) -> Cost:
    if "Norm" in type(module).__name__:
        return Cost(fp32_activations=width)
    cost = getattr(module, "cost", None)
    return cost if isinstance(cost, Cost) else Cost()


def _expert_passes(model: nn.Module) -> dict[nn.Module, int]:
    """Return the most times that a token goes through each module of lehr's own mixtures of experts."""
    layers: list[Any] = [layer for layer in model.modules() if hasattr(layer, "experts") and hasattr(layer, "passes")]
    return {module: layer.passes for layer in layers for module in layer.modules()}


def _expert_shares(model: nn.Module, top_k: int) -> dict[nn.Module, Fraction]:
    """Return the share of the tokens that each module of a routed expert gets."""
    shares: dict[nn.Module, Fraction] = {}
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and name.endswith(".experts"):
            experts = len(module)
        else:
            experts = max((len(stack) for _, stack in expert_stacks(module)), default=0)
        if 0 < top_k < experts:
            shares |= dict.fromkeys(module.modules(), Fraction(top_k, experts))
    return shares


def expert_stacks(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield a module's 3-D parameters, by name, if it is one in which transformers stacks a matrix of each expert."""
    if "Expert" in type(module).__name__:
        yield from ((name, stack) for name, stack in module.named_parameters(recurse=False) if stack.ndim == 3)
