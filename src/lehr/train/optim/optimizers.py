"""The optimiser: it gives each parameter its rule, and steps the rules together.

These are not torch.optim classes, for three reasons. Their state is a flat mapping of names to tensors, which
safetensors stores as it is. A step can be skipped on the device, without the host waiting to learn of it. And
torch.optim imports the compiler, which adds seconds to every small run.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from lehr.console import say
from lehr.model.kernels.torch_private import foreach_mul_, foreach_norm
from lehr.model.language_model import LanguageModel
from lehr.model.probe import Tally
from lehr.model.ternary.layers import Ternary
from lehr.params.optimizer import OptimizerSettings
from lehr.train.optim.muon import Muon
from lehr.train.optim.rules import AdamW, PluginRule, Rule, TallyRule
from lehr.train.optim.ternary import TernaryRule, audit
from lehr.train.sharded import is_sharded, local

MUON_LR = 0.03
# AdamW's learning rate for each role, when Muon's is MUON_LR and the model has the reference width.
_ADAMW_LRS = {"embedding": 0.15, "head": 0.0045, "vector": 0.006}
_REFERENCE_WIDTH = 768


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
    rules = _probe_rules(model, settings)
    tables = []
    for role, parameters in _groups(model, settings):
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


def _probe_rules(model: LanguageModel, settings: OptimizerSettings) -> list[Rule]:
    """Build the rules for a model's tallies and for its ternary weights, leaving out those that are frozen."""
    tallies = {name: each for name, each in model.named_modules() if isinstance(each, Tally) and not each.frozen}
    layers = {name: each for name, each in model.named_modules() if isinstance(each, Ternary) and not each.frozen}
    rules: list[Rule] = []
    if tallies:
        rules.append(TallyRule(tallies, settings.balance_rate, model.head_weight().device))
    if layers:
        rules.append(TernaryRule(layers, settings))
        say(str(audit(model, rules[-1])))
    return rules


def _groups(model: LanguageModel, settings: OptimizerSettings) -> list[tuple[str, dict[str, Tensor]]]:
    """Group the parameters that share a rule, by role. Muon stacks its matrices, so it gets a group for each shape."""
    uses_muon = settings.name == "muon" and settings.rule is None
    groups: dict[tuple[str, tuple[int, ...]], dict[str, Tensor]] = defaultdict(dict)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            role = model.role(name, parameter)
            shape = tuple(parameter.shape) if role == "matrix" and uses_muon else ()
            groups[role, shape][name] = parameter
    return [(role, parameters) for (role, _), parameters in groups.items()]
