# FORWARD lehr.params.export
# ruff: noqa
# fmt: off
from lehr.params.export import Export  # MOVED
from lehr.params.training import Pretrained  # MOVED
from lehr.params.methods import FineTune  # MOVED
