"""A simulated GPU for torch's CPU build. It works only in a process that `process.py` started.

Inside `simulate(card)`, torch reports that card. Its tensors follow the device's autocast rules and give real values.

| it shows | it cannot show |
| --- | --- |
| operations that mix devices | speed |
| where the host waits, and how many operators run | NCCL and streams: there is one rank |
| which attention kernel torch 2.11 would choose | the kernels' own rounding |
| running out of memory, by the bytes of live tensors | the real allocator |
| on a Mac, float64 and pinned memory | torch.compile, which is off, and CUDA graphs, whose functions just run again |
"""

import sys
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
import torch._dynamo  # It inspects torch as it is imported, so that must happen before the patches.
import torch.nn.functional as F
from model_helpers import rerunning
from simulated.tensors import DATA, OnDevice, Watch

from lehr.model.four_bit import import_bitsandbytes
from lehr.model.kernels.cuda_graphs import Recorder


@contextmanager
def simulate(card):
    """Yields the `Watch`, whose `device` is the card."""
    if card.bitsandbytes:  # Before the patches, or it would look for CUDA's libraries.
        import_bitsandbytes()
    for package in ("bitsandbytes", "triton"):  # Their kernels need a real card, so they count as not installed.
        sys.modules.setdefault(package, None)
    watch = Watch(card)
    backend = _cuda(watch) if card.type == "cuda" else _mps(watch)
    with ExitStack() as stack:
        for patch in (*backend, *_tensors(watch), torch.autograd.set_multithreading_enabled(False), watch):
            stack.enter_context(patch)
        # Or `torch.tensor(..., device=...)` would allocate on the device before the dispatcher hears of it.
        torch._C._set_only_lift_cpu_tensors(True)
        stack.callback(torch._C._set_only_lift_cpu_tensors, False)
        yield watch


def attention_kernel(card, query, key, mask):
    """The first kernel in torch 2.11's order that accepts the inputs, by the rules of its sdp_utils.cpp."""
    if card.type == "mps":
        return "mps"
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else query.dtype
    half, ampere, size = dtype in (torch.float16, torch.bfloat16), card.capability >= (8, 0), query.shape[-1]
    if card.capability >= (9, 0) and torch.backends.cuda.cudnn_sdp_enabled() and half and size % 8 == 0 and size <= 128:
        return "cudnn"
    if ampere and half and mask is None and size <= 256:
        return "flash"
    alignment = 8 if half else 4 if ampere else 1
    grouped = query.shape[1] != key.shape[1]
    if not grouped and size % alignment == 0 and (ampere or dtype != torch.bfloat16):
        return "efficient"
    return "math"


def _attention_by_cpu(query, key, value, mask, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
    """torch would call the device's own kernel, which a CPU build lacks."""
    if torch.is_autocast_enabled(query.device.type):
        query, key, value = (each.to(torch.get_autocast_dtype(query.device.type)) for each in (query, key, value))
    if query.shape[1] != key.shape[1] and not enable_gqa:
        raise RuntimeError("the numbers of query heads and key heads differ")
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -torch.inf)
    if dropout_p:
        plain = torch.ops.aten._scaled_dot_product_attention_math
        return plain(query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]
    fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return fused(
        query, key, value, 0.0, is_causal, attn_mask=mask if mask is None else mask.to(query.dtype), scale=scale
    )[0]


def _nothing(*arguments, **options):
    return None


def _returns(value):
    return lambda *arguments, **options: value


def _cuda(watch):
    card = watch.card
    major, minor = card.capability
    properties = SimpleNamespace(name=card.name, total_memory=card.memory, major=major, minor=minor)
    idle = ["_lazy_init", "set_device", "empty_cache", "set_sync_debug_mode", "manual_seed_all"]
    return [
        mock.patch.object(Recorder, "record", rerunning),
        mock.patch.multiple(torch.cuda, **dict.fromkeys(idle, _nothing)),
        mock.patch.multiple(
            torch.cuda,
            is_available=_returns(True),
            device_count=_returns(1),
            current_device=_returns(0),
            is_current_stream_capturing=_returns(False),
            get_device_name=_returns(card.name),
            get_device_capability=_returns(card.capability),
            get_device_properties=_returns(properties),
            is_bf16_supported=lambda including_emulation=True: including_emulation or major >= 8,
            manual_seed=torch.default_generator.manual_seed,
            synchronize=lambda device=None: watch.wait("synchronize"),
            mem_get_info=lambda device=None: (card.memory - watch.memory, card.memory),
            memory_allocated=lambda device=None: watch.memory,
            memory_reserved=lambda device=None: watch.memory,
            max_memory_allocated=lambda device=None: watch.peak_memory,
            reset_peak_memory_stats=lambda device=None: setattr(watch, "peak_memory", watch.memory),
            set_per_process_memory_fraction=lambda share, device=None: setattr(watch, "memory_fraction", share),
            get_per_process_memory_fraction=lambda device=None: watch.memory_fraction,
            # Activation checkpointing saves and restores these. The device's numbers come from the CPU's generator.
            get_rng_state=lambda device=None: torch.get_rng_state(),
            set_rng_state=_nothing,
        ),
    ]


def _mps(watch):
    card = watch.card
    return [
        mock.patch.multiple(
            torch.backends.mps,
            is_available=_returns(True),
            is_built=_returns(True),
            is_macos_or_newer=_returns(True),
            get_name=_returns(card.name),
        ),
        mock.patch.multiple(
            torch.mps,
            is_available=_returns(True),
            empty_cache=_nothing,
            manual_seed=torch.default_generator.manual_seed,
            synchronize=lambda: watch.wait("synchronize"),
            recommended_max_memory=_returns(card.memory),
            current_allocated_memory=lambda: watch.memory,
            driver_allocated_memory=lambda: watch.memory,
            set_per_process_memory_fraction=lambda share: setattr(watch, "memory_fraction", share),
            get_rng_state=lambda device=None: torch.get_rng_state(),
            set_rng_state=_nothing,
        ),
    ]


def _tensors(watch):
    card, real_attention, real_generator = watch.card, F.scaled_dot_product_attention, torch.Generator

    def attention(query, key, value, attn_mask=None, *arguments, **options):
        if not isinstance(query, OnDevice):
            return real_attention(query, key, value, attn_mask, *arguments, **options)
        watch.attention[attention_kernel(card, query, key, attn_mask)] += 1
        return _attention_by_cpu(query, key, value, attn_mask, *arguments, **options)

    def pin_memory(tensor):
        if card.type == "mps" or isinstance(tensor, OnDevice):
            raise RuntimeError(f"cannot pin a tensor on {tensor.device} for {card.name}")
        return tensor

    class Generator(real_generator):
        def __new__(cls, device="cpu"):
            return real_generator()

    return [
        mock.patch.object(F, "scaled_dot_product_attention", attention),
        mock.patch.object(torch.Tensor, "pin_memory", pin_memory),
        mock.patch.object(torch, "Generator", Generator),
        mock.patch.object(torch.nn.Parameter, "data", DATA),
        mock.patch.object(torch, "_has_compatible_shallow_copy_type", _returns(True)),
        torch._dynamo.config.patch(disable=True),
    ]
