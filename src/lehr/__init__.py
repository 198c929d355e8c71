"""lehr takes text to a trained, fine-tuned, measured and exported language model.

These names are its Python API, and docs/formats.md says what is promised of them. Each is imported on first use, since
some need torch.
"""

from importlib import import_module
from typing import Any

__version__ = "0.2.0"

_API = {
    "load": "lehr.inference.speaker",
    "Speaker": "lehr.inference.speaker",
    "build": "lehr.commands.from_python",
    "score": "lehr.commands.from_python",
    "results": "lehr.commands.from_python",
    "load_params": "lehr.params.load",
    "read_summary": "lehr.report.summary_file",
    "Fit": "lehr.analysis.scaling_fit",
    "Point": "lehr.analysis.scaling_fit",
    "LehrError": "lehr.errors",
}
__all__ = list(_API)


def __getattr__(name: str) -> Any:
    if name not in _API:
        raise AttributeError(f"module 'lehr' has no attribute '{name}'")
    return getattr(import_module(_API[name]), name)
