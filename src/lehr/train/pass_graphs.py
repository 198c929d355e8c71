"""A fine-tune's forward and backward passes as CUDA graphs, where launching their kernels would take most of the time.

Only the model's hidden states are recorded, so any objective and DDP work as ever. A pass is padded to one of a few
lengths, and each shape is recorded when it comes for the second time. It is padded the first time too, so that a resume
computes the same.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lehr.model.devices import data_sheet_flops, device_name, total_memory
from lehr.model.kernels.cuda_graphs import Recorder, Replay, noting_host_waits, uncached_autocast
from lehr.model.language_model import Batch, LanguageModel

_LENGTH_UNIT = 64
_LONGEST_ROW = 1024  # Longer rows are not packed, and so can take flash attention, which has no masks.
_HOST_SECONDS_A_LAYER = 0.007  # To launch a block's forward and backward pass, with adapters. Measured: 5 to 8 ms.
_USUAL_UTILISATION = 0.3
_UNLISTED_FLOPS = 1e14  # For a GPU without a data sheet here, which is mostly a GeForce.
_MOST_MEMORY = 0.4  # The share that passes may have taken so far. Graphs keep about as much again for themselves.


@torch.no_grad()
def suits_graphs(model: LanguageModel) -> bool:
    """Whether a model is a download whose passes can be recorded. Call it under the autocast of training.

    lehr's own models have state beside their parameters, such as a dropout that changes with the step.
    """
    if not (model.profile.transformers and model.is_recordable):
        return False
    inputs = torch.zeros(2, 2, _LENGTH_UNIT, dtype=torch.long, device=model.device)
    with noting_host_waits(model.device) as waits:
        model.hidden(_as_batch(inputs))
    return not waits  # Routing, for one, may read each expert's load.


def _as_batch(inputs: Tensor) -> Batch:
    """Make a batch of ids and positions, [2, rows, length]. It takes lehr's mask, as transformers' own reads values."""
    ids, positions = inputs
    return Batch(ids, ids, positions, has_branches=True)


class PassGraphs:
    """Stands in for a model's `hidden`, until `restore`."""

    def __init__(self, model: LanguageModel) -> None:
        self.model, self.eager = model, model.hidden
        self.trained = [each for each in model.parameters() if each.requires_grad]
        self.recorder = Recorder()
        self.seen: set[torch.Size] = set()
        self.graphs: dict[torch.Size, _Graphs] = {}
        self.gradients: Tensor | None = None
        """Where every backward graph leaves those of all the trained parameters, end to end."""
        self.in_pass = False
        """Whether a backward graph has yet to run. Another forward one would overwrite its activations."""

        peak_flops = data_sheet_flops(device_name(model.device)) or _UNLISTED_FLOPS
        flops = _USUAL_UTILISATION * peak_flops * _HOST_SECONDS_A_LAYER * len(model.layers())
        self.most_tokens = flops / model.profile.flops_per_token(model.training_length)
        """With more in a pass, the GPU has enough to do while the host launches."""
        model.hidden = self.hidden  # type: ignore[method-assign]

    def restore(self) -> None:
        """Leave the model as it was."""
        del self.model.hidden

    def hidden(self, batch: Batch) -> Tensor:
        """Return what the model's own `hidden` does."""
        length, device = batch.inputs.shape[1], batch.inputs.device
        is_small = batch.inputs.numel() <= self.most_tokens and length <= _LONGEST_ROW
        if not (is_small and torch.is_grad_enabled()) or self.in_pass:
            return self.eager(batch)
        positions = torch.arange(length, device=device) if batch.positions is None else batch.positions
        # At position 0, each token of padding is an example of its own.
        inputs = F.pad(torch.stack([batch.inputs, positions.expand_as(batch.inputs)]), (0, -length % _LENGTH_UNIT))
        shape = inputs.shape
        if shape in self.seen and shape not in self.graphs and _has_room(device):
            self.graphs[shape] = self._record(inputs.clone())
        self.seen.add(shape)
        if shape not in self.graphs:
            with uncached_autocast():  # So that it rounds as a graph does.
                return self.eager(_as_batch(inputs))[:, :length]
        return _Replayed.apply(self, self.graphs[shape], inputs, *self.trained)[:, :length]

    def _record(self, inputs: Tensor) -> "_Graphs":
        # The parameters' own nodes in autograd belong to the default stream, which a graph may not touch.
        leaves = {each: each.detach().requires_grad_() for each in self.trained}
        # Each module is named once. Given both names of a shared one, `functional_call` would leave a leaf in it.
        calling = _Calling(self.model, self.eager)
        owned = (module.named_parameters(name, recurse=False) for name, module in calling.named_modules())
        by_name = {name: leaves[each] for name, each in chain.from_iterable(owned) if each in leaves}
        if self.gradients is None:
            self.gradients = torch.empty(sum(map(Tensor.numel, leaves)), device=inputs.device)
        hidden = inputs
        used: list[bool] = []

        def forward() -> Tensor:
            nonlocal hidden
            hidden = torch.func.functional_call(calling, by_name, (_as_batch(inputs),), tie_weights=False)
            return hidden

        def backward() -> Tensor:
            with torch.autocast("cuda", enabled=False):
                found = torch.autograd.grad(hidden, list(leaves.values()), grad_hidden, allow_unused=True)
            used[:] = [each is not None for each in found]
            pairs = zip(found, leaves.values(), strict=True)
            # The place of a parameter without a gradient is filled with its values, and never read.
            parts = [(leaf.detach() if each is None else each).flatten() for each, leaf in pairs]
            return torch.cat(parts, out=self.gradients)

        replay_forward = self.recorder.record(forward, inputs.device)
        grad_hidden = torch.empty_like(hidden)
        return _Graphs(inputs, replay_forward, grad_hidden, self.recorder.record(backward, inputs.device), used)


def _has_room(device: torch.device) -> bool:
    return torch.cuda.max_memory_allocated(device) < _MOST_MEMORY * total_memory(device)


@dataclass(frozen=True)
class _Graphs:
    """The two graphs of one shape, each after the tensor that it reads."""

    inputs: Tensor
    forward: Replay
    grad_hidden: Tensor
    backward: Replay
    used: list[bool]
    """Which of the trained parameters the hidden states depend on."""


class _Calling(nn.Module):
    """Makes a function of a model into a `forward`, which is all that `functional_call` can call."""

    def __init__(self, model: nn.Module, function: Callable[[Batch], Tensor]) -> None:
        super().__init__()
        self.model, self.forward = model, function


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, owner: PassGraphs, graphs: _Graphs, inputs: Tensor, *trained: Tensor) -> Tensor:
        ctx.owner, ctx.graphs = owner, graphs
        owner.in_pass = True
        graphs.inputs.copy_(inputs)
        return graphs.forward().clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ctx.owner.in_pass = False
        ctx.graphs.grad_hidden.copy_(gradient)
        trained = ctx.owner.trained
        parts = ctx.graphs.backward().clone().split([each.numel() for each in trained])
        rows = zip(parts, trained, ctx.graphs.used, strict=True)
        return None, None, None, *(part.view_as(each) if used else None for part, each, used in rows)
