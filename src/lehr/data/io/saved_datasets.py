# FORWARD lehr.data.io.formats
# ruff: noqa
# fmt: off
from lehr.data.io.formats import _listed_files  # MOVED
from lehr.data.io.formats import _require_one_split  # MOVED
from lehr.data.io.formats import data_files  # MOVED
