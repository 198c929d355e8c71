"""`lehr sweep`: a grid of runs, which may span the sources' mixtures, and for a scaling ladder their cooldowns."""

import math
import re
from collections.abc import Sequence
from itertools import product
from typing import Any

from ruamel.yaml import YAML, YAMLError

from lehr.analysis.laws import Member, ShapeFamily, sizes_of
from lehr.analysis.mixture_fit import LARGER, least_mixtures, spanning_mixtures
from lehr.commands.params_edit import add_entries, flow
from lehr.commands.stage_time import training_size
from lehr.console import short
from lehr.errors import LehrError, nearest
from lehr.params.base import merged, parse_count
from lehr.params.load import check_params, read_yaml
from lehr.params.optimizer import snap
from lehr.params.training import epoch_tokens
from lehr.pipeline.plan.build import Plan, plan
from lehr.pipeline.plan.data_specs import estimated_tokens
from lehr.pipeline.plan.media_specs import is_media
from lehr.pipeline.project import Project
from lehr.pipeline.store.sources_lock import Lock

MOST_MODELS = 1000
_NEEDED_BY_A_RUN = ("plugins", "sources", "tokenizers", "defaults", "runtime")
Level = tuple[str, dict[str, Any]]
"""A value of one axis: its part of a run's name, and its settings."""

_SIZE_KEYS = {"layers", "width", "heads", "feed_forward", "context"}
_PLUGIN_KEYS = ("mixer", "mlp", "rule", "objective")


def sweep(
    project: Project,
    axes: Sequence[str],
    origin: str | None,
    prefix: str,
    budgets: str,
    dry_run: bool,
    mixtures: int | None = None,
) -> str:
    """Write a run for each cell of the grid into params.yaml, and return what to print.

    Nothing is written unless the whole file, with the new entries, can be planned.
    """
    values = read_yaml(project.root / "params.yaml")
    check_params(values)
    ladder = [budget.strip() for budget in budgets.split(",") if budget.strip()]
    if mixtures is not None:
        if ladder:
            raise LehrError("--mixtures compares runs of one length. Give tokens=COUNT in place of --budgets.")
        return add_models(project, _mixture_runs(project, values, axes, origin, prefix, mixtures), {}, dry_run)
    if not axes:
        raise LehrError("Say what to vary: KEY=A,B such as optimizer.lr=0.01,0.02, or --mixtures 12.")
    runs = _grid(axes, ladder, _base_run(values, origin), prefix or origin)
    if any(axis.startswith(("tokenizer", "mixture", "temperature")) for axis in axes):
        runs = _equally_sized(project, values, runs)
    cooldowns = _add_ladder(project, values, runs, ladder) if ladder else {}
    return add_models(project, runs, cooldowns, dry_run)


def add_models(
    project: Project, runs: dict[str, Any], cooldowns: dict[str, Any], dry_run: bool, are_predicted: bool = False
) -> str:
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
    predicted = [*plan.params.report.predicted, *new.get("runs", ())]
    if not dry_run:
        add_entries(file, new | ({"report": {"predicted": list(dict.fromkeys(predicted))}} if are_predicted else {}))

    lines, counts, flops = [], [], 0.0
    for section, entries in new.items():
        lines += [f"{section}:", *(f"  {name}: {flow(entry)}" for name, entry in entries.items())]
        counts.append(f"{len(entries)} {section if len(entries) > 1 else section.removesuffix('s')}")
        flops += sum(training_size(plan, plan.specs[f"models/{name}"]).get("flops", 0) for name in entries)
    verb = "Would add" if dry_run else "Added"
    return "\n".join([*lines, f"# {verb} {' and '.join(counts)} to params.yaml: {flops:.2g} FLOPs."])


def resized_run(project: Project, origin: str, sizes: dict[str, Any], decay: float | None) -> dict[str, Any]:
    """Return the settings of a project's run, with other values such as `tokens`. `decay` is a share of those."""
    values = read_yaml(project.root / "params.yaml")
    params = check_params(values)
    if origin not in params.runs:
        raise LehrError(f"params.yaml no longer has the run {origin}, whose settings the new run would take.")
    run = merged(_base_run(values, origin), sizes)
    if "mixture" in sizes:
        run = _with_mixture(values, run, sizes["mixture"])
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


def _with_mixture(values: dict[str, Any], run: dict[str, Any], mixture: dict[str, Any]) -> dict[str, Any]:
    """Return a run with these very weights, which no temperature changes."""
    run = {key: value for key, value in run.items() if key != "temperature"} | {"mixture": mixture}
    return run | ({"temperature": None} if (values.get("defaults") or {}).get("temperature") else {})


