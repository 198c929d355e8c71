"""One checkpoint on disk: safetensors and JSON, with checksums, that appears whole or not at all.

It holds a copy of the training log. That only grows, so each megabyte of it becomes a part that never changes,
`train-NUMBER-HASH.jsonl`. A checkpoint takes an earlier one's parts as hard links, and writes only what is new. The
rows after the last part are its `train.jsonl`, which for a short run is the whole log.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from lehr.disk import file_digest, flush, link, read_json, remove, write_json
from lehr.errors import LehrError, check_format
from lehr.train.log import Row, read_rows
from lehr.train.optim.moments import convert_moments, has_8bit_moments
from lehr.train.sharded import copy_rows

FORMAT = 2
"""Format 2 added the parts of a long log. A checkpoint that has none is still written as format 1."""
WEIGHTS = "model.safetensors"
STATE = "optimizer.safetensors"
INDEX = "checkpoint.json"
"""It holds the format, the step, the other files' checksums and the caller's notes."""
LOG = "train.jsonl"
FILES = (WEIGHTS, STATE, LOG, INDEX)
PART_NAME = re.compile(r"train-\d{6}-[0-9a-f]{12}\.jsonl")
PART_BYTES = 2**20
_OPTIONAL_PREFIX = "loss_scaler."  # Precision is a runtime setting, so a resume may gain or lose the scaler.

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Checkpoint:
    """A folder named `step-N-KEY`, which need not exist yet. This class reads and writes its files.

    A full checkpoint has all of FILES, and the `log_parts` of a long log. A snapshot lacks the optimiser's
    state and the log.
    """

    folder: Path

    @property
    def step(self) -> int:
        """The number of steps that the run had taken."""
        return int(self.folder.name.split("-")[1])

    @property
    def full(self) -> bool:
        """Whether it has the optimiser's state, so that training can go on from it."""
        return STATE in self.files

    @property
    def checksums(self) -> dict[str, str]:
        """Those that its index lists, by file. There are none if the index is unreadable."""
        try:
            return dict(read_json(self.folder / INDEX)["sha256"])
        except (LehrError, KeyError, TypeError, ValueError):
            return {}

    @property
    def files(self) -> set[str]:
        """Those of FILES that its index lists or, if the index is unreadable, that are there."""
        if checksums := self.checksums:
            return {INDEX, *checksums} & set(FILES)
        return {name for name in FILES if (self.folder / name).exists()}

    @property
    def log_parts(self) -> dict[Path, str]:
        """The files that come before its train.jsonl in the log, in order, with their checksums."""
        checksums = self.checksums
        return {self.folder / name: checksums[name] for name in sorted(checksums) if PART_NAME.fullmatch(name)}

    def rows(self) -> Iterator[Row]:
        """Yield the rows of the log, up to this checkpoint's step."""
        for file in (*self.log_parts, self.folder / LOG):
            yield from read_rows(file)

    def write(
        self, weights: Tensors, state: Tensors | None, log: Path, earlier: "Checkpoint | None" = None, **notes: Any
    ) -> None:
        """Save a full checkpoint or, if `state` is None, a snapshot. It shares its log with an `earlier` one.

        A hidden folder takes the checkpoint's place once its files are all on the disk. So a failure, such as a full
        disk, raises OSError and leaves everything else as it was.
        """
        partial = self.folder.with_name(f".{self.folder.name}")
        remove(partial)
        try:
            partial.mkdir(parents=True)
            checksums = {WEIGHTS: _save(weights, partial / WEIGHTS)}
            if state is not None:
                checksums[STATE] = _save(state, partial / STATE)
                checksums |= write_log(log, partial, earlier.log_parts if earlier else {})
            version = FORMAT if any(map(PART_NAME.fullmatch, checksums)) else 1
            write_json(partial / INDEX, {"format": version, "step": self.step, "sha256": checksums, **notes})
            for path in (*partial.iterdir(), partial):
                flush(path)
            self.delete()
            partial.rename(self.folder)
            flush(self.folder.parent)
        finally:
            remove(partial)

    def damage(self) -> str | None:
        """Check the files against their checksums. Return what is wrong, or None if all is well."""
        try:
            index = read_json(self.folder / INDEX)
            version, checksums = index["format"], dict(index["sha256"])
        except (LehrError, KeyError, TypeError, ValueError):
            return f"{INDEX} is missing or unreadable"
        check_format(version, FORMAT, self.folder)
        files = [self.folder / WEIGHTS]
        if self.full:
            files += [self.folder / STATE, self.folder / LOG, *self.log_parts]
        for file in files:
            if not file.exists() or file_digest(file) != checksums.get(file.name):
                return f"{file.name} does not match its checksum"
        return None

    def read(self, weights: dict[str, Tensor], state: dict[str, Tensor] | None = None) -> dict[str, Any]:
        """Copy the saved values into live tensors, and return the notes. Any mismatch is an error."""
        _load(self.folder / WEIGHTS, weights)
        if state is not None:
            _load(self.folder / STATE, state)
        return read_json(self.folder / INDEX, FORMAT)

    def weight_names(self) -> set[str]:
        """Return the names of the weights that it holds."""
        with safe_open(self.folder / WEIGHTS, "pt") as file:
            return set(file.keys())

    def strip(self) -> None:
        """Turn the checkpoint into a snapshot."""
        if self.full:  # The index changes first, so that a kill leaves a valid snapshot.
            index = read_json(self.folder / INDEX)
            index["sha256"] = {WEIGHTS: index["sha256"][WEIGHTS]}
            write_json(self.folder / INDEX, index)
        remove(self.folder / STATE)
        for file in self.folder.glob("train*.jsonl"):
            remove(file)

    def delete(self) -> None:
        """Remove the checkpoint. It is renamed first, so that a kill leaves nothing that looks like one."""
        if self.folder.exists():
            hidden = self.folder.with_name(f".old-{self.folder.name}")
            remove(hidden)
            self.folder.rename(hidden)
            remove(hidden)


