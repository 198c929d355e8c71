# FORWARD lehr.train.optim.ternary
# ruff: noqa
# fmt: off
from lehr.train.optim.ternary import RoundingNoise  # MOVED
from lehr.train.optim.ternary import TernaryRule  # MOVED
from lehr.train.optim.ternary import _FRACTIONS  # MOVED
from lehr.train.optim.ternary import _GOLDEN  # MOVED
from lehr.train.optim.ternary import _MAX_VOTES  # MOVED
from lehr.train.optim.ternary import _RMS_FLOOR  # MOVED
from lehr.train.optim.ternary import _Stack  # MOVED
from lehr.train.optim.ternary import _usable_backend  # MOVED
from lehr.train.optim.ternary import count_votes  # MOVED
