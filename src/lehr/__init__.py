"""lehr takes text to a trained, fine-tuned, measured and exported language model.

`lehr.load(path)` gives a model with `generate`, `stream`, `chat` and `stream_chat`.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """`load` comes on first use, since it imports torch."""
    if name == "load":
        return import_module("lehr.model.speaker").load
    raise AttributeError(f"module 'lehr' has no attribute '{name}'")
