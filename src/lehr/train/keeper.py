"""Saving and restoring a run's state, as all its ranks do it together."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError
from torch import Tensor

from lehr.console import warn
from lehr.disk import remove
from lehr.errors import LehrError
from lehr.train.checkpoint import LOG, Checkpoint
from lehr.train.shelf import Shelf
from lehr.train.stepper import Stepper
from lehr.train.timeline import Timeline


@dataclass(frozen=True)
class Site:
    """Where a run works."""

    folder: Path
    """Gets train.jsonl and checkpoints/."""
    shelves: Sequence[Path] = ()
    """Other runs' folders of checkpoints, to borrow from."""
    logs: Path | None = None
    """Where trackers write. The default is `folder`."""
    code: str | None = None
    """The hash of the running code, which checkpoints record."""
    any_code: bool = True
    """Whether a mirror's checkpoint counts though other code wrote it."""


class Keeper:
    """Every rank has one and makes the same calls. Only the leader touches the shelf and the mirror."""

    def __init__(self, stepper: Stepper, timeline: Timeline, site: Site) -> None:
        self.stepper, self.ranks, self.timeline, self.site = stepper, stepper.ranks, timeline, site
        self.shelf = Shelf(site.folder / "checkpoints", timeline, site.shelves if self.ranks.leader else ())

    def open(self, name: str, url: str | None) -> None:
        """Tidy the shelf, and look at the mirror."""

        def look() -> None:
            self.shelf.tidy()
            if url:
                from lehr.train.mirror import Mirror

                code = None if self.site.any_code else self.site.code
                self.shelf.mirror = Mirror(url, name, self.timeline, self.shelf.folder / ".mirror", code)

        self.ranks.lead(look)

    def furthest(self, step: int) -> Checkpoint | None:
        """A sound checkpoint to jump to from `step`."""
        found = self.ranks.lead(lambda: (checkpoint := self.shelf.furthest(step)) and checkpoint.step)
        return None if found is None else self.shelf.slot(found)

    def restore(self, checkpoint: Checkpoint, with_state: bool = True) -> None:
        """Load a checkpoint into the model and the optimiser."""
        notes = checkpoint.read(self.stepper.weights(), self.stepper.state() if with_state else None)
        self.stepper.dropped = set(notes.get("dropped", ()))

    def save(self, step: int, full: bool, best: int | None, needed: bool) -> None:
        """Save and prune. A failure is a warning, unless the run cannot do without this checkpoint."""
        stepper, slot, scratch = self.stepper, self.shelf.slot(step), self.shelf.folder / ".shards"
        stepper.dropped = set().union(*self.ranks.gather(stepper.dropped))
        parts = [stepper.weights(), *([stepper.state()] if full else [])]
        failure = self._write_shards(parts, scratch) if stepper.sharded else None

        def write() -> None:
            try:
                if failure:
                    raise OSError(failure)
                whole = _join_shards(parts, scratch) if stepper.sharded else parts
                notes = {"dropped": sorted(stepper.dropped), "code": self.site.code}
                slot.write(whole[0], whole[1] if full else None, self.site.folder / LOG, **notes)
                self.shelf.saved(slot)
                self.settle(step, best)
            except OSError as error:
                problem = f"could not save {slot.folder}: {error}. The earlier checkpoints are intact"
                if needed:
                    raise LehrError(f"{problem}. Make room, and run the same command to go on.") from None
                warn(f"{problem}, and training goes on.")
            finally:
                remove(scratch)

        self.ranks.lead(write)

    def settle(self, step: int, best: int | None, latest: int = 2) -> None:
        """On the leader: prune the shelf, and have the mirror follow it."""
        self.shelf.prune(step, best, latest)
        if self.shelf.mirror:
            self.shelf.mirror.upload(self.shelf.own())

    def close(self, wait: bool) -> None:
        """Stop the uploads, with `wait` after the last one."""
        if self.shelf.mirror:
            self.shelf.mirror.close(wait)

    def _write_shards(self, parts: list[dict[str, Tensor]], scratch: Path) -> str | None:
        from lehr.train.fsdp import write_shard

        failure = None
        try:
            for index, tensors in enumerate(parts):
                write_shard(tensors, scratch / str(index), self.ranks.rank)
        except (OSError, SafetensorError) as error:
            failure = str(error)
        return next(filter(None, self.ranks.gather(failure)), None)


def _join_shards(parts: list[dict[str, Tensor]], scratch: Path) -> list[dict[str, Tensor]]:
    from lehr.train.fsdp import join_shards

    return [join_shards(tensors, scratch / str(index)) for index, tensors in enumerate(parts)]
