# FORWARD lehr.report.summary_file
# ruff: noqa
# fmt: off
from lehr.report.summary_file import read_summary  # MOVED
