"""Training without floats: gradients vote into small counters, and a weight moves when its counter is full.

`TernaryRule` does that, and `audit` proves that neither it nor the model holds a float.
"""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from lehr.errors import LehrError, missing_extra
from lehr.model.kernels.stacks import is_plain, stack, write_back
from lehr.model.ternary import trits
from lehr.model.ternary.layers import Ternary, choose_backend, stacks_of
from lehr.params.optimizer import OptimizerSettings
from lehr.train.optim.rules import ProbeRule, Rule, gradient_of

_MAX_VOTES = 256  # More than any counter holds, so this only guards the conversion to integers.
_RMS_FLOOR = 0.1  # This much of the matrix's RMS is added to each row's, so that a row with next to no gradient rests.
_FRACTIONS = 1 << 24  # fp32 holds every whole multiple of one over this, from 0 to 1.
_GOLDEN = 10_368_889  # The golden ratio's fractional part, in those units.


def count_votes(values: Tensor, counters: Tensor, votes: Tensor, noise: Tensor, threshold: int, limit: int) -> Tensor:
    """Add votes to `counters`, in place, and return the new values, each within `limit` of zero.

    `noise`, from 0 to 1, rounds the votes stochastically, and so without bias. A counter that reaches the threshold
    moves its value by one and starts again. One whose value can go no further stays just short of the threshold.
    """
    totals = (votes + noise).floor_().add_(counters)
    below_threshold = totals.clamp(1 - threshold, threshold - 1)
    moves = totals.sub_(below_threshold).clamp_(-1, 1)
    new_values = moves.add_(values).clamp_(-limit, limit)
    counters.copy_(below_threshold.mul_(new_values == values))
    return new_values


class RoundingNoise:
    """One step's noise, uniform from 0 to 1. It depends only on the number of steps taken, so all ranks round alike.

    On a CPU, that number is the seed. On a GPU, the host does not know it, as it never learns which steps were
    skipped. There each weight draws the same number in every step, and the device adds the steps times the golden
    ratio, modulo 1. That is as uniform, and spreads each weight's noise evenly over the steps.
    """

    def __init__(self, steps: Tensor) -> None:
        self.device = steps.device
        self.generator = torch.Generator(self.device)
        self.shift: Tensor | None = None
        if is_plain(self.device):
            self.generator.manual_seed(int(steps))
        else:
            self.generator.manual_seed(0)
            shift_in_units = (steps * _GOLDEN) & (_FRACTIONS - 1)  # The mask takes it modulo _FRACTIONS.
            self.shift = shift_in_units.float() / _FRACTIONS

    def draw(self, shape: torch.Size) -> Tensor:
        """Draw the next tensor of noise."""
        noise = torch.rand(shape, generator=self.generator, device=self.device)
        if self.shift is not None:
            noise.add_(self.shift).frac_()
        return noise


@dataclass(frozen=True)
class _Stack:
    """Ternary layers of one shape, which are updated together, and their counters."""

    layers: list[Ternary]
    probes: list[Tensor]
    counters: Tensor
    """[layers, rows, columns]"""
    scale_counters: Tensor
    """[layers, groups]"""


class TernaryRule(ProbeRule):
    """The optimiser rule for all ternary layers of a model. Its state is a signed byte for each weight and scale."""

    def __init__(self, parts: dict[str, Ternary], settings: OptimizerSettings) -> None:
        self.parameters = {}
        self.name_of = {layer: name for name, layer in parts.items()}
        self.settings = settings
        self.device = next(iter(parts.values())).packed.device
        self.backend = _usable_backend(settings.backend, self.device)
        self.probes = {name: layer.listen(self.device) for name, layer in parts.items()}
        self.steps = torch.zeros((), dtype=torch.long, device=self.device)
        for layer in parts.values():
            layer.backend = settings.backend

        self.stacks: list[_Stack] = []
        for layers in stacks_of(parts.values(), self.device):
            first = layers[0]
            counters = first.scales.new_zeros(len(layers), *first.shape)
            scale_counters = first.scales.new_zeros(len(layers), len(first.scales))
            probes = [self.probes[self.name_of[layer]] for layer in layers]
            self.stacks.append(_Stack(layers, probes, counters, scale_counters))

    def state(self) -> dict[str, Tensor]:
        """Return the number of steps taken, which seeds the rounding, and each layer's counters, however stacked."""
        state = {"votes": self.steps}
        for layer_stack in self.stacks:
            for index, layer in enumerate(layer_stack.layers):
                state[f"{self.name_of[layer]}.counters"] = layer_stack.counters[index]
                state[f"{self.name_of[layer]}.scale_counters"] = layer_stack.scale_counters[index]
        return state

    def gradients(self) -> list[Tensor]:
        """Return the gradients of the whole batch."""
        return self.summed(mean=True)

    def step(self, multiplier: float, skip: Tensor) -> None:
        """Take one vote on every weight and every scale."""
        on_gpu = not is_plain(self.device)
        skipped = skip.bool()
        if on_gpu:
            for layer in self.name_of:
                layer.unpacked = None  # It is about to be out of date, and the update can use its memory.
        elif skipped:  # Only a CPU can read this without a wait.
            return
        self.steps += ~skipped
        noise = RoundingNoise(self.steps)
        for layer_stack in self.stacks:
            gradients = stack([gradient_of(probe) for probe in layer_stack.probes])
            if on_gpu:
                gradients.masked_fill_(skipped, 0)  # No gradient is no vote, and without votes nothing moves.
            self._update(layer_stack, gradients, multiplier, noise)

    def _update(self, layer_stack: _Stack, gradients: Tensor, multiplier: float, noise: RoundingNoise) -> None:
        """Vote on a stack's scales, and then on its trits. `gradients` is [layers, rows, columns]."""
        layers = layer_stack.layers
        threshold = self.settings.vote_threshold
        packed = stack([layer.packed for layer in layers])
        scales = stack([layer.scales for layer in layers])
        values = trits.unpack(packed, math.prod(layers[0].shape), torch.float32).view_as(gradients)

        # The gradient of a scale's logarithm, without the factor of the scale itself, which would favour large scales.
        scale_gradients = trits.runs(gradients * values, layers[0].group, stacked=True).sum(-1)  # [layers, groups]
        votes = self._votes(scale_gradients.unsqueeze(1), multiplier).squeeze(1)  # A matrix's scales count as one row.
        scales = count_votes(scales, layer_stack.scale_counters, votes, noise.draw(votes.shape), threshold, limit=127)
        write_back([layer.scales for layer in layers], scales)

        votes = self._votes(gradients, multiplier)
        if self.backend == "triton":
            from lehr.model.ternary.triton_kernels import packed_update

            packed_update(packed, layer_stack.counters, votes, noise.draw(votes.shape), threshold)
        else:
            values = count_votes(values, layer_stack.counters, votes, noise.draw(votes.shape), threshold, limit=1)
            packed = trits.pack(values, stacked=True)
        write_back([layer.packed for layer in layers], packed)

    def _votes(self, gradients: Tensor, multiplier: float) -> Tensor:
        """Turn gradients, [layers, rows, columns], into votes for the opposite direction."""
        if self.settings.votes == "sign":
            return gradients.sign() * -multiplier
        # Each row has its own RMS, or a rare token's embedding would hardly ever move.
        mean_squares = gradients.square().mean(-1, keepdim=True)
        floor = mean_squares.mean((1, 2), keepdim=True).sqrt_().mul_(_RMS_FLOOR)
        row_rms = mean_squares.sqrt_().add_(floor).clamp_(min=1e-30)
        votes = (gradients / row_rms).mul_(-self.settings.vote_gain * multiplier)
        return votes.clamp_(-_MAX_VOTES, _MAX_VOTES)


