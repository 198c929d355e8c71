"""A copy of a run's checkpoints elsewhere, from which an empty machine can go on.

    URL/NAME/mirror.json    a marker
    URL/NAME/step-N-KEY/    a checkpoint, which counts once its checkpoint.json is there
    URL/NAME/train-*.jsonl  the parts of a long log, which the checkpoints share

There is no index that two machines could both write, and a folder's name covers its whole path of training. So an
upload never replaces another checkpoint, and only those older than the uploader's newest are ever deleted.
"""

import threading
import uuid
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from lehr.console import say, short, warn
from lehr.data.io.network import Outage, one_line, retrying, retrying_until
from lehr.disk import file_digest, link, link_tree, read_json, remove, write_json
from lehr.errors import LehrError
from lehr.train.checkpoint.on_disk import FILES, INDEX, PART_NAME, STATE, Checkpoint
from lehr.train.checkpoint.remotes import open_remote
from lehr.train.checkpoint.timeline import NAME, Timeline

T = TypeVar("T")

FORMAT = 1
MARKER = "mirror.json"

Contents = dict[str, set[str]]
"""The names of each checkpoint's files, by the name of its folder."""


@dataclass(frozen=True)
class _Upload:
    """The local checkpoints as they were at one moment, which the mirror is to match."""

    staging: Path
    """A folder of hard links to the checkpoints that must go up, so that pruning cannot pull them away."""
    wanted: Contents
    newest_step: int
    """The step of the newest checkpoint from which training can go on."""


