"""A run's checkpoints: saving them, which to keep, and which to resume from."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lehr.console import warn
from lehr.disk import link_tree, read_json, remove
from lehr.errors import LehrError
from lehr.train.checkpoint.mirror import Mirror
from lehr.train.checkpoint.on_disk import INDEX, LOG, Checkpoint, Tensors
from lehr.train.checkpoint.timeline import Timeline


@dataclass(frozen=True)
class RunFolders:
    """Where a run works, and whose checkpoints it may take."""

    folder: Path
    """The folder that gets train.jsonl and checkpoints/."""
    others: Sequence[Path] = ()
    """Other runs' folders of checkpoints, to borrow from."""
    logs: Path | None = None
    """Where trackers write. The default is `folder`."""
    code: str | None = None
    """The hash of the running code, which checkpoints record."""
    any_code: bool = True
    """Whether a mirror's checkpoint counts though other code wrote it."""
    earlier: Sequence[Path] = ()
    """Those of the `others` that this same run filled, under earlier settings."""
    save_request: Path | None = None
    """A file that another process creates to ask for a checkpoint now. It is deleted once there is one."""


class Checkpointer:
    """Keeps a run's `checkpoints/` folder. Every rank may ask it for a `slot`, and only the leader calls the rest.

    A checkpoint that the folder lacks is borrowed from another run on the same path of training, or is downloaded from
    the mirror.
    """

    def __init__(self, folders: RunFolders, timeline: Timeline) -> None:
        self.folders = folders
        self.folder = folders.folder / "checkpoints"
        self.timeline = timeline
        self.intact: dict[Checkpoint, bool] = {}
        """The verdict on each checkpoint that this process wrote or has checked, which needs no second look."""
        self.lost: list[str] = []
        """The places of the run's own full checkpoints that turned out to be damaged."""
        self.borrowable: list[Checkpoint] = []
        self.mirror: Mirror | None = None

    def open(self, name: str, mirror_url: str | None) -> None:
        """Remove what a killed attempt left half done, give each checkpoint its present name, and look elsewhere."""
        for leftover in self.folder.glob(".*"):
            remove(leftover)
        for checkpoint in self._on_path(self.folder):
            slot = self.slot(checkpoint.step)
            if checkpoint != slot:
                slot.delete()
                checkpoint.folder.rename(slot.folder)
        for other in self.folders.others:
            if other != self.folder:
                self.borrowable += self._on_path(other)
        if mirror_url:
            self.mirror = Mirror(mirror_url, name, self.timeline, self.folder / ".mirror")

    def close(self, wait: bool) -> None:
        """Stop uploading to the mirror. With `wait`, let the last upload finish first."""
        if self.mirror:
            self.mirror.close(wait)

    def slot(self, step: int) -> Checkpoint:
        """Return this run's checkpoint of a step, which need not exist yet."""
        return Checkpoint(self.folder / self.timeline.name(step))

    def own(self) -> list[Checkpoint]:
        """List this run's checkpoints, oldest first, without those known to be damaged."""
        return [checkpoint for checkpoint in self._on_path(self.folder) if self.intact.get(checkpoint, True)]

    def save(
        self, step: int, weights: Tensors, state: Tensors | None, best_steps: set[int], needed: bool, **notes: Any
    ) -> None:
        """Save the weights and, for a full checkpoint, the optimiser's state. Then `prune`.

        A failure is a warning, unless the run cannot do without this checkpoint: then it is `needed`.
        """
        checkpoint = self.slot(step)
        # It shares its log's parts with the last checkpoint but one. The last is the spare, and must share no file.
        earlier = [saved for saved in self.own() if saved.step < step and saved.full]
        sharer = earlier[-2] if len(earlier) >= 2 and earlier[-2] in self.intact else None
        notes |= {"code": self.folders.code, "weights_key": self.timeline.weights_key(step)}
        try:
            checkpoint.write(weights, state, self.folders.folder / LOG, sharer, **notes)
            self.intact[checkpoint] = True
            self.prune(step, best_steps)
        except OSError as error:
            problem = f"could not save {checkpoint.folder}: {error}. The earlier checkpoints are intact"
            if needed:
                raise LehrError(f"{problem}. Make room, and run the same command to go on.") from None
            warn(f"{problem}, and training goes on.")

    def prune(self, step: int, best_steps: set[int], latest: int = 2) -> None:
        """Delete what the run no longer needs at `step`, and have the mirror follow.

        The branch points and the `latest` newest full checkpoints stay full. Two leave a spare if the newest is
        damaged. The snapshots and the best steps keep their weights alone.
        """
        resumable = [checkpoint.step for checkpoint in self.own() if checkpoint.step <= step and checkpoint.full]
        keep_full = self.timeline.branches | set(sorted(resumable, reverse=True)[:latest])
        keep_weights = best_steps | set(self.timeline.kept_snapshots(step))
        for checkpoint in self._on_path(self.folder):
            is_intact = self.intact.get(checkpoint, True)
            if checkpoint.step > step or (is_intact and checkpoint.step in keep_full):
                continue
            if is_intact and checkpoint.step in keep_weights:
                checkpoint.strip()
            else:
                checkpoint.delete()
        if self.mirror:
            self.mirror.upload(self.own())

    def furthest(self, step: int) -> int | None:
        """Fetch the furthest undamaged checkpoint that the run can jump to from `step`, and return its step."""
        mirrored = self.mirror.steps() if self.mirror else set()
        available = mirrored | {checkpoint.step for checkpoint in (*self.own(), *self.borrowable)}
        earlier = [checkpoint for checkpoint in self.borrowable if checkpoint.folder.parent in self.folders.earlier]
        own_steps = mirrored | {checkpoint.step for checkpoint in (*self.own(), *earlier) if checkpoint.full}
        resume_step = self.timeline.resume_step(step, available, max(own_steps, default=0), self.fetch)

        starts_over = resume_step is None and step == self.timeline.first
        if starts_over and self.lost and not any(checkpoint.full for checkpoint in self.own()):
            # Damage has taken all of the run's progress. The user decides whether to train it again.
            and_mirror = ", and delete its mirror" if self.mirror else ""
            raise LehrError(
                f"{self.lost[-1]} is damaged, and there is no earlier checkpoint. To train again from the start, run "
                f"`lehr discard` with the model's name{and_mirror}."
            )
        return resume_step

    def fetch(self, step: int, full: bool) -> bool:
        """Bring a valid checkpoint of a step into its slot, and return whether there is one.

        Without `full`, a snapshot will do.
        """
        slot = self.slot(step)
        if slot.folder.exists() and _suffices(slot, full):
            if slot not in self.intact:
                self.intact[slot] = self._verify(slot, str(slot.folder))
            if self.intact[slot]:
                return True

        arrival = Checkpoint(self.folder / ".arriving" / slot.folder.name)
        try:
            if not (self._borrow(arrival, full) or self._download(arrival, full)):
                return False
            slot.delete()
            arrival.folder.rename(slot.folder)
        finally:
            remove(arrival.folder.parent)
        self.intact[slot] = True
        return True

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
        if not self._verify(arrival, f"{self.mirror.url}/{arrival.folder.name}"):
            self.mirror.damaged.update(self.timeline.names(arrival.step))
            return False
        if not self.folders.any_code and read_json(arrival.folder / INDEX).get("code") != self.folders.code:
            raise LehrError(
                f"{self.mirror.url} holds checkpoints that other code wrote. To go on from them, set "
                "runtime.on_code_change: keep. To start again, delete that folder or choose another runtime.mirror."
            )
        return _suffices(arrival, full)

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
