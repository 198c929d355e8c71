# FORWARD lehr.train.ranks
# ruff: noqa
# fmt: off
from lehr.train.ranks import LAST_WORDS  # MOVED
from lehr.train.ranks import Ranks  # MOVED
from lehr.train.ranks import T  # MOVED
from lehr.train.ranks import _CONTAINERS  # MOVED
from lehr.train.ranks import _M_MMAP_THRESHOLD  # MOVED
from lehr.train.ranks import _M_TRIM_THRESHOLD  # MOVED
from lehr.train.ranks import _PEER_GONE  # MOVED
from lehr.train.ranks import _TIMEOUT  # MOVED
from lehr.train.ranks import _choose_device  # MOVED
from lehr.train.ranks import _first_to_say  # MOVED
from lehr.train.ranks import _tagged  # MOVED
from lehr.train.ranks import _untagged  # MOVED
from lehr.train.ranks import join  # MOVED
from lehr.train.ranks import tune_cpu  # MOVED
