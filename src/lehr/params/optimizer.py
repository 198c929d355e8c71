"""Settings of the optimisers, and of the learning-rate schedule: in tokens for users, and in steps for the loop."""

import math
from typing import Literal

from pydantic import Field

from lehr.errors import LehrError
from lehr.params.base import Fraction, Positive, Settings, Span, length_of
from lehr.params.plugin_use import Use

COOLED_SHARE = 0.2
"""A learning rate that ends at this share of its peak, or below, has cooled down."""

DecayShape = Literal["linear", "cosine", "sqrt"]
DEFAULT_WARMUP_STEPS = 20  # Not a share of the run, so that a longer run can reuse a shorter one's checkpoints.


class OptimizerSettings(Settings):
    """The `optimizer` block."""

    name: Literal["muon", "adamw"] = "muon"
    """`muon` is Muon for the blocks' matrices and AdamW for the rest. `adamw` is AdamW alone."""
    lr: Positive | None = None
    """The peak learning rate. The default is 0.03 for Muon, and 0.003 × (width / 128)^-0.5 for AdamW."""
    embedding_lr: Positive | None = None
    """Under Muon, AdamW's rate for embeddings at width 768. It scales by width^-0.5, and by default follows `lr`."""
    head_lr: Positive | None = None
    """As `embedding_lr`, for the output head."""
    vector_lr: Positive | None = None
    """As `embedding_lr`, for norms and other vectors."""
    betas: tuple[Fraction, Fraction] | None = None
    """AdamW's betas. The default is 0.7 and 0.995 under Muon, and 0.9 and 0.95 alone."""
    weight_decay: float = Field(0.0, ge=0)
    """Decoupled weight decay of the matrices. Under Muon, it is for the blocks' matrices alone."""
    embedding_decay: float = Field(0.0, ge=0)
    """Under Muon, weight decay of the embeddings and the head. Like `weight_decay`, it is multiplied by `lr`."""
    clip: Positive | None = None
    """The largest gradient norm. The default is no clipping."""
    momentum: Fraction = 0.95
    """Muon's momentum."""
    nesterov: bool = True
    """Whether Muon looks ahead along its momentum."""
    orthogonal_steps: int = Field(5, ge=1, le=5)
    """Polar Express steps that orthogonalise Muon's update."""
    normalize_rows: bool = True
    """Even out the update across a matrix's neurons (NorMuon; Li et al. 2025)."""
    balance_rate: float = Field(0.1, ge=0, le=10)
    """How far an expert's score moves in a step towards an even load. 0 switches balancing off."""
    votes: Literal["scaled", "sign"] = "scaled"
    """How ternary weights vote: by the gradient over its row's RMS, or by its sign. `name` and `lr` do not apply."""
    vote_gain: Positive = 16.0
    """What `scaled` votes are multiplied by, at the peak of the schedule. It is a ternary model's learning rate."""
    threshold: int | None = Field(None, ge=1, le=127)
    """Net votes that move a ternary weight or scale. The default is 64 for `scaled` votes, and 3 for `sign`."""
    backend: Literal["auto", "torch", "triton"] = "auto"
    """The kernels that update ternary weights. `auto` is Triton, if it is installed, on a T4 or a later NVIDIA GPU."""
    rule: Use | None = None
    """An optimiser rule from `plugins`, for the blocks' matrices. The other parameters train as `name` says."""

    @property
    def vote_threshold(self) -> int:
        """`threshold`, or its default."""
        if self.threshold is not None:
            return self.threshold
        return 64 if self.votes == "scaled" else 3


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
            raise LehrError(f"the decay, {length * batch:,} tokens, is longer than the run, {steps * batch:,}.")
        decay = Decay.model_validate({"start": steps - length, "steps": length, "shape": shape, "floor": self.floor})
        return LearningRateCurve(steps=steps, warmup=warmup, decays=(decay,) if length else ())
