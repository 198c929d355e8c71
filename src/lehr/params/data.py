"""Settings of sources and tokenizers."""

import codecs
import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, WithJsonSchema, field_validator, model_validator

from lehr.params.base import Count, KeyProblem, Name, Positive, Settings, Size, parse_size
from lehr.params.modalities import MODALITIES
from lehr.params.plugin_use import Use
from lehr.url_secrets import masked_url

SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
OVERLAP_WORDS = 13
DISTINCT_WORD_BYTES = 24_000_000
"""The most that a BPE is trained on. Each takes the trainer 100 bytes, and in Chinese nearly every word is distinct."""
_LARGEST_DEFAULT_VOCABULARY = 4096
# A source's or a tokenizer's own stage does not read these settings, so a change to them must not rerun it.
_FOR_OTHER_STAGES = ("overlap", "overlap_words", "job_bytes", "parallel", "parity_to")
# A source's stage does not read these settings of its modality, so a change to them must not rerun it.
_NOT_FOR_DECODING = {"objectives", "codes", "fit_on"}


def _column_name(name: Any) -> Any:
    return str(name) if type(name) is int else name  # YAML reads the names in `columns: [0, 1]` as numbers.


class Reading(Settings):
    """How to read files. Every entry that names files of text or records has these settings."""

    format: Literal["auto", "text", "lines", "jsonl", "json", "csv", "tsv", "parquet", "arrow"] = "auto"
    """`auto` goes by each file's extension, or by its start if it has none. `text` is one record per file, with
    any markup as it is, and `lines` is one per line."""
    encoding: str = "utf-8"
    """The encoding of files that have no byte-order mark, such as `cp1252`."""
    csv_delimiter: str | None = Field(None, min_length=1, max_length=1)
    """What separates the columns of a table. The default is to tell from the first rows."""
    columns: list[Annotated[str, BeforeValidator(_column_name)]] = []
    """The names of a table's columns, in order, for files that have no header row. A column named "" is not read."""
    bad_rows: Literal["stop", "skip"] = "stop"
    """Whether a row that cannot be read stops the stage, or is counted and skipped."""

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            "".encode(name)
        except (LookupError, ValueError):
            raise ValueError(f"'{name}' is not a text encoding. Examples: utf-8, cp1252, utf-16-le, gb18030.") from None
        return codecs.lookup(name).name

    @model_validator(mode="after")
    def _usable_columns(self) -> Self:
        if self.columns and self.format in ("text", "lines", "parquet", "arrow"):
            raise KeyProblem("columns", f"does not apply to `format: {self.format}`.")
        if self.columns and not any(self.columns):
            raise KeyProblem("columns", "names no column.")
        for name in self.columns:
            if name and self.columns.count(name) > 1:
                raise KeyProblem("columns", f"has '{name}' twice.")
        return self

    def reading(self) -> "Reading":
        """These settings alone, without those of the entry that inherits them."""
        return Reading(**{name: getattr(self, name) for name in Reading.model_fields})


def _validation(value: Any) -> Any:
    """A share becomes a float, a size an int, and a path stays a string."""
    if isinstance(value, str):
        if re.fullmatch(r"[\d._]+\s*([kmgt]i?)?b", value.strip().lower()):
            return parse_size(value)
        if number := re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(%?)", value.strip()):
            return _validation(float(number[1]) / (100 if number[2] else 1))
        return value
    if isinstance(value, int | float) and 0 <= value < 1:
        return float(value)
    if isinstance(value, int) and value >= 1000:
        return value
    raise ValueError(f"{value!r} is not a share below 1 such as 0.05, a size such as 5MB, or a path.")


Validation = Annotated[float | int | str, BeforeValidator(_validation), WithJsonSchema({"type": ["number", "string"]})]


