"""What fine-tuning adds to the loop: its optimisers, and checks that it is really training."""

import importlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lehr.errors import LehrError, missing_extra
from lehr.model.four_bit import import_bitsandbytes
from lehr.model.language_model import LanguageModel
from lehr.model.lora import adapters, expert_adapters, is_mamba
from lehr.params.optimizer import OptimizerSettings
from lehr.train.optim.moments import BLOCK
from lehr.train.optim.optimizers import AdamW, Optimizer, build_optimizer
from lehr.train.optim.rules import Rule
from lehr.train.sharded import is_sharded

Builder = Callable[[LanguageModel, OptimizerSettings, torch.dtype], Optimizer]

_BETAS = (0.9, 0.95)
_SMALLEST_8BIT = 4096  # A parameter with fewer values keeps fp32 moments.
_CHECK_AFTER = 3  # The updates after which every adapter must have moved.


class AdapterCheck(Rule):
    """A rule that updates nothing. After the first steps, it stops the run if some LoRA adapter is still at zero."""

    def __init__(self, model: LanguageModel, after: int, may_idle: bool) -> None:
        """With `may_idle`, steps can have no gradient at all, and the check waits for one that has."""
        self.parameters = {}
        self.may_idle = may_idle
        self.updates_left = after
        self.up_matrices: dict[str, Any] = {name: up for name, (_, up) in adapters(model).items()}

    def state(self) -> dict[str, Tensor]:
        """Save nothing: a resume simply checks again."""
        return {}

    def step(self, multiplier: float, skip: Tensor) -> None:
        """Count an update. Every rank holds the same weights, so all of them stop together."""
        if self.updates_left == 0 or skip:
            return
        self.updates_left -= 1
        if self.updates_left == 0:
            self._check()

    def _check(self) -> None:
        untrained, has_moved = [], False
        for name, up in self.up_matrices.items():
            whole = up.full_tensor() if is_sharded(up) else up
            has_moved = has_moved or bool(whole.any())
            # An expert may go a long time without being sent a token.
            if not whole.any() and "expert" not in name:
                untrained.append(name)
        if self.may_idle and not has_moved:
            self.updates_left = 1
        elif untrained:
            raise LehrError(
                f"{len(untrained)} of {len(self.up_matrices)} adapters got no gradient, such as the one on "
                f"{untrained[0].removeprefix('inner.')}. The model does not call it. List the others in `targets`."
            )


class AdamW8bit(Rule):
    """AdamW with both moments in 8 bits (Dettmers et al. 2021), by bitsandbytes' kernels. Weights stay in fp32."""

    def __init__(self, parameters: dict[str, Tensor], lr: float, betas: tuple[float, float], decay: float) -> None:
        bitsandbytes = import_bitsandbytes()
        if bitsandbytes is None:
            raise missing_extra("8bit", "`moments: 8bit`, the default for full tuning on a GPU,")
        self.kernels = bitsandbytes.functional
        self.parameters = parameters
        self.lr = lr
        self.betas = betas
        self.decay = decay

        first_name = next(iter(parameters))
        device = parameters[first_name].device
        # The value that each of a byte's 256 codes stands for. The second moment is never negative.
        self.mean_codes = self.kernels.create_dynamic_map(signed=True).to(device)
        self.square_codes = self.kernels.create_dynamic_map(signed=False).to(device)
        self.count = torch.zeros(())
        self.tensors = {f"{first_name}.count": self.count}
        for name, parameter in parameters.items():
            blocks = math.ceil(parameter.numel() / BLOCK)
            for moment in ("mean", "square"):
                self.tensors[f"{name}.{moment}8"] = torch.zeros_like(parameter, dtype=torch.uint8)
                self.tensors[f"{name}.{moment}_scale"] = parameter.new_zeros(blocks)

    def state(self) -> dict[str, Tensor]:
        """Return the codes of both moments, their blocks' scales, and the number of steps taken."""
        return self.tensors

    def step(self, multiplier: float, skip: Tensor) -> None:
        """Update the parameters. The kernels cannot skip a step, so the host waits here to read `skip`."""
        if skip:
            return
        self.count += 1
        count = int(self.count)
        for name, parameter in self.parameters.items():
            self.kernels.optimizer_update_8bit_blockwise(
                "adam",
                torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.contiguous(),
                parameter,
                self.tensors[f"{name}.mean8"],
                self.tensors[f"{name}.square8"],
                beta1=self.betas[0],
                beta2=self.betas[1],
                beta3=0.0,
                alpha=0.0,
                eps=1e-8,
                step=count,
                lr=self.lr * multiplier,
                qmap1=self.mean_codes,
                qmap2=self.square_codes,
                absmax1=self.tensors[f"{name}.mean_scale"],
                absmax2=self.tensors[f"{name}.square_scale"],
                weight_decay=self.decay,
            )


def adapter_optimizer(steps: int, may_idle: bool = False) -> Builder:
    """Return a builder of AdamW for the LoRA adapters alone, in a run of `steps` steps."""

    def build(model: LanguageModel, settings: OptimizerSettings, dtype: torch.dtype) -> Optimizer:
        assert settings.lr is not None
        trained: dict[str, Tensor] = {
            name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad
        }
        # The step count is saved under the first name, which must also be in a checkpoint without experts' adapters.
        on_experts = tuple(f"{name}." for name in expert_adapters(model))
        trained = dict(sorted(trained.items(), key=lambda item: item[0].startswith(on_experts)))
        adamw = AdamW(trained, settings.lr, settings.betas or _BETAS, settings.weight_decay)
        check = AdapterCheck(model, min(_CHECK_AFTER, steps), may_idle)
        return Optimizer([adamw, check], settings.lr, settings.clip)

    return build


def eight_bit_optimizer(model: LanguageModel, settings: OptimizerSettings, dtype: torch.dtype) -> Optimizer:
    """Build an optimiser with 8-bit moments for the blocks' matrices.

    The embeddings and the head keep fp32 moments, because 8 bits serve their rare rows badly.
    """
    matrices: dict[str, Tensor] = {}
    for name, parameter in model.named_parameters():
        is_large_matrix = parameter.ndim > 1 and parameter.numel() >= _SMALLEST_8BIT
        if is_large_matrix and parameter.requires_grad and model.role(name, parameter) not in ("embedding", "head"):
            matrices[name] = parameter

    # The matrices are frozen for a moment, so that no fp32 moments are made for them.
    for matrix in matrices.values():
        matrix.requires_grad_(False)
    optimizer = build_optimizer(model, settings, dtype)
    for matrix in matrices.values():
        matrix.requires_grad_(True)
    if matrices:
        optimizer.rules.append(AdamW8bit(matrices, optimizer.lr, settings.betas or _BETAS, settings.weight_decay))
    return optimizer


def require_mamba_kernels(model: LanguageModel, device: torch.device) -> None:
    """Stop a Mamba model on a GPU without its kernels: the fallback takes many times the time and memory."""
    if device.type != "cuda" or not any(map(is_mamba, model.modules())):
        return
    for package in ("mamba_ssm", "causal_conv1d"):
        try:
            importlib.import_module(package)
        except Exception as error:  # A build for another torch fails in many ways.
            raise LehrError(
                f"this model has Mamba layers, and their GPU kernels do not load ({error}). Run `pip install "
                "--no-build-isolation mamba-ssm causal-conv1d`, or set `require_kernels: false` to train without them."
            ) from None
