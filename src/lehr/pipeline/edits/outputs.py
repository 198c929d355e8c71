# FORWARD lehr.pipeline.forecast
# ruff: noqa
# fmt: off
from lehr.pipeline.forecast import Forecaster  # MOVED
