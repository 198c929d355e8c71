# FORWARD lehr.pipeline.runner
# ruff: noqa
# fmt: off
from lehr.pipeline.runner import lasting  # MOVED