class Mirror:
    """Keeps a remote folder in line with a run's local checkpoints, and fetches from it for a resume.

    Only the leading rank has one. Uploads run in a thread, and a later upload replaces one that is still pending.
    """

    def __init__(self, url: str, name: str, timeline: Timeline, scratch: Path) -> None:
        self.url = f"{url}/{name}"
        self.timeline = timeline
        self.scratch = scratch
        self.remote = open_remote(self.url)
        self.contents = self._with_retries(self._connect)
        """What the mirror held when it was last listed or changed."""
        self.damaged: set[str] = set()
        """The checkpoints whose remote copies proved to be damaged, and must go up again."""
        self.intact_parts: set[str] = set()
        """The parts of the log that this process has uploaded, or has read back."""
        self.uploads = 0
        self.bytes = 0
        self.failure: str | None = None
        """Why the last attempt to upload failed, if it did."""
        self._check_same_run()

        self.pending: _Upload | None = None
        self.closing = threading.Event()
        self.changed = threading.Condition()
        """Guards `pending`, and wakes the thread when that or `closing` changes."""
        self.thread = threading.Thread(target=self._upload_loop, daemon=True)
        self.thread.start()

    def steps(self) -> set[int]:
        """Return the steps of this run at which the mirror has a checkpoint."""
        return {_step_of(name) for name in self.contents if self.timeline.covers(name)}

    def download(self, target: Checkpoint, full: bool) -> bool:
        """Fetch the checkpoint of `target`'s step, if the mirror has it. Failing to is an error, never an absence."""
        required = {INDEX, STATE} if full else {INDEX}
        names = [name for name in self.timeline.names(target.step) if required <= self.contents.get(name, set())]
        if not names or names[0] in self.damaged:
            return False
        name = names[0]
        say(f"fetching step {target.step} from {self.url}")
        target.folder.mkdir(parents=True)
        for file in self.contents[name]:
            self._with_retries(partial(self.remote.get, f"{name}/{file}", target.folder / file))
        if parts := target.log_parts:
            listing = self._with_retries(self.remote.files)
            for part, checksum in parts.items():  # One that is missing or torn then counts as damage.
                if part.name in listing and self._with_retries(partial(self._fetch_part, part.name, checksum)):
                    link(self.scratch / part.name, part)
        return True

    def upload(self, checkpoints: Sequence[Checkpoint]) -> None:
        """Have the mirror brought in line with these checkpoints, without waiting for it."""
        staging = self.scratch / uuid.uuid4().hex
        wanted: Contents = {}
        for checkpoint in checkpoints:
            name = checkpoint.folder.name
            wanted[name] = checkpoint.files
            if wanted[name] != self.contents.get(name) or name in self.damaged:
                link_tree(checkpoint.folder, staging / name)
        newest_step = max((checkpoint.step for checkpoint in checkpoints if checkpoint.full), default=0)
        with self.changed:
            replaced = self.pending
            self.pending = _Upload(staging, wanted, newest_step)
            self.changed.notify()
        if replaced:
            remove(replaced.staging)

    def close(self, wait: bool = True) -> None:
        """Wait for the last upload, for a few attempts, and say whether the mirror is complete."""
        with self.changed:
            self.closing.set()
            if not wait:
                self.pending = None
            self.changed.notify()
        if wait:
            self.thread.join()
            remove(self.scratch)
            if self.failure:
                warn(f"{self.url} lacks the newest checkpoint, which is only on this machine. {self.failure}")
            if self.bytes:
                say(f"{self.url}: {short(self.bytes)}B of checkpoints uploaded.")

    def _connect(self) -> Contents:
        """List the mirror for the first time, and give a new one its marker."""
        listing = self.remote.files()
        marker = self.scratch / MARKER
        self.scratch.mkdir(parents=True, exist_ok=True)
        if MARKER in listing:
            self.remote.get(MARKER, marker)
            if marker.stat().st_size:  # A kill can leave an empty one.
                read_json(marker, FORMAT)  # This refuses a later release's format.
        else:
            write_json(marker, {"format": FORMAT})
            self.remote.change({MARKER: marker}, [])
            listing = self.remote.files()
        return _contents_of(listing)

    def _check_same_run(self) -> None:
        complete = [name for name, files in self.contents.items() if INDEX in files]
        for name in complete:
            if not self.timeline.covers(name):  # It may be this run's, from before a change to its bookkeeping.
                self._with_retries(partial(self.remote.get, f"{name}/{INDEX}", self.scratch / INDEX))
                with suppress(LehrError):  # A torn index.
                    self.timeline.recognise(name, read_json(self.scratch / INDEX).get("weights_key"))
        if complete and not any(self.timeline.covers(name) for name in complete):
            raise LehrError(
                f"{self.url} holds checkpoints of a run with other settings or data, the last at step "
                f"{_step_of(max(complete))}. Put the settings back, rename the run, choose another "
                "runtime.mirror, or delete that folder to start again."
            )

    def _with_retries(self, action: Callable[[], T]) -> T:
        """Make a request that the run cannot do without."""

        def attempt() -> T:
            try:
                return action()
            except LehrError:
                raise
            except Exception as error:  # Even a missing file may be an outage, as some file systems report one.
                raise Outage(one_line(error)) from None

        try:
            return retrying()(attempt)
        except Outage as error:
            raise LehrError(
                f"could not reach the mirror {self.url}, which may hold a later checkpoint, so the run stops here. "
                f"Try again, or remove runtime.mirror. {error}"
            ) from None

    def _upload_loop(self) -> None:
        """Run in the thread. An upload is retried without limit while training goes on, and a few times afterwards."""
        while not self.closing.is_set():
            with self.changed:
                self.changed.wait_for(lambda: self.pending or self.closing.is_set())
            with suppress(Outage):
                retrying_until(self.closing)(self._upload_pending)
        with suppress(Outage):  # `close` reports the failure.
            retrying()(self._upload_pending)

    def _upload_pending(self) -> None:
        """Make one attempt. Any failure raises Outage, and leaves this upload or a later one pending."""
        with self.changed:
            upload = self.pending
            self.pending = None
        if upload is None:
            return
        try:
            self._synchronise(upload)
        except Exception as error:
            reason = one_line(error)
            if self.failure is None:
                warn(f"could not upload to {self.url}. Training goes on, and the upload is retried. {reason}")
            self.failure = reason
            self._put_back(upload)
            raise Outage(reason) from None
        self.failure = None
        remove(upload.staging)

    def _put_back(self, upload: _Upload) -> None:
        with self.changed:
            if self.pending is None:
                self.pending = upload
                return
        remove(upload.staging)  # A later upload has replaced it.

    def _synchronise(self, upload: _Upload) -> None:
        listing = self.remote.files()
        contents = _contents_of(listing)
        add: dict[str, Path] = {}
        delete: list[str] = []
        for name in sorted({*contents, *upload.wanted}):
            present = contents.get(name, set())
            to_add, to_delete = self._changes_to(name, present, upload)
            if STATE in to_add:
                add |= self._lacking_parts(Checkpoint(upload.staging / name), listing)
            # FILES ends with the index, so a checkpoint counts only while all of its other files are there.
            add |= {f"{name}/{file}": upload.staging / name / file for file in FILES if file in to_add}
            delete += [f"{name}/{file}" for file in reversed(FILES) if file in to_delete]
            contents[name] = (present | to_add) - to_delete
        if add or delete:
            self.remote.change(add, delete)
            self.intact_parts.update(filter(PART_NAME.fullmatch, add))
            self.damaged -= {path.partition("/")[0] for path in add}
            self.uploads += 1
            self.bytes += sum(file.stat().st_size for file in add.values())
        self.contents = {name: files for name, files in contents.items() if files}

    def _changes_to(self, name: str, present: set[str], upload: _Upload) -> tuple[set[str], set[str]]:
        """Return the files to add to one remote checkpoint, and those to delete from it."""
        wanted = upload.wanted.get(name, set())
        is_staged = (upload.staging / name).exists()
        # What lies ahead, or on another path, is some other machine's or an earlier version's to keep.
        is_behind = self.timeline.covers(name) and _step_of(name) < upload.newest_step

        to_delete: set[str] = set()
        if is_behind and (is_staged or not wanted):
            to_delete = present - wanted

        needs_copy = name in self.damaged or not wanted <= present
        became_snapshot = bool(wanted and to_delete)  # Its checkpoint.json says so, and must go up again.
        if (is_staged and needs_copy) or became_snapshot:
            return wanted, to_delete
        return set(), to_delete

    def _lacking_parts(self, checkpoint: Checkpoint, listing: set[str]) -> dict[str, Path]:
        """Return the log's parts, by name, that must go up before a checkpoint does."""
        lacking = {}
        for part, checksum in checkpoint.log_parts.items():
            # A kill can tear an upload, so an earlier process's part is believed only once it has been read.
            is_listed = part.name in listing
            if not (is_listed and (part.name in self.intact_parts or self._fetch_part(part.name, checksum))):
                lacking[part.name] = part
        return lacking

    def _fetch_part(self, name: str, checksum: str) -> bool:
        """Download a part of the log into `scratch`, unless it is there already. Return whether it is intact."""
        copy = self.scratch / name
        if name not in self.intact_parts or not copy.exists():
            self.remote.get(name, copy)
            if file_digest(copy) != checksum:
                remove(copy)
                return False
            self.intact_parts.add(name)
        return True


def _contents_of(listing: set[str]) -> Contents:
    """Group a listing's files by checkpoint.

    Some file systems report an outage as an empty folder, so only a listing with the marker in it is believed.
    """
    if MARKER not in listing:
        raise OSError(f"the listing lacks {MARKER}, so it cannot be trusted")
    contents = defaultdict(set)
    for path in listing:
        folder, _, file = path.partition("/")
        if NAME.fullmatch(folder) and file in FILES:
            contents[folder].add(file)
    return dict(contents)


def _step_of(name: str) -> int:
    return Checkpoint(Path(name)).step
