"""The one list of a model's settings that cannot change its weights.

They decide what is saved, scored or checked along the way. After an edit to one, the stage runs again so that its
folder holds what is now asked for. But it goes on from its checkpoints, and the stages that read its weights keep their
fingerprints. Comparisons between models ignore these settings. `runtime` is not listed because it is in no spec.
"""

from collections.abc import Mapping
from typing import Any

BOOKKEEPING = frozenset(
    {
        "branch_points",
        "checkpoint_every",
        "eval_every",
        "eval_examples",
        "eval_tokens",
        "guards",
        "keep_snapshots",
        "max_dropped",
        "replies",
        "require_kernels",
        "snapshot_every",
        "marks",  # The spec of a run, a cooldown or a phase has five of the above under this key, in steps.
    }
)


def without_bookkeeping(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of a model that can change its weights."""
    return {key: value for key, value in settings.items() if key not in BOOKKEEPING}


def only_bookkeeping(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of a model that cannot change its weights."""
    return {key: value for key, value in settings.items() if key in BOOKKEEPING}
