"""How a model was made, in a form that shows which models are replicates and which differ in one factor.

A recipe is a list of steps, such as pretraining and then a fine-tune. A factor is one choice that a researcher makes.
Usually that is one setting, but some choices move several: another optimiser brings its own learning rate.
"""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

from lehr.console import short
from lehr.params.methods import METHODS
from lehr.params.optimizer import LearningRateCurve
from lehr.params.training import BOOKKEEPING, TrainingConfig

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
    _Factor("lora", {"lora.rank"}, ("lora.", "optimizer.")),
    _Factor("optimizer", {"optimizer.name"}, ("optimizer.",)),
    _Factor("optimizer.rule", {"optimizer.rule"}, ("optimizer.rule",)),
    _Factor("model.mixer", {"model.mixer"}, ("model.mixer", "model.pattern")),
    _Factor("model.mlp", {"model.mlp"}, ("model.mlp",)),
    _Factor("objective", {"objective"}, ("objective",)),
    _Factor("schedule", {"schedule.shape"}, ("schedule.",)),
    _Factor("method", {"method"}, ("method", "lr", "rank", "alpha")),
)
# The sections of params.yaml that have a TrainingConfig, with their models' kind. Any other section's name is its kind.
_ON_A_MIXTURE = {"runs": "run", "cooldowns": "cooldown", "phases": "phase"}
_PLUGINS = ("optimizer.rule", "model.mixer", "model.mlp", "objective")
# The fields of a TrainingConfig that a step holds in another form.
_RESTATED = {
    *("curve", "length", "short_context", "mixture", "sequences", "context"),
    *("seed", "data_seed", "branch", "recipe"),
}


@dataclass(frozen=True)
class Step:
    """One stretch of training, or a download. A cooldown and its trunk are one step."""

    kind: str
    """`pretraining`, `phase`, `pretrained`, or the method of a fine-tune."""
    settings: dict[str, Any]
    """By dotted key, without the seeds."""
    seeds: tuple[Any, ...] = ()


Recipe = tuple[Step, ...]
Differences = dict[str, tuple[Any, Any]]
"""For each factor in which two recipes differ, its value in the first and in the second."""


class Lineage:
    """The family tree of a study's models, read from their stages' specs.

    A model's parent is the one whose weights it starts from. Its base is the finished model that it builds on. They
    differ only for a cooldown, which leaves its parent partway and so takes that parent's place.
    """

    def __init__(self, specs: Mapping[str, Mapping[str, Any]], sections: Mapping[str, str]) -> None:
        """`specs` has each stage's spec as a manifest records it, and `sections` each model's section."""
        self._specs = specs
        self.kinds = {name: _ON_A_MIXTURE.get(section, section) for name, section in sections.items()}
        self.configs = {
            name: TrainingConfig.model_validate(specs[f"models/{name}"]["settings"])
            for name, section in sections.items()
            if section in _ON_A_MIXTURE
        }

    def parent(self, name: str) -> str | None:
        """Return the model that a model starts from. For a cooldown, that is its trunk."""
        need = self._specs[f"models/{name}"]["needs"].get("model")
        return need["stage"].removeprefix("models/") if need else None

    def ancestry(self, name: str) -> list[str]:
        """Return a model's parents, oldest first, and then the model itself."""
        parent = self.parent(name)
        return [*self.ancestry(parent), name] if parent else [name]

    def base(self, name: str) -> str | None:
        """Return the finished model that a model builds on. A cooldown has its trunk's."""
        parent = self.parent(name)
        if parent and self.kinds[name] == "cooldown":
            return self.parent(parent)
        return parent

    def tokenizer(self, name: str) -> str:
        """Return a model's entry of `tokenizers`, or NAME.model for the tokenizer of the downloaded model NAME."""
        parent = self.parent(name)
        if parent:
            return self.tokenizer(parent)
        if self.kinds[name] == "pretrained":
            return f"{name}.model"
        gate = self._specs[f"gates/models/{name}"]
        return gate["needs"]["tokenizer"]["stage"].removeprefix("tokenizers/")

    def last_step(self, name: str) -> Step:
        """Return the step that leads from a model's base to the model."""
        kind, spec = self.kinds[name], self._specs[f"models/{name}"]
        if name in self.configs:
            return training_step(self.configs[name], self.tokenizer(name))
        if kind in METHODS:
            settings = METHODS[kind].settings.model_validate(spec["settings"]).full()
            # `from` is only a name for the steps before it.
            return Step(kind, _by_dotted_key(settings, skip={"seed", "from"}), (settings["seed"],))
        (pin,) = spec["files"].values()  # It tells two revisions of one downloaded model apart.
        version = pin.get("revision") or pin.get("digest") or ""
        return Step(kind, {"from": f"{spec['settings']['from']}@{version[:7]}"}, (0,))