class Source(Reading):
    """An entry of `sources`."""

    path: str = Field(min_length=1)
    """A file, a folder, a glob, an fsspec URL, or `package://NAME/...` for files inside an installed package."""
    kind: Literal["text", "tokens", "image", "audio", "video"] = "text"
    """What the files hold."""
    exclude: list[str] = []
    """Files of `path` to leave out, by patterns for their names or folders, such as `*.min.js` or `node_modules`."""
    field: str = "text"
    """The field or column that holds a record's text. For `kind: tokens`, the default is `tokens`."""
    filters: list[Use] = []
    """Text filters from `plugins`, which drop or change documents, in order: names, or blocks with a `name`."""
    max_bytes: Size | None = None
    """Read only this much text, or this many bytes of tokens, from the start."""
    validation: Validation = 0.02
    """What is held out: a share of the text, a size such as `5MB`, or the path of your own files."""
    split: Literal["auto", "hash", "end"] = "auto"
    """Hold out documents by their `hash`, or the `end` of each file. `auto` is `end` for one plain text file."""
    adjust_split: bool = True
    """Hold out about the share of the text, by passages where documents are few, and remove its near copies from
    training. Without this, the hash or the end alone decides."""
    group_by: str | None = None
    """A field, such as a book's title. Documents with the same value stay on one side of the split."""
    near_duplicates: float | None = Field(None, ge=0.5, le=0.95)
    """Also remove documents that are about this similar to an earlier one, by MinHash. 0.8 is usual."""
    recurring_lines: int | None = Field(None, ge=2)
    """Remove the lines that at least this many documents have, such as a licence header. 5 is usual."""
    overlap: Literal["auto", "report", "drop", "ignore"] = "auto"
    """Held-out text that this source has is left out of the scores. `drop` also leaves the documents that have it out
    of training, and `ignore` does not search the source. `report` is `auto`."""
    overlap_words: int = Field(OVERLAP_WORDS, ge=2, le=100)
    """The words in the n-grams by which held-out text is found."""
    job_bytes: Size = 2_000_000_000
    """Bytes of files for each Snakemake job that reads, searches or tokenises them. A change recomputes nothing."""
    dtype: Literal["uint16", "uint32", "int32"] | None = None
    """For `kind: tokens`: the type of the ids in raw .bin files."""
    tokenizer: Name | None = None
    """For `kind: tokens`: the entry of `tokenizers` or `pretrained` that made them."""

    @field_validator("filters", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | dict) else value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        chosen = self.chosen()
        if self.kind == "tokens" and self.tokenizer is None:
            raise KeyProblem("tokenizer", "is required for `kind: tokens`. Name the tokenizer that made them.")
        if self.kind == "tokens" and self.overlap == "drop":
            raise KeyProblem("overlap", "cannot be `drop` for `kind: tokens`, which has no documents.")
        if self.kind not in ("text", "tokens") and isinstance(self.validation, int):
            raise KeyProblem("validation", f"must be a share or a path for `kind: {self.kind}`, and not a size.")
        for key in self._settings_of_other_kinds():
            if key in chosen:
                raise KeyProblem(key, f"does not apply to `kind: {self.kind}`.")
        for key in ("split", "group_by"):
            if key in chosen and isinstance(self.validation, str):
                raise KeyProblem(key, "does not apply when `validation` names files.")
        if self.group_by and self.split == "end":
            raise KeyProblem("group_by", "does not apply to `split: end`.")
        return self

    def full(self) -> dict[str, Any]:
        """Return every setting, but for those that a source of media takes from its files unless they are written."""
        from_the_files = {"validation", "group_by", "field"} - self.model_fields_set
        left_out = from_the_files if self.kind in MODALITIES else set()
        if self.kind != "text":
            left_out.add("adjust_split")
        return {key: value for key, value in super().full().items() if key not in left_out}

    def fields(self) -> list[str]:
        """The fields of a record that are read."""
        return [self.field, self.group_by] if self.group_by else [self.field]

    def _settings_of_other_kinds(self) -> list[str]:
        for_text = ["filters", "split", "adjust_split", "near_duplicates", "recurring_lines"]
        for_tokens = ["dtype", "tokenizer"]
        if self.kind == "text":
            return for_tokens
        if self.kind == "tokens":
            return [*for_text, "group_by", *Reading.model_fields]
        return [*for_text, *for_tokens, "overlap", "overlap_words", "job_bytes", "format"]


