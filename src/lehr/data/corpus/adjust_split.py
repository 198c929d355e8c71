# FORWARD lehr.data.corpus.split
# ruff: noqa
# fmt: off
from lehr.data.corpus.split import AdjustedSplit  # MOVED
from lehr.data.corpus.split import IN_MEMORY_BYTES  # MOVED
from lehr.data.corpus.split import _COPIED_SHARE  # MOVED
from lehr.data.corpus.split import _CutDocuments  # MOVED
from lehr.data.corpus.split import _Documents  # MOVED
from lehr.data.corpus.split import _NEVER_HELD_OUT  # MOVED
from lehr.data.corpus.split import _PASSAGE_SIZES  # MOVED
from lehr.data.corpus.split import _RECORD_BYTES  # MOVED
from lehr.data.corpus.split import _SENTENCE_END  # MOVED
from lehr.data.corpus.split import _copies  # MOVED
from lehr.data.corpus.split import _passages  # MOVED
from lehr.data.corpus.split import _write_whole_part  # MOVED
