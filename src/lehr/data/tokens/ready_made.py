"""A source of ready-made tokens: raw .bin files, llm.c's headed ones, and Parquet with a list column.

Local files are copied into shards, and remote .bin files stay where they are.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lehr.console import Progress
from lehr.data.corpus.parts import write_held_out
from lehr.data.io import remote
from lehr.data.io.files import File
from lehr.data.io.formats import data_files
from lehr.data.io.network import retrying
from lehr.data.io.table_rows import arrow_batches, spelling
from lehr.data.io.text_stream import COMPRESSED, LFS_POINTER
from lehr.data.pieces import Pieces
from lehr.data.tokens.shards import write_listing, write_tokens
from lehr.data.tokens.tokenizer import Tokenizer
from lehr.disk import link, read_json, write_json
from lehr.errors import LehrError
from lehr.params.data import Source
from lehr.url_secrets import masked_url

FORMAT = 1
MOST_VALIDATION = 10_000_000
"""How many held-out tokens are kept for scoring."""
_PASSAGE_TOKENS = 1 << 14
_TABLE_BYTES_PER_ID = 4  # A table's ids are stored as uint32.
_BROKEN_CHARACTER = "\ufffd"  # What a part of a character's bytes decodes to.
# llm.c's header is 256 little-endian int32s, which start with a magic number, a version and the count of tokens.
_LLM_C_DTYPE_BY_MAGIC = {20240520: "uint16", 20240801: "uint32"}
_HEADER_BYTES = 1024
_CHUNK_IDS = 1 << 20
_TABLES = (".parquet", ".pq", ".arrow", ".feather")
_VALIDATION_NAME = re.compile(r"(^|[_.-])val(id|idation)?[_.-]")


Entry = dict[str, Any]
"""A shard in tokens.json. It has `name`, `dtype` and `tokens`, and a local `file` or a remote `url`."""


class Layout(NamedTuple):
    """Where the ids lie in a .bin file."""

    dtype: str
    offset: int
    tokens: int


def _is_validation(file: File) -> bool:
    """Whether a file is named as nanoGPT and llm.c name held-out tokens: val.bin, x_val.bin, x_val_000000.bin."""
    return bool(_VALIDATION_NAME.search(file.base_name.lower()))


def _layout_of(file: File, dtype: str | None) -> Layout | None:
    """Find a .bin file's layout. A table has none. A raw file's type must be given, as any bytes pass for uint16."""
    if file.base_name.lower().endswith(_TABLES):
        return None
    with file.open(seekable=False) as stream:
        head = stream.read(min(file.size, 8192))
    if head.startswith((LFS_POINTER, b"\x93NUMPY")) or COMPRESSED.search(file.base_name):
        raise LehrError(f"{file} is not raw tokens, but compressed, a .npy file or a Git LFS pointer.")
    magic = int.from_bytes(head[:4], "little")
    if len(head) >= _HEADER_BYTES and magic in _LLM_C_DTYPE_BY_MAGIC:
        return _llm_c_layout(file, head, _LLM_C_DTYPE_BY_MAGIC[magic], dtype)
    if dtype is None:
        raise LehrError(f"{file} has no header, so set `dtype` to uint16, uint32 or int32. nanoGPT writes uint16.")
    count, spare_bytes = divmod(file.size, np.dtype(dtype).itemsize)
    if spare_bytes:
        raise LehrError(f"{file} has {file.size:,} bytes, which is no whole number of {dtype}. Is it cut short?")
    if _ids_look_wider(head, dtype):
        raise LehrError(f"every second id in {file} is about 0, so its ids are wider than {dtype}. Check `dtype`.")
    return Layout(dtype, 0, count)


def _llm_c_layout(file: File, head: bytes, header_dtype: str, given_dtype: str | None) -> Layout:
    count = int.from_bytes(head[8:12], "little")
    bytes_per_id = np.dtype(header_dtype).itemsize
    if given_dtype and np.dtype(given_dtype).itemsize != bytes_per_id:
        raise LehrError(f"{file} has an llm.c header that says {header_dtype}, and `dtype` says {given_dtype}.")
    expected_size = _HEADER_BYTES + count * bytes_per_id
    if file.size != expected_size:
        raise LehrError(f"{file} has {file.size:,} bytes, and its header calls for {expected_size:,}. Fetch it again.")
    return Layout(header_dtype, _HEADER_BYTES, count)


def _ids_look_wider(head: bytes, dtype: str) -> bool:
    """Whether every second id is about 0, as the high halves of ids of twice the width would be."""
    half_dtype, largest_high_half = ("<u2", 3) if dtype == "uint16" else ("<u4", 0)  # 3 allows 262,144 entries.
    halves = np.frombuffer(head[: len(head) // 4 * 4], half_dtype)
    return len(halves) >= 64 and bool(halves[1::2].max() <= largest_high_half < halves[::2].max())


def bin_ids(file: File, layout: Layout, start: int, stop: int) -> Iterator[NDArray[np.integer]]:
    """Yield a range of a .bin file's ids, in chunks."""
    dtype = np.dtype(layout.dtype).newbyteorder("<")
    with file.open(seekable=False) as stream:  # One seek is one request, and needs no cache.
        stream.seek(layout.offset + start * dtype.itemsize)
        for position in range(start, stop, _CHUNK_IDS):
            size = min(_CHUNK_IDS, stop - position) * dtype.itemsize
            data = stream.read(size)
            if len(data) < size:
                raise LehrError(f"{file} is cut short: it should have {layout.tokens:,} tokens.")
            yield np.frombuffer(data, dtype)


