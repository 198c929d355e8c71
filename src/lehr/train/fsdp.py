"""FSDP2, for a model whose weights, gradients and optimiser state outgrow one device."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

from lehr.errors import LehrError
from lehr.model.language_model import Batch, LanguageModel
from lehr.train.ddp import DataParallel
from lehr.train.job import cross_entropy
from lehr.train.ranks import Ranks
from lehr.train.sharded import is_sharded


class FullySharded(DataParallel):
    """FSDP: each rank keeps some rows of every parameter, and of its gradient and optimiser state.

    Every forward and backward pass is a collective, so all ranks must run the same number of them.
    """

    can_redo_a_pass = False
    spare_memory = 0.1
    if_too_large = "Use more or larger devices"

    def place(self, dtype: torch.dtype) -> LanguageModel:
        """Shard a copy of the job's model."""
        if not any(parameter.requires_grad for parameter in self.job.model.parameters()):
            raise LehrError(
                f"{self.job.name}: runtime.parallelism: fsdp shards float weights, and this model trains none, as it "
                "is ternary or frozen. Use ddp."
            )
        self.model: Any = sharded_copy(self.job.model, self.ranks, dtype)
        return self.model

    def connect(self) -> None:
        """Have FSDP gather the embeddings and the head for an objective too, as it does for the model's `forward`."""
        self.model.run_objective = partial(self.job.objective, self.model)
        register_fsdp_forward_method(self.model, "run_objective")

    def forward(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """Run the objective."""
        if self.job.objective is cross_entropy:  # It calls only `forward`, and a second gathering would be wasted.
            return cross_entropy(self.model, batch)
        return self.model.run_objective(batch)

    def idle_passes(self, real_passes: int, uneven: bool) -> int:
        """Return how many passes this rank must add, so as to run as many as the busiest rank."""
        busiest = max(1, *self.ranks.gather(real_passes))
        return busiest - real_passes

    def scoring(self) -> AbstractContextManager[object]:
        """Make the ranks that finish early run idle passes."""
        return in_lockstep(self.model, self.ranks)


def sharded_copy(model: LanguageModel, ranks: Ranks, dtype: torch.dtype) -> LanguageModel:
    """Copy a model so that each rank keeps some rows of each parameter, and gathers a block's only while it runs.

    The rows stay in fp32, and are gathered in `dtype`, the precision of the forward pass. Gradients are summed in fp32.
    FSDP cannot be undone, so the original stays behind on the CPU, to take the final weights.
    """
    # As deepcopy's memo, these make the copy share the original's storage until it is sharded.
    views = {id(p): nn.Parameter(p.data, p.requires_grad) for p in model.cpu().parameters()}
    sharded = copy.deepcopy(model, views)
    mesh = init_device_mesh(ranks.device.type, (ranks.size,))
    # The inputs of a block are not cast, as the rotary angles must stay in fp32, and under fp16 the residual stream.
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for unit in (*sharded.layers(), sharded):
        names = [name for name, p in unit.named_parameters() if p.requires_grad and not is_sharded(p)]
        if names:
            unit.register_forward_hook(partial(_use_every_parameter, names))
        fully_shard(unit, mesh=mesh, reshard_after_forward=unit is not sharded, mp_policy=policy)
    return sharded


def _use_every_parameter(names: list[str], unit: nn.Module, inputs: Any, output: Any) -> Any:
    """Give every parameter a gradient. Ranks that used different experts would else reduce different lists."""
    if not torch.is_grad_enabled():
        return output
    zero = torch.stack([unit.get_parameter(name).flatten()[0] * 0 for name in names]).sum()
    if isinstance(output, tuple):
        return (output[0] + zero, *output[1:])
    return output + zero


@contextmanager
def in_lockstep(model: Any, ranks: Ranks) -> Iterator[None]:
    """Let the ranks run different numbers of forward passes, though each pass is a collective.

    A rank announces each of its passes. One that is ready for another kind of collective first runs idle passes, for
    as long as any other rank announces one.
    """
    # This copy has no `before_collectives`, so its own collectives do not call `catch_up`.
    quiet = Ranks(ranks.rank, ranks.size, ranks.device, ranks.hosts)
    idling = False

    def idle_pass() -> None:
        model(Batch.idle().to(ranks.device), per_token=True)

    def announce(*_: object) -> None:
        if not idling:
            quiet.any(True)

    def catch_up() -> None:
        nonlocal idling
        idling = True
        while quiet.any(False)[0]:
            idle_pass()
        idling = False

    idle_pass()  # It gathers the embeddings and the head. FSDP's first pass must be the whole model's, not a sampler's.
    hook = model.layers()[0].register_forward_pre_hook(announce, prepend=True)
    ranks.before_collectives.append(catch_up)
    try:
        yield
        catch_up()
    finally:
        ranks.before_collectives.remove(catch_up)
        hook.remove()
    # The next backward pass ends by gathering whatever ran last before it, which must be the same on every rank.
    idle_pass()
    for unit in (*model.layers(), model):
        unit.reshard()
