# FORWARD lehr.data.tokens.shards
# ruff: noqa
# fmt: off
from lehr.data.tokens.shards import FORMAT  # MOVED
from lehr.data.tokens.shards import Shard  # MOVED
from lehr.data.tokens.shards import _mapped  # MOVED
from lehr.data.tokens.shards import _tokenise_part  # MOVED
from lehr.data.tokens.shards import dtype_for  # MOVED
from lehr.data.tokens.shards import open_shards  # MOVED
from lehr.data.tokens.shards import read_listing  # MOVED
from lehr.data.tokens.shards import tokenise  # MOVED
from lehr.data.tokens.shards import write_listing  # MOVED
from lehr.data.tokens.shards import write_shards  # MOVED
from lehr.data.tokens.shards import write_tokens  # MOVED
