"""Every private name of torch that lehr uses, and its way around the compiler. Any release of torch may change them.

Each name is here because it has no public equal: torch's optimisers use the fused and multi-tensor kernels too, but
offer no way to skip a step on the device without importing the compiler.
"""

from collections.abc import Callable
from functools import cache
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor

from lehr.errors import LehrError

_TESTED_VERSIONS = "torch>=2.11,<2.17"
_resolved = cache(resolve_name)


def _private(name: str) -> Callable[..., Any]:
    """Wrap a private function of torch, so that the error says what to do if it has gone or takes other arguments."""

    def call(*arguments: Any, **options: Any) -> Any:
        try:
            return _resolved(name)(*arguments, **options)
        except (ImportError, AttributeError, TypeError) as error:
            cause = str(error).partition("\n")[0]
            raise LehrError(
                f"lehr calls {name.replace(':', '.')}, which is private to torch and fails in torch "
                f"{torch.__version__}: {cause}. Upgrade lehr, or run: pip install '{_TESTED_VERSIONS}'"
            ) from error

    return call


fused_adamw_ = _private("torch:_fused_adamw_")

# One launch for a whole list of tensors.
foreach_copy_ = _private("torch:_foreach_copy_")
foreach_mul_ = _private("torch:_foreach_mul_")
foreach_sub_ = _private("torch:_foreach_sub_")
foreach_norm = _private("torch:_foreach_norm")

version_of = _private("torch:Tensor._version.__get__")
"""How often a tensor has been changed in place."""

onednn_linear = _private("torch:ops.mkldnn._linear_pointwise")
onednn_packed = _private("torch:ops.mkldnn._reorder_linear_weight")
"""A weight in the layout that `onednn_linear` would else copy it into at each call."""

set_allocator_settings = _private("torch._C:_accelerator_setAllocatorSettings")
"""Change what the GPU's allocator read from the environment as it started."""

default_store = _private("torch.distributed.distributed_c10d:_get_default_store")
"""The key-value store that the ranks met at."""

compiler_settings = _private("torch._dynamo.config:patch")
"""A context in which the compiler has other settings."""

_compiler_counters = _private("torch._dynamo.utils:counters.get")


def graphs_built() -> int:
    """Return the number of graphs that torch.compile has built in this process."""
    return _compiler_counters("stats", {}).get("unique_graphs", 0)


def eagerly(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Call a function outside any compiled graph. The usual decorator would import the compiler into every run."""
    if torch.compiler.is_compiling():
        return torch.compiler.disable(function)(*arguments)
    return function(*arguments)
