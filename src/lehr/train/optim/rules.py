"""What the optimiser asks of a rule, and the shorter rules: AdamW, a plug-in's, and the experts' balance."""

from abc import ABC, abstractmethod

import torch
import torch.distributed as dist
from torch import Tensor

from lehr.errors import LehrError
from lehr.model.kernels.stacks import plan_stacks, stack, write_back
from lehr.model.kernels.torch_private import fused_adamw_
from lehr.model.moe import BIAS_UNIT, Balance, loads
from lehr.model.probe import Tally
from lehr.params.plugin_use import PluginUse
from lehr.registry.lookup import find
from lehr.train.sharded import local


class Rule(ABC):
    """One way to turn the gradients of part of a model into updates. An `Optimizer` steps a list of rules."""

    parameters: dict[str, Tensor]
    """The float parameters that it updates, by name."""
    shardable = False
    """Whether it works once FSDP has sharded its `parameters`."""

    @abstractmethod
    def state(self) -> dict[str, Tensor]:
        """Return the live tensors that a checkpoint saves, and that a resume copies into."""

    @abstractmethod
    def step(self, multiplier: float, skip: Tensor) -> None:
        """Update the parameters at `multiplier` times the peak learning rate.

        `skip` is a scalar on the device, so that the host need not wait for it. When it is 1.0, nothing may change.
        """

    def gradients(self) -> list[Tensor]:
        """Return the gradients, averaged over the ranks, for the optimiser to check and scale in place once a step."""
        return [p.grad for p in self.parameters.values() if p.grad is not None]

    def local_gradients(self) -> list[Tensor]:
        """Return this rank's part of each parameter's gradient, with zeros for one that has none."""
        return [local(torch.zeros_like(p) if p.grad is None else p.grad) for p in self.parameters.values()]

    def zero_grad(self) -> None:
        """Free the gradients."""
        for parameter in self.parameters.values():
            parameter.grad = None


class AdamW(Rule):
    """AdamW (Loshchilov and Hutter 2019) for parameters that share a learning rate, by torch's fused kernel."""

    shardable = True

    def __init__(self, parameters: dict[str, Tensor], lr: float, betas: tuple[float, float], decay: float) -> None:
        self.parameters = parameters
        self.lr = lr
        self.betas = betas
        self.decay = decay
        self.mean = {name: torch.zeros_like(p) for name, p in parameters.items()}
        self.square = {name: torch.zeros_like(p) for name, p in parameters.items()}
        self.count = torch.zeros((), device=next(iter(parameters.values())).device)

    def state(self) -> dict[str, Tensor]:
        """Return both moments of each parameter, and the step count, which goes under the first parameter's name."""
        state = {f"{name}.mean": mean for name, mean in self.mean.items()}
        state |= {f"{name}.square": square for name, square in self.square.items()}
        first_name = next(iter(self.parameters))
        state[f"{first_name}.count"] = self.count
        return state

    def step(self, multiplier: float, skip: Tensor) -> None:
        """Update the parameters. The kernel does nothing when `found_inf` is 1.0, which is how a step is skipped."""
        if skip.device.type == "mps" and skip:  # Apple's kernel takes `found_inf`, but is not known to honour it.
            return
        self.count += 1 - skip
        fused_adamw_(
            list(map(local, self.parameters.values())),
            self.local_gradients(),
            list(map(local, self.mean.values())),
            list(map(local, self.square.values())),
            [],  # AMSGrad's maxima, which are not used.
            [self.count] * len(self.parameters),
            lr=self.lr * multiplier,
            beta1=self.betas[0],
            beta2=self.betas[1],
            weight_decay=self.decay,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
            found_inf=skip,
        )


