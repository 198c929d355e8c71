# FORWARD lehr.data.corpus.leaks
# ruff: noqa
# fmt: off
from lehr.data.corpus.leaks import Hashes  # MOVED
from lehr.data.corpus.leaks import Indices  # MOVED
from lehr.data.corpus.leaks import Words  # MOVED
from lehr.data.corpus.leaks import _BASIC_PLANE  # MOVED
from lehr.data.corpus.leaks import _FACTORS  # MOVED
from lehr.data.corpus.leaks import _GAP  # MOVED
from lehr.data.corpus.leaks import _LETTER  # MOVED
from lehr.data.corpus.leaks import _OPERATORS  # MOVED
from lehr.data.corpus.leaks import _QUESTION_MARKS  # MOVED
from lehr.data.corpus.leaks import _SENTENCE_ENDS  # MOVED
from lehr.data.corpus.leaks import _UNSPACED_ALPHABETS  # MOVED
from lehr.data.corpus.leaks import _UNSPACED_SCRIPTS  # MOVED
from lehr.data.corpus.leaks import _WORD  # MOVED
from lehr.data.corpus.leaks import _code_points  # MOVED
from lehr.data.corpus.leaks import _kind_by_code_point  # MOVED
from lehr.data.corpus.leaks import _run_hashes  # MOVED
from lehr.data.corpus.leaks import ngrams  # MOVED
