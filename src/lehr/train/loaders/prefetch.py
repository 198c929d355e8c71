# FORWARD lehr.train.loaders.feed
# ruff: noqa
# fmt: off
from lehr.train.loaders.feed import Prefetcher  # MOVED
from lehr.train.loaders.feed import _pinned  # MOVED
