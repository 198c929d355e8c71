"""Decoding a source's media once, and splitting it into parts."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from lehr.console import Progress, warn
from lehr.data.hashing import held_out
from lehr.data.io.files import File
from lehr.data.io.text_stream import BadRow
from lehr.data.media import clips
from lehr.data.media.convert import decode
from lehr.data.media.layouts import MAX_FILE_BYTES, Item, Layouts
from lehr.data.pieces import granted_cores, in_parallel
from lehr.data.records import Reader
from lehr.disk import write_json
from lehr.params.data import Source
from lehr.params.modalities import AudioSettings, ImageSettings, VideoSettings

_PART_BYTES = 64 << 20
_MAX_WARNINGS = 10
_SPLITS = ("train", "validation")
_VALIDATION_NAME = re.compile(r"(test|val|valid|validation|dev|eval)\b")


class _Decoded(NamedTuple):
    """An item's matrix, and a hash of the file that it came from."""

    content_hash: bytes
    rows: NDArray[Any]


class Preparation:
    """Fills a media source's folder, which `Clips` reads.

    It decodes each item, drops copies and what cannot be used, and puts the rest in the training or validation set.
    """

    def __init__(self, source: Source, settings: ImageSettings | AudioSettings | VideoSettings, folder: Path) -> None:
        self.source = source
        self.settings = settings
        self.folder = folder
        self.dropped: Counter[str] = Counter()
        self.counts = {split: {"documents": 0, "bytes": 0} for split in _SPLITS}
        self.parts: dict[str, list[str]] = {split: [] for split in _SPLITS}
        self._unwritten: dict[str, list[tuple[NDArray[Any], str]]] = {split: [] for split in _SPLITS}
        self._unwritten_bytes = dict.fromkeys(_SPLITS, 0)
        self._split_of_content: dict[bytes, str] = {}
        self._example_hashes: set[bytes] = set()
        self._drops_logged = 0

    def run(self, files: Sequence[File], validation_files: Sequence[File] = ()) -> dict[str, Any]:
        """Write the parts and the index, and return the counts. `bytes` are those of the captions."""
        if validation_files:
            self._add(validation_files, "validation")
        self._add(files, "train" if validation_files else None)
        for split in _SPLITS:
            self._write_part(split)
        index = {"modality": self.source.kind, "settings": self.settings.full(), "parts": self.parts}
        write_json(self.folder / clips.INDEX, {"format": clips.FORMAT} | index)
        totals = {key: sum(counts[key] for counts in self.counts.values()) for key in ("documents", "bytes")}
        dropped = dict(+self.dropped)  # A Counter's unary plus leaves out the zeros.
        return {"kind": self.source.kind, **totals, **self.counts, "dropped": dropped}

    def _add(self, files: Sequence[File], split: str | None) -> None:
        """Take in some files. Without a `split`, an item goes to the one that it names, or else its hash decides."""
        field = self.source.field if "field" in self.source.model_fields_set else None
        layouts = Layouts(self.source.kind, field, Reader(self.source, self.dropped), self._drop)
        by_folder = _has_split_folders(files)
        max_bytes = None if split == "validation" else self.source.max_bytes
        total_bytes = sum(file.size for file in files)
        progress = Progress("decoding", min(total_bytes, max_bytes or total_bytes))

        bytes_done = 0
        for item, result in _decode_all(layouts.items(files), self.settings):
            if isinstance(result, BadRow):
                self._drop(result.reason, f"{item.where}: {result}")
            else:
                self._keep(item, result, split or self._choose_split(item, result.content_hash, by_folder))
            bytes_done += item.size
            progress.update(bytes_done)
            if max_bytes and bytes_done >= max_bytes:
                break

    def _drop(self, reason: str, what: str) -> None:
        """Count a file that is left out, and name it in dropped.jsonl. The first few also get a warning."""
        self.dropped[reason] += 1
        self._drops_logged += 1
        with (self.folder / "dropped.jsonl").open("a", encoding="utf-8") as log:
            log.write(json.dumps({"reason": reason, "file": what}) + "\n")
        if self._drops_logged <= _MAX_WARNINGS:
            rest = " Any more are named in the source's dropped.jsonl." if self._drops_logged == _MAX_WARNINGS else ""
            warn(f"dropped, {reason}: {what}.{rest}")

    def _keep(self, item: Item, decoded: _Decoded, split: str) -> None:
        """Add an item to a split, unless it is a copy, or the other split has its file under any caption."""
        caption = item.caption.strip()
        example_hash = _short_hash(decoded.content_hash + caption.encode())
        first_split = self._split_of_content.setdefault(decoded.content_hash, split)
        if first_split != split:
            self._drop("on both sides of the split", item.where)
            return
        if example_hash in self._example_hashes:
            self.dropped["duplicate"] += 1
            return

        self._example_hashes.add(example_hash)
        self.counts[split]["documents"] += 1
        self.counts[split]["bytes"] += len(caption.encode())
        self._unwritten[split].append((decoded.rows, caption))
        self._unwritten_bytes[split] += decoded.rows.nbytes
        if self._unwritten_bytes[split] >= _PART_BYTES:
            self._write_part(split)

    def _choose_split(self, item: Item, content_hash: bytes, by_folder: bool) -> str:
        """The split that an item's field or folder names stands, unless the user has set `validation` or `group_by`."""
        source = self.source
        if not source.model_fields_set & {"validation", "group_by"}:
            folder = item.content.name.rpartition("/")[0] if by_folder and isinstance(item.content, File) else ""
            named = str(item.record.get("split", None) or folder).strip().lower()
            if named.startswith("train"):
                return "train"
            if _VALIDATION_NAME.match(named):
                return "validation"
        key = str(item.record.get(source.group_by)) if source.group_by else content_hash.hex()
        return "validation" if held_out(key, float(source.validation)) else "train"

    def _write_part(self, split: str) -> None:
        if self._unwritten[split]:
            name = f"{split}-{len(self.parts[split]):05d}"
            self.parts[split].append(name)
            matrices, captions = zip(*self._unwritten[split], strict=True)
            clips.Ragged.write(matrices, self.folder, name)
            write_json(self.folder / f"{name}.captions.json", captions, indent=None)
        self._unwritten[split] = []
        self._unwritten_bytes[split] = 0


