# ruff: noqa
# fmt: off
# TEMPORARY: for callers that have not moved yet.
from typing import Any, Generic, TypeVar
T = TypeVar("T")
class ExampleReader(Generic[T]): ...
