"""Steering a transformers model to the quickest of torch's kernels. Its names and weights stay as they are."""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.pytorch_utils import Conv1D

from lehr.model.cache import Cache
from lehr.model.four_bit import FourBitLinear
from lehr.model.kernels.fused import is_eager_cpu, rms_norm
from lehr.model.kernels.matmul import linear, plus_linear
from lehr.model.mixers.attention import attend, attend_with_cache, can_share_keys

Forward = Callable[..., Tensor]


class OwnMask(Exception):
    """A model decides by itself which tokens attend to which, so it needs its own cache."""


decoding: ContextVar[tuple[Cache, Tensor | None] | None] = ContextVar("decoding", default=None)
"""During `decode`, the cache and its mask. Not every model would hand a further argument down to its attention."""


def use_fast_kernels(model: nn.Module) -> None:
    """Give a model lehr's products, norms, adapters and attention. A layer keeps its name, but gets a subclass."""
    AttentionInterface.register("sdpa", _attention)
    # A block may hold a CUDA kernel, which cannot be tried here. So the final norm is tried for all of its class.
    in_blocks = {part for each in model.modules() if isinstance(each, nn.ModuleList) for part in each.modules()}
    forwards: dict[type, Forward] = {nn.Linear: _linear, Conv1D: _transposed_linear}
    forwards |= {type(each): _norm for each in model.modules() if each not in in_blocks and _is_plain_rms_norm(each)}
    module: Any
    for module in model.modules():
        module.takes_lehrs_attention = True
        is_adapted = type(module).__name__ == "Linear" and hasattr(module, "lora_A")
        forward = _adapted if is_adapted else forwards.get(type(module))
        if forward and not hasattr(module, "own_forward"):
            module.__class__ = _subclass(module.__class__, forward)


@cache
def _subclass(original: Any, forward: Forward) -> type:
    return type(original.__name__, (original,), {"forward": forward, "own_forward": original.forward})


def _linear(module: Any, input: Tensor) -> Tensor:
    if not input.is_cpu:
        return module.own_forward(input)
    outputs = linear(input.contiguous(), module.weight)  # Given a slice, torch would copy the weight for each row.
    return outputs if module.bias is None else outputs + module.bias


def _transposed_linear(module: Any, x: Tensor) -> Tensor:
    """GPT-2's projection, which is called Conv1D."""
    return linear(x, module.weight.T) + module.bias if x.is_cpu else module.own_forward(x)


def _adapted(module: Any, x: Tensor) -> Tensor:
    """peft's own would copy the inputs to fp32, and make two more passes over the outputs."""
    if module.merged or module.disable_adapters:
        return module.own_forward(x)
    down, up = module.lora_A["default"].weight, module.lora_B["default"].weight
    narrow = linear(module.lora_dropout["default"](x), down.to(x.dtype)) * module.scaling["default"]
    base = module.base_layer
    # In half precision, a small update would vanish if it were added to outputs that are rounded already. So it goes
    # into the frozen product, which sums in fp32.
    if isinstance(base, FourBitLinear):
        return base(x, linear(narrow, up.to(narrow.dtype)))
    if not (hasattr(base, "own_forward") and base.weight.dtype == narrow.dtype != torch.float32):
        return plus_linear(base(x), narrow, up)
    update = F.linear(narrow, up.to(narrow.dtype), base.bias)
    return plus_linear(update, x, base.weight.T if isinstance(base, Conv1D) else base.weight)


def _norm(module: Any, hidden_states: Tensor) -> Tensor:
    gain = getattr(module, "weight", None)  # Some of Gemma 3n's have none.
    if gain is not None and is_eager_cpu(hidden_states) and hidden_states.dtype == gain.dtype and gain.ndim == 1:
        return rms_norm(hidden_states, gain, module.variance_epsilon)
    return module.own_forward(hidden_states)


@torch.no_grad()
def _is_plain_rms_norm(module: Any) -> bool:
    """Find out by trying. Others of that name take a gate, add 1 to their gain, or subtract the mean."""
    if not hasattr(module, "variance_epsilon") or len(inspect.signature(module.forward).parameters) != 1:
        return False
    parameters = dict(module.named_parameters())
    if list(parameters) != ["weight"] or module.weight.ndim != 1:
        return False
    gain = torch.linspace(0.5, 2, len(module.weight))
    inputs = (gain.flip(0) / 100)[None, None]
    found = torch.func.functional_call(module, {"weight": gain}, inputs)
    return torch.allclose(found, rms_norm(inputs, gain, module.variance_epsilon))


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, *rest: Any, **options: Any
) -> Any:
    """Stand in for transformers' `sdpa`: with lehr's cache while it decodes, and on a CPU with lehr's kernels."""
    if not getattr(module, "takes_lehrs_attention", False):  # The caller's other models may have padded rows.
        return sdpa_attention_forward(module, query, key, value, attention_mask, *rest, **options)
    # The compiler cannot trace a context variable, and never decodes.
    if not torch.compiler.is_compiling() and (reading := decoding.get()):
        cache, mask = reading
        # One token needs no causal mask or window. So unless lehr has passed a mask in, this one is the model's own.
        if mask is None and attention_mask is not None and query.shape[2] == 1:
            raise OwnMask
        window = options.get("sliding_window")
        mixed = attend_with_cache(_rescaled(query, options), key, value, cache.states[module], mask, window)
        return mixed.transpose(1, 2).contiguous(), None
    if query.is_cpu and not rest and _is_causal_alone(module, query, key, attention_mask, options):
        return attend(_rescaled(query, options), key, value, attention_mask).transpose(1, 2).contiguous(), None

    # Keep grouped-query models off the math kernel, which transformers sends them to on a T4 and in fp32.
    groups = query.shape[1] // key.shape[1]
    if groups > 1 and query.device.type == "cuda" and not can_share_keys(query, attention_mask):
        key = key.repeat_interleave(groups, 1)
        value = value.repeat_interleave(groups, 1)
        # transformers reads the number of groups from the module, and would repeat the heads once more.
        module = SimpleNamespace(is_causal=getattr(module, "is_causal", True))
    return sdpa_attention_forward(module, query, key, value, attention_mask, *rest, **options)


def _rescaled(query: Tensor, options: dict[str, Any]) -> Tensor:
    """lehr's attention has the usual scale, so the queries carry any other."""
    usual = query.shape[-1] ** -0.5
    return query if options.get("scaling") in (None, usual) else query * (options["scaling"] / usual)


def _is_causal_alone(module: Any, query: Tensor, key: Tensor, mask: Tensor | None, options: dict[str, Any]) -> bool:
    """Whether a call asks for no more than `attend` does."""
    is_causal = getattr(module, "is_causal", True) and options.get("is_causal") is not False
    has_extras = options.get("dropout") or any(options.get(name) is not None for name in ("position_bias", "softcap"))
    has_scores = mask is not None and mask.dtype != torch.bool
    return is_causal and query.shape[2] == key.shape[2] and not (has_extras or has_scores)
