"""Compiling, activation checkpointing and data parallelism. None of them renames a parameter."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from lehr.console import warn
from lehr.model.base import LanguageModel
from lehr.model.loss import softmax_gradient
from lehr.train.ranks import Ranks

# The training FLOPs from which compiling saves more time than it takes.
_REPAYS = {"cpu": 5e13, "cuda": 5e15}


def compile_repays(flops: float, device: torch.device) -> bool:
    """Resolve `compile: auto`. It goes by the size of the run, so that a resume decides as the start did."""
    return flops >= _REPAYS[device.type]


def compile_model(model: LanguageModel, trial: Callable[[], object], dynamic: bool) -> bool:
    """Compile each block and the loss, and run `trial`. If that fails, warn and go back to eager."""
    for layer in model.layers():
        layer.compile(dynamic=dynamic)
    model.softmax = torch.compile(softmax_gradient, dynamic=dynamic)
    try:
        trial()
    except torch._dynamo.exc.TorchDynamoException as error:
        warn(f"torch.compile failed, so this run goes on without it: {str(error).strip().splitlines()[0]}")
        for layer in model.layers():
            layer._compiled_call_impl = None
        model.softmax = softmax_gradient
        return False
    return True


def checkpoint_activations(model: LanguageModel) -> None:
    """Make each block keep only its input for the backward pass."""
    from torch.utils.checkpoint import checkpoint

    for layer in model.layers():
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)


def data_parallel(model: LanguageModel, ranks: Ranks, uneven: bool) -> nn.Module:
    """The module whose backward pass averages gradients over the ranks."""
    if ranks.size == 1 or not any(parameter.requires_grad for parameter in model.parameters()):
        return model
    return nn.parallel.DistributedDataParallel(
        model,
        broadcast_buffers=False,
        # This also stops DDP from reordering its buckets after the first step, which would change the order of a
        # sum, and so the bits, at every resume.
        find_unused_parameters=uneven or ranks.device.type == "cpu",
    )
