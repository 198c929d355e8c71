"""The one training loop. Pretraining, cooldowns, phases and fine-tuning differ only in the `Job` that they pass."""

import math
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lehr.console import Progress, duration, named_scores, say, short, warn
from lehr.disk import digest
from lehr.errors import LehrError
from lehr.migrations.older_values import with_eval_size
from lehr.model import devices
from lehr.params.runtime import Runtime
from lehr.train.checkpoint.checkpointer import Checkpointer, RunFolders
from lehr.train.checkpoint.on_disk import LOG, Checkpoint
from lehr.train.checkpoint.timeline import Timeline
from lehr.train.job import Job
from lehr.train.loaders.feed import OnPolicyFeed
from lehr.train.log import REMEDY, Row, TrainingLog
from lehr.train.ranks import Ranks
from lehr.train.sharded import gather_on_leader
from lehr.train.step import Stepper
from lehr.train.trackers import Trackers

_PATIENCE = 10  # The first steps, of which one must have something to learn from.


class Interrupted(LehrError):
    """A signal stopped the run, which saved a checkpoint first."""


def train(job: Job, runtime: Runtime, ranks: Ranks, folders: RunFolders) -> dict[str, Any]:
    """Train `job.model` in place, resuming from the furthest checkpoint that fits. Returns the manifest's facts."""
    return Loop(job, runtime, ranks, folders).run()


