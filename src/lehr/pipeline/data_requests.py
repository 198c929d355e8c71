"""What a job that works on text needs of a machine. The figures are those of `benchmarks/data.py`, rounded up."""

import math
from typing import NamedTuple

from lehr.params.data import DISTINCT_WORD_BYTES
from lehr.pipeline.spec import Spec

MOST_CORES = 16
_BYTES_FOR_A_CORE = 64e6
_BYTES_A_MINUTE = 100e6  # On one core. That is far below the usual speed, since file systems and networks vary.
_LEAST_MINUTES, _MOST_MINUTES = 20, 240
_BASE_MEMORY = 1e9
_MEMORY_A_CORE = 0.4e9
_FOR_A_DOCUMENT = 2e9
_TRAINER_MEMORY = 120
"""For each byte of the distinct words that a BPE is trained on."""


class Request(NamedTuple):
    """Cores, bytes of memory and minutes. A job that runs out of time resumes, so a rough time is enough."""

    cores: int
    memory: float
    minutes: int


def data_request(spec: Spec, jobs: int = 1, most_cores: int = MOST_CORES) -> Request | None:
    """Return the needs of a stage, or of one of the `jobs` that work ahead of it. None if its size is not known."""
    all_bytes = spec.estimate.get("text_bytes")
    if not all_bytes:
        return None
    own_bytes = all_bytes / jobs
    cores = min(most_cores, math.ceil(own_bytes / _BYTES_FOR_A_CORE))
    minutes = _LEAST_MINUTES + own_bytes / cores / _BYTES_A_MINUTE
    memory = _BASE_MEMORY + cores * _MEMORY_A_CORE
    if spec.kind == "source":  # The hashes of all documents, or of all lines, are sorted.
        memory += _FOR_A_DOCUMENT + all_bytes * (0.5 if spec.settings["recurring_lines"] else 0.02)
    if spec.kind == "tokenizer":  # This alone cannot resume.
        memory, minutes = _BASE_MEMORY + _TRAINER_MEMORY * min(own_bytes, DISTINCT_WORD_BYTES), 3 * minutes
    return Request(cores, memory, min(_MOST_MINUTES, math.ceil(minutes)))
