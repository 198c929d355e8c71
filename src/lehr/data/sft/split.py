# ruff: noqa
# fmt: off
# mypy: ignore-errors
# TEMPORARY: for callers that have not moved yet.
from lehr.data.sft.samples import held_out  # MOVED
from lehr.params.methods import method_of
def reader_for(settings): return method_of(settings).encoder_class().Reader(settings)
def sides_of(sample): return sample.sides
def taught_texts(settings, files): return reader_for(settings).training_texts(files)
