# FORWARD lehr.registry.lookup
# ruff: noqa
# fmt: off
from lehr.registry.lookup import Plugin  # MOVED
from lehr.registry.lookup import _LOADED  # MOVED
from lehr.registry.lookup import _PASSED  # MOVED
from lehr.registry.lookup import _field  # MOVED
from lehr.registry.lookup import _is_plugin_of  # MOVED
from lehr.registry.lookup import blaming  # MOVED
from lehr.registry.lookup import load_file  # MOVED
