# FORWARD lehr.data.corpus.documents
# ruff: noqa
# fmt: off
from lehr.data.corpus.documents import Document  # MOVED
from lehr.data.corpus.documents import Documents  # MOVED
from lehr.data.corpus.documents import FileOutcome  # MOVED
from lehr.data.corpus.documents import LONG  # MOVED
from lehr.data.corpus.documents import MOST_BAD_FILES  # MOVED
from lehr.data.corpus.documents import PASSAGE  # MOVED
from lehr.data.corpus.documents import _BREAKS  # MOVED
from lehr.data.corpus.documents import _OF_WHOLE_FILES  # MOVED
from lehr.data.corpus.documents import _PROGRAM_EXTENSIONS  # MOVED
from lehr.data.corpus.documents import _Text  # MOVED
from lehr.data.corpus.documents import _end_of_passage  # MOVED
from lehr.data.corpus.documents import _is_source_code  # MOVED
from lehr.data.corpus.documents import _sample  # MOVED
from lehr.data.corpus.documents import cut  # MOVED
from lehr.data.corpus.documents import settled  # MOVED
from lehr.data.corpus.documents import share_for_size  # MOVED
from lehr.data.corpus.documents import text_files  # MOVED
from lehr.data.corpus.documents import text_size  # MOVED
