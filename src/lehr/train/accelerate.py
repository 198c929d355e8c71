"""Compiling, activation checkpointing and data parallelism. None of them renames a parameter."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import nn

from lehr.console import warn
from lehr.errors import LehrError
from lehr.model.base import LanguageModel
from lehr.model.loss import softmax_gradient
from lehr.train.ranks import Ranks

# The training FLOPs from which compiling saves more time than it takes. On a CPU it takes 20 s or more, and saves 1 to
# 2% at 1e11 FLOPs a second. The GPU's figure is an estimate: a minute, for a quarter of the time on a T4.
_REPAYS = {"cpu": 2e14, "cuda": 5e15}


def compile_repays(flops: float, device: torch.device) -> bool:
    """Resolve `compile: auto`. It goes by the size of the run, so that a resume decides as the start did."""
    return flops >= _REPAYS[device.type]


def compile_model(model: LanguageModel, trial: Callable[[], object], dynamic: bool, retriable: bool = True) -> bool:
    """Compile each block and the loss, and run `trial`. If that fails, warn and go back to eager.

    A trial that is not `retriable` must not fail half-way, so torch itself falls back there, as it does whenever a
    later recompilation fails.
    """
    from torch._dynamo import config

    config.suppress_errors = not retriable
    try:
        for layer in model.layers():
            layer.compile(dynamic=dynamic)
        model.softmax = torch.compile(softmax_gradient, dynamic=dynamic)
        trial()
    except LehrError:
        raise
    except Exception as error:  # The compiler raises many kinds. One that is not its fault comes again in eager.
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        warn(f"torch.compile failed, so this run goes on without it: {cause}")
        uncompile(model)
        return False
    config.suppress_errors = True
    return True


def uncompile(model: LanguageModel) -> None:
    """Go back to eager."""
    for layer in model.layers():
        layer._compiled_call_impl = None
    model.softmax = softmax_gradient


@contextmanager
def checkpointed_activations(model: LanguageModel) -> Iterator[None]:
    """Make each block keep only its input for the backward pass."""
    from torch.utils.checkpoint import checkpoint

    originals = [(layer, layer.forward) for layer in model.layers()]
    for layer, forward in originals:
        layer.forward = partial(checkpoint, forward, use_reentrant=False)
    yield
    for layer, forward in originals:
        layer.forward = forward


def data_parallel(model: LanguageModel, ranks: Ranks) -> nn.Module:
    """The module whose backward pass averages gradients over the ranks."""
    if ranks.size == 1 or not any(parameter.requires_grad for parameter in model.parameters()):
        return model
    with warnings.catch_warnings():
        # Its successor is missing from torch 2.11, and does not mean quite the same.
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
        # An expert or an encoder may see nothing of a batch. Looking for such parts also stops DDP from reordering
        # its buckets after the first step, which would change the order of a sum, and so the bits, at every resume.
        return nn.parallel.DistributedDataParallel(model, broadcast_buffers=False, find_unused_parameters=True)