def _table_ids(file: File, field: str, limit: int | None) -> Iterator[NDArray[np.integer]]:
    """Yield the ids in a Parquet or Arrow column, one row after another, up to `limit` ids."""
    import pyarrow as pa

    for batch, _ in arrow_batches(file, [field]):
        names = [name for name in batch.schema.names if spelling(name) == spelling(field)]
        if not names:
            raise LehrError(f"{file} has no field '{field}'. Its fields are: {', '.join(batch.schema.names)}.")
        column = batch[names[0]]
        outer_type = str(column.type).partition("<")[0]  # Such as list, large_list or fixed_size_list.
        values = column.flatten() if "list" in outer_type else column
        if not pa.types.is_integer(values.type) or values.null_count:
            raise LehrError(f"{file}: '{field}' should hold lists of ids with no nulls in them, and is {column.type}.")
        yield values.to_numpy()[:limit]
        if limit is not None:
            limit -= len(values)
            if limit <= 0:
                return


def check_ids(ids: NDArray[np.integer], vocab_size: int | None, name: object, start: int) -> None:
    """Refuse any id outside a vocabulary. Without one, refuse only what no vocabulary has."""
    bound = vocab_size or 2**32
    if len(ids) and (ids.min() < 0 or int(ids.max()) >= bound):
        is_outside = (ids < 0) | (ids.astype(np.int64) >= bound)
        first = int(np.argmax(is_outside))
        raise _outside_vocabulary(name, start + first, int(ids[first]), vocab_size)


def _outside_vocabulary(name: object, position: int, token: int, vocab_size: int | None) -> LehrError:
    """Return the error for an id that the tokenizer lacks."""
    cause = f"the tokenizer has only {vocab_size:,} entries" if vocab_size and token >= 0 else "no tokenizer has that"
    return LehrError(f"{name}: token {position:,} has id {token}, and {cause}. Check `dtype` and `tokenizer`.")


