"""A run's checkpoints: which to go on from, and which to keep. Only the leading rank calls this."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from lehr.console import warn
from lehr.disk import link_tree, remove
from lehr.errors import LehrError
from lehr.train.checkpoint import Checkpoint
from lehr.train.timeline import Timeline


class Shelf:
    """The folder of a run's own checkpoints, and the folders of other runs that it may borrow from."""

    def __init__(self, folder: Path, timeline: Timeline, others: Sequence[Path] = ()) -> None:
        self.folder, self.timeline = folder, timeline
        self.damaged: set[Path] = set()
        self.sound: set[Path] = set()
        for leftover in folder.glob(".*"):
            remove(leftover)
        self.borrowable = [each for other in others if other != folder for each in self._on_path(other)]

    def slot(self, step: int) -> Checkpoint:
        """Where this run's checkpoint of a step goes."""
        return Checkpoint(self.folder / self.timeline.name(step))

    def own(self) -> list[Checkpoint]:
        """This run's checkpoints, oldest first."""
        return self._on_path(self.folder)

    def furthest(self, step: int) -> Checkpoint | None:
        """The latest sound checkpoint after `step` that leaves no branch point or snapshot unsaved behind it."""
        timeline, horizon = self.timeline, self.timeline.last
        for mark in sorted({*timeline.branches, *timeline.kept_snapshots(timeline.last)}):
            if mark > step and not self.fetch(mark, full=mark in timeline.branches):
                horizon = mark
                break
        steps = {each.step for each in (*self.own(), *self.borrowable) if step < each.step <= horizon}
        found = next((c for s in sorted(steps, reverse=True) if (c := self.fetch(s, full=True))), None)
        lost = [each.folder for each in self.own() if each.folder in self.damaged and each.full]
        if found is None and step == timeline.first and lost and not any(c.full for c in map(Checkpoint, self.sound)):
            raise LehrError(
                f"{lost[-1]} is damaged, and there is no earlier checkpoint. "
                "To train again from the start, run `lehr discard` with the model's name."
            )
        return found

    def fetch(self, step: int, full: bool) -> Checkpoint | None:
        """A sound checkpoint of a step in this run's folder, linked from another run's if need be."""
        slot = self.slot(step)
        for candidate in (slot, *(each for each in self.borrowable if each.step == step)):
            if candidate.folder.exists() and (candidate.full or not full) and self._is_sound(candidate):
                if candidate != slot:
                    partial = self.folder / ".borrowed"
                    link_tree(candidate.folder, partial)
                    slot.delete()
                    partial.rename(slot.folder)
                    self.saved(slot)
                return slot
        return None

    def saved(self, checkpoint: Checkpoint) -> None:
        """Note that a slot has just been filled."""
        self.damaged.discard(checkpoint.folder)
        self.sound.add(checkpoint.folder)

    def prune(self, step: int, best: int | None, latest: int = 2) -> None:
        """Keep the branch points, snapshots and best, and the `latest` full ones: a damaged newest needs a spare."""
        reached = [each for each in self.own() if each.step <= step]
        resumable = [each.step for each in reached if each.full and each.folder not in self.damaged]
        whole = self.timeline.branches | set(resumable[::-1][:latest])
        weights = {*self.timeline.kept_snapshots(step), best}
        for each in reached:
            if each.step in whole:
                continue
            if each.step in weights:
                each.strip()
            else:
                each.delete()

    def _on_path(self, folder: Path) -> list[Checkpoint]:
        found: Iterable[Checkpoint] = map(Checkpoint, sorted(folder.glob("step-*-*")))
        first, last = self.timeline.first, self.timeline.last
        return [c for c in found if first < c.step <= last and c.folder.name == self.timeline.name(c.step)]

    def _is_sound(self, checkpoint: Checkpoint) -> bool:
        if checkpoint.folder not in self.sound | self.damaged:
            damage = checkpoint.damage()
            (self.damaged if damage else self.sound).add(checkpoint.folder)
            if damage:
                warn(f"{checkpoint.folder} is damaged: {damage}. Falling back to the checkpoint before it.")
        return checkpoint.folder in self.sound
