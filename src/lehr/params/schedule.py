"""The learning-rate schedule: as users write it in tokens, and as the loop reads it in steps."""

import math
from typing import Literal

from pydantic import Field

from lehr.params.base import Settings, Span, length_of

COOLED_SHARE = 0.2
"""A learning rate that ends at this share of its peak, or below, has cooled down."""

DecayShape = Literal["linear", "cosine", "sqrt"]
DEFAULT_WARMUP_STEPS = 20  # Not a share of the run, so that a longer run can reuse a shorter one's checkpoints.


def snap(tokens: float, batch: int) -> int:
    """The whole number of steps nearest to a token count, and at least one."""
    return max(1, int(tokens / batch + 0.5))


class Decay(Settings):
    """A fall from the rate in force at `start` to `floor` times the peak."""

    start: int
    steps: int
    shape: DecayShape
    floor: float

    def remaining(self, step: int) -> float:
        """The share of the fall that is still ahead at a step."""
        progress = min(1.0, (step - self.start) / self.steps)
        if self.shape == "cosine":
            return 0.5 * (1 + math.cos(math.pi * progress))
        return 1 - (math.sqrt(progress) if self.shape == "sqrt" else progress)


class LearningRateCurve(Settings):
    """The rate at every step, as a multiple of the peak."""

    steps: int
    warmup: int
    decays: tuple[Decay, ...] = ()

    def multiplier(self, step: int) -> float:
        """The multiple for the update that takes the model from `step` to `step + 1`."""
        return self._decayed(step) * min(1.0, (step + 1) / max(1, self.warmup))

    def _decayed(self, step: int) -> float:
        """What the decays have left of the peak at a step, whatever the warm-up does."""
        level = 1.0
        ends = [decay.start for decay in self.decays[1:]] + [step]
        for decay, end in zip(self.decays, ends, strict=False):
            if step > decay.start:
                floor = min(decay.floor, level)
                level = floor + (level - floor) * decay.remaining(min(step, end))
        return level

    def until(self, step: int) -> "LearningRateCurve":
        """The first `step` steps, without anything that has not yet changed a rate."""
        return LearningRateCurve(steps=step, warmup=self.warmup, decays=tuple(d for d in self.decays if d.start < step))

    def branch(self, decay: Decay) -> "LearningRateCurve":
        """The curve of a cooldown that leaves this one."""
        trunk = self.until(decay.start)
        return LearningRateCurve(steps=decay.start + decay.steps, warmup=self.warmup, decays=(*trunk.decays, decay))

    @property
    def stable(self) -> int:
        """The step at which the last decay starts."""
        return self.decays[-1].start if self.decays else self.steps

    @property
    def cooled(self) -> bool:
        """Whether the run's learning rate really came down, to a fifth of the peak or less.

        A decay's last update is one step short of its floor, so that one may be at a quarter. A decay of a step or two
        ends far above its floor, and does not count.
        """
        return self._decayed(self.steps) <= COOLED_SHARE and self._decayed(self.steps - 1) <= 0.25


class Schedule(Settings):
    """The `schedule` block."""

    name: Literal["wsd", "cosine"] = "wsd"
    """Warmup-stable-decay, or a cosine from the end of the warm-up."""
    warmup: Span | None = None
    """Tokens of warm-up, or up to 1.0 a share of the run. The default is 20 steps, or half of a shorter run than 40."""
    decay: Span = 0.6
    """Under `wsd`, the tokens of the final decay, or up to 1 a share of the run. 0 ends at the peak rate."""
    shape: DecayShape = "linear"
    """Under `wsd`, the form of the decay. `sqrt` is 1 - sqrt(progress)."""
    floor: float = Field(0.0, ge=0, le=1)
    """The final rate, as a share of the peak."""

    def curve(self, steps: int, batch: int) -> LearningRateCurve:
        """This schedule over a run of `steps` batches of `batch` tokens."""

        def in_steps(span: float) -> int:
            return 0 if span == 0 else snap(length_of(span, steps * batch), batch)

        warmup = min(DEFAULT_WARMUP_STEPS, steps // 2) if self.warmup is None else in_steps(self.warmup)
        if self.name == "cosine":
            length, shape = max(1, steps - warmup), "cosine"
        elif self.decay == 1:  # Nobody means a decay of one token.
            length, shape = steps, self.shape
        else:
            length, shape = in_steps(self.decay), self.shape
        if length > steps:
            raise ValueError(f"the decay, {length * batch:,} tokens, is longer than the run, {steps * batch:,}.")
        decay = Decay.model_validate({"start": steps - length, "steps": length, "shape": shape, "floor": self.floor})
        return LearningRateCurve(steps=steps, warmup=warmup, decays=(decay,) if length else ())