class TokenSource:
    """Fills the folder of a source of ready-made tokens, with its shards and tokens.json, which lists them.

    The tokenizer is not known yet. A later stage checks the ids against it, with `adopt_tokens`.
    """

    def __init__(self, source: Source, ids: Mapping[str, str], pieces: Pieces, folder: Path) -> None:
        """`ids` identifies each file's content, by the file's location."""
        self.source = source
        self.ids = ids
        self.pieces = pieces
        self.folder = folder
        self.train: list[Entry] = []
        self.validation: list[Entry] = []
        self.validation_room = MOST_VALIDATION if source.validation else 0
        """How many more tokens the validation set takes."""

    def write(self, files: Sequence[File], own: Sequence[File], label: str, dropped: Counter[str]) -> dict[str, Any]:
        """Take in the files, and return their counts. `own` are the files that the `validation` setting names."""
        files = data_files(files, dropped)
        own = data_files(own, dropped)
        usable = [file for file in files if len(files) == 1 or file.base_name.lower().endswith((".bin", *_TABLES))]
        dropped["not a token file"] += len(files) - len(usable)
        training_files = [file for file in usable if not _is_validation(file)]
        named_as_validation = [file for file in usable if _is_validation(file)]
        if own or not self.validation_room:
            dropped["unused validation file"] += len(named_as_validation)

        validation_files = own or named_as_validation
        for file in validation_files:
            if self.validation_room:
                entry = self._copy(file, _layout_of(file, self.source.dtype), 0, self.validation_room)
                self._hold_out(entry, 0)
        # With validation files, nothing comes off the training files.
        self._add_training_files(training_files, 0.0 if validation_files else self.source.validation, label)
        if not self.train:
            raise LehrError("its files hold no training tokens. lehr reads .bin, .parquet and .arrow files.")

        write_json(self.folder / "tokens.json", {"format": FORMAT, "train": self.train, "validation": self.validation})
        return {
            **_counts([*self.train, *self.validation]),
            "train": _counts(self.train),
            "validation": _counts(self.validation),
            "dropped": dict(+dropped),  # A Counter's unary plus leaves out the zeros.
        }

    def _add_training_files(self, files: Sequence[File], validation: Any, label: str) -> None:
        """Add files until the source's `max_bytes` are used up."""
        bytes_left = self.source.max_bytes
        progress = Progress(label, len(files))
        for number, file in enumerate(files, 1):
            if bytes_left is not None and bytes_left < 4:  # The widest id takes four bytes.
                break
            bytes_taken = self._add_training_file(file, bytes_left, validation)
            if bytes_left is not None:
                bytes_left -= bytes_taken
            progress.update(number)

    def _add_training_file(self, file: File, max_bytes: int | None, validation: Any) -> int:
        """Add a training file, less the end that is held out, and return the bytes of its tokens.

        `validation` is a share of every file, or as an int, a size in bytes that comes off the first file.
        """
        layout = _layout_of(file, self.source.dtype)
        bytes_per_id = np.dtype(layout.dtype).itemsize if layout else _TABLE_BYTES_PER_ID
        max_tokens = None if max_bytes is None else max_bytes // bytes_per_id
        if layout and file.remote:
            entry = _remote_entry(file, layout, max_tokens)
        else:
            entry = self._copy(file, layout, 0, max_tokens)

        tokens = entry["tokens"]
        if isinstance(validation, int):
            held_out_tokens = 0 if self.train else validation // bytes_per_id
            if held_out_tokens > tokens / 2:
                raise LehrError(f"`validation` is taken from the end of {file}, and is more than half of that file.")
        else:
            held_out_tokens = round(tokens * validation)
        training_tokens = tokens - held_out_tokens

        if held_out_tokens and self.validation_room:
            if "url" in entry:  # Of a remote file, only the held-out end is copied.
                end = self._copy(file, layout, training_tokens, min(held_out_tokens, self.validation_room))
                self._hold_out(end, 0)
            else:
                self._hold_out(entry, training_tokens)
        if training_tokens > 0:
            self.train.append(entry | {"tokens": training_tokens})
        return tokens * bytes_per_id

    def _hold_out(self, entry: Entry, start: int) -> None:
        """Add a shard's tokens from `start` on to the validation set, as far as there is room."""
        tokens = min(self.validation_room, entry["tokens"] - start)
        self.validation.append(entry | {"start": start, "tokens": tokens})
        self.validation_room -= tokens

    def _copy(self, file: File, layout: Layout | None, start: int, max_tokens: int | None) -> Entry:
        """Copy a file's ids from `start` on into a local shard."""
        field = "tokens" if self.source.field == "text" else self.source.field
        dtype = np.dtype("<u2" if layout and layout.dtype == "uint16" else "<u4")

        def build(folder: Path) -> dict[str, Any]:
            if layout:
                stop = min(layout.tokens, start + (max_tokens or layout.tokens))
                chunks = bin_ids(file, layout, start, stop)
            else:
                chunks = _table_ids(file, field, max_tokens)
            return _write_shard(chunks, dtype, file, start, folder / "tokens.npy")

        piece = self.pieces.get(["tokens", self.ids[file.location], layout, field, start, max_tokens], build)
        name = f"{piece.files['tokens.npy'][:16]}.npy"
        link(piece.folder / "tokens.npy", self.folder / name)
        return {"name": file.stored_name, "file": name, "dtype": dtype.name, **piece.facts}


