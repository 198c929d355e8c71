"""Which models share a scaling law, and that law."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from lehr.analysis.checks import flags_of, obstacle
from lehr.analysis.compare import decay_share
from lehr.analysis.ladder import Ladder, listed
from lehr.analysis.recipe import LENGTHS, SIZE, Recipe, factors, is_chosen, shown
from lehr.analysis.scaling_fit import Fit, Point, Undetermined, frontier
from lehr.params.results import Report
from lehr.report.next_run import Adviser

SIZE_KEYS = {"all": "parameters", "non_embedding": "non_embedding_parameters"}


def shared_part(recipe: Recipe, may_vary: Sequence[str]) -> Recipe:
    """Return what the models of one law must have in common.

    That is their pretraining recipe without size, length, seeds and precision, and without what a recipe or the user
    tunes for each size.
    """
    # With a dot after both, a prefix matches a setting and those inside it, but not one with a longer name.
    free_prefixes = tuple(f"{key}." for key in (*SIZE, *LENGTHS, "tokens", "runtime", "recipe.sets", *may_vary))
    if "schedule.name" in may_vary:
        free_prefixes += ("schedule.shape.",)
    settings = recipe[0].settings
    kept = {
        key: value
        for key, value in settings.items()
        if not f"{key}.".startswith(free_prefixes) and not is_chosen(key, settings)
    }
    return (replace(recipe[0], settings=kept, seeds=()),)


def points_of(models: Mapping[str, Any], names: Sequence[str], counted: str) -> list[Point]:
    """Turn some of a summary's models into points to fit. `counted` is a key of SIZE_KEYS."""
    chosen = [models[name] for name in names]
    return [Point(model[SIZE_KEYS[counted]], model["tokens"], model["bpb"], model["flops"]) for model in chosen]


def fit_laws(
    models: dict[str, Any],
    recipes: Mapping[str, Recipe],
    report: Report,
    metric: str | None,
    scores: Sequence[str] = (),
) -> list[Any]:
    """Fit a law to each recipe that was run at several sizes. Law 1 is that of the recipe with the most models.

    `scores` are those that the metric is the mean of. This also sets each model's `law` to its law's number, or says
    under `not_fitted` why it has none.
    """
    _mark_unfit_models(models, recipes, scores or [metric or ""])
    shared = {name: shared_part(recipes[name], report.may_vary) for name in models}
    families = _families(models, shared)

    laws: list[dict[str, Any]] = []
    differing_settings: set[str] = set()
    for names in families:
        recipe = shared[names[0]]
        differences = factors(shared[families[0][0]], recipe)  # From the recipe of law 1.
        differing_settings.update(differences)
        sizes = {models[name]["parameters"] for name in names}
        if laws and len(sizes) < 2:
            for name in names:
                models[name]["not_fitted"] = f"it differs from the models of law 1 in {', '.join(differences)}"
            continue
        for name in names:
            models[name]["law"] = len(laws) + 1
        law = {
            "metric": metric,
            "parameters": report.parameters,
            "models": names,
            "recipe": recipe[0].settings,
            "differs": {key: shown(value) for key, (_, value) in differences.items()},
            "text_tokens": models[names[0]]["text_tokens"],
            "notes": _decay_notes([recipes[name] for name in names]),
        }
        laws.append(law | _fit({name: models[name] for name in names}, report.parameters))

    if len(families) > 1 and laws[0]["fit"]["verdict"] == "undetermined":
        laws[0]["notes"].append(
            f"Other models are fitted apart, since they differ in {', '.join(sorted(differing_settings))}. "
            "If you tune a setting for each size, list it in report.may_vary."
        )
    return laws


def _mark_unfit_models(models: dict[str, Any], recipes: Mapping[str, Recipe], scores: Sequence[str]) -> None:
    first_with_recipe: dict[str, str] = {}
    for name, model in models.items():
        first = first_with_recipe.setdefault(repr(recipes[name]), name)
        duplicate_of = None if first == name else first
        model["law"] = None
        model["not_fitted"] = _reason_not_to_fit(model, recipes[name], duplicate_of, scores)


def _reason_not_to_fit(
    model: dict[str, Any], recipe: Recipe, duplicate_of: str | None, scores: Sequence[str]
) -> str | None:
    if model["status"] == "diverged":
        return "it diverged"
    if model["status"] != "done":
        return "it was skipped" if model["status"] == "skipped" else "it has not finished"
    if [step.kind for step in recipe] != ["pretraining"]:
        return "it was not trained from scratch in one run"
    # A law says what a sound run would score, so a handicap bars a model even if all the others share it.
    flag = obstacle(flags_of(model), [], scores)
    if flag:
        return flag.reason
    if not model["cooled"]:
        return "it went back to an earlier step, before its learning rate had decayed"
    if duplicate_of:
        return f"it is {duplicate_of} again"
    if not model["bpb"]:
        return "it has no score in bits per byte"
    return None


def _families(models: dict[str, Any], shared: Mapping[str, Recipe]) -> list[list[str]]:
    """Group the names of the models that can be fitted by their shared recipe, with the largest group first."""
    families = defaultdict(list)
    for name, model in models.items():
        if model["not_fitted"] is None:
            settings = shared[name][0].settings
            families[json.dumps(settings, sort_keys=True)].append(name)
    return sorted(families.values(), key=len, reverse=True)


def _decay_notes(recipes: list[Recipe]) -> list[str]:
    """Warn if the learning rate's decay takes much more of some runs than of others."""
    shares = [share for share in map(decay_share, recipes) if share]
    if shares and max(shares) > 1.5 * min(shares):
        return [f"The decay takes from {min(shares):.0%} to {max(shares):.0%} of these runs, which the law cannot see."]
    return []


def _fit(members: Mapping[str, Any], counted: str) -> dict[str, Any]:
    """Return a law's `fit` and `frontier`, with their advice in shapes that can be built."""
    points = points_of(members, list(members), counted)
    adviser = Adviser.of(members, counted)
    try:
        fit = Fit(points, next(iter(members.values()))["text_tokens"])
    except Undetermined as refusal:
        described = {"verdict": "undetermined", "reasons": refusal.reasons, "advice": refusal.advice}
        optima = []
    else:
        described = fit.describe()
        optima = frontier(fit)
        if adviser and not fit.doubts:
            optima = [each | {"run": adviser.run(fit, each)} if each["times"] > 0.99 else each for each in optima]
    if adviser and described["advice"]:
        shapes = [adviser.shape_name(size) for size in Ladder(points).sizes_to_add()]
        described["advice"] = [*described["advice"], f"As layers x width x heads, that is {listed(shapes)}."]
    return {"fit": described, "frontier": optima}
