"""What a job asks its engine for, and torchrun's arguments."""

import math
from collections.abc import Callable
from typing import Any

from lehr import hardware
from lehr.params.runtime import Runtime
from lehr.pipeline.data_requests import Request, data_request
from lehr.pipeline.memory_limits import memory_of, placed
from lehr.pipeline.plan.draft import Plan

_RESOURCES = ("gpu", "gres", "nodes", "tasks", "tasks_per_gpu", "mpi", "mem_mb", "runtime")
# Threads per process under `threads: auto`. The machine that submits a job knows nothing of the nodes' cores.
_CLUSTER_THREADS = 4
_DEFAULT_MINUTES = 240
_HEADROOM = 1.25  # Over an estimate of memory, since Slurm ends a job that passes its request.
_LEAST_MEGABYTES = 8000  # For a stage whose need is not known, as in the profile's default-resources.


def torchrun_arguments(runtime: Runtime, processes: int | None = None) -> str:
    """Return the arguments that come before `-m lehr.stage`."""
    # `--standalone` picks a free port. For several nodes, lehr.launch does that.
    nodes = "--standalone" if runtime.nodes == 1 else f"--nnodes {runtime.nodes}"
    return f"{nodes} --nproc-per-node {processes or runtime.processes()}"


def cluster_resources(runtime: Runtime, needed: float = 0) -> dict[str, Any]:
    """Return a job's resources, as snakemake-executor-plugin-slurm names them. `needed` is its RAM, in bytes."""
    on_gpus, devices = runtime.uses_cluster_gpus(), placed(runtime, on_cluster=True).processes()
    usual_memory = devices * (16 if on_gpus else 4) * 2**30
    memory = runtime.memory or max(usual_memory, _HEADROOM * needed)
    # Snakemake's `runtime` is the time limit, in minutes.
    asked: dict[str, Any] = {"runtime": runtime.time or _DEFAULT_MINUTES, "mem_mb": math.ceil(memory / 2**20)}
    if on_gpus:
        # `gres` counts GPUs a node, where `gpu` would count them over the whole job. torchrun is a node's one task.
        asked |= {"gres": f"gpu:{devices}", "tasks_per_gpu": 0}
    if runtime.nodes > 1:  # `mpi` makes the plugin leave it to the job to call srun.
        asked |= {"nodes": runtime.nodes, "tasks": runtime.nodes, "mpi": "srun"}
    return asked


class Launches:
    """The functions by which the Snakemake rules ask for resources. Their wildcard `stage` is the id of a stage."""

    def __init__(self, plan: Plan, on_cluster: Callable[[], bool]) -> None:
        self.plan, self.on_cluster = plan, on_cluster
        plan.on_cluster = on_cluster  # For the warnings at the start. A Snakefile gives it to this class alone.

    def threads(self, wildcards: Any) -> int:
        """Return the number of cores that a job keeps busy on a node."""
        runtime = self._runtime(wildcards)
        if self.on_cluster():
            threads_each = runtime.threads if isinstance(runtime.threads, int) else _CLUSTER_THREADS
            return placed(runtime, on_cluster=True).processes() * threads_each
        if runtime.accelerator == "mps":  # Apple's GPU shares the host's memory. Claiming every core runs a job alone.
            return hardware.cores()
        return runtime.processes() * runtime.threads_each()

    def resources(self) -> dict[str, Callable[[Any], Any]]:
        """Return a function for each resource, which gives None if a job does not ask for that resource."""

        def function(name: str) -> Callable[[Any], Any]:
            return lambda wildcards: self._resources(wildcards).get(name)

        return {name: function(name) for name in _RESOURCES}

    def arguments(self, wildcards: Any, resources: Any) -> str:
        """Return torchrun's arguments, with a process for each GPU that Snakemake granted."""
        granted = resources.get("gpu")  # Snakemake silently caps a request at `--resources gpu=N`.
        processes = granted if isinstance(granted, int) else None
        return torchrun_arguments(self._runtime(wildcards), processes)

    def planned_resources(self, rule: str) -> dict[str, Callable[[Any], int]]:
        """Return what the plan knows of a rule without torchrun. The profile's defaults hold for all else."""
        specs = [spec for spec in self.plan.specs.values() if (spec.rule or spec.kind) == rule]
        if any(map(data_request, specs)):
            return {"mem_mb": self.megabytes, "runtime": self.minutes}
        return {"mem_mb": self.megabytes} if any(spec.workload for spec in specs) else {}

    def megabytes(self, wildcards: Any) -> int:
        """Return the memory to ask for in a rule without torchrun, which works on text or holds a model."""
        if not self.on_cluster():
            return 0
        if request := self._data_request(wildcards):
            return math.ceil(_HEADROOM * request.memory / 2**20)
        return max(_LEAST_MEGABYTES, math.ceil(_HEADROOM * self._cluster_memory(wildcards) / 2**20))

    def minutes(self, wildcards: Any) -> int:
        """Return the time limit of such a rule."""
        request = self._data_request(wildcards)
        return request.minutes if request else _DEFAULT_MINUTES

    def data_threads(self, most: int) -> Callable[[Any], int]:
        """Return the function for the cores of a rule that works on text. Off a cluster, it takes the `most`."""
        return lambda wildcards: min(most, request.cores) if (request := self._data_request(wildcards)) else most

    def _data_request(self, wildcards: Any) -> Request | None:
        spec = self.plan.specs[wildcards.stage]
        return data_request(spec, int(getattr(wildcards, "jobs", 1))) if self.on_cluster() else None

    def _cluster_memory(self, wildcards: Any) -> float:
        memory = memory_of(self.plan.specs[wildcards.stage], on_cluster=True)
        return memory.host.expected if memory else 0

    def _resources(self, wildcards: Any) -> dict[str, Any]:
        runtime = self._runtime(wildcards)
        if self.on_cluster():
            return cluster_resources(runtime, self._cluster_memory(wildcards))
        gpus = runtime.processes() if runtime.gpus() else None
        return {"gpu": gpus, "mem_mb": (runtime.memory or 0) // 2**20}

    def _runtime(self, wildcards: Any) -> Runtime:
        return self.plan.specs[wildcards.stage].runtime or self.plan.params.runtime
