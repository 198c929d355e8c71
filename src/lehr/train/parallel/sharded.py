# FORWARD lehr.train.sharded
# ruff: noqa
# fmt: off
from lehr.train.sharded import _all_to_all  # MOVED
from lehr.train.sharded import _checkpointing_alone  # MOVED
from lehr.train.sharded import is_sharded  # MOVED
from lehr.train.sharded import join_shards  # MOVED
from lehr.train.sharded import local  # MOVED
from lehr.train.sharded import on_whole_matrices  # MOVED
from lehr.train.sharded import read_shards  # MOVED
from lehr.train.sharded import rows_of  # MOVED
from lehr.train.sharded import split_between_ranks  # MOVED
from lehr.train.sharded import write_shard  # MOVED
