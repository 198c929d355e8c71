"""A block's feed-forward layer: dense, or a routed mixture of experts (MoE)."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lehr.model.kernels.fused import at_least_fp32
from lehr.model.kernels.grouped import ALIGNMENT, BlockGroups, Groups, JaggedGroups
from lehr.model.kernels.stacks import is_bulk
from lehr.model.kernels.torch_private import eagerly
from lehr.model.layers import EPSILON, LayerFactory
from lehr.model.lora import Adapted
from lehr.model.probe import Tally
from lehr.model.ternary.layers import TernaryLinear, pass_dtype, stacked_weights
from lehr.params.model import Shape

BIAS_UNIT = 2.0**-12
"""What one step of a balancing bias adds to an expert's score. The bias is an integer, to suit ternary models."""
_MIN_PASS_WEIGHT = 0.2  # A token stops once its next pass would weigh less than this.


def swiglu(both: Tensor) -> Tensor:
    """Multiply the SiLU of the first half of the last dimension, the gate, by the second half, the value."""
    gate, value = both.chunk(2, -1)
    return F.silu(gate) * value


class FeedForward(nn.Module):
    """SwiGLU (Shazeer 2020). The gate and the value come from one matrix, stacked in that order."""

    def __init__(self, shape: Shape, hidden: int) -> None:
        super().__init__()
        factory = LayerFactory(shape)
        self.gate_up = factory.projection(shape.width, 2 * hidden)
        self.down = factory.projection(hidden, shape.width, zero=True)

    def forward(self, inputs: Tensor) -> Tensor:
        """Transform each position of [..., width] on its own."""
        return self.down(swiglu(self.gate_up(inputs)))


class Balance(Tally):
    """Load balancing by a bias on each expert's score, which `TallyRule` moves against its load (Wang et al. 2024).

    Unlike an auxiliary loss, it does not depend on how the batch is split into micro-batches. `counts` holds how often
    each expert was picked, and then one more number: how many tokens there were.
    """

    bias: Tensor

    def __init__(self, experts: int) -> None:
        super().__init__(experts + 1)
        self.register_buffer("bias", torch.zeros(experts, dtype=torch.int32))


def loads(counts: Tensor) -> Tensor:
    """Return each expert's tokens as a multiple of an even share, from `Balance.counts`, [..., experts + 1]."""
    picks = counts[..., :-1].float()
    even_share = picks.mean(-1, keepdim=True)
    return torch.where(even_share > 0, picks / even_share, 1.0)


