# FORWARD lehr.data.io.network
# ruff: noqa
# fmt: off
from lehr.data.io.network import ATTEMPTS  # MOVED
from lehr.data.io.network import DOWNLOAD_ATTEMPTS  # MOVED
from lehr.data.io.network import FIRST_WAIT_SECONDS  # MOVED
from lehr.data.io.network import LONGEST_WAIT_SECONDS  # MOVED
from lehr.data.io.network import retrying  # MOVED
from lehr.data.io.network import retrying_until  # MOVED