def _equally_sized(project: Project, values: dict[str, Any], runs: dict[str, Any]) -> dict[str, Any]:
    """Give every run the size and the length that the first gets by default, or each would follow its own text."""
    planned = _plan(project, values, {"runs": runs})
    first = planned.models[next(iter(runs))].training
    assert first is not None and first.model is not None
    equal = {}
    for name, run in runs.items():
        written = planned.params.runs[name]
        keys = {"context"} if "width" in written.model.model_fields_set else _SIZE_KEYS
        sizes = first.model.model_dump(include=keys - written.model.model_fields_set)
        chosen: dict[str, Any] = {"model": sizes} if sizes else {}
        if "tokens" not in written.model_fields_set:
            chosen["tokens"] = first.total_tokens
        equal[name] = merged(chosen, run) if written.recipe == "auto" else run
    return equal


def _mixture_runs(
    project: Project, values: dict[str, Any], axes: Sequence[str], origin: str | None, prefix: str, count: int
) -> dict[str, Any]:
    """Return some runs for each cell of the grid, which differ in nothing but their mixtures."""
    for axis in axes:
        if axis.startswith(("mixture", "temperature")):
            raise LehrError(f"--mixtures chooses the weights itself, so it cannot go with {axis}.")
    sources = _sources_to_mix(_plan(project, values, {}), origin)
    if count < least_mixtures(len(sources)):
        raise LehrError(f"--mixtures: a law of {len(sources)} sources needs {least_mixtures(len(sources))} or more.")
    base = _with_mixture(values, _base_run(values, origin), dict.fromkeys(sources, 1))
    cells = _grid(axes, [], base, prefix or "mix")
    if count * len(cells) > MOST_MODELS:
        raise LehrError(f"that is {count * len(cells):,} models, and the limit is {MOST_MODELS:,} a sweep.")
    return {
        f"{name}-{number:02}": run | {"mixture": dict(zip(sources, weights, strict=True))}
        for name, run in _small_runs(project, values, cells).items()
        for number, weights in enumerate(spanning_mixtures(len(sources), count), 1)
    }


def _sources_to_mix(planned: Plan, origin: str | None) -> list[str]:
    """Return those of the run that the sweep starts from, or else all of the project's text."""
    configs = {name: info.training for name, info in planned.models.items() if info.training}
    if origin in configs and len(configs[origin].mixture) > 1:
        return list(configs[origin].mixture)
    texts = {name: source for name, source in planned.params.sources.items() if not is_media(planned, name)}
    if len(texts) < 2:
        raise LehrError(f"--mixtures needs two sources of text or more, and params.yaml has {len(texts)}.")
    # A source that nothing holds out or trains on is there for a tokenizer.
    trained_on = {*planned.params.defaults.mixture, *(name for each in configs.values() for name in each.mixture)}
    sources = [name for name, source in texts.items() if source.validation or name in trained_on]
    return sources if len(sources) > 1 else list(texts)


def _small_runs(project: Project, values: dict[str, Any], runs: dict[str, Any]) -> dict[str, Any]:
    """Write out what `recipe: auto` would choose anew for each mixture, or the law would mistake that for its effect.

    A size or a length that is left to lehr is a fraction of the usual one.
    """
    planned = _plan(project, {key: values[key] for key in _NEEDED_BY_A_RUN if key in values}, {"runs": runs})
    small = dict(runs)
    for name, run in runs.items():
        written, info = planned.params.runs[name], planned.models[name]
        config, profile = info.training, info.profile
        if written.recipe != "auto":
            continue
        assert config is not None and config.model is not None
        shape, is_sized = config.model, bool({"layers", "width"} & written.model.model_fields_set)
        if profile and not (is_sized or shape.mixer or shape.mlp):
            blocks = profile.non_embedding_parameters
            family = ShapeFamily({name: Member(shape, blocks, profile.parameters - blocks)})
            shape = family.shape_for(profile.parameters / LARGER)
        sizes = {key: value for key, value in sizes_of(shape).items() if key not in written.model.model_fields_set}
        if "context" not in written.model.model_fields_set:
            sizes["context"] = shape.context
        chosen: dict[str, Any] = {"model": sizes} if sizes else {}
        if "tokens" not in written.model_fields_set:
            # Repeats would blur what each source is worth, so the equal mixture reads its text about once at most.
            texts = {source: estimated_tokens(planned, info.tokenizer, source) or math.inf for source in config.mixture}
            tokens = min(config.total_tokens / LARGER, epoch_tokens(config.mixture, texts))
            chosen["tokens"] = int(float(f"{tokens:.2g}"))
        if written.optimizer.name == "muon" and not (written.optimizer.rule or info.is_ternary or info.modalities):
            run = run | {"recipe": "scaled", "counted_start": config.counted_start}  # Its rates follow `tokens`.
        else:
            chosen["batch_tokens"] = config.batch_tokens
        small[name] = merged(chosen, run)
    return small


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
