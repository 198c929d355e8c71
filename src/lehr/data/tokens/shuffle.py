# FORWARD lehr.data.hashing
# ruff: noqa
# fmt: off
from lehr.data.hashing import _ROUNDS  # MOVED
from lehr.data.hashing import permutation  # MOVED
from lehr.data.hashing import permuted  # MOVED
from lehr.data.hashing import scrambled  # MOVED