def training_step(config: TrainingConfig, tokenizer: str) -> Step:
    """Return the step of a run, a phase, or a cooldown of either. Lengths are in tokens, as in params.yaml."""
    batch = config.batch_tokens
    settings = {
        "tokenizer": tokenizer,
        "mixture": _mixture_label(config.mixture),
        "tokens": config.curve.steps * batch,
        "batch_tokens": batch,
        "model.context": config.context,
        **_schedule_settings(config.curve, batch),
    }
    if config.length:
        settings["epochs"] = config.length.epochs
    if config.short_context:
        context, steps = config.short_context
        settings["short_context.context"] = context
        settings["short_context.until"] = steps * batch
    if config.recipe:
        settings["recipe"] = config.recipe.name
        settings["recipe.sets"] = list(config.recipe.sets)
    settings |= _by_dotted_key(config.full(), skip=_RESTATED)
    kind = "pretraining" if config.model else "phase"
    return Step(kind, settings, (config.seed, config.data_seed))


def _mixture_label(mixture: dict[str, float]) -> str:
    """Write a mixture in shares, as in `code 25% + web 75%`, so that weights in the same ratio are equal."""
    total = sum(mixture.values())
    shares = {source: weight / total for source, weight in sorted(mixture.items())}
    return " + ".join(source if share == 1 else f"{source} {100 * share:.4g}%" for source, share in shares.items())


def shares_of(mixture: str) -> dict[str, float]:
    """Read the sources and their shares from a step's `mixture`."""
    parts = (part.removesuffix("%").partition(" ") for part in mixture.split(" + "))
    return {source: round(float(percentage or 100) / 100, 8) for source, _, percentage in parts}


def sources_of(settings: Mapping[str, Any]) -> set[str]:
    """Return the sources in a step's mixture. A fine-tune and a download have none."""
    return set(shares_of(settings["mixture"])) if "mixture" in settings else set()


def as_ratio(mixture: Mapping[str, float]) -> str:
    """Write some shares briefly: as `de:en 3:1` if small numbers can, and otherwise in percent, as `de:en 73:27`."""
    shares, names = list(mixture.values()), ":".join(mixture)
    if len(shares) == 1:
        return names
    for total in range(len(shares), 5 * len(shares) + 3):
        if all(abs(share * total - round(share * total)) < 1e-3 * share * total for share in shares):
            return f"{names} {':'.join(str(round(share * total)) for share in shares)}"
    return f"{names} {':'.join(f'{100 * share:.2g}' if share < 0.01 else f'{100 * share:.0f}' for share in shares)}"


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


def decay_share(settings: Mapping[str, Any]) -> float | None:
    """Return the share of a step that its decay takes, where that is a choice."""
    decay_tokens = settings.get("schedule.decay")
    if not isinstance(decay_tokens, int):  # A cosine schedule has "all", and a download has none.
        return None
    return decay_tokens / settings["tokens"]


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
            found[f"step {index + 1}"] = (one.kind if one else "none", other.kind if other else "none")
    return found


def _key_prefix(step: Step, index: int) -> str:
    """Return what tells a later step's settings from the first's, as in `phase.tokens` and then `phase2.tokens`."""
    return f"{step.kind}{index if index > 1 else ''}." if index else ""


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
    if "tokens" in keys and "epochs" in first and "epochs" in second:
        keys.remove("tokens")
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
    if factor == "lora":
        return f"rank {settings['lora.rank']}" if "lora.rank" in settings else "none"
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
    return value if isinstance(value, str) else json.dumps(value)


def value_label(factor: str, value: Any) -> str:
    """Write a factor's value as briefly as a table or a figure needs it."""
    if factor.endswith("mixture") and isinstance(value, str):
        return as_ratio(shares_of(value))
    if factor.endswith("tokens") and isinstance(value, int):
        return short(value)
    if factor.endswith(tuple(LENGTHS)) and isinstance(value, int):  # The user may have written a share of the run.
        return f"{short(value)} tokens"
    return shown(value)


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
