"""The one training loop. Pretraining, cooldowns, phases and fine-tuning differ only in the `Job` that they pass."""

import math
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lehr.console import Progress, duration, say, short, warn
from lehr.errors import LehrError
from lehr.params.runtime import Runtime
from lehr.train.checkpoint import LOG, Checkpoint
from lehr.train.job import Job
from lehr.train.journal import Journal, Row, read_rows
from lehr.train.precision import autocast
from lehr.train.ranks import Ranks
from lehr.train.shelf import Shelf
from lehr.train.stepper import Stepper
from lehr.train.timeline import Timeline


class Interrupted(LehrError):
    """A signal stopped the run, which saved a checkpoint first."""


def train(job: Job, runtime: Runtime, ranks: Ranks, folder: Path, shelves: Sequence[Path] = ()) -> dict[str, Any]:
    """Train `job.model` in place, going on from what `folder` or the other runs' `shelves` hold.

    Writes train.jsonl and checkpoints/ into `folder`, and returns the facts for the manifest.
    """
    return Loop(job, runtime, ranks, folder, shelves).run()


class Loop:
    """The state of a run in progress."""

    def __init__(self, job: Job, runtime: Runtime, ranks: Ranks, folder: Path, shelves: Sequence[Path]) -> None:
        self.job, self.runtime, self.ranks, self.log = job, runtime, ranks, folder / LOG
        self.step = job.branch.step if job.branch else 0
        self.timeline = Timeline(job.curve, job.marks, job.identity, self.step)
        self.shelf = Shelf(folder / "checkpoints", self.timeline, shelves if ranks.leader else ())
        ranks.gather(None)  # No rank may tidy the shelf once the leader has begun to use it.
        self.stepper = Stepper(job, runtime, ranks)
        self.journal = self._new_journal()
        self.pending: list[dict[str, Tensor]] = []
        self.flops_per_token = job.model.sizes()["flops_per_token"]
        self.clock = self.saved_at = time.perf_counter()
        self.stopping = False

    def run(self) -> dict[str, Any]:
        """Train to the end of the curve, or to divergence."""
        job, timeline = self.job, self.timeline
        if job.branch:
            if damage := job.branch.damage():
                raise LehrError(f"{job.branch.folder} is damaged: {damage}.")
            self._restore(job.branch, job.keep_optimizer)
        self._skip_ahead()
        if self.step < timeline.last:
            self.stepper.prepare(self.step, self.flops_per_token * job.feed.tokens(timeline.last))
        self.progress = Progress(job.name, timeline.last - timeline.first, self.step - timeline.first)
        self.clock = self.saved_at = time.perf_counter()
        with self._catching_signals():
            while self.step < timeline.last and not self.journal.divergence:
                self.pending.append(self.stepper.step(self.step, job.curve.multiplier(self.step), job.seed))
                self.step += 1
                self._after_step()
        return self._finish()

    def _after_step(self) -> None:
        step, timeline = self.step, self.timeline
        due = time.perf_counter() - self.saved_at >= 60 * self.runtime.checkpoint_minutes
        stop, due = self.ranks.any(self.stopping, due)
        full = stop or due or step in timeline.checkpoints
        if not (full or step in timeline.evals or step % self.runtime.log_every == 0):
            return
        self._write_rows()
        if self.journal.divergence:
            return
        if full or step in timeline.snapshots or step == self.journal.best_step:
            self._save(full)
        if stop and step < timeline.last:
            raise Interrupted(f"{self.job.name}: stopped at step {step}. Run the same command to go on.")
        if step in timeline.branches or step in timeline.snapshots:
            self._skip_ahead()
        self.clock = time.perf_counter()

    def _write_rows(self) -> None:
        """Read the pending figures from the device: the one place where the host waits for it."""
        values = iter(torch.stack([v.float() for figures in self.pending for v in figures.values()]).tolist())
        seconds, feed = (time.perf_counter() - self.clock) / len(self.pending), self.job.feed
        rows: list[Row] = []
        for step, figures in enumerate(self.pending, self.step - len(self.pending) + 1):
            row: Row = {"step": step, "tokens": feed.tokens(step)} | {key: _finite(next(values)) for key in figures}
            row["lr"] = self.stepper.optimizer.lr * self.job.curve.multiplier(step - 1)
            row["seconds"] = round(seconds, 6)
            row["tokens_per_second"] = round((row["tokens"] - feed.tokens(step - 1)) / seconds)
            if row.pop("skipped"):
                row["skipped"] = True
            rows.append(row)
        self.pending.clear()
        rows[-1] |= feed.progress(self.step)
        if self.step in self.timeline.evals and self.job.validate:
            with torch.no_grad(), autocast(self.ranks.device, self.stepper.precision):
                scores = self.job.validate(self.job.model.eval())
            rows[-1]["evals"] = {name: _finite(score) for name, score in scores.items()}
            self.job.model.train()
        self.journal.add(rows)
        loss = f"loss {row['loss']:.3f}" if row["loss"] is not None else "loss not finite"
        detail = f"step {self.step}/{self.timeline.last}  {loss}  {short(row['tokens_per_second'])} tokens/s"
        self.progress.update(self.step - self.timeline.first, detail)

    def _save(self, full: bool) -> None:
        stepper, slot = self.stepper, self.shelf.slot(self.step)
        stepper.dropped = set().union(*self.ranks.gather(stepper.dropped))
        weights, state = stepper.weights(), stepper.state() if full else None

        def write() -> None:
            try:
                slot.write(weights, state, self.log, dropped=sorted(stepper.dropped))
            except OSError as error:
                problem = f"could not save {slot.folder}: {error}. The earlier checkpoints are intact"
                if self.stopping or self.step in self.timeline.branches or self.step in self.timeline.snapshots:
                    raise LehrError(f"{problem}. Make room, and run the same command to go on.") from None
                warn(f"{problem}, and training goes on.")
                return
            self.shelf.saved(slot)
            self.shelf.prune(self.step, self.journal.best_step)

        self.ranks.lead(write)
        if full:
            self.saved_at = time.perf_counter()

    def _skip_ahead(self) -> None:
        found = self.ranks.lead(lambda: self.shelf.furthest(self.step))
        if found is not None:
            self._restore(found)
            if (best := self.journal.best_step) is not None:
                self.ranks.lead(lambda: self.shelf.fetch(best, full=False))
            say(f"{self.job.name}: resuming from step {self.step} of {self.timeline.last}")

    def _restore(self, checkpoint: Checkpoint, with_state: bool = True) -> None:
        notes = checkpoint.read(self.stepper.weights(), self.stepper.state() if with_state else None)
        self.step, self.stepper.dropped = checkpoint.step, set(notes.get("dropped", ()))
        self.journal = self._new_journal()
        self.journal.add(read_rows(checkpoint.folder / LOG))

    def _new_journal(self) -> Journal:
        path, timeline = self.log if self.ranks.leader else None, self.timeline
        return Journal(path, self.job.guards, self.job.model.vocab_size, timeline.first, timeline.last)

    def _finish(self) -> dict[str, Any]:
        job, journal, stepper = self.job, self.journal, self.stepper
        tokens = job.feed.tokens(self.step) - job.feed.tokens(self.timeline.first)
        if journal.divergence:
            warn(
                f"{job.name} DIVERGED: {journal.divergence}. Any checkpoint from before that is kept. "
                "Try a lower optimizer.lr, a longer schedule.warmup, or optimizer.clip: 1."
            )
        else:
            self.ranks.lead(lambda: self.shelf.prune(self.step, journal.best_step, latest=0))
            say(f"{job.name}: trained on {short(tokens)} tokens in {duration(journal.seconds)}")
        kept = self.ranks.lead(lambda: {each.step: each.folder.name for each in self.shelf.own()})
        return {
            "status": "diverged" if journal.divergence else "done",
            "reason": journal.divergence,
            "steps": self.step,
            "own_tokens": tokens,
            "own_flops": tokens * self.flops_per_token,
            "cooled": job.curve.cooled and not journal.divergence,
            "train_seconds": round(journal.seconds, 3),
            "compile_seconds": round(stepper.compile_seconds, 3),
            "skipped_steps": journal.skipped,
            "out_of_memory": sorted(stepper.dropped),
            "checkpoints": {str(step): name for step, name in kept.items()},
            "snapshots": [step for step in self.timeline.kept_snapshots(self.step) if step in kept],
            "best_step": journal.best_step if journal.best_step in kept else None,
            "runtime": {
                "ranks": self.ranks.size,
                "threads": torch.get_num_threads(),
                "micro_batch": stepper.micro_batch,
                "precision": stepper.precision,
                "compiled": stepper.compiled,
            },
        }

    @contextmanager
    def _catching_signals(self) -> Iterator[None]:
        def note(number: int, frame: object) -> None:
            self.stopping = True

        numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
