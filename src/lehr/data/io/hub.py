# FORWARD lehr.data.io.network
# ruff: noqa
# fmt: off
from lehr.data.io.network import _ON_KAGGLE  # MOVED
from lehr.data.io.network import _PRINT_SECRET  # MOVED
from lehr.data.io.network import _read_kaggle_secret  # MOVED
from lehr.data.io.network import find_kaggle_token  # MOVED
from lehr.data.io.network import http_status  # MOVED
from lehr.data.io.network import hub_token  # MOVED
from lehr.data.io.network import tokens_in_use  # MOVED
