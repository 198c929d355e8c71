"""A run's checkpoints: which to resume from, and which to keep. Only the leading rank reads or changes the folder."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from lehr.console import warn
from lehr.disk import link_tree, remove
from lehr.errors import LehrError
from lehr.train.checkpoint.on_disk import Checkpoint
from lehr.train.checkpoint.timeline import Timeline

if TYPE_CHECKING:
    from lehr.train.checkpoint.mirror import Mirror


class CheckpointFolder:
    """A run's `checkpoints/` folder, which its `Checkpointer` saves to and resumes from.

    A checkpoint that the folder lacks is borrowed from the folder of another run on the same path of training, or
    downloaded from the mirror.
    """

    def __init__(
        self, folder: Path, timeline: Timeline, others: Sequence[Path] = (), earlier: Sequence[Path] = ()
    ) -> None:
        """`others` are the folders to borrow from. Those that are also in `earlier` are this same run's."""
        self.folder = folder
        self.timeline = timeline
        self.damaged: set[Path] = set()
        self.verified: set[Path] = set()
        """The checkpoints that this process wrote or has checked, whose checksums need no second look."""
        self.lost: list[str] = []
        """The places of the run's own full checkpoints that turned out to be damaged."""
        self.earlier_bests: set[int] = set()
        """The steps that were the best at a branch point. A cooldown or a longer run from there may not beat them."""
        self.mirror: Mirror | None = None
        self.borrowable: list[Checkpoint] = []
        for other in others:
            if other != folder:
                self.borrowable += self._on_path(other)
        self.earlier = [checkpoint for checkpoint in self.borrowable if checkpoint.folder.parent in earlier]

    def tidy(self) -> None:
        """Remove what a killed attempt left half done, and give each checkpoint its present name."""
        for leftover in self.folder.glob(".*"):
            remove(leftover)
        for checkpoint in self._on_path(self.folder):
            slot = self.slot(checkpoint.step)
            if checkpoint != slot:
                slot.delete()
                checkpoint.folder.rename(slot.folder)

    def slot(self, step: int) -> Checkpoint:
        """Return this run's checkpoint of a step, which need not exist yet."""
        return Checkpoint(self.folder / self.timeline.name(step))

    def own(self) -> list[Checkpoint]:
        """List this run's checkpoints, oldest first, without those known to be damaged."""
        return [checkpoint for checkpoint in self._on_path(self.folder) if checkpoint.folder not in self.damaged]

    def furthest(self, step: int) -> Checkpoint | None:
        """Fetch the latest valid full checkpoint after `step` that skips no unsaved branch point or snapshot."""
        mirrored = self.mirror.steps() if self.mirror else set()
        available = mirrored | {checkpoint.step for checkpoint in (*self.own(), *self.borrowable)}
        own_steps = mirrored | {checkpoint.step for checkpoint in (*self.own(), *self.earlier) if checkpoint.full}

        def fetched(wanted: int, full: bool) -> bool:
            return self.fetch(wanted, full) is not None

        resume_step = self.timeline.resume_step(step, available, max(own_steps, default=0), fetched)
        if resume_step is not None:
            return self.slot(resume_step)
        if step == self.timeline.first:
            self._refuse_to_start_over()
        return None

    def fetch(self, step: int, full: bool) -> Checkpoint | None:
        """Return a valid checkpoint of a step in this run's folder, from another run's or the mirror if need be.

        Without `full`, a snapshot will do.
        """
        slot = self.slot(step)
        if slot.folder.exists() and _suffices(slot, full) and slot.folder not in self.damaged:
            if slot.folder in self.verified or self._verify(slot, str(slot.folder)):
                self.saved(slot)
                return slot
            self.damaged.add(slot.folder)

        arrival = Checkpoint(self.folder / ".arriving" / slot.folder.name)
        try:
            arrived = self._borrow(arrival, full) or self._download(arrival, full)
            if not arrived:
                return None
            slot.delete()
            arrival.folder.rename(slot.folder)
        finally:
            remove(arrival.folder.parent)
        self.saved(slot)
        return slot

    def saved(self, checkpoint: Checkpoint) -> None:
        """Note that a checkpoint in this folder is valid."""
        self.damaged.discard(checkpoint.folder)
        self.verified.add(checkpoint.folder)

    def prune(self, step: int, best: int | None, latest: int = 2) -> None:
        """Delete what the run no longer needs at `step`.

        The branch points and the `latest` newest full checkpoints stay full. Two leave a spare if the newest is
        damaged. The snapshots and the `best` step keep their weights alone.
        """
        resumable = [checkpoint.step for checkpoint in self.own() if checkpoint.step <= step and checkpoint.full]
        newest = sorted(resumable, reverse=True)[:latest]
        keep_full = self.timeline.branches | set(newest)
        keep_weights = {*self.timeline.kept_snapshots(step), *self.earlier_bests, best}
        for checkpoint in self._on_path(self.folder):
            if checkpoint.step > step:
                continue
            intact = checkpoint.folder not in self.damaged
            if intact and checkpoint.step in keep_full:
                continue
            if intact and checkpoint.step in keep_weights:
                checkpoint.strip()
            else:
                checkpoint.delete()

    def _refuse_to_start_over(self) -> None:
        """Raise if damage has taken all of the run's progress. The user decides whether to train it again."""
        if not self.lost or any(checkpoint.full for checkpoint in self.own()):
            return
        remedy = "run `lehr discard` with the model's name"
        if self.mirror:
            remedy += ", and delete its mirror"
        raise LehrError(
            f"{self.lost[-1]} is damaged, and there is no earlier checkpoint. To train again from the start, {remedy}."
        )

    def _borrow(self, arrival: Checkpoint, full: bool) -> bool:
        """Fill `arrival` with hard links to another run's checkpoint. Return whether that gave a valid one."""
        for other in self.borrowable:
            if other.step == arrival.step and _suffices(other, full):
                # Its own run may be pruning it at this moment, so it is linked first and checked after.
                with suppress(FileNotFoundError):
                    link_tree(other.folder, arrival.folder)
                if arrival.damage() is None and _suffices(arrival, full):
                    return True
                remove(arrival.folder)
        return False

    def _download(self, arrival: Checkpoint, full: bool) -> bool:
        """Fill `arrival` from the mirror. Return whether that gave a valid checkpoint."""
        if self.mirror is None or not self.mirror.download(arrival, full):
            return False
        if self._verify(arrival, f"{self.mirror.url}/{arrival.folder.name}"):
            self.mirror.check_code(arrival)
            return _suffices(arrival, full)
        self.mirror.damaged.update(self.timeline.names(arrival.step))
        return False

    def _verify(self, checkpoint: Checkpoint, place: str) -> bool:
        """Return whether a checkpoint is valid, and warn if it is not. `place` is where the user would find it."""
        damage = checkpoint.damage()
        if damage is None:
            return True
        warn(f"{place} is damaged: {damage}. Falling back to the checkpoint before it.")
        if checkpoint.full:
            self.lost.append(place)
        return False

    def _on_path(self, folder: Path) -> list[Checkpoint]:
        """List the checkpoints in a folder that lie on this run's path of training, oldest first."""
        return [Checkpoint(path) for path in sorted(folder.glob("step-*")) if self.timeline.covers(path.name)]


def _suffices(checkpoint: Checkpoint, needs_full: bool) -> bool:
    return checkpoint.full or not needs_full
