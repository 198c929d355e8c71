# FORWARD lehr.pipeline.spec
# ruff: noqa
# fmt: off
from lehr.pipeline.spec import hand_down_secrets  # MOVED
from lehr.pipeline.spec import with_secrets  # MOVED
