"""How a model was made, in a form that shows which models are replicates and which differ in one factor.

A recipe is a list of steps, such as pretraining and then a fine-tune. A factor is one choice that a researcher makes.
Usually that is one setting, but some choices move several: another optimiser brings its own learning rate.
"""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

from lehr.params.bookkeeping import BOOKKEEPING
from lehr.params.schedule import LearningRateCurve
from lehr.params.training import TrainingConfig
from lehr.params.tuning import FINE_TUNES

SIZE = {f"model.{key}" for key in ("layers", "width", "heads", "kv_heads", "feed_forward", "expert_width", "codes")}
LENGTHS = {"schedule.warmup", "schedule.decay", "short_context.until"}
"""The settings that count tokens of a run, and so move with its budget and its batch size."""


class _Factor(NamedTuple):
    """Several settings that count as one factor, if one of the `leaders` differs."""

    name: str
    leaders: set[str]
    prefixes: tuple[str, ...]
    """How the keys start of the settings that are expected to move along."""


_FACTORS = (
    _Factor("size", {"model.layers", "model.width"}, tuple(SIZE)),
    _Factor("optimizer", {"optimizer.name"}, ("optimizer.",)),
    _Factor("optimizer.rule", {"optimizer.rule"}, ("optimizer.rule",)),
    _Factor("model.mixer", {"model.mixer"}, ("model.mixer", "model.pattern")),
    _Factor("model.mlp", {"model.mlp"}, ("model.mlp",)),
    _Factor("objective", {"objective"}, ("objective",)),
    _Factor("schedule", {"schedule.shape"}, ("schedule.",)),
    _Factor("method", {"method"}, ("method", "lr", "rank", "alpha")),
)
_PLUGINS = ("optimizer.rule", "model.mixer", "model.mlp", "objective")
# The fields of a TrainingConfig that a step holds in another form.
_RESTATED = {"curve", "short_context", "mixture", "sequences", "context", "seed", "data_seed", "branch", "recipe"}


@dataclass(frozen=True)
class Step:
    """One stretch of training, or a download. A cooldown and its trunk are one step."""

    kind: str
    """`pretraining`, `phase`, `sft`, `dpo` or `pretrained`."""
    settings: dict[str, Any]
    """By dotted key, without the seeds."""
    seeds: tuple[Any, ...] = ()


Recipe = tuple[Step, ...]
Differences = dict[str, tuple[Any, Any]]
"""For each factor in which two recipes differ, its value in the first and in the second."""


def course_step(course: TrainingConfig, tokenizer: str) -> Step:
    """Return the step of a run, a phase, or a cooldown of either. Lengths are in tokens, as in params.yaml."""
    batch = course.batch_tokens
    settings = {
        "tokenizer": tokenizer,
        "mixture": _mixture_label(course.mixture),
        "tokens": course.curve.steps * batch,
        "batch_tokens": batch,
        "model.context": course.context,
        **_schedule_settings(course.curve, batch),
    }
    if course.short_context:
        context, steps = course.short_context
        settings["short_context.context"] = context
        settings["short_context.until"] = steps * batch
    if course.recipe:
        settings["recipe"] = course.recipe.name
        settings["recipe.sets"] = list(course.recipe.sets)
    settings |= _by_dotted_key(course.full(), skip=_RESTATED)
    kind = "pretraining" if course.model else "phase"
    return Step(kind, settings, (course.seed, course.data_seed))


def _mixture_label(mixture: dict[str, float]) -> str:
    """Write a mixture in shares, as in `code 25% + web 75%`, so that weights in the same ratio are equal."""
    total = sum(mixture.values())
    parts = []
    for source, weight in sorted(mixture.items()):
        share = weight / total
        parts.append(source if share == 1 else f"{source} {100 * share:.4g}%")
    return " + ".join(parts)


def sources_of(settings: Mapping[str, Any]) -> set[str]:
    """Return the sources in a step's mixture. A fine-tune and a download have none."""
    return {part.split()[0] for part in settings["mixture"].split(" + ")} if "mixture" in settings else set()


def _schedule_settings(curve: LearningRateCurve, batch: int) -> dict[str, Any]:
    warmup = curve.warmup * batch
    if not curve.decays:
        return {"schedule.shape": "constant", "schedule.warmup": warmup, "schedule.decay": 0, "schedule.floor": 1}
    last = curve.decays[-1]
    # A cosine schedule decays from the end of the warm-up, so the length of its decay is nobody's choice.
    is_cosine_schedule = last.shape == "cosine" and last.start == curve.warmup
    decay_tokens = (curve.steps - curve.decays[0].start) * batch
    return {
        "schedule.shape": last.shape,
        "schedule.warmup": warmup,
        "schedule.decay": "all" if is_cosine_schedule else decay_tokens,
        "schedule.floor": last.floor,
    }


def plain_step(kind: str, settings: dict[str, Any]) -> Step:
    """Return the step of a fine-tune or a download."""
    # A fine-tune's `from` is only a name for the steps before it.
    skip = {"seed", "from"} if kind in FINE_TUNES else set()
    return Step(kind, _by_dotted_key(settings, skip), (settings.get("seed", 0),))


def identity(recipe: Recipe) -> str:
    """Return a text that is the same for replicates, and for no other recipes."""
    return json.dumps([[step.kind, step.settings] for step in recipe], sort_keys=True)


