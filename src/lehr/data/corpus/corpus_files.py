# FORWARD lehr.data.corpus.parts
# ruff: noqa
# fmt: off
from lehr.data.corpus.parts import Part  # MOVED
from lehr.data.corpus.parts import documents  # MOVED
from lehr.data.corpus.parts import held_out_hashes  # MOVED
from lehr.data.corpus.parts import parts  # MOVED