class TokenizerSettings(Settings):
    """An entry of `tokenizers`."""

    kind: Literal["bpe", "bytes"] = "bpe"
    """Byte-level BPE, or plain bytes."""
    train_on: dict[Name, Positive] | list[Name] = []
    """The sources to train on: a list, sampled by size, or their shares of the sample. Nothing held out is read."""
    sample_bytes: Size = 100_000_000
    """The most text to train on. Less is taken if its distinct words come to over 24 MB, as in Chinese."""
    vocab_size: Count | None = None
    """Entries to learn, bytes and special tokens included. The default suits the text: 640 for 20 kB, and 4,096 from
    about 800 kB."""
    special_tokens: list[Annotated[str, Field(min_length=2)]] = []
    """Special tokens beside `<|endoftext|>`, `<|im_start|>` and `<|im_end|>`."""
    origin: str | None = Field(None, alias="from", min_length=1)
    """A ready-made tokenizer: a folder, a tokenizer.json, or a Hub name such as `OWNER/NAME@REVISION/SUBFOLDER`."""
    eos_token: str | None = None
    """A ready-made tokenizer's end-of-text token, where its files name none."""
    parallel: dict[Name, str] = {}
    """Line-aligned translations of one text, by language, for the report on parity."""
    parity_to: Name | None = None
    """The language of `parallel` that the others are compared with. The default is the first."""

    @field_validator("train_on", mode="before")
    @classmethod
    def _one_name(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if sum((self.kind == "bytes", bool(self.train_on), self.origin is not None)) != 1:
            raise ValueError("give exactly one of `train_on: [SOURCE]`, `from: NAME` and `kind: bytes`.")
        trained, made_here = bool(self.train_on), self.origin is None
        applies = dict(vocab_size=trained, sample_bytes=trained, special_tokens=made_here, eos_token=not made_here)  # noqa: C408
        for key in self.chosen():
            if not applies.get(key, True):
                way = "train_on" if trained else "kind: bytes" if made_here else "from"
                raise KeyProblem(key, f"does not apply to a tokenizer with `{way}`.")
        if trained and not (least := 256 + len(self.specials())) <= self.asked_size() <= 2**24:
            raise KeyProblem("vocab_size", f"must be from {least}, for the bytes and special tokens, to {2**24:,}.")
        if self.parity_to is not None and self.parity_to not in self.parallel:
            raise KeyProblem("parity_to", f"must be one of the languages in `parallel`: {', '.join(self.parallel)}")
        return self

    def specials(self) -> list[str]:
        """Every special token of a tokenizer made here."""
        return list(dict.fromkeys([*SPECIAL_TOKENS, *self.special_tokens]))

    def for_text(self, text_bytes: float) -> Self:
        """These settings with a `vocab_size` for so much text. More entries would each be too rare to learn."""
        size = 128 * round(min(_LARGEST_DEFAULT_VOCABULARY, 4.5 * math.sqrt(text_bytes)) / 128)
        return self.model_copy(update={"vocab_size": max(size, 384 + len(self.special_tokens))})

    def asked_size(self) -> int:
        """The size that a tokenizer made here aims for."""
        return 256 + len(self.specials()) if self.kind == "bytes" else self.vocab_size or _LARGEST_DEFAULT_VOCABULARY


def own_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of a source or a tokenizer that its own stage reads."""
    return {key: value for key, value in settings.items() if key not in _FOR_OTHER_STAGES}


def media_settings(source: Source, block: Settings) -> dict[str, Any]:
    """Return the settings of the stage of a source of media. `block` is its modality's block of `media`."""
    unread = set(_NOT_FOR_DECODING)
    if getattr(block, "encoder", None) == "pca":
        unread.add("latent")  # It is then the width of what the codec makes, and not of what the source holds.
    return {
        "source": source.full(),
        "media": {key: value for key, value in block.full().items() if key not in unread},
    }


def share_name(source: Source, max_bytes: int | None) -> str:
    """Return the name in sources.lock of the share that a validation set of some size came to."""
    within = f", within {max_bytes} bytes" if max_bytes else ""
    return f"validation of {source.validation} bytes from {masked_url(source.path)}{within}"
