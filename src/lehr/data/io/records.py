# FORWARD lehr.data.records
# ruff: noqa
# fmt: off
from lehr.data.records import Reader  # MOVED
from lehr.data.records import Record  # MOVED
from lehr.data.records import _ABSENT  # MOVED
from lehr.data.records import _ARROW_FORMATS  # MOVED
from lehr.data.records import _ARROW_ROWS_AT_ONCE  # MOVED
from lehr.data.records import _DELIMITERS  # MOVED
from lehr.data.records import _NOT_JSON_LINES  # MOVED
from lehr.data.records import _PLACEHOLDER  # MOVED
from lehr.data.records import _is_misnamed_json  # MOVED
from lehr.data.records import _named_items  # MOVED
from lehr.data.records import as_text  # MOVED
from lehr.data.records import read_lines  # MOVED
from lehr.data.records import read_records  # MOVED
from lehr.data.io.text_stream import BadRow  # MOVED
from lehr.data.io.formats import format_of  # MOVED
