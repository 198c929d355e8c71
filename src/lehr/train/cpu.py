# FORWARD lehr.train.parallel.ranks
# ruff: noqa
# fmt: off
from lehr.train.parallel.ranks import _M_MMAP_THRESHOLD  # MOVED
from lehr.train.parallel.ranks import _M_TRIM_THRESHOLD  # MOVED
from lehr.train.parallel.ranks import tune_cpu  # MOVED
