"""How training and evaluation stages reach their data."""

from collections.abc import Iterator

from lehr.data.records import Record, read_records
from lehr.data.shards import open_shards
from lehr.data.stream import Windows
from lehr.disk import read_json
from lehr.params.training import Course
from lehr.pipeline.context import Context


def records(context: Context, key: str, path: str) -> Iterator[Record]:
    """The records of the outside files that the stage's spec pins under `key`."""
    return read_records(path, context.project.root)


def gated(context: Context) -> dict[str, str]:
    """The stages that the stage's gate recorded, by role."""
    return {role: each["stage"] for role, each in read_json(context.need("gate").folder / "inputs.json").items()}


def training_windows(context: Context, course: Course) -> dict[str, Windows]:
    """The windows of each source in a course's mixture."""
    stages = gated(context)
    shards = {name: open_shards(context.project.folder(stages[f"shards:{name}"])) for name in course.mixture}
    return {n: Windows(n, shards[n], course.context, course.data_seed, course.shuffle_shards) for n in shards}


def validation_texts(context: Context, source: str) -> Iterator[str]:
    """A source's held-out documents. The stage needs `validation_needs(source)`, itself or through its gate."""
    from lehr.data.corpus import documents

    return documents(context.project.folder(f"sources/{source}"), "validation")
