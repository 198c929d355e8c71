"""`lehr sweep`: a grid of runs, and for a scaling ladder their cooldowns."""

import math
import re
from collections.abc import Sequence
from itertools import product
from typing import Any

from ruamel.yaml import YAML, YAMLError

from lehr.commands.params_edit import add_entries, flow
from lehr.commands.stage_time import training_size
from lehr.console import short
from lehr.errors import LehrError, nearest
from lehr.params.base import merged, parse_count
from lehr.params.load import check_params, read_yaml
from lehr.params.optimizer import snap
from lehr.pipeline.plan.build import Plan, plan
from lehr.pipeline.project import Project
from lehr.pipeline.store.sources_lock import Lock

MOST_MODELS = 1000
_NEEDED_BY_A_RUN = ("plugins", "sources", "tokenizers", "defaults", "runtime")
Level = tuple[str, dict[str, Any]]
"""A value of one axis: its part of a run's name, and its settings."""

_SIZE_KEYS = {"layers", "width", "heads", "feed_forward", "context"}
_PLUGIN_KEYS = ("mixer", "mlp", "rule", "objective")


def sweep(project: Project, axes: Sequence[str], origin: str | None, prefix: str, budgets: str, dry_run: bool) -> str:
    """Write a run for each cell of the grid into params.yaml, and return what to print.

    Nothing is written unless the whole file, with the new entries, can be planned.
    """
    values = read_yaml(project.root / "params.yaml")
    check_params(values)
    ladder = [budget.strip() for budget in budgets.split(",") if budget.strip()]
    runs = _grid(axes, ladder, _base_run(values, origin), prefix or origin)
    if any(axis.startswith(("tokenizer", "mixture")) for axis in axes):
        runs = _equally_sized(project, values, runs)
    cooldowns = _add_ladder(project, values, runs, ladder) if ladder else {}
    return add_models(project, runs, cooldowns, dry_run)


def add_models(project: Project, runs: dict[str, Any], cooldowns: dict[str, Any], dry_run: bool) -> str:
    """Write those of some runs and cooldowns into params.yaml that it lacks, and return what to print."""
    file = project.root / "params.yaml"
    values = read_yaml(file)
    new: dict[str, dict[str, Any]] = {}
    for section, entries in (("runs", runs), ("cooldowns", cooldowns)):
        existing = values.get(section) or {}
        for name, entry in entries.items():
            if name not in existing:
                new.setdefault(section, {})[name] = entry
            elif existing[name] != entry:
                raise LehrError(
                    f"{section}.{name} exists already, with other settings. Choose another name with --name."
                )
    plan = _plan(project, values, new)
    if not new:
        return "params.yaml has all of these runs already."
    if not dry_run:
        add_entries(file, new)

    lines, counts, flops = [], [], 0.0
    for section, entries in new.items():
        lines += [f"{section}:", *(f"  {name}: {flow(entry)}" for name, entry in entries.items())]
        counts.append(f"{len(entries)} {section if len(entries) > 1 else section.removesuffix('s')}")
        flops += sum(training_size(plan, plan.specs[f"models/{name}"]).get("flops", 0) for name in entries)
    verb = "Would add" if dry_run else "Added"
    return "\n".join([*lines, f"# {verb} {' and '.join(counts)} to params.yaml: {flops:.2g} FLOPs."])


def resized_run(project: Project, origin: str, sizes: dict[str, Any], decay: float | None) -> dict[str, Any]:
    """Return the settings of a project's run, with another `model` and `tokens`. `decay` is a share of those."""
    values = read_yaml(project.root / "params.yaml")
    params = check_params(values)
    if origin not in params.runs:
        raise LehrError(f"params.yaml no longer has the run {origin}, whose settings the new run would take.")
    run = merged(_base_run(values, origin), sizes)
    # A trunk may give its decay in tokens, or leave it to its cooldowns.
    if decay and params.runs[origin].schedule.decay != decay:
        run = merged(run, {"schedule": {"decay": decay}})
    return run


