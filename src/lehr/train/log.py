"""The training log, train.jsonl, and what follows from its rows: divergence, the best step and overfitting."""

import json
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from lehr.disk import write_text
from lehr.errors import LehrError
from lehr.params.training import Guards

Row = dict[str, Any]
_MIN_STEPS_FOR_MEAN = 10  # The mean loss of fewer steps is too noisy to end a run.
# Scores wobble from step to step while the learning rate is high. Between a run's best and its last, this much is more.
_CLEAR_RISE = 0.01
REMEDY = (
    "To export or fine-tune the best step, give the model `keep: best`, which trains nothing again. To do better "
    "than that, add text, or train for fewer epochs."
)


class Upturn(NamedTuple):
    """A run's best validation score, and its latest, which is clearly worse."""

    best_step: int
    best: float
    step: int
    latest: float

    def __str__(self) -> str:
        return (
            f"its validation score was best at step {self.best_step:,}, with {self.best:.3f}, and has risen to "
            f"{self.latest:.3f} by step {self.step:,}"
        )


def read_rows(path: Path) -> Iterator[Row]:
    """Yield the rows of a log."""
    with path.open(encoding="utf-8") as lines:
        yield from map(json.loads, lines)


class TrainingLog:
    """Takes the loop's rows, writes them to train.jsonl, and watches them for divergence and the best score.

    Every rank keeps one, from the same rows, so all reach the same verdict. Only the leader's has a file. All that it
    knows comes from the rows, which each checkpoint carries, so a resume neither doubles nor loses any.
    """

    def __init__(
        self, path: Path | None, guards: Guards, vocab_size: int, first: int, last: int, tell: Callable[[Row], None]
    ) -> None:
        """The run's own steps are those after `first`, up to `last`. `tell` passes each row on to the trackers."""
        self.path = path
        self.guards = guards
        self.first = first
        self.last = last
        self.tell = tell

        self.step = 0
        self.seconds = 0.0
        self.skipped = 0
        """The steps whose loss or gradient was not finite, without the `overflows`."""
        self.overflows = 0
        """The steps that were skipped because fp16's loss scale was too high."""
        self.scores: dict[int, float] = {}
        """Each mean validation score, by its step. A cooldown's start with its trunk's."""
        self.latest_scores: dict[str, float | None] = {}
        """The latest validation scores, by name."""
        self.eval_sizes: dict[int, int | None] = {}
        """For each step that was scored, the amount of data that it was scored on."""
        self.divergence: str | None = None
        """Why the run counts as diverged, if it does."""

        self.had_signal = False
        """Whether any step had something to learn from. Under rewards that are all equal, one has not."""

        self.skipped_in_a_row = 0
        self.recent_losses: deque[float] = deque(maxlen=guards.window)
        self.uniform_loss = math.log(vocab_size)
        self.max_loss = guards.max_loss
        if path is not None:
            write_text(path, "")

    def best_step_until(self, last: int) -> int | None:
        """Return the step with the lowest mean validation score up to a step, also if that is one of a trunk's."""
        earlier = [step for step in self.scores if step <= last]
        return min(earlier, key=self.scores.__getitem__, default=None)

    @property
    def best_step(self) -> int | None:
        """The one of the run's own steps that has the lowest mean validation score."""
        own = [step for step in self.scores if step > self.first]
        return min(own, key=self.scores.__getitem__, default=None)

    @property
    def upturn(self) -> Upturn | None:
        """The best score and the latest, if the latest is clearly worse."""
        if self.best_step is None:
            return None
        best, latest_step = self.scores[self.best_step], max(self.scores)
        if self.scores[latest_step] <= best * (1 + _CLEAR_RISE):
            return None
        return Upturn(best_step=self.best_step, best=best, step=latest_step, latest=self.scores[latest_step])

    def add(self, rows: Iterable[Row]) -> None:
        """Take rows in order, up to the one at which the run diverges."""
        lines = []
        for row in rows:
            if self.divergence is None:
                self._record(row)
                self.tell(row)
                lines.append(json.dumps(row, allow_nan=False) + "\n")
        if self.path is None:
            return
        try:
            with self.path.open("a", encoding="utf-8") as file:
                file.writelines(lines)
        except OSError as error:
            problem = f"could not write {self.path}: {error.strerror}"
            raise LehrError(f"{problem}. Make room, and run the same command to go on.") from None

    def _record(self, row: Row) -> None:
        self.step = row["step"]
        self.had_signal = self.had_signal or row.get("no_signal") != 1
        skipped = bool(row.get("skipped"))
        # fp16's scaler finds its scale by overflowing. That says nothing about the run, while the scale can still fall.
        overflowed = skipped and row["loss"] is not None and row.get("loss_scale", 1) > 1

        if self.step > self.first:  # A cooldown's log starts with the rows of the run that it branches from.
            self.seconds += row["seconds"]
            if overflowed:
                self.overflows += 1
            elif skipped:
                self.skipped += 1
        self._track_scores(row)

        if not skipped:
            self.skipped_in_a_row = 0
        elif not overflowed:
            self.skipped_in_a_row += 1
        self._check_finite(row)
        if row["loss"] is not None:
            self._check_mean_loss(row)

    def _track_scores(self, row: Row) -> None:
        if "evals" not in row:
            return
        size = row.get("eval_size")
        previous_size = next(reversed(self.eval_sizes.values()), None)
        if previous_size not in (None, size):  # Scores on other data say nothing of which step is better.
            self.scores.clear()
        self.eval_sizes[self.step] = size
        self.latest_scores = row["evals"]
        scores = list(row["evals"].values())
        if scores and None not in scores:
            self.scores[self.step] = fmean(scores)

    def _check_finite(self, row: Row) -> None:
        too_many_skipped = self.skipped_in_a_row > self.guards.max_skipped
        ends_without_loss = self.step == self.last and row["loss"] is None
        if too_many_skipped or ends_without_loss:
            self.divergence = (
                f"the loss or its gradient was not finite for {self.skipped_in_a_row} steps, to {self.step}"
            )

    def _check_mean_loss(self, row: Row) -> None:
        self.recent_losses.append(row["loss"])
        if not self.max_loss:  # The default is a little above guessing, or above the first loss if that is worse.
            self.max_loss = 1.2 * max(self.uniform_loss, row["loss"])
        enough_steps = len(self.recent_losses) >= min(_MIN_STEPS_FOR_MEAN, self.guards.window)
        if not enough_steps and self.step != self.last:
            return
        if row["tokens"] <= (self.guards.after or 0):
            return
        mean = fmean(self.recent_losses)
        if mean > self.max_loss:
            self.divergence = (
                f"the mean loss was {mean:.3g} at step {self.step}, above the limit of {self.max_loss:.3g}"
            )