def _usable_backend(asked: str, device: torch.device) -> str:
    if asked == "triton" and not find_spec("triton"):
        raise missing_extra("triton", "optimizer.backend: triton")
    if asked == "triton" and device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise LehrError("optimizer.backend is triton, which needs a GPU, or TRITON_INTERPRET=1. Try auto.")
    return choose_backend(asked, device)


@dataclass(frozen=True)
class Audit:
    """What a ternary model and its rule hold between steps."""

    weights: int
    model_bits: float
    """Bits per weight in the model."""
    state_bits: float
    """Bits per weight in the model and the rule together."""
    adapter_floats: int
    """Values in the adapters that fine-tuning left beside the trits. They never train again."""

    def __str__(self) -> str:
        adapters = f", beside {self.adapter_floats:,} frozen values of adapters" if self.adapter_floats else ""
        return (
            f"ternary audit: {self.weights:,} weights and no float state{adapters}; "
            f"{self.model_bits:.2f} bits a weight in the model, {self.state_bits:.2f} in training"
        )


def _tensors(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    """Yield every tensor and gradient that a module or a rule holds, declared or not, with its dotted name."""
    if isinstance(value, Tensor):
        yield name, value
        if value.is_leaf and value.grad is not None:
            yield f"{name}.grad", value.grad
    elif isinstance(value, nn.Module | Rule | _Stack):
        yield from _tensors(name, vars(value))
    elif isinstance(value, list | tuple):
        yield from _tensors(name, dict(enumerate(value)))
    elif isinstance(value, Mapping):
        for key, inner in value.items():
            if key in ("_modules", "_parameters", "_buffers"):  # torch leaves these out of a tensor's name too.
                yield from _tensors(name, inner)
            else:
                yield from _tensors(f"{name}.{key}".lstrip("."), inner)


def audit(model: nn.Module, rule: Rule) -> Audit:
    """Measure the live tensors of a model and its rule, and refuse any float among them.

    The unpacked copies that a GPU keeps are dropped first. They hold nothing but the trits and their scales.
    """
    layers = [module for module in model.modules() if isinstance(module, Ternary)]
    for layer in layers:
        layer.unpacked = None
    model_tensors = list(_tensors("", model))
    all_tensors = model_tensors + list(_tensors("", rule))

    adapter_floats: dict[int, int] = {}  # By address, as the rule holds the model's layers too.
    for name, tensor in all_tensors:
        if name.endswith(("adapter_up", "adapter_down")):
            adapter_floats[tensor.untyped_storage().data_ptr()] = tensor.numel()
        elif tensor.is_floating_point() and not _is_probe(tensor):
            raise LehrError(f"The ternary audit failed: {name} holds {tensor.numel():,} floats.")

    weights = sum(math.prod(layer.shape) for layer in layers)
    return Audit(
        weights=weights,
        model_bits=_bits_held(model_tensors) / weights,
        state_bits=_bits_held(all_tensors) / weights,
        adapter_floats=sum(adapter_floats.values()),
    )


def _bits_held(tensors: list[tuple[str, Tensor]]) -> int:
    """Add up the memory behind some named tensors. Memory that several of them share counts once."""
    storages = [tensor.untyped_storage() for _, tensor in tensors]
    bytes_by_address = {storage.data_ptr(): storage.nbytes() for storage in storages}
    return 8 * sum(bytes_by_address.values())


def _is_probe(tensor: Tensor) -> bool:
    """A probe stores one zero, whatever its shape."""
    stores_one_value = tensor.untyped_storage().nbytes() == tensor.element_size()
    if not stores_one_value or isinstance(tensor, nn.Parameter):
        return False
    value = tensor.detach()[(0,) * tensor.ndim]
    return not value
