"""Settings of sources and tokenizers."""

from typing import Literal, Self

from pydantic import Field, model_validator

from lehr.params.base import Count, Fraction, KeyProblem, Name, Settings

SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
BYTE_VOCABULARY = 256 + len(SPECIAL_TOKENS)


class Source(Settings):
    """An entry of `sources`."""

    path: str
    """A file, a folder, a glob, an fsspec URL, or `package://NAME/...` for files inside an installed package."""
    kind: Literal["text"] = "text"
    """What the files hold."""
    field: str = "text"
    """The field or column that holds a record's text."""
    validation: Fraction = 0.02
    """The share of documents that is held out."""


class TokenizerSettings(Settings):
    """An entry of `tokenizers`."""

    kind: Literal["bpe", "bytes"] = "bpe"
    """Byte-level BPE, or plain bytes."""
    train_on: list[Name] = []
    """The sources to train on. Only their training splits are read."""
    vocab_size: Count | None = None
    """Entries to learn, bytes and special tokens included. The default is 4,096."""
    origin: str | None = Field(None, alias="from")
    """A ready-made tokenizer: a Hub name, a folder or a tokenizer.json."""

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if sum((self.kind == "bytes", bool(self.train_on), self.origin is not None)) != 1:
            raise ValueError("give exactly one of `train_on: [SOURCE]`, `from: NAME` and `kind: bytes`.")
        if self.train_on and self.asked_size() < BYTE_VOCABULARY:
            raise KeyProblem("vocab_size", f"must be at least {BYTE_VOCABULARY}, for the bytes and special tokens.")
        return self

    def asked_size(self) -> int:
        """The size that a tokenizer made here aims for."""
        return BYTE_VOCABULARY if self.kind == "bytes" else self.vocab_size or 4096
