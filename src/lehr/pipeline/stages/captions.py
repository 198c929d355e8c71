"""The stage is in media.py."""

from lehr.pipeline.stages.media import run  # noqa: F401
