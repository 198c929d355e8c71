# FORWARD lehr.pipeline.plan.workloads
# ruff: noqa
# fmt: off
from lehr.pipeline.plan.workloads import Pins  # MOVED
from lehr.pipeline.plan.workloads import can_follow_training  # MOVED
from lehr.pipeline.plan.workloads import scoring_runtime  # MOVED
