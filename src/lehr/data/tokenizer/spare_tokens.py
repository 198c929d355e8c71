# FORWARD lehr.data.tokenizer.tokenizer
# ruff: noqa
# fmt: off
from lehr.data.tokenizer.tokenizer import require_embeddings  # MOVED
from lehr.data.tokenizer.tokenizer import require_fit  # MOVED
from lehr.data.tokenizer.tokenizer import text_can_exceed  # MOVED
