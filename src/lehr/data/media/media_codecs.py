# FORWARD lehr.data.media.codecs
# ruff: noqa
# fmt: off
from lehr.data.media.codecs import Codec  # MOVED
from lehr.data.media.codecs import FrameEncoder  # MOVED
from lehr.data.media.codecs import Matrix  # MOVED
from lehr.data.media.codecs import Quantiser  # MOVED
from lehr.data.media.codecs import codec_file  # MOVED
from lehr.data.media.codecs import load_codec  # MOVED
from lehr.data.media.codecs import save_codec  # MOVED
from lehr.data.media.codecs import scaled  # MOVED
