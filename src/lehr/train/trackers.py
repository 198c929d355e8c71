"""Copies of train.jsonl's rows for TensorBoard and Weights & Biases."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lehr.console import warn
from lehr.errors import missing_extra


class TensorBoard:
    """Event files in FOLDER/tensorboard/NAME. A resume writes them anew from the log, so no step is doubled."""

    def __init__(self, folder: Path, name: str, key: str) -> None:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        run_folder = folder / "tensorboard" / name
        for old_file in run_folder.glob("events.out.tfevents.*"):
            old_file.unlink()
        self.writer = EventFileWriter(str(run_folder), max_queue_size=1000, flush_secs=10)

    def log(self, step: int, scalars: dict[str, float]) -> None:
        """Add one event for the row."""
        from tensorboard.compat.proto.event_pb2 import Event

        values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
        self.writer.add_event(Event(step=step, wall_time=time.time(), summary={"value": values}))

    def close(self) -> None:
        """Flush the file."""
        self.writer.close()


class Wandb:
    """A run whose id follows from the settings, so that a resume continues it. WANDB_* variables apply as usual."""

    def __init__(self, folder: Path, name: str, key: str) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        folder.mkdir(parents=True, exist_ok=True)
        # Only the rows leave the machine: no console output, code, git state or list of packages.
        private = {"console": "off", "disable_git": True, "x_disable_meta": True, "x_save_requirements": False}
        settings = wandb.Settings(**private, quiet=True, login_timeout=30)  # type: ignore[arg-type]
        project = os.environ.get("WANDB_PROJECT", "lehr")
        self.run = wandb.init(project=project, name=name, id=key, resume="allow", dir=folder, settings=settings)
        self.next_step = self.run.step

    def log(self, step: int, scalars: dict[str, float]) -> None:
        """Queue the row, unless an earlier attempt has sent it."""
        if step >= self.next_step:
            self.run.log(scalars, step=step, commit=True)

    def close(self) -> None:
        """Finish the run."""
        self.run.finish()


Tracker = TensorBoard | Wandb
KINDS: dict[str, type[Tracker]] = {"tensorboard": TensorBoard, "wandb": Wandb}


class Trackers:
    """The trackers of a run, to which its `TrainingLog` passes each row. One that fails is dropped with a warning."""

    def __init__(self, kinds: Sequence[str], folder: Path, name: str, key: str, first: int) -> None:
        self.open: dict[str, Tracker] = {}
        self.seen = first
        for kind in dict.fromkeys(kinds):  # A kind that is listed twice opens once.
            with self._dropping_on_failure(kind):
                self.open[kind] = KINDS[kind](folder, name, key)

    def add(self, row: dict[str, Any]) -> None:
        """Pass a row on. A resume brings the earlier rows once more, and those are left out."""
        if row["step"] <= self.seen:
            return
        self.seen = row["step"]
        for kind, tracker in list(self.open.items()):  # A copy, since a failure removes its tracker.
            with self._dropping_on_failure(kind):
                tracker.log(self.seen, dict(_scalars(row)))

    def close(self) -> None:
        """Close every tracker."""
        for kind in list(self.open):
            with self._dropping_on_failure(kind):
                self.open.pop(kind).close()

    @contextmanager
    def _dropping_on_failure(self, kind: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.open.pop(kind, None)
            cause = missing_extra("trackers", "It") if isinstance(error, ImportError) else error
            warn(f"the {kind} tracker failed, so the run goes on with train.jsonl alone. {cause}")


def _scalars(row: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    """Yield a row's numbers, but for its step. Nested ones get names such as `evals/notes`."""
    for key, value in row.items():
        if isinstance(value, dict):
            yield from _scalars(value, f"{prefix}{key}/")
        elif isinstance(value, int | float) and prefix + key != "step":
            yield prefix + key, float(value)
