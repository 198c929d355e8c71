"""Tiny models in which every weight matters, and a step of training for them."""

from unittest import mock

import torch

from lehr.model.kernels import stacks
from lehr.model.language_model import Batch
from lehr.model.ternary import trits
from lehr.model.ternary.layers import Ternary
from lehr.model.transformer import Transformer
from lehr.params.model import Shape
from lehr.params.optimizer import OptimizerSettings
from lehr.train.optim.optimizers import build_optimizer

VOCABULARY = 50
SMALL = {"layers": 2, "width": 24, "heads": 2, "context": 32, "window": 5, "modes": 7, "chunk": 8}
SHAPES = {
    "attention": {},
    "llama": {"qk_norm": False, "kv_heads": 1, "tied_embeddings": True},
    "window": {"pattern": "W", "kv_heads": 1},
    "spectral": {"pattern": "S"},
    "linear": {"pattern": "L"},
    "no-mixer": {"pattern": "N"},
    "experts": {"experts": 4},
    "passes": {"experts": 3, "active_experts": 1, "expert_passes": 4},
    "bottleneck": {"codebook": 16},
    "ternary": {"weights": "ternary", "tied_embeddings": True},
    "all": {"layers": 5, "pattern": "SLWAN", "experts": 3, "expert_passes": 2, "codebook": 16},
}
SHAPES["all-ternary"] = SHAPES["all"] | {"weights": "ternary"}


@torch.no_grad()
def scrambled(seed=0, **shape):
    """A new model's blocks are the identity, which would hide most faults."""
    torch.manual_seed(seed)
    model = Transformer(Shape(**SMALL | shape), VOCABULARY)
    for parameter in model.parameters():
        parameter.normal_(*((1.0, 0.2) if parameter.ndim == 1 else (0.0, parameter.shape[1] ** -0.5)))
    for part in model.modules():
        if isinstance(part, Ternary):
            part.packed.copy_(trits.pack(torch.randint(-1, 2, part.shape)))
            part.scales += torch.randint_like(part.scales, -3, 4)
    return model


def as_on_a_gpu():
    """A context in which the CPU takes a GPU's way: stacks, grouped products and unpacked copies."""
    return mock.patch.object(stacks, "PLAIN_DEVICES", ())


def rerunning(recorder, function, device):
    """Stands in for `Recorder.record` without a GPU. Each replay runs the function again, as it ran at first."""
    grad = torch.is_grad_enabled()
    autocast = {"enabled": torch.is_autocast_enabled(device.type), "dtype": torch.get_autocast_dtype(device.type)}

    def replay():
        with torch.set_grad_enabled(grad), torch.autocast(device.type, **autocast):
            return function().detach()

    replay()
    return replay


def some_ids(rows, length, seed=0):
    return torch.randint(VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(seed))


def optimizer_of(model, **settings):
    return build_optimizer(model, OptimizerSettings(**settings), torch.float32)


def backward(model, ids, micro_batch=None):
    """Gradients of the mean next-token loss, and that loss."""
    total = 0.0
    for rows in ids.split(micro_batch or len(ids)):
        loss = model(Batch(rows[:, :-1], rows[:, 1:])) / ids[:, 1:].numel()
        loss.backward()
        total += loss.detach()
    return total


def gradients_of(model):
    """What the backward passes left, in parameters and in probes."""
    parts = model.trainable_parts().items()
    return {name: getattr(part, "probe", part).grad.clone() for name, part in parts}


def copy_of(tensors):
    return {name: tensor.clone() for name, tensor in tensors.items()}


def changed(before, after):
    return {name for name in before if not torch.equal(before[name], after[name])}
