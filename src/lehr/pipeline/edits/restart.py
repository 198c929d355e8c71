"""The warning that a model will train steps again."""

from lehr.console import warn
from lehr.pipeline.context import Context
from lehr.pipeline.edits.changes import input_change, own_change
from lehr.pipeline.edits.resume import Forecast
from lehr.pipeline.store.contents import Attempt, StoreContents, artefact_if_any

NO_FULL_CHECKPOINT = "it was stopped before it saved a full checkpoint of that step"
"""Why a model that nobody edited goes back. A snapshot lacks the optimiser's state."""


def latest_training(store: StoreContents, stage: str) -> Attempt | None:
    """Return the project's own last attempt at a model, of those that have a checkpoint.

    That is the one in results/, unless the project has begun another since. Experiments in temporary copies share the
    store, and do not count.
    """
    published = artefact_if_any(store.project.folder(stage))

    def counts(attempt: Attempt) -> bool:
        if published and attempt.artefact:
            return attempt.artefact.manifest == published.manifest
        return not attempt.is_experiment

    trained = [attempt for attempt in store.attempts(stage) if attempt.saved and counts(attempt)]
    return max(trained, key=lambda attempt: attempt.last_used, default=None)


def restart_notice(stage: str, earlier: Attempt | None, ahead: Forecast, why: str) -> str | None:
    """Return the warning for a model that will not go on from all the steps it has trained, or else None."""
    if earlier is None or ahead.steps_left == 0 or ahead.start >= earlier.last_step:
        return None
    work = "" if ahead.steps_left is None else f", with {ahead.steps_left:,} steps to train"
    caveat = f", {ahead.caveat}" if ahead.caveat else ""
    return (
        f"{stage} had reached step {earlier.last_step:,}, but {why}. So it starts from step {ahead.start:,}{work}"
        f"{caveat}."
    )


def warn_of_restart(context: Context, store: StoreContents, ahead: Forecast) -> None:
    """Warn as a stage starts, when nothing that it depends on is in doubt any more."""
    spec = context.spec
    earlier = latest_training(store, spec.id)
    if earlier is None:
        return
    why = "its settings or its data changed"
    if earlier.essence is not None:
        change = own_change(earlier.essence, spec) or input_change(store, earlier.inputs, spec, context.artefacts)
        why = change or (NO_FULL_CHECKPOINT if context.code.accepts(earlier.code) else "the code changed")
    notice = restart_notice(spec.id, earlier, ahead, why)
    if notice and not context.runtime.mirror:  # A mirror has the same run's checkpoints, or the stage stops.
        warn(notice)