class PluginRule(Rule):
    """Keeps a plug-in's state, so that checkpoints hold it, and spares the plug-in the steps that are skipped."""

    def __init__(self, parameters: dict[str, Tensor], use: PluginUse) -> None:
        self.parameters = parameters
        self.plugin = find("optimiser rule", use)
        self.rule = self.plugin.with_settings(use)()
        self.states = {name: dict(self.rule.init_state(weight.detach())) for name, weight in parameters.items()}
        if not all(isinstance(value, Tensor) for value in self.state().values()):
            raise LehrError(f"{self.plugin} must keep only tensors in its state. For a count, use torch.zeros(()).")

    def state(self) -> dict[str, Tensor]:
        """Each weight's state."""
        return {f"{name}.{key}": value for name, state in self.states.items() for key, value in state.items()}

    def step(self, multiplier: float, skip: Tensor) -> None:
        """One update. On a GPU the host waits here to learn of a skip, which lehr's own rules never do."""
        if skip:
            return
        for (name, weight), gradient in zip(self.parameters.items(), self.local_gradients(), strict=True):
            state = self.states[name]
            keys = set(state)
            self.rule.update(weight, gradient, state, multiplier)
            if set(state) != keys:  # A resume fills only the tensors that `init_state` makes.
                raise LehrError(f"{self.plugin} changes the keys of its state. Make them all in `init_state`.")


def gradient_of(probe: Tensor) -> Tensor:
    """Return a probe's gradient. A probe that no backward pass has reached gets zeros."""
    if probe.grad is None:
        probe.grad = torch.zeros(probe.shape, device=probe.device)
    return probe.grad


def _all_reduce(probes: list[Tensor], mean: bool) -> None:
    """Sum or average the probes' gradients over the ranks, with one collective for each stack of like shapes."""
    stacks = plan_stacks(probes, kind=lambda probe: probe.shape, size=Tensor.numel, device=probes[0].device)
    reductions = []
    for same_shape in stacks:
        gradients = stack([gradient_of(probe) for probe in same_shape])
        for probe, gradient in zip(same_shape, gradients.unbind(), strict=True):
            probe.grad = gradient  # A view of the stack, which frees the gradient that was copied into it.
        work = dist.all_reduce(gradients, async_op=True)
        reductions.append((gradients, work))
    for gradients, work in reductions:
        work.wait()
        if mean:
            gradients /= dist.get_world_size()


class ProbeRule(Rule):
    """A rule for modules without float parameters, which learn from probes (see lehr.model.probe).

    DDP does not know of probes, so the rule reduces their gradients itself.
    """

    probes: dict[str, Tensor]

    def summed(self, mean: bool = False) -> list[Tensor]:
        """Return each probe's gradient, after a sum or a mean over the ranks."""
        probes = list(self.probes.values())
        if dist.is_initialized():
            _all_reduce(probes, mean)
        return [gradient_of(probe) for probe in probes]

    def zero_grad(self) -> None:
        """Free the gradients."""
        for probe in self.probes.values():
            probe.grad = None


class TallyRule(ProbeRule):
    """Sums the batch's picks of experts and codes for the log, and moves each expert's bias against its load."""

    def __init__(self, tallies: dict[str, Tally], rate: float, device: torch.device) -> None:
        self.parameters = {}
        self.tallies = tallies
        self.rate = rate
        self.probes = {name: tally.listen(device) for name, tally in tallies.items()}
        for tally in tallies.values():
            tally.counts = tally.counts.to(device)
        balances = [tally for tally in tallies.values() if isinstance(tally, Balance)]
        self.stacks = plan_stacks(
            balances, kind=lambda balance: balance.shape, size=lambda balance: len(balance.counts), device=device
        )

    def state(self) -> dict[str, Tensor]:
        """Save nothing: the biases belong to the model."""
        return {}

    def gradients(self) -> list[Tensor]:
        """Store the step's counts in the tallies. Return no gradient, as counts must not be clipped or unscaled."""
        for tally, counts in zip(self.tallies.values(), self.summed(), strict=True):
            tally.counts = counts.long()
        return []

    def step(self, multiplier: float, skip: Tensor) -> None:
        """Move each bias in proportion to how far its expert falls short of an even load."""
        units_per_shortfall = self.rate * multiplier / BIAS_UNIT
        for balances in self.stacks:
            load = loads(stack([balance.counts for balance in balances]))  # [layers, experts]
            shortfall = (1 - load).clamp(min=-1)
            moves = (shortfall * (1 - skip) * units_per_shortfall).round().int()
            biases = [balance.bias for balance in balances]
            write_back(biases, stack(biases) + moves)
