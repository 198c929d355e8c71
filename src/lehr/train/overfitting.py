# FORWARD lehr.train.log
# ruff: noqa
# fmt: off
from lehr.train.log import REMEDY  # MOVED
from lehr.train.log import Upturn  # MOVED
from lehr.train.log import _CLEAR_RISE  # MOVED
