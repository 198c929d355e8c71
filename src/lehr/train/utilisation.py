# FORWARD lehr.model.devices
# ruff: noqa
# fmt: off
from lehr.model.devices import _DATA_SHEETS  # MOVED
from lehr.model.devices import _FIRST_SIDE  # MOVED
from lehr.model.devices import _LAST_SIDE  # MOVED
from lehr.model.devices import _LONG_ENOUGH  # MOVED
from lehr.model.devices import _measure_flops  # MOVED
from lehr.model.devices import data_sheet_flops  # MOVED
from lehr.model.devices import device_name  # MOVED
from lehr.model.devices import peak_flops  # MOVED
from lehr.model.devices import peak_memory  # MOVED
