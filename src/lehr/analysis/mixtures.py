"""A study's law of mixtures: which runs share it, what it advises, and whether larger runs bore that out."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from lehr.analysis.intervals import Array
from lehr.analysis.laws import shared_part
from lehr.analysis.mixture_fit import LARGER, Budget, MixtureFit, determine_a_law, least_mixtures
from lehr.analysis.recipe import Recipe, identity, is_chosen, shares_of
from lehr.analysis.summary import (
    AdviceCheck,
    BestMixture,
    Estimate,
    MixtureHoldout,
    MixtureLaw,
    MixturePoint,
    ScoreLaw,
    Summary,
)
from lehr.analysis.verdict import Group, compare, names_of, rank, rank_by_score, units

_MOST_ERROR = 0.02  # Of a left-out mixture's metric, on average.
_NEAR_THE_ADVICE = 0.1  # The share of its tokens that a run may take from other sources, and still test the advice.


def mixture_law(summary: Summary, groups: Sequence[Group], target_tokens: int | None) -> MixtureLaw | None:
    """Fit the law of the most recipes that differ in nothing but their mixtures, if those are enough for one."""
    families = defaultdict(list)
    for group in groups:
        if "mixture" in group[0].recipe[-1].settings:
            families[identity(_without_mixture(group[0].recipe))].append(group)
    for family in sorted(families.values(), key=lambda each: (len(each), each[0][0].model.flops or 0), reverse=True):
        if len(family) < least_mixtures(2):
            break
        by_name = {group[0].name: group for group in family}
        comparable = rank(by_name, summary.metric.parts()).groups
        members = [comparable[name] for name in by_name if name in comparable]
        sources = [name for name in summary.sources if any(name in _mixture(group) for group in members)]
        shares = np.array([_shares(group, sources) for group in members])
        if len(sources) > 1 and determine_a_law(shares):
            law = _fitted(summary, members, sources, shares, target_tokens)
            for check in _checks(summary, law, members[0], list(families.values())):
                is_near = _distance(check.mixture, law.best.mixture) <= _NEAR_THE_ADVICE
                (law.checks if is_near else law.other_checks).append(check)
            return law
    return None


def _without_mixture(recipe: Recipe) -> Recipe:
    """Return a recipe without its last step's mixture, and without what lehr chose to suit that."""
    step = recipe[-1]
    kept = [key for key in step.settings if key != "mixture" and not is_chosen(key, step.settings)]
    settings = {key: step.settings[key] for key in kept}
    return (*recipe[:-1], replace(step, settings=settings))


def _mixture(group: Group) -> dict[str, float]:
    return shares_of(group[0].recipe[-1].settings["mixture"])


def _shares(group: Group, sources: Sequence[str]) -> Array:
    mixture = _mixture(group)
    return np.array([mixture.get(source, 0.0) for source in sources])


def _fitted(
    summary: Summary, members: list[Group], sources: list[str], shares: Array, target_tokens: int | None
) -> MixtureLaw:
    first, parts = members[0][0], summary.metric.parts()
    rankings = rank_by_score(summary, members)
    # Every source that all the runs have a score on gets a law, even if the metric leaves it out.
    means = {
        score: {rival.models[0]: rival.mean for rival in rivals if rival.measure == "bpb"}
        for score, rivals in rankings.items()
    }
    scores = [*parts, *(name for name in sources if name not in parts and len(means.get(name, ())) == len(members))]
    items = [np.array([_mean_units(group, part) for group in members]) for part in parts]
    losses = np.array(
        [sums[:, 0].sum(1) / sums[:, 1].sum(1) for sums in items]
        + [[means[score][group[0].name] for group in members] for score in scores[len(parts) :]]
    ).T
    weights = np.array([parts.get(score, 0.0) for score in scores])

    shards = summary.tokenizers.get(first.model.tokenizer, {}).get("shards", {})
    available = np.array([shards.get(source, {}).get("tokens") or 1e18 for source in sources], float)
    tokens = first.recipe[-1].settings["tokens"]
    others = [model for model in summary.models.values() if model.tokenizer == first.model.tokenizer]
    longest = max(model.settings.get("tokens", 0) for model in others if model.kind == first.model.kind)
    target = Budget(target_tokens or max(LARGER * tokens, longest), available)
    own = [sources.index(score) if score in sources else None for score in scores]
    fit = MixtureFit(shares, losses, weights, own, Budget(tokens, available))

    left_out = fit.left_out()
    points = [
        MixturePoint(
            models=names_of(group),
            mixture=_mixture(group),
            loss=losses[index] @ weights,
            predicted=left_out[index] @ weights,
        )
        for index, group in enumerate(members)
    ]
    holdout = _holdout(scores, losses, left_out, weights)
    return MixtureLaw(
        metric=summary.metric.name or "",
        sources=sources,
        tokens=tokens,
        verdict="pinned" if holdout.error <= min(_MOST_ERROR, holdout.mean_guess_error) else "loose",
        points=points,
        rankings=rankings,
        scores={
            score: ScoreLaw(
                t=dict(zip(sources, curve.linear[0], strict=True)),
                k=curve.slope[0],
                own=sources[curve.source[0]],
                epsilon=curve.offset[0],
            )
            for score, curve in zip(scores, fit.curves, strict=True)
        },
        holdout=holdout,
        best=_best(fit, target, items, sources),
    )


