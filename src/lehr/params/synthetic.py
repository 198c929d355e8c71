"""Settings of the examples that a teacher writes from documents, and the paths that name those examples."""

from typing import Literal, Self

from pydantic import Field, model_validator

from lehr.params.base import Count, KeyProblem, Name, Positive, Seed, Settings

SCHEME = "synthetic://"
PAIRS, TEST = "pairs.jsonl", "test/questions.jsonl"
"""The files of the stage. They lie in two folders, so that new test questions train nothing again."""


def synthetic_name(path: object) -> str | None:
    """Return the entry that a path such as `synthetic://questions` names, or None for any other path."""
    if isinstance(path, str) and path.startswith(SCHEME):
        return path.removeprefix(SCHEME).rstrip("/").removesuffix("/test")
    return None


def is_test(path: str) -> bool:
    """Whether such a path names the test questions, as `synthetic://questions/test` does."""
    return path.removeprefix(SCHEME).rstrip("/").endswith("/test")


class Synthetic(Settings):
    """An entry of `synthetic`."""

    source: Name
    """The source of text to write about. The teacher reads all of it, with what it holds out."""
    teacher: str | None = None
    """A chat model of the project, or the URL of a server with OpenAI's API. The source's text is sent there."""
    model: str | None = None
    """The model to ask a server for."""
    quantize: Literal["nf4"] | None = None
    """Hold a teacher of the project in 4 bits."""
    key_variable: str | None = Field(None, pattern=r"^[A-Z_][A-Z0-9_]*$")
    """The environment variable that holds the server's key. The default is `OPENAI_API_KEY`, which is sent only over
    https or within this machine."""
    pairs: str | None = None
    """Examples of your own, or an edited copy of the teacher's. If this path exists, no teacher is asked."""
    test: str | None = None
    """Test questions of your own, with the fields `question` and `answer`. They are used if this path exists."""
    rounds: int = Field(2, ge=1, le=100)
    """How often the teacher does each task on each passage. More rounds give more wordings."""
    temperature: Positive = 0.7
    """The teacher's."""
    limit: Count | None = None
    """Write about only so many passages, from the start. The default is all."""
    parallel: int = Field(8, ge=1, le=256)
    """The requests that a server has at once."""
    seed: Seed = 0
    """Seed of the teacher's sampling."""

    @model_validator(mode="after")
    def _has_a_writer(self) -> Self:
        if not (self.teacher or self.pairs):
            raise KeyProblem(
                "teacher", 'is required: a model of the project, or a URL such as "http://127.0.0.1:11434/v1".'
            )
        if self.teacher and not self.is_served and ":" in self.teacher:
            raise KeyProblem(
                "teacher", "as a URL, it starts with http:// or https://. A server's model goes in `model`."
            )
        return self

    @property
    def is_served(self) -> bool:
        """Whether the teacher is behind a URL."""
        return str(self.teacher).startswith(("http://", "https://"))