def _base_run(values: dict[str, Any], origin: str | None) -> dict[str, Any]:
    """Return the settings that every run of the grid starts from.

    Branch points are left out. They are for other cooldowns, and may lie past these runs' ends.
    """
    existing = values.get("runs") or {}
    if origin is not None and origin not in existing:
        raise LehrError(f"--from: there is no run '{origin}'. {nearest(origin, existing)}")
    base = dict(existing.get(origin) or {})
    base.pop("branch_points", None)
    if (values.get("defaults") or {}).get("branch_points"):
        base["branch_points"] = []
    return base


def _equally_sized(project: Project, values: dict[str, Any], runs: dict[str, Any]) -> dict[str, Any]:
    """Give every run the size and the length that the first gets by default, or each would follow its own text."""
    planned = _plan(project, values, {"runs": runs})
    first = planned.models[next(iter(runs))].training
    assert first is not None and first.model is not None
    equal = {}
    for name, run in runs.items():
        written = planned.params.runs[name]
        keys = {"context"} if "width" in written.model.model_fields_set else _SIZE_KEYS
        chosen: dict[str, Any] = {"model": first.model.model_dump(include=keys - written.model.model_fields_set)}
        if "tokens" not in written.model_fields_set:
            chosen["tokens"] = first.curve.steps * first.batch_tokens
        equal[name] = merged(chosen, run) if written.recipe == "auto" else run
    return equal


def _grid(axes: Sequence[str], ladder: list[str], base: dict[str, Any], prefix: str | None) -> dict[str, Any]:
    """Return a run's settings for each cell of the grid, by the run's name."""
    grid = [_levels(axis) for axis in axes]
    keys = [axis.partition("=")[0] for axis in axes] + (["tokens"] if ladder else [])
    for key in keys:
        if keys.count(key) > 1:
            raise LehrError(f"{key} is given twice. List all of its values in one place.")
    count = math.prod(map(len, grid)) * max(1, len(ladder))
    if count > MOST_MODELS:
        raise LehrError(f"that is {count:,} models, and the limit is {MOST_MODELS:,} a sweep.")

    runs: dict[str, Any] = {}
    for cell in product(*grid):
        labels = [label for label, _ in cell]
        name = "-".join(part for part in (prefix, *labels) if part)
        if not name[0].isalpha():
            name = f"n{name}"
        if name in runs:
            raise LehrError(f"two cells of the grid would both be named {name}. Is a value given twice?")
        run = base
        for _, settings in cell:
            run = merged(_with_plugin_blocks(run, settings), settings, replace=("mixture",))
        runs[name] = run
    return runs


