"""The `Profile` of a model that does not exist yet: it is built on the meta device, which takes no memory, and asked.

That needs torch, and so each answer is kept in the user's cache folder. An entry's name is a hash of the model's
description and of the code that builds it, so it cannot go stale. Entries are written atomically and never changed, so
any number of processes can share the folder.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

from lehr.disk import cache_folder, digest, file_digest, write_text
from lehr.params.modalities import Modalities
from lehr.params.model import Profile, Shape

_PACKAGE = Path(__file__).parents[1]
_ANSWER: TypeAdapter[Profile | None] = TypeAdapter(Profile | None)
_known: dict[str, Any] = {}

Answer = TypeVar("Answer", bound=Profile | None)


def profile_of(shape: Shape, vocab_size: int, modalities: Modalities | None = None) -> Profile:
    """Return the profile of one of lehr's own models."""

    def ask() -> Profile:
        from lehr.model.load_model import own_profile

        return own_profile(shape, vocab_size, modalities)

    settings = shape.model_dump(mode="json", exclude={"context"})  # A profile holds for any context.
    return _remembered([settings, vocab_size, modalities and modalities.full()], ask)


def non_embedding_parameters(shape: Shape) -> int:
    """Count a shape's parameters outside the embedding table and the head, which no vocabulary changes."""
    return profile_of(shape, vocab_size=1).non_embedding_parameters


def profile_of_download(config: Path, parameters: int | None, vocab_size: int) -> Profile | None:
    """Return the profile of the transformers model that has this config.json, or None if its size is not known.

    If the config is not at hand, or needs the model's own code, a plain transformer of so many parameters stands in.
    """

    def ask() -> Profile | None:
        from lehr.model.load_model import pretrained_profile

        return pretrained_profile(config)

    profile = _remembered([file_digest(config), metadata.version("transformers")], ask) if config.is_file() else None
    if profile or not (parameters and vocab_size):
        return profile
    # Usually the width is 64 times the number of layers, and a layer has 13 times the width squared in parameters.
    width = 64 * max(1, round((parameters * 64 / 13) ** (1 / 3) / 64))
    layers = max(1, round((parameters - vocab_size * width) / (13 * width**2)))
    stand_in = profile_of(Shape(layers=layers, width=width, tied_embeddings=True), vocab_size)
    return stand_in.model_copy(update={"parameters": parameters, "active_parameters": parameters, "transformers": True})


def _remembered(description: Any, ask: Callable[[], Answer]) -> Answer:
    key = digest([description, _code_hash()])
    if key not in _known:
        file = cache_folder() / "profiles" / f"{key}.json"
        try:
            _known[key] = _ANSWER.validate_json(file.read_bytes())
        except (OSError, ValueError):  # There is none, or it is damaged.
            _known[key] = ask()
            with suppress(OSError):
                write_text(file, _ANSWER.dump_json(_known[key]).decode())
    return _known[key]


@cache
def _code_hash() -> str:
    files = [*(_PACKAGE / "model").rglob("*.py"), _PACKAGE / "params/model.py", _PACKAGE / "params/modalities.py"]
    return digest([file_digest(file) for file in sorted(files)])
