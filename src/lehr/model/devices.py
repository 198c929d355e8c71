"""What differs between a CPU, an NVIDIA GPU (`cuda`) and Apple's GPU (`mps`): memory, generators and peak speed."""

import gc
import os
import re
import resource
import sys
import time
from contextlib import AbstractContextManager
from functools import cache

import psutil
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from lehr.errors import LehrError
from lehr.model.kernels.matmul import BF16_UNITS, product
from lehr.model.kernels.torch_private import set_allocator_settings

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
OLDEST_FOR_TRITON = (7, 5)
"""The lowest compute capability that lehr's kernels are known to compile for: a T4's."""
# torch's allocator may take this much of what is free. The rest is for NCCL, cuBLAS and compiled kernels, which
# allocate for themselves. Without a limit, WSL2 never runs out: it spills into the host's memory, and crawls.
_MEMORY_SHARE = 0.9
_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
# Dense 16-bit TFLOPs per second, from NVIDIA's data sheets. The first pattern that matches counts.
_DATA_SHEETS = {
    "B200": 2250,
    "H(100|200) NVL": 835,
    "H100 PCIe": 756,
    "H(100|200)": 989,
    "L40S": 362,
    "A100": 312,
    "V100": 125,
    "L4": 121,
    "T4": 65,
}
_SIDES = (512, 1024, 2048, 4096, 8192)  # Of the square matrices whose product is timed.
_LONG_ENOUGH = 0.003  # Seconds, beside which a launch and a wait count for little.


def claim(device: torch.device) -> None:
    """Set up a process that has a device to itself. Call it before anything else uses the device."""
    if device.type == "mps":
        torch.mps.set_per_process_memory_fraction(1.0)  # The default is 1.7 times what Metal advises, which swaps.
    if device.type != "cuda":
        return
    user_settings = [os.environ[name] for name in _ALLOCATOR_VARIABLES if name in os.environ]
    if not user_settings:  # Segments that grow leave no gaps behind when the micro-batch or the length changes.
        os.environ[_ALLOCATOR_VARIABLES[0]] = "expandable_segments:True"
    torch.cuda.set_device(device)
    require_kernels(device)
    if not user_settings:
        try:
            torch.empty(1, device=device)
        except RuntimeError:  # The drivers of some WSL2, vGPU and Jetson machines cannot map such segments.
            del os.environ[_ALLOCATOR_VARIABLES[0]]
            set_allocator_settings("expandable_segments:False")
    user_set_limit = any("per_process_memory_fraction" in setting for setting in user_settings)
    if not user_set_limit:
        free, total = torch.cuda.mem_get_info(device)
        reserved = torch.cuda.memory_reserved(device)
        torch.cuda.set_per_process_memory_fraction(_MEMORY_SHARE * (free + reserved) / total, device)


def require_kernels(device: torch.device) -> None:
    """Stop if an NVIDIA GPU is older than all that this build of torch has kernels for."""
    if device.type != "cuda":
        return
    built_for = [int(number) for number in re.findall(r"(?:sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    major, minor = torch.cuda.get_device_capability(device)
    if built_for and 10 * major + minor < min(built_for):
        raise LehrError(
            f"torch {torch.__version__} has no kernels for the {device_name(device)}, whose compute capability is "
            f"{major}.{minor}. Install torch's cu126 build (CUDA 12.6), which has them from 5.0 on, as pytorch.org "
            "shows. Or set runtime.accelerator: cpu."
        )


def total_memory(device: torch.device) -> int:
    """Return the bytes that this process may take on a device."""
    if device.type == "cuda":
        share = torch.cuda.get_per_process_memory_fraction(device)
        return int(share * torch.cuda.get_device_properties(device).total_memory)
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return psutil.virtual_memory().total


def peak_memory(device: torch.device) -> int:
    """Return the most bytes that this rank has held: on its GPU, or else in RAM. It does not wait for the GPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":  # It records no peak, but its allocator keeps what it has once needed.
        return torch.mps.driver_allocated_memory()
    unit = 1 if sys.platform == "darwin" else 1024  # macOS counts bytes, and Linux kibibytes.
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def release_memory(device: torch.device) -> None:
    """Hand back the memory of tensors that nothing uses any more."""
    gc.collect()
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware multiplies bf16 itself. A T4 only emulates it."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    return BF16_UNITS


@cache
def has_triton(device: torch.device) -> bool:
    """Whether lehr's Triton kernels run on a device."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < OLDEST_FOR_TRITON:
        return False
    try:
        from triton.runtime import driver

        driver.active.get_current_target()
    except Exception:  # It builds its driver with a C compiler and Python's headers, which slim images lack.
        return False
    return True


def synchronize(device: torch.device) -> None:
    """Wait for all the work that a device has been given."""
    torch.get_device_module(device).synchronize()


def seed_generators(device: torch.device, seed: int) -> None:
    """Seed the CPU's generator and one device's. `torch.manual_seed` would visit every kind of device."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def varying_shapes() -> AbstractContextManager[object]:
    """Return a context for forward passes whose sequence lengths keep changing.

    On an H100 torch prefers cuDNN's attention, which builds a plan for each new shape. That takes far longer than the
    pass, so this context allows only the other kernels.
    """
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def data_sheet_flops(gpu: str) -> float | None:
    """Look up a GPU's peak FLOPs per second, by the name that CUDA gives it."""
    if "MIG" in gpu:  # A MIG instance is only a slice of the GPU that it is named after.
        return None
    for pattern, teraflops in _DATA_SHEETS.items():
        if re.search(rf"\b{pattern}\b", gpu):
            return 1e12 * teraflops
    return None


def peak_flops(device: torch.device, precision: str) -> float:
    """Return the data sheet's FLOPs per second or, for any other device, those of a timed matrix product."""
    if precision != "fp32" and (listed := data_sheet_flops(device_name(device))):
        return listed
    if device.type == "cpu":  # A precision that it only emulates is slow to time, and cannot beat fp32.
        is_native = precision == "bf16" and has_bf16(device)
        return _measure_flops(device, torch.bfloat16 if is_native else torch.float32, _SIDES[0])
    for side in _SIDES:  # Only a large product keeps a GPU busy. How large depends on the GPU.
        flops = _measure_flops(device, DTYPES[precision], side)
        if 2 * side**3 / flops > _LONG_ENOUGH:
            break
    return flops


def _measure_flops(device: torch.device, dtype: torch.dtype, side: int) -> float:
    """Return the FLOPs per second of the fastest of a few products of square matrices."""
    matrix = torch.full((side, side), 1 / side, device=device, dtype=dtype)
    durations = []
    for _ in range(4):
        started = time.perf_counter()
        float(product(matrix, matrix)[0, 0])  # Reading a value waits for the device to finish.
        durations.append(time.perf_counter() - started)
    return 2 * side**3 / min(durations)


def device_name(device: torch.device) -> str:
    """Return the GPU's model, or `cpu`."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "mps":
        return torch.backends.mps.get_name()
    return "cpu"
