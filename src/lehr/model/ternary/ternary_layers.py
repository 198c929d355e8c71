# FORWARD lehr.model.ternary.layers
# ruff: noqa
# fmt: off
from lehr.model.ternary.layers import OLDEST_FOR_TRITON  # MOVED
from lehr.model.ternary.layers import Ternary  # MOVED
from lehr.model.ternary.layers import TernaryEmbedding  # MOVED
from lehr.model.ternary.layers import TernaryLinear  # MOVED
from lehr.model.ternary.layers import _Product  # MOVED
from lehr.model.ternary.layers import _ToProbes  # MOVED
from lehr.model.ternary.layers import _has_triton  # MOVED
from lehr.model.ternary.layers import _stamp  # MOVED
from lehr.model.ternary.layers import _unpack_stack  # MOVED
from lehr.model.ternary.layers import choose_backend  # MOVED
from lehr.model.ternary.layers import pass_dtype  # MOVED
from lehr.model.ternary.layers import refresh_copies  # MOVED
from lehr.model.ternary.layers import stacked_weights  # MOVED
from lehr.model.ternary.layers import stacks_of  # MOVED