def _has_split_folders(files: Sequence[File]) -> bool:
    """Whether the top folders include both a training and a held-out one, such as train/ and test/."""
    top_folders = {file.name.partition("/")[0].lower() for file in files if "/" in file.name}
    has_training = any(folder.startswith("train") for folder in top_folders)
    has_validation = any(_VALIDATION_NAME.match(folder) for folder in top_folders)
    return has_training and has_validation


def _short_hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]


def _decode_all(items: Iterable[Item], settings: Any) -> Iterator[tuple[Item, _Decoded | BadRow]]:
    """Decode the items in order. Threads use all cores, since the decoders release the interpreter's lock."""
    remaining = iter(items)
    while batch := list(islice(remaining, 8 * granted_cores())):  # All items at once might not fit in memory.
        yield from zip(batch, in_parallel(lambda item: _decode_item(item, settings), batch), strict=True)


def _decode_item(item: Item, settings: Any) -> _Decoded | BadRow:
    content = item.content
    if content is None:
        return BadRow("it is named, but not there", "missing file")
    if not item.caption.strip():
        return BadRow("its text is empty", "no caption")
    if item.size > MAX_FILE_BYTES:
        return BadRow(f"it is past the limit of {MAX_FILE_BYTES:,} bytes", "oversized")
    if isinstance(content, File):
        with content.open(seekable=False) as stream:
            content = stream.read()
    try:
        return _Decoded(_short_hash(content), decode(content, settings))
    except BadRow as error:
        return error