def _save(tensors: Tensors, path: Path) -> str:
    """Write tensors, and return the file's checksum."""
    # safetensors refuses tensors that share memory, as Muon's do. Only those are copied.
    addresses = {name: tensor.untyped_storage().data_ptr() for name, tensor in tensors.items()}
    sharers = Counter(addresses.values())
    on_cpu = {name: each.to("cpu", copy=sharers[addresses[name]] > 1).contiguous() for name, each in tensors.items()}
    try:
        save_file(on_cpu, path)
    except SafetensorError as error:
        raise OSError(str(error)) from None
    return file_digest(path)


def _load(path: Path, live: Tensors) -> None:
    """Copy a file's tensors into the live ones of the same names. Under FSDP, each rank reads its own rows."""
    saved = load_file(path)  # The file is mapped into memory, so only what gets copied is read.
    tensors: Iterable[tuple[str, Tensor]] = saved.items()
    mismatches = sorted(name for name in live.keys() ^ saved.keys() if not name.startswith(_OPTIONAL_PREFIX))
    if has_8bit_moments(saved) != has_8bit_moments(live):
        tensors = chain(tensors, convert_moments(saved, live))
    elif mismatches:
        problem = "lacks" if mismatches[0] in live else "has the unknown tensor"
        raise LehrError(f"{path} {problem} {mismatches[0]} ({len(mismatches)} mismatches in all).")
    for name, tensor in tensors:
        if name in live:
            if tensor.shape != live[name].shape:
                raise LehrError(f"{path}: {name} is {list(tensor.shape)}, and should be {list(live[name].shape)}.")
            copy_rows(tensor, live[name])


def write_log(log: Path, folder: Path, earlier_parts: Mapping[Path, str]) -> dict[str, str]:
    """Copy a log into a checkpoint's folder, and return the checksums of the files that this makes.

    `earlier_parts` holds another checkpoint's parts, in order, with their checksums. They are linked if the log begins
    with them.
    """
    checksums = {}
    with log.open("rb") as source:
        if _skip_parts(source, earlier_parts):
            for part, checksum in earlier_parts.items():
                link(part, folder / part.name)
                checksums[part.name] = checksum
        while True:
            rows = source.read(PART_BYTES) + source.readline()
            checksum = hashlib.sha256(rows).hexdigest()
            is_rest = len(rows) < PART_BYTES
            # Rows hold timings, so two machines' parts differ. The hash keeps them apart on a mirror.
            name = LOG if is_rest else f"train-{len(checksums):06d}-{checksum[:12]}.jsonl"
            (folder / name).write_bytes(rows)
            checksums[name] = checksum
            if is_rest:
                return checksums


def _skip_parts(log: BinaryIO, parts: Mapping[Path, str]) -> bool:
    """If a log begins with these parts, move past them and return True. Else stay at its start.

    Only the last part is compared. No other log has the same rows, with the same timings, at the same place.
    """
    if not parts:
        return False
    sizes = [part.stat().st_size for part in parts]
    last_checksum = list(parts.values())[-1]
    log.seek(sum(sizes[:-1]))
    if hashlib.sha256(log.read(sizes[-1])).hexdigest() == last_checksum:
        return True
    log.seek(0)
    return False
