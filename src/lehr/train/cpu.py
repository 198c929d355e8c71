# FORWARD lehr.train.ranks
# ruff: noqa
# fmt: off
from lehr.train.ranks import _M_MMAP_THRESHOLD  # MOVED
from lehr.train.ranks import _M_TRIM_THRESHOLD  # MOVED
from lehr.train.ranks import tune_cpu  # MOVED