def _with_plugin_blocks(run: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Write `mixer: Echo` as `mixer: {name: Echo}` wherever the settings reach inside it, or merging would lose it."""
    result = dict(run)
    for key, inner in settings.items():
        if isinstance(inner, dict) and isinstance(run.get(key), dict):
            result[key] = _with_plugin_blocks(run[key], inner)
        elif isinstance(inner, dict) and isinstance(run.get(key), str) and key in _PLUGIN_KEYS:
            result[key] = {"name": run[key]}
    return result


def _plan(project: Project, values: dict[str, Any], new: dict[str, dict[str, Any]]) -> Plan:
    """Plan params.yaml as it would be with the new entries."""
    added = {section: (values.get(section) or {}) | entries for section, entries in new.items()}
    try:
        return plan(check_params(values | added), Lock(project))
    except LehrError as error:
        raise LehrError(f"{str(error).splitlines()[0]}\nNothing was written.") from None


def _add_ladder(project: Project, values: dict[str, Any], runs: dict[str, Any], budgets: list[str]) -> dict[str, Any]:
    """Make each of `runs` a trunk that trains to the largest budget, and return cooldowns that end at the others."""
    shared = {key: value for key, value in values.items() if key in _NEEDED_BY_A_RUN}
    # A budget such as 20x depends on a run's size. A first plan, with a length that suits any run, counts that.
    placeholders = {name: run | {"tokens": "20x", "schedule": {"decay": 0}} for name, run in runs.items()}
    models = _plan(project, shared, {"runs": placeholders}).models
    ends = {}
    for name, run in runs.items():
        ends[name] = sorted((_tokens(budget, models[name].parameters), budget) for budget in budgets)
        _, largest = ends[name][-1]
        runs[name] = run | {"tokens": int(largest) if largest.isdecimal() else largest}

    trunks = _plan(project, shared, {"runs": runs})
    cooldowns = {}
    for name, run in runs.items():
        config = trunks.models[name].training
        assert config is not None
        curve = config.curve
        batch = config.batch_tokens
        if trunks.params.runs[name].schedule.name != "wsd" or not curve.cooled:
            raise LehrError("--budgets needs schedule.name: wsd with a decay. Otherwise, sweep tokens=A,B,C.")
        branch_points = []
        for tokens, budget in ends[name][:-1]:
            steps = snap(tokens, batch)
            stable = round(steps * curve.stable / curve.steps)  # The decay takes the same share as in the trunk.
            branch_point = stable * batch
            if not 0 < stable < steps < curve.steps or branch_point in branch_points:
                raise LehrError(f"--budgets: {budget} is too small, or too near another, at {batch:,} tokens a step.")
            branch_points.append(branch_point)
            label = _safe(budget if budget.lower().endswith("x") else short(tokens))
            cooldowns[f"{name}-{label}"] = {"from": name, "at": branch_point, "tokens": (steps - stable) * batch}
        run["branch_points"] = branch_points
    return cooldowns


def _tokens(budget: str, parameters: int | None) -> int:
    try:
        if budget.lower().endswith("x"):
            return int(float(budget[:-1]) * (parameters or 0))
        return parse_count(budget)
    except (ValueError, OverflowError):
        raise LehrError(f"--budgets: '{budget}' is not a token count such as 2M, or tokens a parameter: 20x.") from None


def _levels(axis: str) -> list[Level]:
    """Parse one KEY=A,B argument."""
    key, _, listed = axis.partition("=")
    if not key or not listed.strip():
        raise LehrError(f"'{axis}' is not KEY=A,B, such as optimizer.lr=0.01,0.02.")
    if key == "size":
        return [_size_level(size.strip()) for size in listed.split(",")]
    # `{en:1}` is what people type, and YAML needs a space there.
    spaced = re.sub(r":(?=\S)", ": ", listed) if "{" in listed else listed
    try:
        values = YAML(typ="safe", pure=True).load(f"[{spaced}]")
    except YAMLError as error:
        raise LehrError(f"{key}: '{listed}' is not a list of values: {getattr(error, 'problem', error)}.") from None
    return [_level(key, value) for value in values]


def _size_level(size: str) -> Level:
    if not re.fullmatch(r"\d+x\d+(x\d+)?", size):
        raise LehrError(f"size: '{size}' is not LAYERSxWIDTH or LAYERSxWIDTHxHEADS, such as 4x128.")
    shape = dict(zip(("layers", "width", "heads"), map(int, size.split("x")), strict=False))
    return "".join(f"{key[0]}{count}" for key, count in shape.items()), {"model": shape}


def _level(key: str, value: Any) -> Level:
    if key == "mixture" and isinstance(value, str):
        value = _parse_mixture(value)
    settings = value
    for part in reversed(key.split(".")):
        settings = {part: settings}
    return _safe(_label(key, value)), settings


def _parse_mixture(text: str) -> dict[str, Any]:
    """Read `en:3+de` as {en: 3, de: 1}. A weight that is not a number is left for the schema to report."""
    mixture = {}
    for part in text.split("+"):
        source, _, weight = part.strip().partition(":")
        mixture[source] = YAML(typ="safe", pure=True).load(weight) if re.fullmatch(r"[\d.]+", weight) else weight or 1
    return mixture


def _label(key: str, value: Any) -> str:
    """Name a level: a block by its keys and values, a word by itself, and anything else by its key and value."""
    if isinstance(value, dict):
        # A mixture's weight of 1 goes without saying.
        return "_".join(str(name) if (key, each) == ("mixture", 1) else f"{name}{each}" for name, each in value.items())
    if isinstance(value, str) and value[:1].isalpha():
        return value
    last_key = key.rpartition(".")[2]
    return f"{last_key}{flow(value)}"


def _safe(label: str) -> str:
    """Make a label fit to be part of a name. A dot becomes `p`, as DVC reads a dot as a step into a mapping."""
    return re.sub(r"[^A-Za-z0-9_-]+", "_", label.replace(".", "p")).strip("_")
