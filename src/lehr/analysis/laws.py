"""A study's scaling laws: which models share one, and the run that it advises, in a shape that can be built."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from lehr.analysis.checks import obstacle
from lehr.analysis.ladder import Ladder, Point, listed
from lehr.analysis.recipe import LENGTHS, SIZE, Recipe, Step, decay_share, factors, identity, is_chosen, value_label
from lehr.analysis.scaling_fit import Fit, Undetermined
from lehr.analysis.summary import Model, NoFit, Optimum, PredictionCheck, Run, ScalingLaw, Summary
from lehr.model.profiles import profile_of
from lehr.params.model import Shape

_WIDTH_STEP = 8
_DEFAULT_HEAD_SIZE = 64
_FOLLOW_THE_WIDTH = ("feed_forward", "expert_width", "codes")
_MOST_LAYERS = 256
_MOST_STEPS = 4096  # Of width or of depth.


def add_laws(summary: Summary, recipes: Mapping[str, Recipe], counted: str, predicted: Sequence[str]) -> None:
    """Fit a law to each recipe that was run at several sizes, and give each model its `law` or else `not_fitted`.

    Law 1 is that of the recipe with the most models. `counted` is `all` or `non_embedding`. `predicted` has the runs
    that a law advised, in the order in which they were added.
    """
    models, laws = summary.models, summary.laws
    shared = {name: shared_part(recipe[0], summary.may_vary) for name, recipe in recipes.items()}
    first_with_recipe: dict[str, str] = {}
    by_recipe = defaultdict(list)
    for name, model in models.items():
        first = first_with_recipe.setdefault(repr(recipes[name]), name)
        duplicate_of = first if first != name else None
        model.not_fitted = _why_not_fitted(model, recipes[name], summary.metric.scores, duplicate_of)
        if model.not_fitted is None:
            by_recipe[identity(shared[name])].append(name)
    families = sorted(by_recipe.values(), key=len, reverse=True)

    differing_settings: set[str] = set()
    for names in families:
        differences = factors(shared[families[0][0]], shared[names[0]])
        differing_settings.update(differences)
        members = [models[name] for name in names]
        if laws and len({model.parameters for model in members}) < 2:
            for model in members:
                model.not_fitted = f"it differs from the models of law 1 in {', '.join(differences)}"
            continue
        law = ScalingLaw(
            metric=summary.metric.name or "",
            parameters=counted,
            models=names,
            recipe=shared[names[0]][0].settings,
            differs={key: value_label(key, value) for key, (_, value) in differences.items()},
            text_tokens=members[0].text_tokens,
            notes=_decay_notes(members),
        )
        _fit(law, models)
        law.checks = _checks(law, models, predicted)
        laws.append(law)
        for model in members:
            model.law = len(laws)

    if len(families) > 1 and isinstance(laws[0].fit, NoFit):
        laws[0].notes.append(
            f"Other models are fitted apart, since they differ in {', '.join(sorted(differing_settings))}. "
            "If you tune a setting for each size, list it in report.may_vary."
        )


def shared_part(pretraining: Step, may_vary: Sequence[str]) -> Recipe:
    """Return what the models of one law must have in common.

    That is their pretraining recipe without size, length, seeds and precision, and without what a recipe or the user
    tunes for each size.
    """
    # With a dot after both, a prefix matches a setting and those inside it, but not one with a longer name.
    free_prefixes = tuple(f"{key}." for key in (*SIZE, *LENGTHS, "tokens", "runtime", "recipe.sets", *may_vary))
    if "schedule.name" in may_vary:
        free_prefixes += ("schedule.shape.",)
    settings = pretraining.settings
    keys = [key for key in settings if not f"{key}.".startswith(free_prefixes) and not is_chosen(key, settings)]
    return (Step(pretraining.kind, {key: settings[key] for key in keys}),)


def _why_not_fitted(model: Model, recipe: Recipe, scores: Sequence[str], duplicate_of: str | None) -> str | None:
    if model.status != "done":
        return {"diverged": "it diverged", "skipped": "it was skipped"}.get(model.status, "it has not finished")
    if [step.kind for step in recipe] != ["pretraining"]:
        return "it was not trained from scratch in one run"
    # A law says what a sound run would score, so a handicap bars a model even if all the others share it.
    flag = obstacle(model.flags, [], scores)
    if flag:
        return flag.reason
    if not model.cooled:
        return "it went back to an earlier step, before its learning rate had decayed"
    if duplicate_of:
        return f"it is {duplicate_of} again"
    return None if model.bpb else "it has no score in bits per byte"


def _decay_notes(models: list[Model]) -> list[str]:
    """Warn if the learning rate's decay takes much more of some runs than of others."""
    shares = [share for model in models if (share := decay_share(model.settings))]
    if shares and max(shares) > 1.5 * min(shares):
        return [f"The decay takes from {min(shares):.0%} to {max(shares):.0%} of these runs, which the law cannot see."]
    return []


