"""Model shapes in the proportions of a ladder's own, so that a law's advice can be built."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from lehr.params.model import Shape

_WIDTH_STEP = 8
_DEFAULT_HEAD_SIZE = 64
_FOLLOW_THE_WIDTH = ("feed_forward", "expert_width", "codes")
_MOST_LAYERS = 256
_MOST_STEPS = 4096  # Of width or of depth.


class ShapeFamily:
    """The shapes of a ladder, continued to any size.

    What the ladder holds fixed, such as the layers or the number of heads, stays fixed. The law knows of nothing else.
    """

    def __init__(self, shapes: Sequence[Shape], vocab_size: int, with_embeddings: bool) -> None:
        self.shapes = list(shapes)
        self.vocab_size = vocab_size
        self.with_embeddings = with_embeddings

    def size(self, shape: Shape) -> int:
        """Count a shape's parameters as the law does."""
        return shape.parameters(self.vocab_size) if self.with_embeddings else shape.non_embedding_parameters()

    def closest_member(self, size: float) -> Shape:
        """Return the one of the ladder's own shapes that is nearest to a size."""
        return min(self.shapes, key=lambda shape: self._distance(shape, size))

    def shape_for(self, size: float) -> Shape:
        """Return the shape in the ladder's proportions that is nearest to a size."""
        template = self.closest_member(size)
        if len({shape.width for shape in self.shapes}) == 1 and len({shape.layers for shape in self.shapes}) > 1:
            candidates = self._around(size, lambda layers: template.model_copy(update={"layers": layers}), step=1)
        else:
            candidates = []
            for layers in self._depths(size):
                candidates += self._around(size, partial(self._resized, template, layers), self._width_step(template))
        return min([template, *candidates], key=lambda shape: self._distance(shape, size))

    def _distance(self, shape: Shape, size: float) -> float:
        return abs(math.log(self.size(shape) / size))

    def _depths(self, size: float) -> set[int]:
        """Return the numbers of layers on either side of the ladder's trend."""
        log_sizes = np.log([self.size(shape) for shape in self.shapes])
        layers = [shape.layers for shape in self.shapes]
        if len(set(layers)) == 1 or len(set(log_sizes)) == 1:
            return {layers[0]}
        trend = math.exp(np.polyval(np.polyfit(log_sizes, np.log(layers), 1), math.log(size)))
        trend = min(max(1, trend), _MOST_LAYERS)
        return {math.floor(trend), math.ceil(trend)}

    def _around(self, size: float, build: Callable[[int], Shape], step: int) -> list[Shape]:
        """Of the shapes that are built from the multiples of a step, return those next below and above a size."""
        values = range(step, _MOST_STEPS * step, step)
        above = bisect_left(values, size, key=lambda value: self.size(build(value)))
        return [build(value) for value in values[max(0, above - 1) : above + 1]]

    def _width_step(self, template: Shape) -> int:
        """Return what a width has to be a multiple of, for whole heads of an even size."""
        if self._keeps_heads:
            return math.lcm(_WIDTH_STEP, 2 * template.query_heads)
        head_size = template.head_size if template.heads else _DEFAULT_HEAD_SIZE
        heads_of_a_key = template.query_heads // template.key_heads
        return head_size * heads_of_a_key

    @property
    def _keeps_heads(self) -> bool:
        """Whether the ladder fixes the number of heads. Otherwise it adds heads as it grows wider."""
        return len({shape.query_heads for shape in self.shapes}) == 1

    def _resized(self, template: Shape, layers: int, width: int) -> Shape:
        changes: dict[str, Any] = {"layers": layers, "width": width}
        for key in _FOLLOW_THE_WIDTH:
            if getattr(template, key):
                changes[key] = max(1, round(getattr(template, key) * width / template.width))
        if self._keeps_heads:
            changes["heads"] = template.query_heads
        elif template.heads:
            changes["heads"] = width // template.head_size
        if template.kv_heads and not self._keeps_heads:
            heads = changes.get("heads") or width // _DEFAULT_HEAD_SIZE
            changes["kv_heads"] = heads * template.kv_heads // template.query_heads
        return template.model_copy(update=changes)
