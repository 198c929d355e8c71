# FORWARD lehr.analysis.recipe
# ruff: noqa
# fmt: off
from lehr.analysis.recipe import Lineage  # MOVED
