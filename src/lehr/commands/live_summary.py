# FORWARD lehr.commands.status
# ruff: noqa
# fmt: off
from lehr.commands.status import summary_so_far  # MOVED
