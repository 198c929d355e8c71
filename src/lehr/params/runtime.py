"""How to run. None of it is part of any fingerprint."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, WithJsonSchema, model_validator

from lehr import hardware
from lehr.params.base import KeyProblem, Positive, Settings, Size
from lehr.url_secrets import masked_url

_MINUTES = {"d": 1440, "h": 60, "m": 1}
_SECRET = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|API_KEY|ACCESS_KEY)($|_)")
_SMALL_MODEL = 1_000_000  # Parameters. Below this, a second thread adds only about half of the first one's speed.
# Parameters times tokens: half a minute on one core. A GPU takes jobs one at a time, and several seconds to start each.
_BRIEF_TRAINING = 1e12


def _minutes(value: Any) -> int:
    text = str(value).strip().lower()
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", text):  # As sbatch writes it.
        days, hours, minutes, seconds = (int(part or 0) for part in clock.groups())
        return 1440 * days + 60 * hours + minutes + (seconds > 0)
    text += "m" if text.isdigit() else ""
    if not re.fullmatch(r"(\d+(\.\d+)?[dhm]\s*)+", text):
        raise ValueError(f"{value!r} is not a time such as 90 (minutes), 12h, 1d12h or '12:00:00'.")
    return math.ceil(sum(float(count) * _MINUTES[unit] for count, unit in re.findall(r"([\d.]+)([dhm])", text)))


def _variables(values: Any) -> Any:
    if not isinstance(values, dict):
        return values
    for name, value in values.items():
        if not re.fullmatch(r"[A-Za-z_]\w*", str(name)) or not isinstance(value, str | int | float):
            raise ValueError(f"{name} is not a variable's name with a plain value.")
        if _SECRET.search(name.upper()):
            raise ValueError(f"{name} is a secret, and params.yaml goes into git. Set it in the shell instead.")
    return {name: str(int(value) if isinstance(value, bool) else value) for name, value in values.items()}


def _mirror(url: str) -> str:
    if "?" in url or masked_url(url) != url:
        raise ValueError("the URL seems to hold a secret, and params.yaml goes into git. Set it in the shell instead.")
    if url.startswith("hf://") and not re.fullmatch(r"hf://(?!(datasets|buckets)/[^/]*/?$)[\w.-]+(/[\w.-]+)+/?", url):
        raise ValueError(
            "write hf://buckets/OWNER/NAME, hf://OWNER/NAME or hf://datasets/OWNER/NAME. A folder may follow."
        )
    return url.rstrip("/")


Minutes = Annotated[int, Field(gt=0), BeforeValidator(_minutes), WithJsonSchema({"type": ["integer", "string"]})]
Host = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]


class Runtime(Settings):
    """The `runtime` block, at the top level or inside any model's entry."""

    devices: PositiveInt | Literal["auto"] = "auto"
    """Processes per node. `auto` is every GPU, else 1. On a CPU, 2 means two gloo ranks.

    A brief evaluation takes fewer GPUs.
    """
    accelerator: Literal["auto", "gpu", "cpu", "mps"] = "auto"
    """What the devices are. `auto` is NVIDIA GPUs where the machine, or under Slurm the cluster, has any.

    `mps` is Apple's GPU, for one process on one machine. It has not yet run on a Mac, so `auto` never picks it.
    """
    nodes: PositiveInt = 1
    """Machines that a job trains on. They must share the project's folder."""
    hosts: list[Host] = []
    """Outside Slurm, the names of those machines, this one first. The others are reached with ssh."""
    memory: Size | None = None
    """Memory per node that a cluster job asks for.

    The default is a quarter more than `lehr plan` estimates, and at least 16 GiB per GPU, or 4 GiB per CPU rank.
    """
    time: Minutes | None = None
    """The time limit that a cluster job asks for: minutes, or a span such as `12h`. The default is 4 hours."""
    threads: PositiveInt | Literal["auto", "by_size"] = "auto"
    """CPU threads per process. `auto` shares the cores between the processes, and gives a brief evaluation one.

    `by_size` gives one thread to a model of under a million parameters, so that Snakemake trains several at once. For
    a larger model it is `auto`. If such a small model trains only briefly, it also leaves a GPU unused, unless you set
    `devices`, `accelerator` or `precision`.
    """
    environment: Annotated[dict[str, str], BeforeValidator(_variables), WithJsonSchema({"type": "object"})] = {}
    """Environment variables of the training processes, such as `NCCL_P2P_DISABLE: 1` or `CUDA_VISIBLE_DEVICES`."""
    parallelism: Literal["ddp", "fsdp"] = "ddp"
    """`ddp` keeps the whole model on each device. `fsdp` shards its weights, gradients and optimiser state."""
    micro_batch: PositiveInt | Literal["auto"] = "auto"
    """Sequences per forward pass. `auto` finds what fits."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` is bf16 on a GPU or a CPU that has it, fp16 with a loss scaler on an older GPU, and else fp32.
    Gemma 2 and later overflow fp16, and get fp32 there."""
    compile: bool | Literal["auto"] = "auto"
    """Whether to use torch.compile. `auto` does when the run is long enough to repay it."""
    activation_checkpointing: bool = False
    """Recompute each block in the backward pass: less memory, about a third more time. It is on for a model in
    4 bits, unless you set it."""
    checkpoint_minutes: float = Field(10, ge=0)
    """Wall-clock time between the checkpoints that a resume uses."""
    mirror: Annotated[str, Field(min_length=1), AfterValidator(_mirror)] | None = None
    """Where checkpoints are copied, for another machine to resume from: `hf://buckets/OWNER/NAME`, `hf://OWNER/NAME`,
    or any fsspec URL."""
    log_every: PositiveInt = 10
    """Steps between reads of the losses from the device. Every step still gets its row."""
    trackers: list[Literal["tensorboard", "wandb"]] = []
    """Where the rows of train.jsonl go as well. They need the `trackers` extra."""
    peak_flops: Positive | None = None
    """A device's peak FLOPs per second, for the log's `mfu`. The default is the data sheet's, for a known GPU."""
    on_code_change: Literal["auto", "rerun", "keep"] = "auto"
    """What to do with a result that other code built. `auto` reruns in a checkout of lehr, and else keeps it."""

    @model_validator(mode="after")
    def _a_host_a_node(self) -> Self:
        if self.hosts and 1 < self.nodes != len(self.hosts):
            raise KeyProblem("hosts", f"names {len(self.hosts)} machines, and `nodes` is {self.nodes}.")
        return self

    @model_validator(mode="after")
    def _one_rank_on_mps(self) -> Self:
        if self.accelerator != "mps":
            return self
        if self.devices not in ("auto", 1):
            raise KeyProblem("devices", f"is {self.devices}, and `accelerator: mps` is one device. Set it to 1.")
        if self.nodes > 1:
            raise KeyProblem("nodes", f"is {self.nodes}, and `accelerator: mps` trains on one machine. Set it to 1.")
        if self.parallelism == "fsdp":
            raise KeyProblem("parallelism", "fsdp needs several devices, and `accelerator: mps` is one. Use ddp.")
        return self

    def gpus(self) -> list[str]:
        """The NVIDIA GPUs of this machine that a job may use."""
        if self.accelerator in ("cpu", "mps"):
            return []
        if hardware.VISIBLE_GPUS in self.environment:  # In the job, it replaces the shell's.
            return hardware.gpus(self.environment[hardware.VISIBLE_GPUS])
        return hardware.gpus()

    def uses_cluster_gpus(self) -> bool:
        """Whether a job that is submitted to Slurm asks for GPUs."""
        if self.accelerator != "auto":
            return self.accelerator == "gpu"
        hidden = self.environment.get(hardware.VISIBLE_GPUS) in ("", "-1")
        return not hidden and hardware.cluster_has_gpus()

    def processes(self) -> int:
        """`devices` as a number."""
        if self.devices != "auto":
            return self.devices
        gpus = self.gpus()
        if any(map(hardware.is_mig, gpus)):  # NCCL cannot join MIG instances, so each serves a job of its own.
            return 1
        return max(1, len(gpus))

    def for_model(self, parameters: int | None, tokens: float = math.inf) -> Self:
        """This runtime, with `threads: by_size` decided for a model and its training. None is an unknown size."""
        if self.threads != "by_size":
            return self
        if parameters is None or parameters >= _SMALL_MODEL:
            return self.model_copy(update={"threads": "auto"})
        is_open = self.accelerator == self.devices == self.precision == "auto" and self.nodes == 1
        # A cluster with GPUs may refuse a job that asks for none.
        if is_open and parameters * tokens < _BRIEF_TRAINING and self.gpus() and not hardware.cluster_has_gpus():
            return self.model_copy(update={"threads": 1, "accelerator": "cpu"})
        return self.model_copy(update={"threads": 1})

    def threads_each(self) -> int:
        """`threads` as a number. It ignores what the engine granted, as other threads give other bits."""
        if isinstance(self.threads, int):
            return self.threads
        if self.gpus():  # A GPU's share, so that the other GPUs can run other jobs, and no more than feeding it takes.
            return max(1, min(8, hardware.cores() // len(self.gpus())))
        return max(1, hardware.cores() // self.processes())
