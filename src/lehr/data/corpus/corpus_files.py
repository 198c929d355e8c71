# FORWARD lehr.data.corpus.parts
# ruff: noqa
# fmt: off
from lehr.data.corpus.parts import FORMAT  # MOVED
from lehr.data.corpus.parts import HELD_OUT  # MOVED
from lehr.data.corpus.parts import Part  # MOVED
from lehr.data.corpus.parts import _ROWS  # MOVED
from lehr.data.corpus.parts import _parts_of  # MOVED
from lehr.data.corpus.parts import _require_text  # MOVED
from lehr.data.corpus.parts import _without_recurring_lines  # MOVED
from lehr.data.corpus.parts import _write_held_out  # MOVED
from lehr.data.corpus.parts import _write_training  # MOVED
from lehr.data.corpus.parts import documents  # MOVED
from lehr.data.corpus.parts import held_out_hashes  # MOVED
from lehr.data.corpus.parts import parts  # MOVED
from lehr.data.corpus.parts import write_corpus  # MOVED
from lehr.data.corpus.parts import write_held_out  # MOVED