def points_of(law: ScalingLaw, models: Mapping[str, Model], score: str | None = None) -> list[Point]:
    """Return a law's runs, with their bits per byte on its metric or on another score."""
    points = []
    for model in (models[name] for name in law.models):
        loss = model.evals[score]["bpb"] if score else model.bpb
        points.append(Point(getattr(model, law.size_key), model.tokens or 0, loss or 0, model.flops))
    return points


def _fit(law: ScalingLaw, models: Mapping[str, Model]) -> None:
    """Give a law its `fit` and `frontier`, with their advice in shapes that can be built."""
    points = points_of(law, models)
    try:
        fit = Fit(points, law.text_tokens)
    except Undetermined as refusal:
        law.fit = NoFit(reasons=refusal.reasons, advice=refusal.advice)
    else:
        law.fit, law.frontier = fit.describe(), fit.frontier()
        if law.fit.verdict == "pinned":
            add_nearest_runs([optimum for optimum in law.frontier if optimum.times > 0.99], fit, law, models)
    if law.fit.advice and (family := ShapeFamily.of(law, models)):
        shapes = map(family.shape_for, Ladder(points).sizes_to_add())
        names = [f"{shape.layers}x{shape.width}x{shape.query_heads}" for shape in shapes]  # As `lehr sweep` takes them.
        law.fit.advice.append(f"As layers x width x heads, that is {listed(names)}.")


def _checks(law: ScalingLaw, models: Mapping[str, Model], predicted: Sequence[str]) -> list[PredictionCheck]:
    """Set each advised run beside what the law expected before that run, and any later ones, were added."""
    points, checks = dict(zip(law.models, points_of(law, models), strict=True)), []
    for index, name in enumerate(predicted):
        if name in points:
            with suppress(Undetermined):  # The runs that predicted it have since been deleted.
                fit = Fit([point for other, point in points.items() if other not in predicted[index:]], law.text_tokens)
                expected = fit.predict(points[name].parameters, points[name].tokens).loss
                checks.append(PredictionCheck(model=name, measured=points[name].loss, predicted=expected))
    return checks


