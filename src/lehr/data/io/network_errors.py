# FORWARD lehr.data.io.network
# ruff: noqa
# fmt: off
from lehr.data.io.network import ACCESS_DENIED  # MOVED
from lehr.data.io.network import Outage  # MOVED
from lehr.data.io.network import Refusal  # MOVED
from lehr.data.io.network import _NO_ANSWER  # MOVED
from lehr.data.io.network import _translation  # MOVED
from lehr.data.io.network import one_line  # MOVED
from lehr.data.io.network import translated  # MOVED
