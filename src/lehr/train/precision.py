"""Mixed precision for the forward pass. Weights and optimiser state stay in fp32."""

from contextlib import AbstractContextManager
from pathlib import Path

import torch
from torch import Tensor

from lehr.console import warn
from lehr.data.model_files import overflows_fp16, width_of
from lehr.disk import read_json
from lehr.model.devices import DTYPES, has_bf16

_NARROWEST_IN_BF16 = 96  # On a CPU, a narrower model spends its time between the products, which bf16 adds to.
_CALM_STEPS = 2000  # The steps without an overflow before the loss scale doubles: GradScaler's `growth_interval`.
_LARGEST_SCALE = 2.0**127  # The largest power of two in fp32.


def choose_precision(asked: str, device: torch.device, width: int) -> str:
    """Turn the setting `runtime.precision` into a key of DTYPES, for a model of some width."""
    if asked == "auto":
        if device.type == "cuda":
            return "bf16" if has_bf16(device) else "fp16"
        # Apple's GPU multiplies half precision hardly faster.
        return "bf16" if device.type == "cpu" and has_bf16(device) and width >= _NARROWEST_IN_BF16 else "fp32"
    if asked == "bf16" and not has_bf16(device):
        warn("runtime.precision is bf16, which this hardware only emulates. It can be a hundred times slower.")
    return asked


def allow_tf32(device: torch.device, precision: str) -> None:
    """Let the products that stay in fp32 use tensor cores, unless the precision is fp32 itself.

    TF32 keeps fp32's range and its sums, and rounds the inputs to three more bits than bf16 has. An H100 multiplies it
    seven times as fast. A T4 has none.
    """
    if device.type == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = precision != "fp32"


def precision_of_stored(asked: str, device: torch.device, folder: Path) -> str:
    """Resolve `runtime.precision` for the model in a folder. `auto` gives fp32 where that would overflow fp16."""
    config = read_json(folder / "config.json")
    chosen = choose_precision(asked, device, width_of(config))
    return "fp32" if asked == "auto" and chosen == "fp16" and overflows_fp16(config) else chosen


def autocast(device: torch.device, precision: str) -> AbstractContextManager[None]:
    """Return the context for a forward pass. In fp32, it turns off any autocast around it."""
    if precision == "fp32":
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, DTYPES[precision])


class LossScaler:
    """Dynamic loss scaling, as in torch's GradScaler, which keeps fp16 gradients from underflowing.

    The training step multiplies the loss by `scale`. That halves on an overflow, and doubles after many steps without.
    """

    def __init__(self, device: torch.device) -> None:
        self.scale = torch.tensor(2.0**14, device=device)
        self.calm = torch.zeros((), dtype=torch.int32, device=device)
        """The steps since the last overflow or doubling."""

    def state(self) -> dict[str, Tensor]:
        """Return the live tensors that a checkpoint saves."""
        return {"loss_scaler.scale": self.scale, "loss_scaler.calm": self.calm}

    def update(self, skipped: Tensor) -> None:
        """Adjust the scale after a step. It branches with `torch.where`, so the host does not wait for the device."""
        overflowed = skipped > 0
        calm = torch.where(overflowed, 0, self.calm + 1)
        grows = calm == _CALM_STEPS
        doubled = (2 * self.scale).clamp(max=_LARGEST_SCALE)
        halved = self.scale / 2
        without_overflow = torch.where(grows, doubled, self.scale)
        self.scale.copy_(torch.where(overflowed, halved, without_overflow))
        self.calm.copy_(torch.where(grows, 0, calm))
        self.scale.clamp_(min=1.0)  # What overflows unscaled is no fault of the scale's.
