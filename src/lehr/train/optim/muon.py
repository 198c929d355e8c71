"""Muon (Jordan et al. 2024): momentum whose singular values are all brought near one."""

from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from lehr.model.kernels import matmul
from lehr.model.kernels.torch_private import foreach_mul_, foreach_sub_
from lehr.params.optimizer import OptimizerSettings
from lehr.train.optim.rules import Rule
from lehr.train.sharded import is_sharded, local, on_whole_matrices, rows_of, split_between_ranks

# Polar Express (Amsel et al. 2025): each step maps a singular value s to a*s + b*s^3 + c*s^5, with its own (a, b, c).
_COEFFICIENTS = (
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
)


class Muon(Rule):
    """Muon for matrices of one shape, which are stacked so that they are orthogonalised together.

    It is not compiled: a whole stack takes a few dozen launches, and nearly all of their time is matrix products.
    """

    shardable = True

    def __init__(
        self, parameters: dict[str, Tensor], lr: float, settings: OptimizerSettings, dtype: torch.dtype
    ) -> None:
        self.parameters = parameters
        self.lr = lr
        self.settings = settings
        self.decay = settings.weight_decay
        self.dtype = dtype
        first = next(iter(parameters.values()))
        self.first = first
        """One of the matrices, which shows the shape and the sharding of all."""
        local_rows = local(first)
        self.momentum = local_rows.new_zeros(len(parameters), *local_rows.shape)  # [matrices, rows, columns]
        self.energy = local_rows.new_zeros(len(parameters), len(local_rows), 1)  # [matrices, rows, 1]
        # The rows of a tall orthogonal matrix are shorter than 1. This factor restores their mean square.
        self.aspect = max(1.0, first.shape[0] / first.shape[1]) ** 0.5
        # Under DDP every rank has every gradient. GPUs exchange the results far faster than they could compute them.
        self.splits_work = first.device.type == "cuda" and dist.is_initialized() and not is_sharded(first)

    def state(self) -> dict[str, Tensor]:
        """Return each matrix's momentum, and its `energy`: the running mean square of each row's updates."""
        state = {}
        for kind, stack in (("momentum", self.momentum), ("energy", self.energy)):
            for index, name in enumerate(self.parameters):
                state[f"{name}.{kind}"] = rows_of(self.first, stack[index])
        return state

    def step(self, multiplier: float, skip: Tensor) -> None:
        """Update the matrices. Every change is multiplied by `go`, so a skipped step needs no branch on the host."""
        settings = self.settings
        go = 1 - skip
        gradient = torch.stack(self.local_gradients())  # [matrices, rows, columns]
        gradient.nan_to_num_(0.0, 0.0, 0.0).mul_(go)  # NaN times 0 would still be NaN.
        self.momentum.lerp_(gradient, (1 - settings.momentum) * go)
        update = gradient.lerp_(self.momentum, settings.momentum) if settings.nesterov else self.momentum

        def direction(stack: Tensor, energy: Tensor) -> Tensor:
            polar_factor = partial(orthogonalize, steps=settings.orthogonal_steps, dtype=self.dtype)
            stack = split_between_ranks(polar_factor, stack, self.dtype) if self.splits_work else polar_factor(stack)
            if settings.normalize_rows:
                return even_out(stack, energy, 0.05 * go)
            return stack

        if is_sharded(self.first):
            update = on_whole_matrices(direction, update, self.energy, len(self.first))
        else:
            update = direction(update, self.energy)
        lr = self.lr * multiplier * go
        weights = [local(parameter) for parameter in self.parameters.values()]
        if self.decay:
            foreach_mul_(weights, 1 - lr * self.decay)
        scaled_update = update * (lr * self.aspect)
        foreach_sub_(weights, scaled_update.contiguous().unbind())


def _times(left: Tensor, right: Tensor) -> Tensor:
    """Compute `left @ right.mT` for stacks of matrices. Large ones go through oneDNN singly, where that is faster."""
    can_use_onednn = matmul.ONEDNN and left.device.type == "cpu" and left.dtype == torch.float32
    if can_use_onednn and left.shape[1] >= 192:
        return torch.stack([matmul.product(one, other) for one, other in zip(left, right, strict=True)])
    return left @ right.mT


def orthogonalize(stack: Tensor, steps: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Approximate the polar factor of each matrix of [count, rows, columns], by a Newton-Schulz iteration."""
    tall = stack.shape[1] > stack.shape[2]
    x = stack.mT if tall else stack  # A wide matrix has the smaller Gram matrix.
    # The iteration needs singular values below 1, and the Frobenius norm bounds them.
    bound = 1.02 * torch.linalg.matrix_norm(x, keepdim=True) + 1e-12
    x = (x / bound).to(dtype).contiguous()
    for a, b, c in _COEFFICIENTS[:steps]:
        # x = a * x + (b * gram + c * gram @ gram) @ x
        gram = _times(x, x)
        factor = _times(gram, gram).mul_(c).add_(gram, alpha=b)
        x = _times(factor, x.mT).add_(x, alpha=a)
    if tall:
        x = x.mT
    return x.to(stack.dtype)


def even_out(update: Tensor, energy: Tensor, weight: Tensor) -> Tensor:
    """Apply NorMuon to [count, rows, columns]: divide each row by its running RMS, and keep each matrix's norm.

    `energy`, [count, rows, 1], is the running mean square of each row. It moves in place, by the fraction `weight`.
    """
    mean_squares = update.square().mean(2, keepdim=True)
    energy.lerp_(mean_squares, weight)
    row_scale = energy.clamp(min=1e-10).rsqrt()
    squares_before = mean_squares.sum(1, keepdim=True)
    squares_after = (mean_squares * row_scale.square()).sum(1, keepdim=True)
    matrix_scale = (squares_before / squares_after.clamp(min=1e-20)).sqrt()
    return update * (row_scale * matrix_scale)
