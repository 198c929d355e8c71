# ruff: noqa
# fmt: off
# mypy: ignore-errors
# TEMPORARY: for callers that have not moved yet.
from types import SimpleNamespace
from lehr.data.sft.messages import Conversation, exchange
from lehr.data.sft.samples import Sample
from lehr.data.sft.shapes import ExampleReader
def Pair(prompt, completion): return Sample((Conversation(exchange(prompt, completion), form="pair"),), [prompt])
def old(side): return SimpleNamespace(texts=side.texts, completion=side.texts()[-1]) if side.raw else side
class PairReader(ExampleReader):
    def shape(self, record): return old(super().shape(record).sides[0])