def _mean_units(group: Group, score: str) -> Array:
    return np.mean([units(each.scores[score]) for each in group], 0)


def _holdout(scores: list[str], losses: Array, left_out: Array, weights: Array) -> MixtureHoldout:
    metric = losses @ weights
    errors = np.abs(left_out @ weights / metric - 1)
    mean_of_others = (metric.sum() - metric) / (len(metric) - 1)
    return MixtureHoldout(
        error=errors.mean(),
        worst_error=errors.max(),
        mean_guess_error=np.abs(mean_of_others / metric - 1).mean(),
        by_score=dict(zip(scores, np.abs(left_out / losses - 1).mean(0), strict=True)),
    )


def _best(fit: MixtureFit, target: Budget, items: list[Array], sources: list[str]) -> BestMixture:
    advice = fit.advise(target, items)
    equal = np.full(len(sources), 1 / len(sources))

    def by_source(values: Array) -> dict[str, float]:
        return {source: round(float(value), 4) for source, value in zip(sources, values, strict=True)}

    is_limited = advice.shares + 1e-3 > target.largest_shares
    is_least = (advice.shares > 0) & (advice.shares - 1e-3 < fit.shares.min(0))
    return BestMixture(
        mixture={source: share for source, share in by_source(advice.shares).items() if share},
        gain=Estimate(value=advice.gain, low=advice.low, high=advice.high),
        beats_equal=advice.low > 0,
        tokens=round(target.tokens),
        epochs=by_source(target.epochs(advice.shares)),
        equal_epochs=by_source(target.epochs(equal)),
        most_epochs=target.most_epochs,
        limited_by_text=list(compress(sources, is_limited & (target.largest_shares < 1))),
        least_tried=list(compress(sources, is_least & ~is_limited)),
    )


def is_equal(mixture: Mapping[str, float], sources: Sequence[str]) -> bool:
    """Whether a mixture gives all of some sources, and no others, the same share."""
    return _distance(mixture, dict.fromkeys(sources, 1 / len(sources))) < 1e-3


def _distance(first: Mapping[str, float], second: Mapping[str, float]) -> float:
    """Return the share of the tokens that two mixtures take from different sources."""
    return sum(abs(first.get(source, 0) - second.get(source, 0)) for source in {*first, *second}) / 2


def _checks(summary: Summary, law: MixtureLaw, small: Group, families: list[list[Group]]) -> list[AdviceCheck]:
    """Set the mixture nearest to the advice against the equal one, at each larger size or length that has both."""

    def apart_from_scale(group: Group) -> str:
        *earlier, last = _without_mixture(group[0].recipe)
        return identity((*earlier, *shared_part(last, summary.may_vary)))

    checks = []
    for family in sorted(families, key=lambda each: each[0][0].model.flops or 0):
        model = family[0][0].model
        if (model.flops or 0) <= (small[0].model.flops or 0) or apart_from_scale(family[0]) != apart_from_scale(small):
            continue
        equal = next((group for group in family if is_equal(_mixture(group), law.sources)), None)
        others = [group for group in family if group is not equal]
        advised = min(others, key=lambda group: _distance(_mixture(group), law.best.mixture), default=None)
        if not (equal and advised):
            continue
        if change := compare(equal, advised, summary.metric)[0].get(law.metric):
            sides = {"advised": names_of(advised), "equal": names_of(equal)}
            scale = {"parameters": model.parameters, "tokens": model.settings["tokens"]}
            checks.append(AdviceCheck(**sides, **scale, mixture=_mixture(advised), change=change))
    return checks