class Experts(nn.Module):
    """A mixture of experts, which takes the place of a block's `FeedForward`.

    Each token goes to the experts with the highest scores. No token is dropped, so none affects another.

    With `expert_passes` above 1, the router also gives each token a probability of continuing. A later pass reads the
    input plus the output so far, and is weighted by the product of the earlier probabilities.

    There are two ways to the same result: a loop over the experts, and grouped products for a GPU.
    """

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.chosen = shape.chosen_experts
        self.passes = shape.expert_passes
        scores = shape.experts + 1 if self.passes > 1 else shape.experts  # The last is for going on.
        self.router = LayerFactory(shape).projection(shape.width, scores, autocasts=False)
        self.experts = nn.ModuleList(FeedForward(shape, shape.expert_hidden) for _ in range(shape.experts))
        self.balance = Balance(shape.experts)
        self.aligned = shape.width % ALIGNMENT == 0 and shape.expert_hidden % ALIGNMENT == 0
        self.has_grouped_mm = False
        """Whether the device has that kernel. The model sets it, because a compiled block cannot ask."""

    def forward(self, inputs: Tensor) -> Tensor:
        """Transform each position of [..., width] on its own."""
        tokens = inputs.flatten(0, -2)  # [tokens, width]
        if is_bulk(tokens):
            return self._grouped_passes(tokens).view_as(inputs)
        # Each expert's number of tokens changes with every batch, which would make the compiler start over.
        return eagerly(self._looped_passes, tokens).view_as(inputs)

    def _looped_passes(self, tokens: Tensor) -> Tensor:
        """Run all passes, one expert at a time. Tokens that stop are left out of the later passes."""
        output, pass_weight = self._route(tokens, self._each_expert, first=True)
        active = torch.arange(len(tokens), device=tokens.device)  # The indices of the tokens that have not stopped.
        for _ in range(1, self.passes):
            continues = pass_weight[:, 0] >= _MIN_PASS_WEIGHT
            active = active[continues]
            pass_weight = pass_weight[continues]
            inputs = _normalized((tokens + output)[active])
            change, continue_probability = self._route(inputs, self._each_expert)
            output = output.index_add(0, active, (change * pass_weight).to(output.dtype))
            pass_weight = pass_weight * continue_probability
        return output

    def _each_expert(self, tokens: Tensor, picks: Tensor) -> Tensor:
        """Sort the picks by expert, run each expert on its tokens, and put the results back in the picks' order."""
        order = picks.flatten().argsort(stable=True)
        sizes = torch.bincount(picks.flatten(), minlength=len(self.experts)).tolist()
        # Every row is gathered just once, which keeps the backward pass deterministic.
        sorted_rows = tokens.repeat_interleave(self.chosen, 0).index_select(0, order)  # [tokens * chosen, width]
        rows_by_expert = sorted_rows.split(sizes)
        # An expert with no tokens runs too, as DDP wants a gradient for every parameter.
        pairs = zip(self.experts, rows_by_expert, strict=True)
        results = torch.cat([expert(_padded(rows))[: len(rows)] for expert, rows in pairs])
        results = results.index_select(0, order.argsort())
        return results.unflatten(0, (len(tokens), self.chosen))

    def _grouped_passes(self, tokens: Tensor) -> Tensor:
        """Run all passes, with all experts at once.

        Tokens that stop stay in the later passes with a weight of zero, so that no shape depends on them.
        """
        dtype = pass_dtype(tokens.device, tokens.dtype)
        jagged = self._takes_grouped_mm(dtype)
        gate_up = StackedProjection([expert.gate_up for expert in self.experts], dtype)
        down = StackedProjection([expert.down for expert in self.experts], dtype)

        def all_experts(inputs: Tensor, picks: Tensor, stopped: Tensor | None = None) -> Tensor:
            groups: Groups
            if jagged:
                groups = JaggedGroups(picks, len(self.experts), stopped)
            else:
                groups = BlockGroups(picks, len(self.experts))
            hidden = groups.spread(inputs.to(dtype))  # [sorted rows, width]
            hidden = gate_up(hidden, groups)
            hidden = swiglu(hidden)
            return groups.collect(down(hidden, groups))

        output, pass_weight = self._route(tokens, all_experts, first=True)
        for _ in range(1, self.passes):
            stopped = pass_weight < _MIN_PASS_WEIGHT  # [tokens, 1]
            pass_weight = pass_weight.masked_fill(stopped, 0)
            inputs = _normalized(tokens + output)
            change, continue_probability = self._route(inputs, partial(all_experts, stopped=stopped))
            output = output.addcmul(change, pass_weight)
            pass_weight = pass_weight * continue_probability
        return output

    def _takes_grouped_mm(self, dtype: torch.dtype) -> bool:
        return self.has_grouped_mm and self.aligned and dtype == torch.bfloat16

    def _route(
        self, tokens: Tensor, run_experts: Callable[[Tensor, Tensor], Tensor], first: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Run one pass. Return its output, [tokens, width], and each token's probability of another pass.

        `run_experts` takes the tokens and their picks, and gives each pick's result, [tokens, chosen, width].
        """
        expert_count = len(self.experts)
        with torch.autocast(tokens.device.type, enabled=False):  # In half precision, close scores tie.
            scores, continue_logit = self.router(at_least_fp32(tokens)).tensor_split([expert_count], 1)
        biased_scores = scores.detach() + self.balance.bias * BIAS_UNIT
        picks = biased_scores.topk(self.chosen).indices  # [tokens, chosen]
        results = run_experts(tokens, picks)
        # Gates start near 1, as in a dense layer. They are not normalised, so that a lone expert's has a gradient.
        gates = 2 * scores.gather(1, picks).sigmoid()
        output = (results * gates[..., None]).sum(1).to(tokens.dtype)
        if first:  # Every token also picks the slot after the last expert's, once, which counts the tokens.
            picks = F.pad(picks, (0, 1), value=expert_count)
        return self.balance(output, picks), continue_logit.sigmoid()


def _padded(rows: Tensor) -> Tensor:
    """Add zeros up to one of eight sizes in each doubling. oneDNN builds a kernel for each new size of product."""
    unit = 1 << max(0, len(rows).bit_length() - 4)
    return F.pad(rows, (0, 0, 0, -len(rows) % unit))


def _normalized(tokens: Tensor) -> Tensor:
    return F.rms_norm(tokens, tokens.shape[-1:], eps=EPSILON)


def expert_statistics(layers: list[Experts]) -> dict[str, Tensor]:
    """Return the highest and lowest load of any expert in the last step, and the mean passes per token."""
    counts = torch.stack([layer.balance.counts for layer in layers])  # [layers, experts + 1]
    load = loads(counts)
    figures = {"expert_load_max": load.max(), "expert_load_min": load.min()}
    if layers[0].passes > 1:
        all_picks = counts[:, :-1].sum()
        first_pass_picks = layers[0].chosen * counts[:, -1].sum()
        figures["expert_passes"] = all_picks / first_pass_picks.clamp(min=1)
    return figures


Adapter = tuple[Tensor, Tensor]
"""A LoRA adapter's two matrices: down, [rank, inputs], and up, [outputs, rank]."""


class StackedProjection:
    """One projection of all experts as a stack for grouped products, be they floats or trits, adapted or not.

    `Experts` makes a new one in each forward pass. The experts keep their own weights, and get their gradients.
    """

    def __init__(self, projections: Sequence[Any], dtype: torch.dtype) -> None:
        bases: list[Any] = [each.base if isinstance(each, Adapted) else each for each in projections]
        self.absorbed = None
        """The frozen adapters that earlier fine-tuning left beside ternary weights."""
        if isinstance(bases[0], TernaryLinear):
            self.weights = stacked_weights(bases, dtype)
            self.absorbed = _stack_adapters([base.adapter for base in bases], dtype)
        else:
            self.weights = torch.stack([base.weight for base in bases]).to(dtype)
        self.trained = _stack_adapters([_trained_adapter(projection) for projection in projections], dtype)
        """The adapters that LoRA is training now."""
        self.adapted = [projection for projection in projections if isinstance(projection, Adapted)]

    def __call__(self, rows: Tensor, groups: Groups) -> Tensor:
        """Project rows that `groups` has sorted, each by its own expert."""
        outputs = groups.multiply(rows, self.weights)
        if self.absorbed is not None:
            down, up = self.absorbed
            low_rank = groups.multiply(rows, down)
            outputs = outputs + groups.multiply(low_rank, up)
        if self.trained is not None:
            down, up = self.trained
            lora = self.adapted[0]  # All adapters of a model have the same scale and dropout.
            low_rank = groups.multiply(lora.dropout(rows), down)
            outputs = outputs + groups.multiply(low_rank * lora.scale, up)
        return outputs


def _trained_adapter(projection: Any) -> Adapter | None:
    if not isinstance(projection, Adapted):
        return None
    return projection.lora_a.weight, projection.lora_b.weight


def _stack_adapters(adapters: list[Adapter | None], dtype: torch.dtype) -> Adapter | None:
    """Stack the experts' adapters, or return None if no expert has one.

    LoRA's targets may name only some of the experts. So zeros fill every adapter, missing or not, to the same rank.
    """
    present = [adapter for adapter in adapters if adapter is not None]
    if not present:
        return None
    rank = max([len(down) for down, _ in present])
    rank += -rank % ALIGNMENT
    first_down, first_up = present[0]
    rank_zero_adapter = (first_down.detach()[:0], first_up.detach()[:, :0])
    downs, ups = [], []
    for adapter in adapters:
        down, up = rank_zero_adapter if adapter is None else adapter
        if padding := rank - len(down):
            down = F.pad(down, (0, 0, 0, padding))
            up = F.pad(up, (0, padding))
        downs.append(down)
        ups.append(up)
    return torch.stack(downs).to(dtype), torch.stack(ups).to(dtype)
