"""What one document may take. One that needs more is left out and named."""

MAX_BYTES = 200_000_000
"""Of its file, and of the markup that it unpacks to."""
MAX_MEMORY = 2_000_000_000
MAX_DEPTH = 2048
"""Of nested elements. It is lxml's limit."""
SECONDS = 20.0
"""Of the processor's time. It gets half as much again for each megabyte, up to `MAX_SECONDS`."""
MAX_SECONDS = 600


class MostlyUnread(Exception):
    """A reader has found most of a document's text in a place that it cannot read."""
