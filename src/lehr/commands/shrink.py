# FORWARD lehr.commands.smoke
# ruff: noqa
# fmt: off
from lehr.commands.smoke import Values  # MOVED
from lehr.commands.smoke import _FROM_WIDTH  # MOVED
from lehr.commands.smoke import _NOT_IN_A_TRIAL  # MOVED
from lehr.commands.smoke import _SEQUENCES  # MOVED
from lehr.commands.smoke import _SOURCE_BYTES  # MOVED
from lehr.commands.smoke import _STEPS  # MOVED
from lehr.commands.smoke import _context  # MOVED
from lehr.commands.smoke import _merge_alike  # MOVED
from lehr.commands.smoke import _source  # MOVED
from lehr.commands.smoke import _tokenizer  # MOVED
from lehr.commands.smoke import _training  # MOVED
from lehr.commands.smoke import _written  # MOVED
from lehr.commands.smoke import shrunk  # MOVED
