# FORWARD lehr.pipeline.store.contents
# ruff: noqa
# fmt: off
from lehr.pipeline.store.contents import Attempt as Unfinished  # MOVED
from lehr.pipeline.store.contents import unfinished_work  # MOVED
