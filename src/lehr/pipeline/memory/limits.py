# FORWARD lehr.pipeline.memory_limits
# ruff: noqa
# fmt: off
from lehr.pipeline.memory_limits import TRY_ANYWAY  # MOVED
from lehr.pipeline.memory_limits import _NAMED_STAGES  # MOVED
from lehr.pipeline.memory_limits import _Shortage  # MOVED
from lehr.pipeline.memory_limits import _explain  # MOVED
from lehr.pipeline.memory_limits import _gpus_that_suffice  # MOVED
from lehr.pipeline.memory_limits import _listed  # MOVED
from lehr.pipeline.memory_limits import _messages  # MOVED
from lehr.pipeline.memory_limits import _remedies  # MOVED
from lehr.pipeline.memory_limits import _runtime  # MOVED
from lehr.pipeline.memory_limits import _shortages_here  # MOVED
from lehr.pipeline.memory_limits import gigabytes  # MOVED
from lehr.pipeline.memory_limits import layout_of  # MOVED
from lehr.pipeline.memory_limits import memory_of  # MOVED
from lehr.pipeline.memory_limits import memory_warnings  # MOVED
from lehr.pipeline.memory_limits import require_memory  # MOVED
