# FORWARD lehr.data.sft.samples
# ruff: noqa
# fmt: off
from lehr.data.sft.samples import SampleReader as ExampleReader  # MOVED
