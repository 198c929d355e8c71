# FORWARD lehr.params.training
# ruff: noqa
# fmt: off
from lehr.params.training import BOOKKEEPING  # MOVED
from lehr.params.training import only_bookkeeping  # MOVED
from lehr.params.training import without_bookkeeping  # MOVED
