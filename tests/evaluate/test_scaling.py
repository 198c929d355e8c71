import re

import numpy as np
import pytest
from helpers import shared_data
from scipy.optimize import minimize, minimize_scalar
from scipy.special import huber

from lehr.analysis import scaling_fit
from lehr.analysis.ladder import Ladder, Noise
from lehr.analysis.scaling_fit import Fit, Point, Undetermined
from lehr.analysis.scaling_law import Law
from lehr.report.points import read_points
from lehr.report.scaling import formula

TRUTH = Law(E=1.7, A=400, B=1500, alpha=0.34, beta=0.37)


def grid(sizes=(1e6, 4e6, 16e6, 64e6, 256e6), budgets=(1e8, 4e8, 16e8, 64e8), noise=0.0, seed=0):
    random = np.random.default_rng(seed)
    return [Point(n, d, TRUTH.loss(n, d) * np.exp(random.normal(0, noise))) for n in sizes for d in budgets]


def test_a_synthetic_law_is_recovered_despite_an_outlier():
    points = grid()
    exact = Fit(points).describe()
    assert [getattr(exact, key) for key in vars(TRUTH)] == pytest.approx(list(vars(TRUTH).values()), rel=1e-4)
    assert exact.verdict == "pinned"
    points[6] = Point(points[6].parameters, points[6].tokens, 1.5 * points[6].loss)
    law = Fit(points).law
    assert (law.alpha, law.beta) == pytest.approx((0.34, 0.37), abs=0.005)


@pytest.mark.parametrize("seed", range(3))
def test_no_start_of_scipy_finds_a_lower_huber_loss(seed):
    fit = Fit(grid(noise=0.01, seed=seed))

    def cost(values):
        law = Law(*np.exp(values[:3]), *values[3:])
        return huber(1e-3, np.log(law.loss(fit.ladder.parameters, fit.ladder.tokens) / fit.ladder.loss)).sum()

    ours = [*np.log([fit.law.E, fit.law.A, fit.law.B]), fit.law.alpha, fit.law.beta]
    starts = [ours, [0.5, 6, 7, 0.3, 0.3], [0, 5, 5, 0.3, 0.2]]
    theirs = min(minimize(cost, start, method="Nelder-Mead", options={"fatol": 1e-14}).fun for start in starts)
    assert cost(np.array(ours)) <= theirs * (1 + 1e-5)


def test_chinchilla_gives_the_published_law():
    found = Fit(read_points(shared_data("chinchilla/points.csv")).points).describe()
    assert [found.E, found.alpha, found.beta] == pytest.approx([1.8172, 0.3473, 0.3672], abs=0.002)
    assert [found.stderr[key] for key in ("E", "alpha", "beta")] == pytest.approx([0.026, 0.015, 0.021], rel=0.15)
    assert found.verdict == "pinned"


@pytest.mark.parametrize(
    ("points", "reason"),
    [
        ([], "6 different runs (not 0)"),
        (grid()[:3], "6 different runs (not 3)"),
        (grid()[:3] * 5, "6 different runs (not 3)"),
        (grid(sizes=(1e6, 1.01e6, 4e6)), "3 model sizes (not 2)"),
        (grid(budgets=(1e8, 1e9)), "3 token budgets (not 2)"),
        ([Point(n, 20 * n, TRUTH.loss(n, 20 * n)) for n in np.geomspace(1e6, 1e9, 9)], "in step with size"),
    ],
)
def test_points_that_cannot_determine_a_law_are_refused_with_advice(points, reason):
    with pytest.raises(Undetermined, match=re.escape(reason)) as refusal:
        Fit(points)
    assert refusal.value.advice


def test_a_narrow_noisy_grid_is_not_called_pinned(monkeypatch):
    monkeypatch.setattr(scaling_fit, "SAMPLES", 200)
    found = Fit(grid((1e6, 1.2e6, 1.4e6, 1.6e6), (1e8, 1.2e8, 1.4e8), noise=0.01)).describe()
    assert found.verdict == "loose"
    assert "could be anything" in found.reasons[0]
    assert "3.2M parameters" in " ".join(found.advice)


def test_scores_that_never_change_or_that_rise_are_not_called_pinned(monkeypatch):
    monkeypatch.setattr(scaling_fit, "SAMPLES", 100)  # Such fits take the most steps.
    for loss in (lambda p: 2.0, lambda p: 10 - p.loss):
        assert Fit([Point(p.parameters, p.tokens, loss(p)) for p in grid()]).describe().verdict == "loose"


def test_the_left_out_size_does_not_reach_its_own_prediction():
    points = [Point(p.parameters, p.tokens, p.loss * (1.1 if p.parameters == 256e6 else 1)) for p in grid()]
    fit = Fit(points).describe()
    first = fit.holdout.points[0]
    assert first["predicted"] == pytest.approx(TRUTH.loss(256e6, 1e8), rel=1e-4)
    assert first["next_size_down"] == pytest.approx(TRUTH.loss(64e6, 1e8))
    assert fit.holdout.error == pytest.approx(1 - 1 / 1.1, rel=1e-3)
    assert any("Left out" in doubt for doubt in fit.reasons)