def _write_shard(
    chunks: Iterable[NDArray[np.integer]], dtype: np.dtype, file: File, start: int, path: Path
) -> dict[str, Any]:
    """Write ids that come from `file`, and return their count, and the largest id with its position.

    Once the tokenizer is known, checking the largest id stands for checking them all.
    """
    largest_id = 0
    position_of_largest = 0

    def checked_chunks() -> Iterator[NDArray[np.integer]]:
        nonlocal largest_id, position_of_largest
        position = start
        for chunk in chunks:
            check_ids(chunk, None, file, position)
            if len(chunk) and chunk.max() > largest_id:
                largest_id = int(chunk.max())
                position_of_largest = position + int(chunk.argmax())
            position += len(chunk)
            yield chunk

    tokens = write_tokens(checked_chunks(), dtype, path)
    return {"tokens": tokens, "largest": [largest_id, position_of_largest]}


def _remote_entry(file: File, layout: Layout, max_tokens: int | None) -> Entry:
    return {
        "name": file.stored_name,
        "url": masked_url(file.location),
        "version": retrying()(remote.current_version, file.location),
        "offset": layout.offset,
        "dtype": layout.dtype,
        "tokens": min(layout.tokens, max_tokens or layout.tokens),
    }


def _counts(entries: Sequence[Entry]) -> dict[str, Any]:
    """Count the tokens of some shards. Without the text, their documents and bytes are unknown."""
    return {"documents": None, "bytes": None, "tokens": sum(entry["tokens"] for entry in entries)}


def adopt_tokens(source: Path, tokenizer: Tokenizer, folder: Path) -> dict[str, Any]:
    """Check a source's ids against its tokenizer, link its shards, and decode its validation set."""
    listing = read_json(source / "tokens.json", FORMAT)
    train = listing["train"]
    for entry in (*train, *listing["validation"]):
        largest_id, position = entry.get("largest", (0, 0))  # A remote shard is checked when it is fetched.
        if largest_id >= tokenizer.size:
            raise _outside_vocabulary(entry["name"], position, largest_id, tokenizer.size)
    is_remote = ["url" in entry for entry in train]
    if any(is_remote) and not all(is_remote):
        raise LehrError("remote .bin files and Parquet files cannot share a source. Make two sources of them.")

    for entry in train:
        if "file" in entry:
            link(source / entry["file"], folder / entry["file"])

    validation_texts: list[str] = []
    for entry in listing["validation"]:
        shard = np.load(source / entry["file"], mmap_mode="r")
        ids = shard[entry["start"] : entry["start"] + entry["tokens"]]
        validation_texts += _decode_documents(ids, tokenizer)
    write_held_out(validation_texts, folder)

    facts = write_listing(train, train[0]["dtype"], tokenizer.size, folder)
    return facts | {"bytes": None}


def _decode_documents(ids: NDArray[np.integer], tokenizer: Tokenizer) -> Iterator[str]:
    """Yield the documents between boundary tokens. Long ones come in several passages."""
    boundaries = np.flatnonzero(np.isin(ids, [tokenizer.boundary, tokenizer.stop])).tolist()
    document_starts = [0, *(boundary + 1 for boundary in boundaries)]
    document_ends = [*boundaries, len(ids)]
    for start, end in zip(document_starts, document_ends, strict=True):
        while start < end:
            text, stop = _decode_passage(ids, start, end, tokenizer)
            # The held-out range itself may start or end inside a character.
            if start == 0:
                text = text.lstrip(_BROKEN_CHARACTER)
            if stop >= len(ids):
                text = text.rstrip(_BROKEN_CHARACTER)
            if text:
                yield text
            start = stop


def _decode_passage(ids: NDArray[np.integer], start: int, end: int, tokenizer: Tokenizer) -> tuple[str, int]:
    """Decode about _PASSAGE_TOKENS ids, and a few more if those end inside a character.

    Returns the text and where the next passage starts, which may be past `end`, the document's end.
    """
    for stop in range(start + _PASSAGE_TOKENS, start + _PASSAGE_TOKENS + 64):
        text = tokenizer.decode(ids[start : min(stop, end)].tolist())
        if stop >= end or not text.endswith(_BROKEN_CHARACTER):
            break
    return text, stop
