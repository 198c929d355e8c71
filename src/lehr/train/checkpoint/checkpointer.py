"""Saving and restoring a run's state, as all its ranks do it together."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lehr.console import warn
from lehr.disk import remove
from lehr.errors import LehrError
from lehr.train.checkpoint.on_disk import LOG, Checkpoint
from lehr.train.checkpoint.retention import CheckpointFolder
from lehr.train.checkpoint.timeline import Timeline
from lehr.train.step import Stepper


@dataclass(frozen=True)
class RunFolders:
    """Where a run works, and whose checkpoints it may take."""

    folder: Path
    """The folder that gets train.jsonl and checkpoints/."""
    shelves: Sequence[Path] = ()
    """Other runs' folders of checkpoints, to borrow from."""
    logs: Path | None = None
    """Where trackers write. The default is `folder`."""
    code: str | None = None
    """The hash of the running code, which checkpoints record."""
    any_code: bool = True
    """Whether a mirror's checkpoint counts though other code wrote it."""
    earlier: Sequence[Path] = ()
    """Those of the `shelves` that this same run filled, under earlier settings."""
    save_request: Path | None = None
    """A file that another process creates to ask for a checkpoint now. It is deleted once there is one."""


class Checkpointer:
    """Saves and restores a run's weights and optimiser state, when `Loop` says so.

    Every rank has one and makes the same calls. Only the leading rank touches the checkpoint folder and the mirror.
    """

    def __init__(self, stepper: Stepper, timeline: Timeline, site: RunFolders) -> None:
        self.stepper = stepper
        self.ranks = stepper.ranks
        self.timeline = timeline
        self.site = site
        borrow_from = site.shelves if self.ranks.leader else ()
        self.checkpoints = CheckpointFolder(site.folder / "checkpoints", timeline, borrow_from, site.earlier)

    def open(self, name: str, url: str | None) -> None:
        """Tidy the checkpoint folder, and look at the mirror."""

        def open_on_leader() -> None:
            self.checkpoints.tidy()
            if url:
                from lehr.train.checkpoint.mirror import Mirror

                code = None if self.site.any_code else self.site.code
                self.checkpoints.mirror = Mirror(url, name, self.timeline, self.checkpoints.folder / ".mirror", code)

        self.ranks.lead(open_on_leader)

    def furthest(self, step: int) -> Checkpoint | None:
        """Return the furthest undamaged checkpoint that the run can jump to from `step`, if there is one."""

        def find_on_leader() -> int | None:
            checkpoint = self.checkpoints.furthest(step)
            return checkpoint.step if checkpoint else None

        furthest_step = self.ranks.lead(find_on_leader)
        return None if furthest_step is None else self.checkpoints.slot(furthest_step)

    def restore(self, checkpoint: Checkpoint, with_state: bool = True) -> None:
        """Load a checkpoint into the model and the optimiser."""
        weights = self.stepper.weights()
        state = self.stepper.state() if with_state else {}
        convert = self.stepper.job.convert_state
        if with_state and convert is not None:
            self.ranks.lead(lambda: checkpoint.convert_state(state, convert))
        notes = checkpoint.read(weights, state if with_state else None)
        if self.stepper.average and not with_state:  # The unaveraged weights are a part of the state.
            self.stepper.average.adopt()
        self.stepper.dropped = set(notes.get("dropped", ()))

    def save(self, step: int, full: bool, best: int | None, needed: bool) -> None:
        """Save a checkpoint, with the optimiser's state if it is `full`, and delete those that are no longer wanted.

        A failure is a warning, unless the run cannot do without this checkpoint: then it is `needed`.
        """
        stepper = self.stepper
        checkpoint = self.checkpoints.slot(step)
        scratch = self.checkpoints.folder / ".shards"
        stepper.dropped = set().union(*self.ranks.gather(stepper.dropped))
        parts = [stepper.weights()]
        if full:
            parts.append(stepper.state())
        join_parts = stepper.parallelism.collect(parts, scratch)

        def write() -> None:
            try:
                whole_parts = join_parts()
                weights = whole_parts[0]
                state = whole_parts[1] if full else None
                log_file = self.site.folder / LOG
                notes: dict[str, Any] = {"dropped": sorted(stepper.dropped), "code": self.site.code}
                notes["weights_key"] = self.timeline.weights_key(step)
                checkpoint.write(weights, state, log_file, self._last_but_one(step), **notes)
                self.checkpoints.saved(checkpoint)
                self.settle(step, best)
            except OSError as error:
                problem = f"could not save {checkpoint.folder}: {error}. The earlier checkpoints are intact"
                if needed:
                    raise LehrError(f"{problem}. Make room, and run the same command to go on.") from None
                warn(f"{problem}, and training goes on.")
            finally:
                remove(scratch)

        self.ranks.lead(write)

    def _last_but_one(self, step: int) -> Checkpoint | None:
        """Return the checkpoint with which that of `step` shares its log's parts.

        It is not the last one, which is the spare and so must share no file with the newest.
        """
        earlier = [saved for saved in self.checkpoints.own() if saved.step < step and saved.full]
        if len(earlier) >= 2 and earlier[-2].folder in self.checkpoints.verified:
            return earlier[-2]
        return None

    def settle(self, step: int, best: int | None, latest: int = 2) -> None:
        """Prune the checkpoint folder, and have the mirror follow it. Only the leading rank calls this."""
        self.checkpoints.prune(step, best, latest)
        if self.checkpoints.mirror:
            self.checkpoints.mirror.upload(self.checkpoints.own())

    def close(self, wait: bool) -> None:
        """Stop uploading to the mirror. With `wait`, let the last upload finish first."""
        if self.checkpoints.mirror:
            self.checkpoints.mirror.close(wait)
