# FORWARD lehr.pipeline.changes
# ruff: noqa
# fmt: off
from lehr.pipeline.changes import FIXED_FAULT  # MOVED
from lehr.pipeline.changes import _FOLLOWERS  # MOVED
from lehr.pipeline.changes import _IN_STEPS  # MOVED
from lehr.pipeline.changes import _MOST_KEYS  # MOVED
from lehr.pipeline.changes import _WRITTEN_AS  # MOVED
from lehr.pipeline.changes import _as_written  # MOVED
from lehr.pipeline.changes import _differences  # MOVED
from lehr.pipeline.changes import _gate_change  # MOVED
from lehr.pipeline.changes import _renamed_source  # MOVED
from lehr.pipeline.changes import input_change  # MOVED
from lehr.pipeline.changes import own_change  # MOVED
