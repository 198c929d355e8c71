# FORWARD lehr.pipeline.changes
# ruff: noqa
# fmt: off
from lehr.pipeline.changes import FIXED_FAULT  # MOVED
