# FORWARD lehr.train.optim.rules
# ruff: noqa
# fmt: off
from lehr.train.optim.rules import ProbeRule  # MOVED
from lehr.train.optim.rules import TallyRule  # MOVED
from lehr.train.optim.rules import _all_reduce  # MOVED
from lehr.train.optim.rules import gradient_of  # MOVED
