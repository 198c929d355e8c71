"""A project's own mixer or feed-forward inside a block, and the checks that it must pass before any training."""

import inspect

import torch
from safetensors.torch import save
from torch import Tensor, nn

from lehr.errors import LehrError
from lehr.model.cache import State
from lehr.model.measure import Cost
from lehr.model.mixers.attention import Positions
from lehr.params.model import Shape
from lehr.params.plugin_use import PluginRecord, PluginUse
from lehr.registry.lookup import Plugin, blaming

_TRIAL_LENGTH = 12


class PluginLayer(nn.Module):
    """Gives a user's module only the arguments that it takes, so that the simplest is just `forward(x)`."""

    def __init__(self, plugin: Plugin, use: PluginUse, shape: Shape) -> None:
        super().__init__()
        self.shape, self.file_name = shape, plugin.file.name
        self.layer = plugin.with_settings(use)(shape)
        if not isinstance(self.layer, nn.Module):
            raise LehrError(f"{plugin} must be a subclass of torch.nn.Module.")
        arguments = inspect.signature(self.layer.forward).parameters
        self.takes_positions, self.takes_state = "positions" in arguments, "state" in arguments
        self.cost = Cost(flops=int(getattr(self.layer, "mixing_flops", 0)))

    def forward(self, inputs: Tensor, positions: Positions | None = None, state: State | None = None) -> Tensor:
        """[rows, length, width] to the same. During generation, a mixer is given the new tokens and its `state`."""
        if state is None or self.takes_state:
            return self._call(inputs, positions, state)
        # The module keeps no cache, so it reads every token so far again. That is slower, and gives the same.
        seen = torch.cat([state["inputs"], inputs], 1) if state else inputs
        state["inputs"] = seen
        return self._call(seen, _from_the_start(self.shape, seen), None)[:, -inputs.shape[1] :]

    def _call(self, inputs: Tensor, positions: Positions | None, state: State | None) -> Tensor:
        extras: dict[str, object] = {}
        if self.takes_positions:
            extras["positions"] = positions
        if self.takes_state:
            extras["state"] = state
        return self.layer(inputs, **extras)


class RecordedLayer(nn.Module):
    """Stands in for a plug-in on the meta device, with the sizes that `examine` found. So no user's code runs there."""

    def __init__(self, record: PluginRecord, shape: Shape) -> None:
        super().__init__()
        rows, rest = divmod(record.parameters, shape.width)
        self.weights = nn.ParameterList([torch.empty(rows, shape.width), torch.empty(rest)])
        self.cost = Cost(flops=record.flops_per_token - 6 * record.parameters, fp32_activations=4 * shape.width)


def _from_the_start(shape: Shape, inputs: Tensor) -> Positions:
    return Positions.of(shape, torch.arange(inputs.shape[1], device=inputs.device)[None])


def examine(plugin: Plugin, use: PluginUse, shape: Shape) -> PluginRecord:
    """Build one layer on the CPU, check it and count it."""
    with blaming(plugin.file, f"{plugin.name} fails at width {shape.width}"), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        layer = PluginLayer(plugin, use, shape).eval()
        save({name: tensor.contiguous() for name, tensor in layer.state_dict().items()})  # It refuses tied tensors.
        with torch.no_grad():
            for parameter in layer.parameters():  # A projection that starts at zero would hide any leak.
                parameter.add_(torch.randn_like(parameter), alpha=shape.width**-0.5)
            _check_outputs(plugin, layer, shape)
        parameters = sum(parameter.numel() for parameter in layer.parameters())
    return PluginRecord(code=plugin.code, parameters=parameters, flops_per_token=6 * parameters + layer.cost.flops)


def _check_outputs(plugin: Plugin, layer: PluginLayer, shape: Shape) -> None:
    """A layer that sees later tokens would reach a loss that looks like a discovery."""
    inputs = torch.randn(2, min(_TRIAL_LENGTH, shape.context), shape.width)
    positions = _from_the_start(shape, inputs)
    outputs = layer(inputs.clone(), positions)
    if not isinstance(outputs, Tensor) or outputs.shape != inputs.shape:
        found = list(outputs.shape) if isinstance(outputs, Tensor) else f"a {type(outputs).__name__}"
        raise LehrError(f"{plugin} must return the shape of its input, {list(inputs.shape)}, and returns {found}.")

    for token in range(inputs.shape[1]):
        changed = inputs.clone()
        changed[0, token] = torch.randn(shape.width)
        moved = _differs(layer(changed, positions), outputs)  # [rows, length]
        if moved[0, :token].any():
            raise LehrError(f"{plugin} is not causal: token {token} changes the output at an earlier position.")
        if moved[1].any():
            raise LehrError(f"{plugin} lets one sequence of a batch change the output of another.")
        if plugin.kind == "feed-forward" and moved[0, token + 1 :].any():
            raise LehrError(f"{plugin} mixes positions, which generation and packing allow only a mixer to do.")

    if plugin.kind == "mixer":
        state: State = {}
        for token in range(inputs.shape[1]):
            position = Positions.of(shape, torch.tensor([[token]]))
            if _differs(layer(inputs[:, token, None].clone(), position, state), outputs[:, token, None]).any():
                raise LehrError(f"{plugin} gives token {token} another output in generation than in a whole sequence.")


def _differs(outputs: Tensor, expected: Tensor) -> Tensor:
    """For each position, whether two outputs differ by more than rounding."""
    return (outputs - expected).abs().amax(-1) > 1e-3 * expected.abs().max()
