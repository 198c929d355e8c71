"""Checking and pinning an entry of `evals` whose task is `lm_eval`."""

from functools import cache, partial
from pathlib import Path

from lehr.errors import LehrError, nearest
from lehr.evaluate.harness_files import OwnTasks, built_in_names, harness_version
from lehr.params.results import Eval
from lehr.pipeline.plan.draft import Plan, problem
from lehr.pipeline.plan.scoring_runtime import Pins
from lehr.url_secrets import masked_url


def pin_harness(plan: Plan, name: str, entry: Eval) -> Pins:
    """Return what decides the scores beside the settings: the harness's version, and the user's own task files."""
    key = f"evals.{name}"
    try:
        version = harness_version()
    except LehrError as error:
        raise problem(f"{key}.task", str(error)) from None
    pins: Pins = {f"{key}.task": {"lm_eval": version, "bytes": 0}}
    own_names: set[str] = set()
    if entry.include_path is not None:
        where = f"{key}.include_path"
        pins[where] = plan.lock.pin(where, entry.include_path)
        if where in plan.lock.absent:
            raise problem(where, plan.lock.absent[where])
        try:
            own = OwnTasks(plan.lock.project.home / Path(entry.include_path).expanduser())
        except LehrError as error:
            raise problem(where, str(error)) from None
        own_names = set(own.by_name)
        for task, paths in own.data_files(entry.tasks).items():
            for path in paths:
                place = f"{where}, task {task}, {masked_url(path)}"
                pins[place] = plan.lock.pin(place, path)

    known_names = cache(built_in_names)

    def look_up(task: str) -> dict[str, bool]:
        if task not in known_names():
            raise LehrError(f"the harness has no task '{task}'. {nearest(task, [*own_names, *known_names()])}")
        return {"exists": True}

    for task in entry.tasks:
        if task not in own_names:  # The answer goes into sources.lock, so that only the first plan waits for it.
            plan.lock.remote(f"{key}.tasks", f"lm_eval {version}: {task}", partial(look_up, task))
    return pins
