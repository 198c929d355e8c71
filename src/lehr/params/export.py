"""Settings of exports."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from lehr.params.base import KeyProblem, Name, Settings, Size, parse_count


def _moment(value: Any) -> int | str:
    if value == "best" or re.fullmatch(r"step-\d+", str(value)):
        return value
    try:
        return parse_count(value)
    except ValueError:
        raise ValueError(f"{value!r} is not `best`, a count such as 200k, or a step such as step-25.") from None


class Export(Settings):
    """An entry of `exports`."""

    origin: Name = Field(alias="from")
    """The model to export."""
    formats: list[Literal["hf", "gguf", "adapter"]] = Field(["hf"], min_length=1)
    """`hf` is a folder for transformers, `gguf` is for llama.cpp and Ollama, and `adapter` a LoRA alone, for peft."""
    at: Annotated[int | str, BeforeValidator(_moment)] | None = None
    """A snapshot or branch point: a fine-tune's step, another model's tokens, `step-N`, or `best`."""
    dtype: Literal["fp32", "bf16", "fp16"] = "fp32"
    """The type of the exported weights."""
    quantize: Literal["q8_0", "q5_1", "q5_0", "q4_1", "q4_0"] | None = None
    """The type of the GGUF file's matrices. The number is about the bits that a weight takes."""
    scored_bytes: Size = 16_000
    """The most text on which the cost of `quantize` is measured."""
    temperature: float | None = Field(None, ge=0)
    """What Ollama and llama.cpp sample at, unless they are told otherwise. The default is 0 for a fine-tune or a model
    that chats, which then answers as it did in its scores, and else their own."""
    license: str | None = None
    """For the model card. The default is that of a downloaded base."""

    @field_validator("formats", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("dtype", mode="before")
    @classmethod
    def _torch_names(cls, value: Any) -> Any:
        return {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}.get(str(value), value)

    @field_validator("quantize", mode="before")
    @classmethod
    def _llama_cpp_names(cls, value: Any) -> Any:
        return value.lower() if isinstance(value, str) else value

    @model_validator(mode="after")
    def _quantizes_a_gguf(self) -> Self:
        if self.quantize and "gguf" not in self.formats:
            raise KeyProblem("quantize", "is for GGUF. Add `formats: [gguf]`.")
        return self
