# FORWARD lehr.model.layers
# ruff: noqa
# fmt: off
from lehr.model.layers import EPSILON  # MOVED
from lehr.model.layers import RMSNorm  # MOVED
