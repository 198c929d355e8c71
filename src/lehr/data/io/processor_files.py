# FORWARD lehr.data.model_files
# ruff: noqa
# fmt: off
from lehr.data.model_files import NAMES  # MOVED
from lehr.data.model_files import SUBFOLDER  # MOVED
from lehr.data.model_files import copy_processor  # MOVED
from lehr.data.model_files import download_processor  # MOVED
