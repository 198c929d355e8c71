# FORWARD lehr.model.lora
# ruff: noqa
# fmt: off
from lehr.model.lora import import_bitsandbytes  # MOVED
