"""The decorators that make a class or a function a plug-in. docs/plugins.md is the guide.

A project lists its files under `plugins` in params.yaml, and then uses a plug-in by the name of its class or function.
The arguments that follow those which lehr passes are the plug-in's own settings.
"""

from typing import TypeVar

KIND_ATTRIBUTE = "_lehr_plugin_kind"
Definition = TypeVar("Definition")


def mixer(module_class: Definition) -> Definition:
    """A layer that mixes positions, in place of attention. params.yaml names it as `model.mixer`.

    It is an `nn.Module` with `__init__(self, shape, ...)` and `forward(self, x)`, from [rows, length, width] to the
    same. `forward` may also take `positions`, for rotary embeddings, and `state`, a cache for generation.
    """
    return _marked(module_class, "mixer")


def feed_forward(module_class: Definition) -> Definition:
    """A layer that works on each position alone, in place of SwiGLU. params.yaml names it as `model.mlp`.

    It is an `nn.Module` with `__init__(self, shape, ...)` and `forward(self, x)`.
    """
    return _marked(module_class, "feed-forward")


def optimizer_rule(rule_class: Definition) -> Definition:
    """An update for the blocks' matrices, in place of Muon or AdamW. params.yaml names it as `optimizer.rule`.

    `init_state(self, weight)` returns a weight's state, as tensors by name. `update(self, weight, gradient, state,
    multiplier)` changes the weight and the state in place. `multiplier` is the schedule's, from 0 to 1.
    """
    return _marked(rule_class, "optimiser rule")


def objective(function: Definition) -> Definition:
    """A loss, in place of the cross-entropy. params.yaml names it as `objective`.

    `function(model, batch, ...)` returns the loss, summed over the batch's targets. It may also return a pair of that
    and a dictionary of other sums, which go into the log.
    """
    return _marked(function, "objective")


def reward(function: Definition) -> Definition:
    """What a reply is worth in reinforcement learning. params.yaml names it as `reward`.

    `function(reply, record, ...)` returns a number, and more is better. `record` has the fields of the prompt's row.
    """
    return _marked(function, "reward")


def text_filter(function: Definition) -> Definition:
    """A test or a change of each document of a source. params.yaml lists it in the source's `filters`.

    `function(text, ...)` returns True to keep the document, False or None to drop it, or the text to use instead.
    """
    return _marked(function, "text filter")


def _marked(definition: Definition, kind: str) -> Definition:
    setattr(definition, KIND_ATTRIBUTE, kind)
    return definition
