"""How to run. None of it is part of any fingerprint."""

from typing import Literal

from pydantic import Field, PositiveInt

from lehr import hardware
from lehr.params.base import Settings, Size


class Runtime(Settings):
    """The `runtime` block, at the top level or inside any model's entry."""

    devices: PositiveInt | Literal["auto"] = "auto"
    """torchrun processes a node. `auto` is every GPU, else 1. On a CPU, 2 means two gloo ranks."""
    nodes: PositiveInt = 1
    """Machines that a job trains on."""
    memory: Size | None = None
    """Memory a node that a cluster job asks for."""
    time: str | PositiveInt | None = None
    """The time limit that a cluster job asks for: minutes, or a span such as `12h`."""
    threads: PositiveInt | Literal["auto"] = "auto"
    """CPU threads a process. `auto` shares the cores between the processes."""
    micro_batch: PositiveInt | Literal["auto"] = "auto"
    """Sequences a forward pass. `auto` finds what fits."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` is bf16 on a GPU that has it, fp16 with a loss scaler on an older one, and fp32 on a CPU."""
    compile: bool | Literal["auto"] = "auto"
    """Whether to use torch.compile. `auto` does when the run is long enough to repay it."""
    activation_checkpointing: bool = False
    """Recompute each block in the backward pass: less memory, about a third more time."""
    checkpoint_minutes: float = Field(10, ge=0)
    """Wall-clock time between the checkpoints that a resume uses."""
    log_every: PositiveInt = 10
    """Steps between reads of the losses from the device. Every step still gets its row."""
    on_code_change: Literal["auto", "rerun", "keep"] = "auto"
    """What to do with a result that other code built. `auto` reruns in a checkout of lehr, and else keeps it."""

    def processes(self) -> int:
        """`devices` as a number."""
        return max(1, len(hardware.gpus())) if self.devices == "auto" else self.devices

    def threads_each(self) -> int:
        """`threads` as a number. It ignores what the engine granted, as other threads give other bits."""
        return max(1, hardware.cores() // self.processes()) if self.threads == "auto" else self.threads
