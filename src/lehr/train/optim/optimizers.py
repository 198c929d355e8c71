"""AdamW and Muon over named parameters.

These are not torch.optim classes, for three reasons. Their state is a flat mapping of names to tensors, which
safetensors stores as it is. A step can be skipped on the device, without the host waiting to learn of it. And
torch.optim imports the compiler, which adds seconds to every small run.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from lehr.model.kernels.torch_private import foreach_mul_, foreach_norm, foreach_sub_, fused_adamw_
from lehr.model.language_model import LanguageModel
from lehr.params.optimizer import OptimizerSettings
from lehr.train.optim.muon import even_out, orthogonalize
from lehr.train.optim.plugin_rule import PluginRule
from lehr.train.optim.rule import Rule
from lehr.train.optim.special_rules import special_rules
from lehr.train.parallel.sharded import is_sharded, local, on_whole_matrices, rows_of, split_between_ranks

MUON_LR = 0.03
# AdamW's learning rate for each role, when Muon's is MUON_LR and the model has the reference width.
_ADAMW_LRS = {"embedding": 0.15, "head": 0.0045, "vector": 0.006}
_REFERENCE_WIDTH = 768


def _gradients(parameters: dict[str, Tensor]) -> list[Tensor]:
    """Return this rank's part of each gradient, with zeros for a parameter that has none."""
    gradients = []
    for parameter in parameters.values():
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        gradients.append(local(gradient))
    return gradients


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
            _gradients(self.parameters),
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
        gradient = torch.stack(_gradients(self.parameters))  # [matrices, rows, columns]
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


class Optimizer:
    """The rules that together cover a model's trainable parameters.

    It does what needs all the gradients at once: it unscales them, clips them, and decides whether to skip the step.
    Each rule has its own learning rate. `lr` is that of the settings, and the log shows it unless a plug-in has one.
    """

    def __init__(self, rules: list[Rule], lr: float, clip: float | None, tables: Sequence[AdamW] = ()) -> None:
        """`tables` are those of the rules that train the embeddings and the head beside Muon."""
        self.rules = rules
        self.tables = tables
        self.lr = self.logged_lr = lr
        self.clip = clip
        self.sharded = any(is_sharded(parameter) for rule in rules for parameter in rule.parameters.values())

    def state(self) -> dict[str, Tensor]:
        """Return the state of all the rules, as one flat mapping."""
        return {name: tensor for rule in self.rules for name, tensor in rule.state().items()}

    def set_decays(self, of_matrices: float, of_tables: float) -> None:
        """Under Muon, set the weight decay of the blocks' matrices, and that of the embeddings and the head."""
        for rule in self.rules:
            if isinstance(rule, Muon):
                rule.decay = of_matrices
        for table in self.tables:
            # AdamW multiplies the decay by its own learning rate, and the setting goes by Muon's.
            table.decay = of_tables * self.lr / table.lr

    def zero_grad(self) -> None:
        """Free the gradients."""
        for rule in self.rules:
            rule.zero_grad()

    @torch.no_grad()
    def step(self, multiplier: float, loss: Tensor, unscale: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Update, unless the loss or a gradient is not finite. Returns the gradient norm, and 1.0 for a skip.

        Every rank holds the same reduced gradients and loss, so all of them decide alike.
        """
        gradients = [local(gradient) for rule in self.rules for gradient in rule.gradients()]
        if unscale is not None:
            foreach_mul_(gradients, unscale)
        norm = torch.linalg.vector_norm(torch.stack(foreach_norm(gradients)))
        if self.sharded:
            dist.all_reduce(norm.square_())
            norm.sqrt_()
        is_finite = (norm + loss).isfinite()
        skip = (~is_finite).float()
        if self.clip is not None:
            foreach_mul_(gradients, (self.clip / (norm + 1e-6)).clamp(max=1.0))
        for rule in self.rules:
            rule.step(multiplier, skip)
        self.zero_grad()
        return norm, skip


def build_optimizer(model: LanguageModel, settings: OptimizerSettings, dtype: torch.dtype) -> Optimizer:
    """Give each trainable parameter its rule and learning rate. `dtype` is the precision of the forward pass."""
    width = model.head_weight().shape[1]
    default_lr = MUON_LR if settings.name == "muon" else 0.003 * (width / 128) ** -0.5
    lr = settings.lr or default_lr
    rules = special_rules(model, settings)
    tables = []
    taken = {name for rule in rules for name in rule.parameters}
    for role, parameters in _groups(model, settings, taken):
        if role == "matrix" and settings.rule is not None:
            rules.append(PluginRule(parameters, settings.rule))
        elif settings.name == "adamw":
            decay = 0.0 if role == "vector" else settings.weight_decay
            rules.append(AdamW(parameters, lr, settings.betas or (0.9, 0.95), decay))
        elif role == "matrix":
            iteration_dtype = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32  # fp16 lacks the range.
            rules.append(Muon(parameters, lr, settings, iteration_dtype))
        else:
            reference_lr = getattr(settings, f"{role}_lr") or _ADAMW_LRS[role] * lr / MUON_LR
            role_lr = reference_lr * (width / _REFERENCE_WIDTH) ** -0.5
            rule = AdamW(parameters, role_lr, settings.betas or (0.7, 0.995), decay=0.0)
            rules.append(rule)
            if role != "vector":
                tables.append(rule)
    optimizer = Optimizer(rules, lr, settings.clip, tables)
    optimizer.set_decays(settings.weight_decay, settings.embedding_decay)
    if settings.rule and isinstance(settings.rule.settings.get("lr"), float):
        optimizer.logged_lr = settings.rule.settings["lr"]
    return optimizer


def with_scaled_rates(settings: OptimizerSettings, shares: Mapping[str, float]) -> OptimizerSettings:
    """Give some roles a multiple of their default learning rate under Muon. A rate that the user set stays."""
    lr = settings.lr or MUON_LR
    rates = {f"{role}_lr": share * _ADAMW_LRS[role] * lr / MUON_LR for role, share in shares.items()}
    return settings.model_copy(update={key: rate for key, rate in rates.items() if getattr(settings, key) is None})


def _groups(model: LanguageModel, settings: OptimizerSettings, taken: set[str]) -> list[tuple[str, dict[str, Tensor]]]:
    """Group the parameters that share a rule, by role. Muon stacks its matrices, so it gets a group for each shape."""
    uses_muon = settings.name == "muon" and settings.rule is None
    groups: dict[tuple[str, tuple[int, ...]], dict[str, Tensor]] = defaultdict(dict)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and name not in taken:
            role = model.role(name, parameter)
            shape = tuple(parameter.shape) if role == "matrix" and uses_muon else ()
            groups[role, shape][name] = parameter
    return [(role, parameters) for (role, _), parameters in groups.items()]
