# FORWARD lehr.model.transformer
# ruff: noqa
# fmt: off
from lehr.model.transformer import as_floats  # MOVED
