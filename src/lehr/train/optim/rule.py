# FORWARD lehr.train.optim.rules
# ruff: noqa
# fmt: off
from lehr.train.optim.rules import Rule  # MOVED
