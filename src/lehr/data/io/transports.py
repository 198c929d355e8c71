# FORWARD lehr.data.io.remote
# ruff: noqa
# fmt: off
from lehr.data.io.remote import BUCKETS  # MOVED
from lehr.data.io.remote import SILENCE_SECONDS  # MOVED
from lehr.data.io.remote import WEB  # MOVED
from lehr.data.io.remote import _CHUNK_BYTES  # MOVED
from lehr.data.io.remote import _PARTIAL_CONTENT  # MOVED
from lehr.data.io.remote import _from_start  # MOVED
from lehr.data.io.remote import _fsspec_chunks  # MOVED
from lehr.data.io.remote import _hub_chunks  # MOVED
from lehr.data.io.remote import _range_headers  # MOVED
from lehr.data.io.remote import _web_chunks  # MOVED
from lehr.data.io.remote import file_system_of  # MOVED
