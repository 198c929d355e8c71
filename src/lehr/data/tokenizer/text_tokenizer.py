# FORWARD lehr.data.tokenizer.tokenizer
# ruff: noqa
# fmt: off
from lehr.data.tokenizer.tokenizer import SPLIT_PATTERN  # MOVED
from lehr.data.tokenizer.tokenizer import TOKENIZER_FILES  # MOVED
from lehr.data.tokenizer.tokenizer import Tokenizer  # MOVED
from lehr.data.tokenizer.tokenizer import _USUAL_EOS_TOKENS  # MOVED
from lehr.data.tokenizer.tokenizer import _save  # MOVED
from lehr.data.tokenizer.tokenizer import byte_letters  # MOVED
from lehr.data.tokenizer.tokenizer import byte_level  # MOVED
from lehr.data.tokenizer.tokenizer import copy_tokenizer  # MOVED
from lehr.data.tokenizer.tokenizer import save_bytes_tokenizer  # MOVED
from lehr.data.tokenizer.tokenizer import train_bpe  # MOVED
