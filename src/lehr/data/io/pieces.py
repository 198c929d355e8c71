# FORWARD lehr.data.pieces
# ruff: noqa
# fmt: off
from lehr.data.pieces import FORMAT  # MOVED
from lehr.data.pieces import Piece  # MOVED
from lehr.data.pieces import Pieces  # MOVED
from lehr.data.pieces import T  # MOVED
from lehr.data.pieces import _MANIFEST  # MOVED
from lehr.data.pieces import _die_with_parent  # MOVED
from lehr.data.pieces import _intact_piece  # MOVED
from lehr.data.pieces import _move_into_place  # MOVED
from lehr.data.pieces import granted_cores  # MOVED
from lehr.data.pieces import in_parallel  # MOVED
from lehr.data.pieces import one_ahead  # MOVED
from lehr.data.pieces import unused_pieces  # MOVED
