# FORWARD lehr.data.tokenizer.tokenizer
# ruff: noqa
# fmt: off
from lehr.data.tokenizer.tokenizer import _characters  # MOVED
from lehr.data.tokenizer.tokenizer import _decodings  # MOVED
from lehr.data.tokenizer.tokenizer import _missing_bytes  # MOVED
from lehr.data.tokenizer.tokenizer import lost_bytes  # MOVED
