# FORWARD lehr.data.corpus.documents
# ruff: noqa
# fmt: off
from lehr.data.corpus.documents import LONG  # MOVED
from lehr.data.corpus.documents import cut  # MOVED