class Loop:
    """A run in progress, on one rank. Every rank has a Loop, and all of them make the same calls.

    The `Stepper` takes each optimiser step, the `Timeline` says at which steps to validate and save, the `Checkpointer`
    keeps the checkpoints, and the `TrainingLog` records the losses and notices divergence.
    """

    def __init__(self, job: Job, runtime: Runtime, ranks: Ranks, folders: RunFolders) -> None:
        self.job = job
        self.runtime = runtime
        self.ranks = ranks
        self.folders = folders
        self.step = job.branch.step if job.branch else 0
        self.timeline = Timeline(job.curve, job.marks, job.identity, self.step, job.aliases, job.path_key)
        self.flops_per_token = job.model.sizes()["flops_per_token"]
        self.stepper = Stepper(job, runtime, ranks)
        self.checkpointer = Checkpointer(folders, self.timeline)
        ranks.lead(partial(self.checkpointer.open, job.name, runtime.mirror))
        tracker_kinds = runtime.trackers if ranks.leader else []
        run_key = digest([job.name, self.timeline.name(job.curve.steps)])
        self.trackers = Trackers(tracker_kinds, folders.logs or folders.folder, job.name, run_key, self.step)
        self.log = self._new_log()
        self.pending: list[dict[str, Tensor]] = []
        """The figures, such as the loss, of each step that has no row in the log yet. They are still on the device."""
        self.peak_flops = runtime.peak_flops or devices.peak_flops(ranks.device, self.stepper.precision)
        self.pending_since = self.saved_at = time.perf_counter()
        self.checkpoint_seconds = 0.0
        self.warned_of_upturn = False
        self.stopping = False
        """Whether this rank has had a signal to stop."""

    def run(self) -> dict[str, Any]:
        """Train to the end of the schedule, or until the run diverges. Returns the manifest's facts."""
        try:
            if self.job.evaluator:
                with self.stepper.scoring() as model:
                    self.job.evaluator.before(model)
            self._start()
            with self._catching_signals():
                stopped = self._steps()
                if not stopped and not self.log.divergence:
                    self.ranks.lead(lambda: self.checkpointer.prune(self.step, self._best_steps(), latest=0))
                self.ranks.lead(lambda: self.checkpointer.close(wait=True))
        finally:
            self.checkpointer.close(wait=False)
            self.trackers.close()
        if stopped:
            raise Interrupted(
                f"{self.job.name}: stopped at step {self.step}. Run the same command to go on. "
                f"The checkpoint is {os.path.relpath(self.checkpointer.slot(self.step).folder)}"
            )
        if self.log.divergence:
            self.stepper.finish(None)
            return self._finish()
        last = self.checkpointer.slot(self.step)
        kept = self._best_checkpoint() if self.job.keeps_best else last
        if kept != last:
            self.stepper.load(kept, with_state=False)
        evaluated = {}
        if self.job.evaluator:
            with self.stepper.scoring() as model:
                evaluated = self.job.evaluator.after(model)
        self.stepper.finish(kept)
        facts = self._finish() | evaluated
        if kept != last:
            facts |= {"kept_step": kept.step, "cooled": self.job.curve.until(kept.step).cooled}
        return facts

    def _start(self) -> None:
        """Load the checkpoint that the job branches or resumes from, and get the stepper ready."""
        job, timeline = self.job, self.timeline
        if job.branch:
            damage = self.ranks.lead(job.branch.damage)
            if damage:
                raise LehrError(f"{job.branch.folder} is damaged: {damage}.")
            self._restore(job.branch, job.keep_optimizer)
        self._skip_ahead()
        if self.step < timeline.last:
            self.stepper.prepare(self.step, job.feed.tokens(timeline.last))
        self.progress = Progress(job.name, timeline.last - timeline.first, self.step - timeline.first)
        self.pending_since = self.saved_at = time.perf_counter()

    def _steps(self) -> bool:
        """Take the remaining steps. Returns whether a signal cut the run short."""
        job, timeline = self.job, self.timeline
        while self.step < timeline.last and not self.log.divergence:
            lr_multiplier = job.curve.multiplier(self.step)
            self.pending.append(self.stepper.step(self.step, lr_multiplier, job.seed))
            self.step += 1

            # Signals and clocks differ between ranks, so the ranks agree on both before any of them acts.
            overdue = time.perf_counter() - self.saved_at >= 60 * self.runtime.checkpoint_minutes
            request = self.folders.save_request
            is_requested = self.ranks.leader and request is not None and request.exists()
            stop, overdue = self.ranks.any(self.stopping, overdue or is_requested)
            full_checkpoint = stop or overdue or self.step in timeline.checkpoints
            rows_due = self.step in timeline.evals or self.step % self.runtime.log_every == 0
            if not (full_checkpoint or rows_due):
                continue

            self._write_rows()
            if self.log.divergence:
                break
            branch_or_snapshot = self.step in timeline.branches or self.step in timeline.snapshots
            if full_checkpoint or branch_or_snapshot or self.step == self.log.best_step:
                self._save(full_checkpoint, needed=stop or branch_or_snapshot)
            if request is not None and is_requested:
                request.unlink(missing_ok=True)
            if stop and self.step < timeline.last:
                return True
            if branch_or_snapshot:
                self._skip_ahead()
            self.pending_since = time.perf_counter()  # Validating and saving do not count against the speed.
            if full_checkpoint:
                self.saved_at = self.pending_since
        return False

    def _write_rows(self) -> None:
        """Log a row for each pending step. The last row also gets the validation scores, if they are due."""
        # All figures leave the device in one copy. This is the one place where the host waits for it.
        values = iter(torch.stack([value.float() for figures in self.pending for value in figures.values()]).tolist())
        seconds_per_step = (time.perf_counter() - self.pending_since) / len(self.pending)
        memory = devices.peak_memory(self.ranks.device)
        rows = []
        for step, names in enumerate(self.pending, self.step - len(self.pending) + 1):
            figures = {name: _finite(next(values)) for name in names}
            rows.append(self._row(step, figures, seconds_per_step, memory))
        self.pending.clear()

        last_row = rows[-1]
        last_row |= self.job.feed.progress(self.step)
        evaluator = self.job.evaluator
        if self.step in self.timeline.evals and evaluator and evaluator.size:
            with self.stepper.scoring() as model:
                last_row["evals"] = {name: _finite(score) for name, score in evaluator.scores(model).items()}
            last_row["eval_size"] = evaluator.size
        self.log.add(rows)
        feed = self.job.feed
        if not self.log.had_signal and isinstance(feed, OnPolicyFeed) and self.step >= min(_PATIENCE, feed.steps):
            raise LehrError(feed.why_no_signal())
        if "evals" in last_row:
            self._warn_of_upturn()
        self._show_progress(last_row)

    def _warn_of_upturn(self) -> None:
        """Say once, while there is still time to save, that the validation score has turned upward."""
        # A model that still trains on short sequences may well get worse at the long ones that it is scored on.
        has_full_context = self.step > max(self.job.feed.shape_steps, default=0)
        is_news = not (self.warned_of_upturn or self.job.keeps_best) and self.step < self.timeline.last
        if self.log.upturn and has_full_context and is_news:
            warn(f"{self.job.name}: {self.log.upturn}. The best weights are saved.")
            self.warned_of_upturn = True

    def _row(self, step: int, figures: dict[str, float | None], seconds: float, memory: float) -> Row:
        """Make the log's row for the step that brought the model to `step`."""
        tokens_per_second = (self.job.feed.tokens(step) - self.job.feed.tokens(step - 1)) / seconds
        row: Row = {"step": step, "tokens": self.job.feed.tokens(step), **figures}
        row["lr"] = self.stepper.optimizer.logged_lr * self.job.curve.multiplier(step - 1)
        row["seconds"] = round(seconds, 6)
        row["tokens_per_second"] = round(tokens_per_second)
        flops_per_second = tokens_per_second * self.job.model.flops_taken(row)
        mfu = flops_per_second / (self.peak_flops * self.ranks.size)
        row["mfu"] = float(f"{mfu:.4g}")
        row["memory"] = memory
        if row.pop("skipped"):  # Only the row of a skipped step has this key.
            row["skipped"] = True
        return row

    def _show_progress(self, row: Row) -> None:
        loss = "loss not finite" if row["loss"] is None else f"loss {row['loss']:.3f}"
        if "reward" in row:  # A policy's loss says nothing.
            loss = f"reward {row['reward']:.3f}  length {row['length']:.0f}  no signal {row['no_signal']:.0%}"
        detail = f"step {self.step}/{self.timeline.last}  {loss}  {short(row['tokens_per_second'])} tokens/s"
        if self.log.latest_scores:
            detail += f"  validation {named_scores(self.log.latest_scores)}"
        if self.ranks.device.type != "cpu":
            detail += f"  MFU {row['mfu']:.0%}  {row['memory'] / 2**30:.1f} GiB"
        self.progress.update(self.step - self.timeline.first, detail)

    def _save(self, full: bool, needed: bool) -> None:
        """Save a checkpoint, with the optimiser's state if it is `full`. Every rank waits for it.

        Writing it in the background would take a second copy of the weights and the optimiser's state in the host's
        memory, which a free GPU's machine lacks. Uploads to a mirror, the slow part, do run in the background.
        """
        started = time.perf_counter()
        weights = gather_on_leader(self.stepper.weights())
        state = gather_on_leader(self.stepper.state()) if full else None
        self.stepper.dropped = set().union(*self.ranks.gather(self.stepper.dropped))
        save = partial(self.checkpointer.save, dropped=sorted(self.stepper.dropped))
        self.ranks.lead(lambda: save(self.step, weights, state, self._best_steps(), needed))
        self.checkpoint_seconds += time.perf_counter() - started

    def _skip_ahead(self) -> None:
        """Jump to a later checkpoint, if this run or another has already trained the steps up to it."""
        furthest = self.ranks.lead(partial(self.checkpointer.furthest, self.step))
        if furthest is None:
            return
        self._restore(self.checkpointer.slot(furthest))
        for best_step in sorted(self._best_steps()):  # They may lie among the steps that were jumped over.
            if best_step > self.timeline.first:
                self.ranks.lead(partial(self.checkpointer.fetch, best_step, full=False))
        say(f"{self.job.name}: resuming from step {self.step} of {self.timeline.last}")

    def _restore(self, checkpoint: Checkpoint, with_state: bool = True) -> None:
        """Go to a checkpoint's step. The data and the random seeds follow from the step, and need no state."""
        self.stepper.load(checkpoint, with_state)
        self.step = checkpoint.step
        self.log = self._new_log()
        self.log.add(with_eval_size(row, self.job.validation_size) for row in checkpoint.rows())

    def _best_steps(self) -> set[int]:
        """Return the steps whose weights are kept for their score.

        Under `keep: best`, those include the best up to each branch point, which a later cooldown may fail to beat.
        """
        steps = {self.log.best_step}
        if self.job.keeps_best:
            steps |= {self.log.best_step_until(branch) for branch in self.timeline.branches if branch <= self.step}
        return {step for step in steps if step is not None}

    def _best_checkpoint(self) -> Checkpoint:
        """Return the checkpoint with the best score, which for a cooldown may be one of its trunk's."""
        job, best_step = self.job, self.log.best_step
        if best_step is None:
            return self.checkpointer.slot(self.step)
        best_with_trunk = self.log.best_step_until(self.step) or best_step
        if job.branch and best_with_trunk <= job.branch.step:
            for folder in job.branch.folder.parent.glob(f"step-{best_with_trunk:08d}-*"):
                return Checkpoint(folder)
        if not self.ranks.lead(partial(self.checkpointer.fetch, best_step, full=False)):
            raise LehrError(
                f"{job.name}: `keep: best` needs the weights of step {best_step}, which were not saved. To train "
                f"again, run `lehr discard {job.name}`. To take the last weights, set `keep: last`."
            )
        return self.checkpointer.slot(best_step)

    def _new_log(self) -> TrainingLog:
        path = self.folders.folder / LOG if self.ranks.leader else None
        timeline = self.timeline
        vocab_size = self.job.model.vocab_size
        return TrainingLog(path, self.job.guards, vocab_size, timeline.first, timeline.last, self.trackers.add)

    def _finish(self) -> dict[str, Any]:
        """Tell the user how the run ended, and return the manifest's facts."""
        job, log, stepper = self.job, self.log, self.stepper
        step = max(log.step, self.timeline.first)  # A divergence is noticed up to `log_every` steps late.
        tokens = job.feed.tokens(step) - job.feed.tokens(self.timeline.first)
        kept = self.ranks.lead(lambda: {saved.step: saved.folder.name for saved in self.checkpointer.own()})
        messages = []
        if log.divergence:
            saved = f"The checkpoint of step {max(kept)} is kept. " if kept else ""
            remedy = "Try a lower optimizer.lr, a longer schedule.warmup, or optimizer.clip: 1."
            if stepper.precision == "fp16":
                remedy += " Some models overflow fp16 at any rate, and need runtime.precision: fp32."
            warn(f"{job.name} DIVERGED: {log.divergence}. {saved}{remedy}")
        else:
            skips = f", and skipped {log.skipped} steps that were not finite" if log.skipped else ""
            say(f"{job.name}: trained on {short(tokens)} tokens in {duration(log.seconds)}{skips}")
            messages = list(self._messages(step, kept))
        mirror = self.checkpointer.mirror
        return {
            **({"message": "\n".join(messages)} if messages else {}),
            **({"upturn": log.upturn._asdict()} if log.upturn and not log.divergence else {}),
            "status": "diverged" if log.divergence else "done",
            "reason": log.divergence,
            "steps": step,
            "own_tokens": tokens,
            "own_flops": tokens * self.flops_per_token,
            "cooled": job.curve.cooled and not log.divergence,
            "train_seconds": round(log.seconds, 3),
            "compile_seconds": round(stepper.compile_seconds, 3),
            "checkpoint_seconds": round(self.checkpoint_seconds, 3),
            "skipped_steps": log.skipped,
            "overflow_steps": log.overflows,
            "out_of_memory": sorted(stepper.dropped),
            "checkpoints": {str(saved_step): name for saved_step, name in kept.items()},
            "snapshots": [snapshot for snapshot in self.timeline.kept_snapshots(step) if snapshot in kept],
            "best_step": log.best_step if log.best_step in kept else None,
            "mirror": mirror and {"uploads": mirror.uploads, "bytes": mirror.bytes, "complete": not mirror.failure},
            "runtime": {
                "ranks": self.ranks.size,
                "device": devices.device_name(self.ranks.device),
                "parallelism": self.runtime.parallelism if self.ranks.size > 1 else None,
                "threads": torch.get_num_threads(),
                "micro_batch": stepper.micro_batch,
                "precision": stepper.precision,
                "compiled": stepper.compiled,
                "peak_flops": self.peak_flops,
            },
        }

    def _messages(self, step: int, kept_checkpoints: dict[int, str]) -> Iterator[str]:
        """Yield what the user must know of the result, also when it later comes from the store."""
        name, size, upturn = self.job.name, self.job.validation_size, self.log.upturn
        snapshots = [mark for mark in self.timeline.kept_snapshots(step) if mark not in kept_checkpoints]
        scores = [mark for mark in self.timeline.evals if size and self.log.eval_sizes.get(mark) != size]
        missed = [f"{len(marks):,} {what}" for what, marks in (("snapshots", snapshots), ("scores", scores)) if marks]
        if missed:
            yield (
                f"warning: {name} lacks {' and '.join(missed)} that its settings now ask for, as it had already "
                f"trained those steps. To train it again with them, run `lehr discard {name}`."
            )
        if upturn and self.job.keeps_best:
            yield f"{name}: {upturn}. So the model has the weights of step {upturn.best_step:,}."
        elif upturn:
            yield f"warning: {name} has OVERFITTED: {upturn}. {REMEDY}"

    @contextmanager
    def _catching_signals(self) -> Iterator[None]:
        """Turn SIGTERM and SIGINT into a request to save a checkpoint after this step, and then stop."""

        def request_stop(number: int, frame: object) -> None:
            self.stopping = True

        old_handlers = {number: signal.signal(number, request_stop) for number in (signal.SIGTERM, signal.SIGINT)}
        try:
            yield
        finally:
            for number, handler in old_handlers.items():
                signal.signal(number, handler)


def _finite(value: float) -> float | None:
    """Replace NaN and infinity, which JSON cannot hold, with None."""
    return value if math.isfinite(value) else None
