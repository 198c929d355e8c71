# FORWARD lehr.data.sft.examples
# ruff: noqa
# fmt: off
from lehr.data.sft.examples import Example  # MOVED
from lehr.data.sft.examples import Encoder as BaseEncoder  # MOVED
from lehr.data.sft.examples import ExampleEncoder as Encoder  # MOVED
from lehr.data.sft.examples import Item  # MOVED
