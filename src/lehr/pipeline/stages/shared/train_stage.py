# FORWARD lehr.pipeline.stages.shared.trainer
# ruff: noqa
# fmt: off
from lehr.pipeline.stages.shared.trainer import SAVE_REQUEST  # MOVED