def factors(first: Recipe, second: Recipe) -> Differences:
    """Return what differs between two recipes. A step that one lacks, or has of another kind, is `step N`."""
    found: Differences = {}
    for index, (one, other) in enumerate(zip_longest(first, second)):
        if one and other and one.kind == other.kind:
            prefix = _key_prefix(one, index)
            for key, values in _differences(one.settings, other.settings).items():
                found[prefix + key] = values
        else:
            found[f"step {index + 1}"] = (_kind_of(one), _kind_of(other))
    return found


def setting_of(recipe: Recipe, factor: str) -> Any:
    """Return the value of a factor that is one setting, or else None."""
    for index, step in enumerate(recipe):
        prefix = _key_prefix(step, index)
        if factor.startswith(prefix) and factor.removeprefix(prefix) in step.settings:
            return step.settings[factor.removeprefix(prefix)]
    return None


def _kind_of(step: Step | None) -> str:
    return "none" if step is None else step.kind


def _key_prefix(step: Step, index: int) -> str:
    """Return what tells a later step's settings from the first's, as in `sft.lr` and then `sft2.lr`."""
    if index == 0:
        return ""
    if index == 1:
        return f"{step.kind}."
    return f"{step.kind}{index}."


def _differences(first: dict[str, Any], second: dict[str, Any]) -> Differences:
    """Return the factors in which the settings of two steps differ."""
    keys = _differing_keys(first, second)
    found: Differences = {}
    if "recipe" in keys:  # Whatever either recipe chose comes along with it.
        found["recipe"] = (first.get("recipe", "none"), second.get("recipe", "none"))
        keys = [key for key in keys if key != "recipe" and not is_chosen(key, first) and not is_chosen(key, second)]
    for factor in _FACTORS:
        if factor.leaders.isdisjoint(keys):
            continue
        moved = [key for key in keys if key.startswith(factor.prefixes)]
        found[factor.name] = (_label(factor.name, first, moved), _label(factor.name, second, moved))
        keys = [key for key in keys if key not in moved]
    for key in keys:
        found[key] = (first.get(key), second.get(key))
    return found


def _differing_keys(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    """Return the settings that differ, without those that only follow from another budget or batch size."""
    keys = [key for key in first | second if first.get(key) != second.get(key)]
    if "tokens" in keys or "batch_tokens" in keys:
        keys = [key for key in keys if key not in LENGTHS]
    if "tokens" in keys and "batch_tokens" in keys:
        # Budgets snap to whole steps, so equal ones differ by up to a batch.
        larger_batch = max(first["batch_tokens"], second["batch_tokens"])
        if abs(first["tokens"] - second["tokens"]) <= larger_batch:
            keys.remove("tokens")
    # What a recipe chose on both sides follows the model and the text, and is nobody's choice.
    return [key for key in keys if key != "recipe.sets" and not (is_chosen(key, first) and is_chosen(key, second))]


def is_chosen(key: str, settings: dict[str, Any]) -> bool:
    """Whether a step's recipe chose one of its settings, and not the user."""
    # `recipe: scaled` names the optimiser's keys without their block.
    prefixes = tuple(f"{block}{name}." for name in settings.get("recipe.sets", ()) for block in ("", "optimizer."))
    return f"{key}.".startswith(prefixes)


def _label(factor: str, settings: dict[str, Any], moved: list[str]) -> str:
    """Describe one side of a factor that has several settings. `moved` are those that differ on the other side."""
    if factor == "size":
        return f"{settings['model.layers']}×{settings['model.width']}"
    if factor == "schedule":
        shape = settings["schedule.shape"]
        return "no decay" if shape == "constant" else f"{shape} decay"
    if factor in _PLUGINS:
        plugin = settings.get(factor)
        if plugin is None:
            return "built-in"
        details = [_name_and_value(key, settings) for key in moved if key in settings and key != factor]
        return ", ".join([plugin, *details])
    label = ", ".join(_name_and_value(key, settings) for key in moved)
    # "adamw, lr 0.001" reads better than "name adamw, lr 0.001".
    return label.removeprefix("name ").removeprefix(f"{factor} ")


def _name_and_value(key: str, settings: dict[str, Any]) -> str:
    _, _, name = key.rpartition(".")
    return f"{name} {shown(settings.get(key))}"


def shown(value: Any) -> str:
    """Write a setting's value for people."""
    if value is None:
        return "default"
    if isinstance(value, str):
        return value
    return json.dumps(value)


def _by_dotted_key(values: dict[str, Any], skip: Collection[str] = (), prefix: str = "") -> dict[str, Any]:
    """Flatten nested settings, and leave out the keys in `skip` and the bookkeeping."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        is_bookkeeping = not prefix and key in BOOKKEEPING
        if key in skip or is_bookkeeping:
            continue
        dotted = prefix + key
        if dotted in _PLUGINS:
            if value is not None:  # A plug-in goes by its name, and not by the hash of its file.
                flat[dotted] = value["name"]
                flat |= _by_dotted_key(value, skip={"name", "plugin"}, prefix=f"{dotted}.")
        elif isinstance(value, dict):
            flat |= _by_dotted_key(value, prefix=f"{dotted}.")
        else:
            flat[dotted] = value
    return flat
