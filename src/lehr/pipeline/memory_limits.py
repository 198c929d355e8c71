"""Whether a stage's workload fits in memory, and what to change if it does not.

The plan only warns: it may be made on a laptop for a cluster, and its other stages may be worth running. A stage is
refused as it starts, on the machine that runs it, and only if what it surely needs is more than there is.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from lehr import hardware
from lehr.errors import LehrError
from lehr.params.runtime import Runtime
from lehr.pipeline.spec import Spec
from lehr.pipeline.workload import Amount, Layout, Memory, Workload, estimate

TRY_ANYWAY = "LEHR_IGNORE_MEMORY"
"""Set to 1, it lets a stage start that seems too large."""

_NAMED_STAGES = 3


@dataclass(frozen=True)
class _Shortage:
    """One kind of memory of which a stage needs more than it gets."""

    on_gpu: bool
    needed: Amount
    available: float
    source: str
    """Where `available` comes from, as the start of a clause."""
    certain: bool


def gigabytes(size: float) -> str:
    """Bytes as people write them: 1.5 GB."""
    return f"{size / 1e9:.1f} GB" if size < 1e10 else f"{size / 1e9:,.0f} GB"


def layout_of(runtime: Runtime, on_cluster: bool) -> Layout:
    """The processes that a job gets on a node, here or from Slurm."""
    if on_cluster:
        return Layout(runtime.uses_cluster_gpus(), 1 if runtime.devices == "auto" else runtime.devices)
    return Layout(runtime.accelerator == "gpu" or bool(runtime.gpus()), runtime.processes())


def memory_of(spec: Spec, on_cluster: bool) -> Memory | None:
    """A stage's memory, if it holds a model whose size is known."""
    if spec.workload is None:
        return None
    runtime = _runtime(spec)
    return estimate(spec.workload, runtime, layout_of(runtime, on_cluster))


def memory_warnings(specs: Iterable[Spec], on_cluster: bool) -> list[str]:
    """A warning for the stages that will not fit, or may not. Those with the same one share it."""
    stages = defaultdict(list)
    for spec in specs:
        if spec.workload is not None:
            for message in _messages(spec.workload, _runtime(spec), on_cluster):
                stages[message].append(spec.id)
    return [f"{_listed(names)}: {message}" for message, names in stages.items()]


def require_memory(stage: str, launch: dict[str, Any], processes: int = 1, gpus: Sequence[str] = ()) -> None:
    """Refuse a stage that surely cannot fit this machine, before the allocator or the kernel ends it.

    `launch` is the content of its launch file, and `gpus` are those that it may get.
    """
    if "workload" not in launch or os.environ.get(TRY_ANYWAY) == "1":
        return
    work, runtime = Workload.model_validate(launch["workload"]), Runtime.model_validate(launch["runtime"])
    layout = Layout(bool(gpus), processes)
    for shortage in _shortages_here(estimate(work, runtime, layout), gpus):
        if shortage.certain:
            message = _explain(shortage, work, runtime, layout)
            raise LehrError(f"{stage}: {message} To start it anyway, set {TRY_ANYWAY}=1.")


def _runtime(spec: Spec) -> Runtime:
    """A stage that does not run under torchrun is one process on the CPU."""
    return spec.runtime or Runtime(accelerator="cpu")


def _messages(work: Workload, runtime: Runtime, on_cluster: bool) -> Iterator[str]:
    layout = layout_of(runtime, on_cluster)
    meant_for_elsewhere = on_cluster or (layout.on_gpus and not runtime.gpus())
    if not meant_for_elsewhere:
        for shortage in _shortages_here(estimate(work, runtime, layout), runtime.gpus()):
            yield _explain(shortage, work, runtime, layout)
    if runtime.memory is not None:
        layout = layout_of(runtime, on_cluster=True)
        needed = estimate(work, runtime, layout).host
        if not on_cluster and runtime.accelerator == "auto":  # The cluster is unknown, and may well have GPUs.
            with_gpus = estimate(work, runtime, Layout(True, layout.processes)).host
            needed = min(needed, with_gpus, key=lambda amount: amount.expected)
        if needed.expected > runtime.memory:
            yield (
                f"needs about {gigabytes(needed.expected)} of RAM a node, and runtime.memory asks Slurm for "
                f"{gigabytes(runtime.memory)}. Raise that, or leave it out to ask for enough."
            )


