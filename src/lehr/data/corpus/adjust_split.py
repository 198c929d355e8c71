# FORWARD lehr.data.corpus.split
# ruff: noqa
# fmt: off
from lehr.data.corpus.split import IN_MEMORY_BYTES  # MOVED
