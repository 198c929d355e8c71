"""The steps at which a run saves and validates, and the names under which runs share checkpoints."""

import math
import re
from collections.abc import Callable, Iterable, Sequence

from lehr.disk import digest
from lehr.params.optimizer import LearningRateCurve
from lehr.params.training import StepMarks

NAME = re.compile(r"step-(\d+)-[0-9a-f]+")
"""The name of a checkpoint's folder."""


def expand(table: Sequence[tuple[float, float | None]], first: int, last: int) -> list[int]:
    """List the steps in (first, last] that a table of (every, until) marks.

    Each row takes over where the one before it ends. Its numbers are steps, and may be fractions, as they come from
    token counts. Each mark is rounded on its own, so the rounding errors do not add up.
    """
    steps: set[int] = set()
    start = 0.0
    for every, until in table:
        interval = max(every, 1.0)
        end = last + 0.5  # A mark up to here still rounds to the last step.
        if until is not None:
            end = min(until, end)
        count = math.floor((end - start) / interval + 1e-9)  # A mark right at the end must survive float error.
        for index in range(1, count + 1):
            steps.add(int(start + interval * index + 0.5))
        start = max(start, end)
    return sorted(step for step in steps if first < step <= last)


def run_key(identity: object, marks: StepMarks) -> str:
    """Return the hash that, with the learning rates so far, names each of a run's checkpoints."""
    return digest([identity, marks.evals, marks.snapshots])


class Timeline:
    """One run's marked steps, after `first` and up to `last`, and the name of each step's checkpoint.

    The loop asks it when to save and validate. `Checkpointer` and `Mirror` ask it which checkpoints are the run's.
    """

    def __init__(
        self,
        curve: LearningRateCurve,
        marks: StepMarks,
        identity: object,
        first: int = 0,
        aliases: Sequence[str] = (),
        path_key: str | None = None,
    ) -> None:
        """`identity` is all that decides the training, but for the learning rate curve. `Job` explains the last two."""
        self.curve = curve
        self.first = first
        self.last = curve.steps
        self.identity = run_key(identity, marks)
        self.aliases = aliases
        self.path_key = path_key
        self._names: dict[int, list[str]] = {}
        self.branches = {step for step in (*marks.branches, self.last) if step > first}
        """The steps whose full checkpoints are kept for good: the branch points, and the last step."""
        self.checkpoints = self.branches | set(expand(marks.checkpoints, first, self.last))
        """The steps that get a full checkpoint."""
        self.snapshots = set(expand(marks.snapshots, first, self.last))
        """The steps whose weights are kept."""
        self.evals = self.snapshots | set(expand(marks.evals, first, self.last))
        """The steps at which the validation set is scored."""
        if marks.evals or marks.snapshots:
            self.evals.add(self.last)
        self.keep_snapshots = marks.keep_snapshots

    def kept_snapshots(self, step: int) -> list[int]:
        """List the snapshots that exist once the run has reached a step."""
        taken = sorted(snapshot for snapshot in self.snapshots if snapshot <= step)
        return taken[-self.keep_snapshots :] if self.keep_snapshots else taken

    def resume_step(
        self, step: int, available: Iterable[int], own_reach: int, has: Callable[[int, bool], bool]
    ) -> int | None:
        """Choose the latest of the `available` steps that the run can jump to from `step`, if there is one.

        `has(step, full)` says whether a checkpoint can be had. A jump may not pass a branch point that is nowhere,
        since the run must train through that step in order to save it. Nor may it pass a missing snapshot, unless the
        run itself has already trained past that: `own_reach` is the step of its furthest full checkpoint.
        """
        limit = self.last
        for mark in sorted({*self.branches, *self.kept_snapshots(self.last)}):
            is_branch = mark in self.branches
            if mark > step and not has(mark, is_branch) and (is_branch or mark > own_reach):
                limit = mark
                break
        for candidate in sorted(available, reverse=True):
            if step < candidate <= limit and has(candidate, True):
                return candidate
        return None

    def covers(self, name: str) -> bool:
        """Whether a folder's name is that of a checkpoint on this run's path of training."""
        match = NAME.fullmatch(name)
        if match is None:
            return False
        step = int(match[1])
        return self.first < step <= self.last and name in self.names(step)

    def name(self, step: int) -> str:
        """Return a checkpoint's folder name. Its key covers the whole path to the step, and nothing after it.

        So any run that took the same path, be it shorter, longer or under another name, can go on from it.
        """
        return self.names(step)[0]

    def names(self, step: int) -> list[str]:
        """List a checkpoint's `name`, and then the names that it had while the run had other bookkeeping."""
        if step not in self._names:
            keys = dict.fromkeys([self.identity, *self.aliases])
            self._names[step] = [f"step-{step:08d}-{self._with_rates(key, step)}" for key in keys]
        return self._names[step]

    def weights_key(self, step: int) -> str | None:
        """Return a hash of all that decides the weights at a step. Each checkpoint records its own."""
        return self._with_rates(self.path_key, step) if self.path_key else None

    def recognise(self, name: str, weights_key: str | None) -> None:
        """Cover a checkpoint of any name, if the `weights_key` that it recorded is this run's."""
        match = NAME.fullmatch(name)
        if match and weights_key and weights_key == self.weights_key(int(match[1])):
            self.names(int(match[1])).append(name)

    def _with_rates(self, key: str, step: int) -> str:
        return digest([key, self.curve.until(step).full()])[:12]
