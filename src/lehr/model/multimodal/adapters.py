# FORWARD lehr.model.media
# ruff: noqa
# fmt: off
from lehr.model.media import Adapter  # MOVED
from lehr.model.media import MODALITY  # MOVED
from lehr.model.media import MediaBatch  # MOVED
from lehr.model.media import MediaMarkers  # MOVED
from lehr.model.media import Multimodal  # MOVED
from lehr.model.media import collate  # MOVED
