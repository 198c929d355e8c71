# FORWARD lehr.pipeline.store.hashes
# ruff: noqa
# fmt: off
from lehr.pipeline.store.hashes import remembered  # MOVED
