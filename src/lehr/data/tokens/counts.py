# FORWARD lehr.data.tokens.stream
# ruff: noqa
# fmt: off
from lehr.data.tokens.stream import _WINDOWS_AT_ONCE  # MOVED
from lehr.data.tokens.stream import _first_windows  # MOVED
from lehr.data.tokens.stream import count_bigrams  # MOVED
from lehr.data.tokens.stream import count_tokens  # MOVED