def _shortages_here(memory: Memory, gpus: Sequence[str]) -> Iterator[_Shortage]:
    sizes = [size for size in map(hardware.gpu_memory, gpus) if size]
    if sizes and memory.gpu.expected > min(sizes):
        # CUDA may number GPUs of different kinds otherwise than nvidia-smi does, so only the largest is a sure limit.
        largest = max([*sizes, *filter(None, map(hardware.gpu_memory, hardware.all_gpus()))])
        yield _Shortage(True, memory.gpu, min(sizes), "a GPU here has", memory.gpu.least > largest)
    ram = hardware.memory()
    if memory.host.expected > ram:
        yield _Shortage(False, memory.host, ram, "this machine allows", memory.host.least > ram + hardware.swap())


def _explain(shortage: _Shortage, work: Workload, runtime: Runtime, layout: Layout) -> str:
    verdict = "will not fit" if shortage.certain else "may not fit"
    kind = "on each GPU" if shortage.on_gpu else "of RAM"
    remedies = ", or ".join(_remedies(shortage, work, runtime, layout))
    return (
        f"{verdict}: it needs about {gigabytes(shortage.needed.expected)} {kind}, and {shortage.source} "
        f"{gigabytes(shortage.available)}. Try {remedies}."
    )


def _remedies(shortage: _Shortage, work: Workload, runtime: Runtime, layout: Layout) -> list[str]:
    """The changes that would each save a good part of the memory that is short."""

    def saves(work: Workload = work, layout: Layout = layout, **changes: object) -> bool:
        memory = estimate(work, runtime.model_copy(update=changes), layout)
        needed = (memory.gpu if shortage.on_gpu else memory.host).expected
        return needed < max(shortage.available, 0.8 * shortage.needed.expected)

    remedies = []
    if saves(activation_checkpointing=True):
        remedies.append("runtime.activation_checkpointing: true")
    if saves(micro_batch=1):
        remedies.append("runtime.micro_batch: 1")
    gpus = _gpus_that_suffice(work, runtime, shortage.available) if shortage.on_gpu else None
    if gpus:
        remedies.append(f"runtime.parallelism: fsdp on {gpus} GPUs")
    if not shortage.on_gpu and saves(layout=Layout(layout.on_gpus, 1)):
        remedies.append("fewer runtime.devices")
    if work.examples and saves(work.model_copy(update={"length": work.length // 2})):
        remedies.append("a lower max_length")
    if work.examples and work.lora_rank is None and saves(work.model_copy(update={"lora_rank": 16})):
        remedies.append("method: lora")
    remedies.append("a smaller model")
    if work.task == "train" and not layout.on_gpus:
        return [*remedies, "a larger machine (with runtime.accelerator: gpu, `lehr plan` shows what GPUs would need)"]
    return [*remedies, "a larger machine"]


def _gpus_that_suffice(work: Workload, runtime: Runtime, size: float) -> int | None:
    """The fewest GPUs of a size, as a power of two, over which FSDP would spread a model thinly enough."""
    if not work.shardable:
        return None
    sharded = runtime.model_copy(update={"parallelism": "fsdp", "nodes": 1})
    counts = (2**power for power in range(1, 11))
    return next((count for count in counts if estimate(work, sharded, Layout(True, count)).gpu.expected <= size), None)


def _listed(stages: list[str]) -> str:
    named = ", ".join(stages[:_NAMED_STAGES])
    if len(stages) > _NAMED_STAGES:
        return f"{named} and {len(stages) - _NAMED_STAGES} more"
    return named