def add_nearest_runs(optima: Sequence[Optimum], fit: Fit, law: ScalingLaw, models: Mapping[str, Model]) -> None:
    """Give each optimum a shape and a length, in the manner of the law's own run of the nearest size.

    Only here is a model asked for its exact size, which imports torch the first time that a shape comes up.
    """
    family = ShapeFamily.of(law, models)
    if family is None:
        return
    for optimum in optima:
        shape, name = family.shape_for(optimum.parameters.value), family.closest_member(optimum.parameters.value)
        like, tables = models[name], 1 if shape.tied_embeddings else 2
        profile = profile_of(shape, vocab_size=_embeddings(like) // (tables * like.settings["model.width"]))
        flops_per_token = profile.flops_per_token(shape.context)
        affordable = min(optimum.flops / flops_per_token, fit.most_tokens)
        tokens = max(like.settings["batch_tokens"], int(float(f"{affordable:.3g}")))
        decay = decay_share(like.settings)
        optimum.run = Run(
            **dict(fit.predict(getattr(profile, law.size_key), tokens)),
            like=like.parent or name,  # A cooldown has its trunk's settings.
            decay=decay and round(decay, 2),
            model=sizes_of(shape),
            flops=tokens * flops_per_token,
        )


def sizes_of(shape: Shape) -> dict[str, Any]:
    """Return the settings of a `model` block that give its size."""
    return {key: value for key, value in shape.full().items() if f"model.{key}" in SIZE and value is not None}


def _embeddings(model: Model) -> int:
    return (model.parameters or 0) - (model.non_embedding_parameters or 0)


class Member(NamedTuple):
    """A ladder's shape, with the parameters that its law counts in the `blocks` and in the `embeddings`."""

    shape: Shape
    blocks: int
    embeddings: int

    @classmethod
    def of(cls, model: Model, counted: str = "all") -> "Member | None":
        """Return a model's shape. Layers of a plug-in or of a later release give None."""
        block = {key.removeprefix("model."): each for key, each in model.settings.items() if key.startswith("model.")}
        if "mixer" in block or "mlp" in block or not block.keys() <= Shape.model_fields.keys():
            return None
        embeddings = _embeddings(model) if counted == "all" else 0
        return cls(Shape.model_validate(block), model.non_embedding_parameters or 0, embeddings)

    def size_of(self, other: Shape) -> float:
        """Estimate the size of a shape in the same proportions. Blocks grow with the square of the width."""
        wider = other.width / self.shape.width
        return self.blocks * wider**2 * other.layers / self.shape.layers + self.embeddings * wider


class ShapeFamily:
    """The shapes of a ladder, continued to any size.

    What the ladder holds fixed, such as the layers or the number of heads, stays fixed. The law knows of nothing else.
    """

    def __init__(self, members: Mapping[str, Member]) -> None:
        self._members = members
        self._sizes = {name: member.blocks + member.embeddings for name, member in members.items()}
        self._shapes = [member.shape for member in members.values()]
        # Whether the ladder fixes the number of heads. Otherwise it adds heads as it grows wider.
        self._keeps_heads = len({shape.query_heads for shape in self._shapes}) == 1

    @classmethod
    def of(cls, law: ScalingLaw, models: Mapping[str, Model]) -> "ShapeFamily | None":
        """Return the family of a law's models, if lehr can resize them all."""
        members = {name: member for name in law.models if (member := Member.of(models[name], law.parameters))}
        return cls(members) if len(members) == len(law.models) else None

    def closest_member(self, size: float) -> str:
        """Name the one of the ladder's own shapes that is nearest to a size."""
        return min(self._sizes, key=lambda name: abs(math.log(self._sizes[name] / size)))

    def shape_for(self, size: float) -> Shape:
        """Return the shape in the ladder's proportions that is nearest to a size."""
        member = self._members[self.closest_member(size)]
        template = member.shape
        candidates, step = [template], self._width_step(template)
        depths = {shape.layers for shape in self._shapes}
        if len(depths) > 1 and len({shape.width for shape in self._shapes}) == 1:
            exact = (size - member.embeddings) / member.blocks * template.layers
            candidates += [template.model_copy(update={"layers": layers}) for layers in _either_side(exact)]
        else:
            for layers in self._depths(size):
                # The positive root of size = blocks × wider² + embeddings × wider.
                blocks = member.blocks * layers / template.layers
                wider = (math.sqrt(member.embeddings**2 + 4 * blocks * size) - member.embeddings) / (2 * blocks)
                widths = [step * steps for steps in _either_side(wider * template.width / step)]
                candidates += [self._resized(template, layers, width) for width in widths]
        return min(candidates, key=lambda shape: abs(math.log(member.size_of(shape) / size)))

    def _depths(self, size: float) -> list[int]:
        """Return the numbers of layers on either side of the ladder's trend."""
        log_sizes, layers = np.log(list(self._sizes.values())), [shape.layers for shape in self._shapes]
        if len(set(layers)) == 1 or len(set(log_sizes)) == 1:
            return layers[:1]
        trend = math.exp(np.polyval(np.polyfit(log_sizes, np.log(layers), 1), math.log(size)))
        return _either_side(min(trend, _MOST_LAYERS))

    def _width_step(self, template: Shape) -> int:
        """Return what a width has to be a multiple of, for whole heads of an even size."""
        if self._keeps_heads:
            return math.lcm(_WIDTH_STEP, 2 * template.query_heads)
        head_size = template.head_size if template.heads else _DEFAULT_HEAD_SIZE
        heads_of_a_key = template.query_heads // template.key_heads
        return head_size * heads_of_a_key

    def _resized(self, template: Shape, layers: int, width: int) -> Shape:
        changes: dict[str, Any] = {"layers": layers, "width": width}
        for key in _FOLLOW_THE_WIDTH:
            if getattr(template, key):
                changes[key] = max(1, round(getattr(template, key) * width / template.width))
        if self._keeps_heads:
            changes["heads"] = template.query_heads
        elif template.heads:
            changes["heads"] = width // template.head_size
        if template.kv_heads and not self._keeps_heads:
            heads = changes.get("heads") or width // _DEFAULT_HEAD_SIZE
            changes["kv_heads"] = heads * template.kv_heads // template.query_heads
        return template.model_copy(update=changes)


def _either_side(value: float) -> list[int]:
    value = min(max(1, value), _MOST_STEPS)
    return [math.floor(value), math.ceil(value)]
