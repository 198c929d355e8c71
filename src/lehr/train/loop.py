"""The one training loop. Pretraining, cooldowns, phases and fine-tuning differ only in the `Job` that they pass."""

import math
import os
import signal
import threading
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
from lehr.params.runtime import Runtime
from lehr.train import utilisation
from lehr.train.checkpoint.checkpointer import Checkpointer, RunFolders
from lehr.train.checkpoint.on_disk import LOG, Checkpoint
from lehr.train.checkpoint.timeline import Timeline
from lehr.train.job import Job
from lehr.train.log import REMEDY, Row, TrainingLog
from lehr.train.parallel.ranks import Ranks
from lehr.train.step import Stepper
from lehr.train.trackers import Trackers


class Interrupted(LehrError):
    """A signal stopped the run, which saved a checkpoint first."""


def train(job: Job, runtime: Runtime, ranks: Ranks, site: RunFolders) -> dict[str, Any]:
    """Train `job.model` in place, resuming from the furthest checkpoint that fits. Returns the manifest's facts."""
    return Loop(job, runtime, ranks, site).run()


class Loop:
    """A run in progress, on one rank. Every rank has a Loop, and all of them make the same calls.

    The `Stepper` takes each optimiser step, the `Timeline` says at which steps to validate and save, the `Checkpointer`
    saves and restores, and the `TrainingLog` records the losses and notices divergence.
    """

    def __init__(self, job: Job, runtime: Runtime, ranks: Ranks, site: RunFolders) -> None:
        self.job = job
        self.runtime = runtime
        self.ranks = ranks
        self.site = site
        self.step = job.branch.step if job.branch else 0
        self.timeline = Timeline(job.curve, job.marks, job.identity, self.step, job.aliases, job.path_key)
        self.flops_per_token = job.model.sizes()["flops_per_token"]
        self.stepper = Stepper(job, runtime, ranks)
        self.checkpointer = Checkpointer(self.stepper, self.timeline, site)
        self.checkpointer.open(job.name, runtime.mirror)
        tracker_kinds = runtime.trackers if ranks.leader else []
        run_key = digest([job.name, self.timeline.name(job.curve.steps)])
        self.trackers = Trackers(tracker_kinds, site.logs or site.folder, job.name, run_key, self.step)
        self.log = self._new_log()
        self.pending: list[dict[str, Tensor]] = []
        """The figures, such as the loss, of each step that has no row in the log yet. They are still on the device."""
        self.peak_flops = runtime.peak_flops or utilisation.peak_flops(ranks.device, self.stepper.precision)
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
                    self.ranks.lead(lambda: self.checkpointer.settle(self.step, self.log.best_step, latest=0))
                self.ranks.lead(lambda: self.checkpointer.close(wait=True))
        finally:
            self.checkpointer.close(wait=False)
            self.trackers.close()
        if stopped:
            raise Interrupted(
                f"{self.job.name}: stopped at step {self.step}. Run the same command to go on. "
                f"The checkpoint is {os.path.relpath(self.checkpointer.checkpoints.slot(self.step).folder)}"
            )
        if self.log.divergence:
            self.stepper.finish(None)
            return self._finish()
        kept = self._kept_checkpoint()
        evaluated = {}
        if self.job.evaluator:
            with self.stepper.scoring() as model:
                evaluated = self.job.evaluator.after(model)
        self.stepper.finish(kept)
        facts = self._finish() | evaluated
        if kept.step != self.step:
            facts |= {"kept_step": kept.step, "cooled": self.job.curve.until(kept.step).cooled}
        return facts

    def _kept_checkpoint(self) -> Checkpoint:
        """Return the checkpoint whose weights become the model, and load them if it is not the last."""
        checkpoints, best_step = self.checkpointer.checkpoints, self.log.best_step
        if not self.job.keeps_best or best_step is None:
            return checkpoints.slot(self.step)
        if of_trunk := self._trunks_better_checkpoint():
            self.checkpointer.restore(of_trunk, with_state=False)
            return of_trunk
        if best_step == self.step:
            return checkpoints.slot(self.step)
        if not self.ranks.lead(partial(self._has_weights, best_step)):
            raise LehrError(
                f"{self.job.name}: `keep: best` needs the weights of step {best_step}, which were not saved. To train "
                f"again, run `lehr discard {self.job.name}`. To take the last weights, set `keep: last`."
            )
        self.checkpointer.restore(checkpoints.slot(best_step), with_state=False)
        return checkpoints.slot(best_step)

    def _trunks_better_checkpoint(self) -> Checkpoint | None:
        """Return the best step of a cooldown's trunk before the branch, if the cooldown has not beaten it."""
        best_step = self.log.best_step_until(self.step)
        if self.job.branch is None or best_step is None or best_step > self.job.branch.step:
            return None
        folders = self.job.branch.folder.parent.glob(f"step-{best_step:08d}-*")
        return next(map(Checkpoint, folders), None)

    def _keep_earlier_bests(self) -> set[int]:
        """Keep the weights that were the best at each branch point so far, for whatever goes on from there."""
        if self.job.keeps_best:
            steps = (self.log.best_step_until(branch) for branch in self.timeline.branches if branch <= self.step)
            self.checkpointer.checkpoints.earlier_bests = {step for step in steps if step is not None}
        return self.checkpointer.checkpoints.earlier_bests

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
            self.stepper.prepare(self.step, self.flops_per_token * job.feed.tokens(timeline.last))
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
            request = self.site.save_request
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

    def _save(self, full: bool, needed: bool) -> None:
        """Save a checkpoint. Every rank waits for it, and the manifest says for how long.

        Writing it in the background would take a second copy of the weights and the optimiser's state in the host's
        memory, which a free GPU's machine lacks. Uploads to a mirror, the slow part, do run in the background.
        """
        started = time.perf_counter()
        self._keep_earlier_bests()
        self.checkpointer.save(self.step, full, self.log.best_step, needed)
        self.checkpoint_seconds += time.perf_counter() - started

    def _write_rows(self) -> None:
        """Log a row for each pending step. The last row also gets the validation scores, if they are due."""
        pending_figures = self._read_pending()
        seconds_per_step = (time.perf_counter() - self.pending_since) / len(pending_figures)
        memory = utilisation.peak_memory(self.ranks.device)
        first_step = self.step - len(pending_figures) + 1
        rows = []
        for step, figures in enumerate(pending_figures, first_step):
            rows.append(self._row(step, figures, seconds_per_step, memory))

        last_row = rows[-1]
        last_row |= self.job.feed.progress(self.step)
        evaluator = self.job.evaluator
        if self.step in self.timeline.evals and evaluator and evaluator.size:
            with self.stepper.scoring() as model:
                last_row["evals"] = {name: _finite(score) for name, score in evaluator.scores(model).items()}
            last_row["eval_size"] = evaluator.size
        self.log.add(rows)
        if "evals" in last_row:
            self._warn_of_upturn()
        self._show_progress(last_row, self._tokens_in_step(self.step) / seconds_per_step)

    def _warn_of_upturn(self) -> None:
        """Say once, while there is still time to save, that the validation score has turned upward."""
        # A model that still trains on short sequences may well get worse at the long ones that it is scored on.
        has_full_context = self.step > max(self.job.feed.shape_steps, default=0)
        is_news = not (self.warned_of_upturn or self.job.keeps_best) and self.step < self.timeline.last
        if self.log.upturn and has_full_context and is_news:
            warn(f"{self.job.name}: {self.log.upturn}. The best weights are saved.")
            self.warned_of_upturn = True

    def _read_pending(self) -> list[dict[str, float | None]]:
        """Take the pending figures from the device, in one copy: the one place where the host waits for it."""
        scalars = [value.float() for figures in self.pending for value in figures.values()]
        values = iter(torch.stack(scalars).tolist())
        on_host = []
        for figures in self.pending:
            on_host.append({key: _finite(next(values)) for key in figures})
        self.pending.clear()
        return on_host

    def _row(self, step: int, figures: dict[str, float | None], seconds: float, memory: float) -> Row:
        """Make the log's row for the step that brought the model to `step`."""
        tokens_per_second = self._tokens_in_step(step) / seconds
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

    def _tokens_in_step(self, step: int) -> int:
        return self.job.feed.tokens(step) - self.job.feed.tokens(step - 1)

    def _show_progress(self, row: Row, tokens_per_second: float) -> None:
        loss = "loss not finite" if row["loss"] is None else f"loss {row['loss']:.3f}"
        detail = f"step {self.step}/{self.timeline.last}  {loss}  {short(tokens_per_second)} tokens/s"
        if self.log.latest_scores:
            detail += f"  validation {named_scores(self.log.latest_scores)}"
        if self.ranks.device.type != "cpu":
            detail += f"  MFU {row['mfu']:.0%}  {row['memory'] / 2**30:.1f} GiB"
        self.progress.update(self.step - self.timeline.first, detail)

    def _skip_ahead(self) -> None:
        """Jump to a later checkpoint, if this run or another has already trained the steps up to it."""
        checkpoint = self.checkpointer.furthest(self.step)
        if checkpoint is None:
            return
        self._restore(checkpoint)
        # The best weights so far may lie among the steps that were jumped over.
        for best_step in (self.log.best_step, *sorted(self._keep_earlier_bests())):
            if best_step is not None and best_step > self.timeline.first:
                self.ranks.lead(partial(self._has_weights, best_step))
        say(f"{self.job.name}: resuming from step {self.step} of {self.timeline.last}")

    def _has_weights(self, step: int) -> bool:
        """Bring a step's weights into the run's folder, and return whether they could be had."""
        return self.checkpointer.checkpoints.fetch(step, full=False) is not None

    def _restore(self, checkpoint: Checkpoint, with_state: bool = True) -> None:
        self.checkpointer.restore(checkpoint, with_state)
        self.step = checkpoint.step
        self.log = self._new_log()
        self.log.add(with_eval_size(row, self.job.validation_size) for row in checkpoint.rows())

    def _new_log(self) -> TrainingLog:
        path = self.site.folder / LOG if self.ranks.leader else None
        timeline = self.timeline
        vocab_size = self.job.model.vocab_size
        return TrainingLog(path, self.job.guards, vocab_size, timeline.first, timeline.last, self.trackers.add)

    def _finish(self) -> dict[str, Any]:
        """Tell the user how the run ended, and return the manifest's facts."""
        job, log, stepper = self.job, self.log, self.stepper
        checkpoints = self.checkpointer.checkpoints
        step = max(log.step, self.timeline.first)  # A divergence is noticed up to `log_every` steps late.
        tokens = job.feed.tokens(step) - job.feed.tokens(self.timeline.first)
        kept = self.ranks.lead(lambda: {saved.step: saved.folder.name for saved in checkpoints.own()})
        self._report_outcome(tokens, kept)
        mirror = checkpoints.mirror
        mirror_facts = None
        if mirror:
            mirror_facts = {"uploads": mirror.uploads, "bytes": mirror.bytes, "complete": not mirror.failure}
        messages = [message for message in (self._missed_marks(step, kept), self._overfitting()) if message]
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
            "mirror": mirror_facts,
            "runtime": {
                "ranks": self.ranks.size,
                "device": utilisation.device_name(self.ranks.device),
                "parallelism": stepper.parallelism.name,
                "threads": torch.get_num_threads(),
                "micro_batch": stepper.micro_batch,
                "precision": stepper.precision,
                "compiled": stepper.compiled,
                "peak_flops": self.peak_flops,
            },
        }

    def _missed_marks(self, step: int, kept_checkpoints: dict[int, str]) -> str | None:
        """Say which snapshots and scores the run lacks, because it had passed their steps before they were wanted."""
        if self.log.divergence:
            return None
        snapshots = [mark for mark in self.timeline.kept_snapshots(step) if mark not in kept_checkpoints]
        wanted_scores = self.timeline.evals if self.job.validation_size else set()
        scores = [mark for mark in wanted_scores if self.log.eval_sizes.get(mark, -1) != self.job.validation_size]
        missed = [f"{len(marks):,} {what}" for what, marks in (("snapshots", snapshots), ("scores", scores)) if marks]
        if not missed:
            return None
        return (
            f"warning: {self.job.name} lacks {' and '.join(missed)} that its settings now ask for, as it had already "
            f"trained those steps. To train it again with them, run `lehr discard {self.job.name}`."
        )

    def _overfitting(self) -> str | None:
        """Say that the validation score has turned upward, if it has."""
        name, upturn = self.job.name, self.log.upturn
        if upturn is None or self.log.divergence:
            return None
        if self.job.keeps_best:
            return f"{name}: {upturn}. So the model has the weights of step {upturn.best_step:,}."
        return f"warning: {name} has OVERFITTED: {upturn}. {REMEDY}"

    def _report_outcome(self, tokens: int, kept_checkpoints: dict[int, str]) -> None:
        job, log = self.job, self.log
        if log.divergence:
            saved = f"The checkpoint of step {max(kept_checkpoints)} is kept. " if kept_checkpoints else ""
            warn(
                f"{job.name} DIVERGED: {log.divergence}. {saved}"
                "Try a lower optimizer.lr, a longer schedule.warmup, or optimizer.clip: 1."
            )
        else:
            skips = f", and skipped {log.skipped} steps that were not finite" if log.skipped else ""
            say(f"{job.name}: trained on {short(tokens)} tokens in {duration(log.seconds)}{skips}")

    @contextmanager
    def _catching_signals(self) -> Iterator[None]:
        """Turn SIGTERM and SIGINT into a request to save a checkpoint after this step, and then stop."""

        def request_stop(number: int, frame: object) -> None:
            self.stopping = True

        old_handlers = {}
        if threading.current_thread() is threading.main_thread():  # No other thread may set a handler.
            for number in (signal.SIGTERM, signal.SIGINT):
                old_handlers[number] = signal.signal(number, request_stop)
        try:
            yield
        finally:
            for number, handler in old_handlers.items():
                signal.signal(number, handler)


def _finite(value: float) -> float | None:
    """Replace NaN and infinity, which JSON cannot hold, with None."""
    return value if math.isfinite(value) else None