@pytest.mark.parametrize("cost", [lambda n: 6 * n, lambda n: 2 * n**1.05])
def test_the_optimum_is_what_a_search_finds(cost):
    found = Fit([Point(p.parameters, p.tokens, p.loss, cost(p.parameters) * p.tokens) for p in grid()]).optimal(1e21)
    search = minimize_scalar(lambda x: TRUTH.loss(np.exp(x), 1e21 / cost(np.exp(x))), bounds=(10, 30))
    assert found.parameters.value == pytest.approx(np.exp(search.x), rel=1e-2)
    assert found.loss.value == pytest.approx(search.fun, rel=1e-4)
    assert cost(found.parameters.value) * found.tokens.value == pytest.approx(1e21)


@pytest.mark.slow
@pytest.mark.parametrize(("shared", "own"), [(0, 0.005), (0.006, 0.002)])
def test_intervals_at_ten_times_the_compute_hold_a_new_runs_score(monkeypatch, shared, own):
    """benchmarks/law_coverage.py measures this closely. So few studies catch only a gross fault."""
    monkeypatch.setattr(scaling_fit, "SAMPLES", 150)
    random, held = np.random.default_rng(0), []
    for seed in range(50):
        luck = {point.parameters: np.exp(random.normal(0, shared)) for point in grid()}
        fit = Fit([Point(p.parameters, p.tokens, p.loss * luck[p.parameters]) for p in grid(noise=own, seed=seed)])
        interval = fit.predict(8e8, 2e10).loss
        score = TRUTH.loss(8e8, 2e10) * np.exp(random.normal(0, np.hypot(shared, own)))
        held.append(interval.low <= score <= interval.high)
    assert np.mean(held) >= 0.86


@pytest.mark.parametrize(("shared", "own"), [(0.01, 0.002), (0, 0.01)])
def test_new_noise_is_shared_by_a_size_as_far_as_the_old_was(shared, own):
    random = np.random.default_rng(0)
    luck = {size: np.exp(random.normal(0, shared)) for size in np.geomspace(1e6, 1e9, 30)}
    ladder = Ladder([Point(p.parameters, p.tokens, p.loss * luck[p.parameters]) for p in grid(luck, noise=own)])
    problem = ladder.problem()
    noise, _ = Noise(problem, problem.best(), ladder.sizes).draw(2000, random)
    assert noise.std() == pytest.approx(np.hypot(shared, own), rel=0.25)
    correlation = np.corrcoef(noise[:, 0], noise[:, 1])[0, 1]
    assert correlation == pytest.approx(shared**2 / (shared**2 + own**2), abs=0.2)


def test_the_verdict_rests_on_predictions_and_not_on_exponents():
    found = Fit(grid((1e6, 2e6, 4e6, 8e6, 16e6), (1e8, 2e8, 4e8, 8e8), noise=0.01, seed=1)).describe()
    assert max(high / low for low, high in (found.interval[name] for name in ("alpha", "beta"))) > 2
    assert found.verdict == "pinned"
    stalled = [Point(p.parameters, p.tokens, p.loss * (1.05 if p.tokens == 64e8 else 1)) for p in grid()]
    assert any("the longest runs" in doubt for doubt in Fit(stalled).describe().reasons)


def test_a_sound_ladder_gets_no_caution_and_another_form_does():
    assert [Fit(grid(noise=0.003, seed=seed)).describe().cautions for seed in range(3)] == [[]] * 3
    # In the law of Kaplan et al. 2020, what more tokens bring depends on the size.
    joint = [
        Point(p.parameters, p.tokens, ((8.8e13 / p.parameters) ** 0.8 + 5.4e13 / p.tokens) ** 0.095) for p in grid()
    ]
    assert any("form misfits" in caution for caution in Fit(joint).describe().cautions)


def test_a_size_that_beats_the_laws_pick_is_named():
    fit = Fit([Point(p.parameters, p.tokens, p.loss * (0.9 if p.parameters == 4e6 else 1)) for p in grid()])
    assert re.search(r"disagrees with the runs' own frontier.* but 4M scored", fit.describe().cautions[0])
    exact = Fit(grid()).describe().measured_frontier
    for row in exact:
        assert row.loss == pytest.approx(TRUTH.loss(row.parameters, row.flops / 6 / row.parameters), rel=0.02)
    assert len(exact) > 10 and max(row.regret for row in exact) < 0.01


def test_advice_stays_within_the_text_and_repeats_are_warned_of():
    free, limited = (Fit(grid(), text_tokens).optimal(1e21) for text_tokens in (None, 2e9))
    assert free.tokens.value > limited.tokens.high == 4 * 2e9
    assert limited.limited_by_text and 6 * limited.parameters.value * 8e9 == pytest.approx(1e21)
    assert "read the text's 100M tokens 64 times" in Fit(grid(), 1e8).describe().cautions[-1]


def test_the_printed_formula_gives_the_printed_prediction():
    fit = Fit(grid(noise=0.005))
    floor, a, alpha, b, beta = map(float, re.findall(r"\d[\d.e+]*", formula(fit.describe())))
    for size, tokens in ((1e6, 1e8), (1e10, 1e12)):
        assert floor + a / size**alpha + b / tokens**beta == pytest.approx(fit.law.loss(size, tokens), abs=1e-4)
