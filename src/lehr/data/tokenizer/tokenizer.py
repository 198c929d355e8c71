# FORWARD lehr.data.tokens.tokenizer
# ruff: noqa
# fmt: off
from lehr.data.tokens.tokenizer import SPLIT_PATTERN  # MOVED
from lehr.data.tokens.tokenizer import TOKENIZER_FILES  # MOVED
from lehr.data.tokens.tokenizer import Tokenizer  # MOVED
from lehr.data.tokens.tokenizer import _USUAL_EOS_TOKENS  # MOVED
from lehr.data.tokens.tokenizer import _characters  # MOVED
from lehr.data.tokens.tokenizer import _decodings  # MOVED
from lehr.data.tokens.tokenizer import _missing_bytes  # MOVED
from lehr.data.tokens.tokenizer import _save  # MOVED
from lehr.data.tokens.tokenizer import byte_letters  # MOVED
from lehr.data.tokens.tokenizer import byte_level  # MOVED
from lehr.data.tokens.tokenizer import copy_tokenizer  # MOVED
from lehr.data.tokens.tokenizer import lost_bytes  # MOVED
from lehr.data.tokens.tokenizer import require_embeddings  # MOVED
from lehr.data.tokens.tokenizer import require_fit  # MOVED
from lehr.data.tokens.tokenizer import save_bytes_tokenizer  # MOVED
from lehr.data.tokens.tokenizer import text_can_exceed  # MOVED
from lehr.data.tokens.tokenizer import train_bpe  # MOVED
