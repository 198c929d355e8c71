"""The feed-forward: dense, or a routed mixture of experts."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lehr.model.eager import eagerly
from lehr.model.fused import swiglu
from lehr.model.norm import EPSILON
from lehr.model.parts import Parts
from lehr.model.probe import Tally
from lehr.params.model import Shape

BIAS_UNIT = 2.0**-12
"""What one step of a balancing bias adds to an expert's score. The bias is an integer, to suit ternary models."""
_FADED = 0.2  # A token stops once its next pass would weigh less than this.


class FeedForward(nn.Module):
    """SwiGLU. The gate and the value come from one matrix, stacked in that order."""

    def __init__(self, shape: Shape, hidden: int) -> None:
        super().__init__()
        self.gate_up = Parts(shape).projection(shape.width, 2 * hidden)
        self.down = Parts(shape).projection(hidden, shape.width, zero=True)

    def forward(self, inputs: Tensor) -> Tensor:
        """Transform each position on its own."""
        return self.down(swiglu(self.gate_up(inputs)))


class Balance(Tally):
    """A bias on each expert's score, which a rule moves against its load (Wang et al. 2024).

    Unlike an auxiliary loss, it does not depend on how the batch is cut. The last count is of tokens.
    """

    bias: Tensor

    def __init__(self, experts: int) -> None:
        super().__init__(experts + 1)
        self.register_buffer("bias", torch.zeros(experts, dtype=torch.int32))

    def load(self) -> Tensor:
        """Each expert's tokens in the last step, as a multiple of an even share."""
        picks = self.counts[:-1].float()
        return torch.where(picks.sum() > 0, picks / picks.mean(), 1.0)


class Experts(nn.Module):
    """Each token goes to the experts with the highest scores. None is dropped, so no token affects another."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.chosen, self.passes = shape.chosen_experts, shape.expert_passes
        self.router = Parts(shape).projection(shape.width, shape.router_outputs)
        self.experts = nn.ModuleList(FeedForward(shape, shape.expert_hidden) for _ in range(shape.experts))
        self.balance = Balance(shape.experts)

    def forward(self, inputs: Tensor) -> Tensor:
        """Transform each position on its own."""
        # Each expert's number of tokens changes with every batch, which would make the compiler start over.
        return eagerly(self._iterate, inputs.flatten(0, -2)).view_as(inputs)

    def _iterate(self, tokens: Tensor) -> Tensor:
        """A later pass reads the input plus the result so far, weighted by all earlier chances of going on."""
        total, weight = self._route(tokens, first=True)
        going = torch.arange(len(tokens), device=tokens.device)
        for _ in range(1, self.passes):
            stays = weight[:, 0] >= _FADED
            going, weight = going[stays], weight[stays]
            change, onward = self._route(F.rms_norm((tokens + total)[going], tokens.shape[-1:], eps=EPSILON))
            total, weight = total.index_add(0, going, change * weight), weight * onward
        return total

    def _route(self, tokens: Tensor, first: bool = False) -> tuple[Tensor, Tensor]:
        """One pass, and each token's chance of another."""
        count = len(self.experts)
        with torch.autocast(tokens.device.type, enabled=False):  # In half precision, close scores tie.
            scores, onward = self.router(tokens).tensor_split([count], 1)
        picks = (scores.detach() + self.balance.bias * BIAS_UNIT).topk(self.chosen).indices
        order = picks.flatten().argsort(stable=True)
        sizes = torch.bincount(picks.flatten(), minlength=count).tolist()
        # Every row is gathered just once, which keeps the backward pass deterministic on a GPU.
        shares = tokens.repeat_interleave(self.chosen, 0).index_select(0, order).split(sizes)
        # An expert with no tokens runs too, as DDP wants a gradient for every parameter.
        results = torch.cat([expert(share) for expert, share in zip(self.experts, shares, strict=True)])
        results = results.index_select(0, order.argsort()).unflatten(0, (len(tokens), self.chosen))
        # Gates start near 1, as in a dense layer. They are not normalised, so that a lone expert's has a gradient.
        mixed = (results * (2 * scores.gather(1, picks).sigmoid())[..., None]).sum(1).to(tokens.dtype)
        return self.balance(mixed, F.pad(picks, (0, 1), value=count) if first else picks), onward.sigmoid()


def expert_statistics(layers: list[Experts]) -> dict[str, Tensor]:
    """The highest and lowest load of any expert in the last step, and the mean passes of a token."""
    loads = torch.stack([layer.balance.load() for layer in layers])
    figures = {"expert_load_max": loads.max(), "expert_load_min": loads.min()}
    if layers[0].passes > 1:
        counts = torch.stack([layer.balance.counts for layer in layers])
        figures["expert_passes"] = counts[:, :-1].sum() / (layers[0].chosen * counts[:, -1].sum()).clamp(min=1)
    return figures
