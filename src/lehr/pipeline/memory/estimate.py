# FORWARD lehr.pipeline.workload
# ruff: noqa
# fmt: off
from lehr.pipeline.workload import Amount  # MOVED
from lehr.pipeline.workload import FP32  # MOVED
from lehr.pipeline.workload import HALF  # MOVED
from lehr.pipeline.workload import Layout  # MOVED
from lehr.pipeline.workload import Memory  # MOVED
from lehr.pipeline.workload import Workload  # MOVED
from lehr.pipeline.workload import estimate  # MOVED
