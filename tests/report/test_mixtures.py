"""The law of mixtures, weighted metrics, temperatures, and effects across sizes."""

import contextlib
import json
import math
import re
from itertools import combinations

import numpy as np
import pytest
from helpers import REPOSITORY
from results_helpers import SLOPES, mixed, mixture_params, simulate, spanning_runs, study
from ruamel.yaml import YAML
from scipy.optimize import minimize
from typer.testing import CliRunner

from lehr.analysis.mixture_fit import Budget, MixtureFit, determine_a_law, spanning_mixtures
from lehr.analysis.scores import Score
from lehr.cli import app
from lehr.errors import LehrError
from lehr.params.load import check_params, read_yaml
from lehr.pipeline.plan.build import plan
from lehr.pipeline.project import Project
from lehr.pipeline.store.sources_lock import Lock
from lehr.report.answers import answers_of, closing_text
from lehr.report.summary_file import load_summary, write_summary


def lehr(root, *arguments):
    with contextlib.chdir(root):
        return CliRunner().invoke(app, list(arguments), catch_exceptions=False).output


def project_of(root, values):
    root.mkdir(exist_ok=True)
    (root / "notes.txt").write_text("Some notes. " * 10)
    YAML().dump(json.loads(json.dumps(values)), root / "params.yaml")
    return root


def planned(root, values=None):
    return plan(check_params(values or read_yaml(root / "params.yaml")), Lock(Project(root, root / ".work")))


def shares_of(sources, count):
    weights = np.array(spanning_mixtures(sources, count), float)
    return weights / weights.sum(1, keepdims=True)


@pytest.fixture(scope="module")
def summary(tmp_path_factory):
    return mixed(tmp_path_factory.mktemp("mixed"), mixture_params(runs=spanning_runs()))


@pytest.mark.parametrize("sources", [2, 3, 4, 5, 6, 7, 8, 12, 30])
def test_the_mixtures_differ_span_every_source_and_can_be_extended(sources):
    shares = shares_of(sources, sources + 3)
    assert shares[0] == pytest.approx(1 / sources)
    assert len(np.unique(shares.round(4), axis=0)) == sources + 3
    assert all(determine_a_law(shares_of(sources, sources + more)) for more in (3, 4, 20))
    assert (shares.max(0) / shares.min(0) > 15).all()
    assert spanning_mixtures(sources, 40)[: sources + 3] == spanning_mixtures(sources, sources + 3)


def test_the_advice_is_the_true_optimum_and_the_gain_is_the_true_gain(summary, tmp_path):
    law, slopes = summary.mixture_law, np.array(list(SLOPES.values()))
    best = slopes / slopes.sum()  # Gibbs' inequality.
    assert list(law.best.mixture.values()) == pytest.approx(best, abs=0.015)
    assert law.best.gain.low < (slopes * np.log(4 * best)).mean() < law.best.gain.high
    assert law.best.beats_equal and law.holdout.error < 0.001 < law.holdout.mean_guess_error
    assert [answer.kind for answer in answers_of(summary)] == ["mixture"]
    assert len(summary.comparisons) == len(law.points) - 1
    write_summary(tmp_path / "summary.json", summary)
    assert load_summary(tmp_path).mixture_law == law
    keys = {key for entry in (law, law.best, law.holdout, law.points[0], law.scores["en"]) for key, _ in entry}
    assert keys <= set(re.findall(r"`(\w+)`", (REPOSITORY / "docs/summary.md").read_text()))


def test_the_hold_out_error_is_that_of_a_fit_that_never_saw_the_mixture():
    shares, budget = shares_of(3, 9), Budget(1e6, np.full(3, 1e9))
    losses = 2 - 0.2 * np.log(shares + 0.01)
    losses[4] += 0.5
    left_out = MixtureFit(shares, losses, np.full(3, 1 / 3), range(3), budget).left_out()
    assert left_out[4] == pytest.approx(losses[4] - 0.5)


def test_a_score_of_no_source_finds_the_source_that_helps_it():
    shares, budget = shares_of(3, 9), Budget(1e6, np.full(3, 1e9))
    losses = 2 - 0.2 * np.log(shares[:, [1]] + 0.01) - 0.6 * shares[:, [2]]
    advice = MixtureFit(shares, losses, np.ones(1), [None], budget).advise(budget)
    assert advice.shares == pytest.approx([shares.min(), 0.2 / 0.6 - 0.01, 1.01 - 0.2 / 0.6 - shares.min()], abs=0.002)


def test_a_source_that_would_repeat_gets_the_share_that_a_general_optimiser_gives_it():
    shares, available = shares_of(3, 9), np.array([1e9, 1e9, 1e6])
    fit = MixtureFit(shares, 2 - 0.2 * np.log(shares + 0.01), np.full(3, 1 / 3), range(3), Budget(1e5, available))

    def loss(mixture, tokens):
        epochs = mixture * tokens / available
        worth = np.where(epochs > 1, 1 + 15 * (1 - np.exp(-(epochs - 1) / 15)), epochs) * available
        return -np.log(worth / tokens + 0.01).sum()

    for tokens in (1e6, 1e7, 1e8, 2e9):
        bounds = [(0, min(1, 4 * each / tokens)) for each in available]
        whole = {"type": "eq", "fun": lambda mixture: mixture.sum() - 1}
        best = minimize(loss, [0.5, 0.5, 0], tokens, bounds=bounds, constraints=whole, tol=1e-12).x
        assert fit.advise(Budget(tokens, available)).shares == pytest.approx(best, abs=0.002)


def simulated_advice(slopes):
    """Yield the advice of many noisy studies whose truth is a power law, each with its true gain."""

    def truth(shares):
        return 1.4 + np.array(slopes) / 0.3 * (0.02 + 0.98 * shares) ** -0.3

    random, shares, budget, equal = np.random.default_rng(0), shares_of(4, 16), Budget(1e6, np.full(4, 1e9)), 0.25
    for _ in range(200):
        losses = truth(shares) * np.exp(random.normal(0, 0.002, (16, 1)) + random.normal(0, 0.004, (16, 4)))
        advice = MixtureFit(shares, losses, np.full(4, equal), range(4), budget).advise(budget)
        yield advice, (truth(equal) - truth(advice.shares)).mean()


@pytest.mark.slow
def test_the_interval_holds_the_true_gain_of_a_law_of_another_form():
    held = [advice.low <= gain <= advice.high for advice, gain in simulated_advice((0.25, 0.2, 0.15, 0.1))]
    assert 0.9 <= np.mean(held) <= 0.98


@pytest.mark.slow
def test_no_gain_is_claimed_where_equal_weights_are_the_best():
    assert np.mean([advice.low > 0 for advice, _ in simulated_advice((0.2, 0.2, 0.2, 0.2))]) <= 0.025


def test_the_gain_of_a_mixture_that_no_run_had_is_given_as_a_prediction(tmp_path):
    summary = mixed(tmp_path, mixture_params(runs=spanning_runs()))
    assert summary.mixture_law.best.beats_equal and "predict" in answers_of(summary)[0].lines[0]


@pytest.mark.parametrize(("tokens", "is_too_long"), [("1M", False), ("3000B", True)])
def test_advice_for_a_run_that_the_text_cannot_fill_says_so(tmp_path, tokens, is_too_long):
    summary = mixed(tmp_path, mixture_params(runs=spanning_runs(), report={"target_tokens": tokens}))
    assert ("do not follow" in closing_text(summary)) == is_too_long


def test_advice_that_is_no_better_than_equal_weights_or_rests_on_noise_says_so(tmp_path):
    values = mixture_params(runs=spanning_runs())
    level = mixed(tmp_path / "a", values, lambda _: dict.fromkeys(SLOPES, 0.2), noise=0.005)
    assert not level.mixture_law.best.beats_equal
    assert answers_of(level)[0].headline == "No mixture is clearly better than equal weights"
    noisy = mixed(tmp_path / "b", values, noise=0.3)
    assert noisy.mixture_law.verdict == "loose" and "--mixtures 24" in closing_text(noisy)


def test_runs_that_failed_or_are_too_few_give_no_wrong_law(tmp_path):
    values = mixture_params(runs=spanning_runs(8))
    assert "mix-03" not in mixed(tmp_path / "a", values, diverged=["mix-03"]).mixture_law.models
    fewer = mixed(tmp_path / "b", values, diverged=["mix-03", "mix-04"])
    assert fewer.mixture_law is None and answers_of(fewer)[0].factor == "mixture"
    assert {level.label for level in fewer.sweeps[0].series[0].levels} > {
        "de:en:hi:zh 1:1:1:1",
        "de:en:hi:zh 64:24:9:3",
    }


def test_mixtures_that_leave_sources_out_share_a_law_if_they_show_its_bends(tmp_path):
    pairs = {"-".join(two): {"mixture": dict.fromkeys(two, 1)} for two in combinations(SLOPES, 2)}
    alone = {source: {"mixture": {source: 1}} for source in SLOPES}
    assert mixed(tmp_path / "a", mixture_params(runs=pairs | alone)).mixture_law is None
    law = mixed(tmp_path / "b", mixture_params(runs=pairs | alone | spanning_runs(5))).mixture_law
    assert len(law.points) == 15
    assert list(law.best.mixture.values()) == pytest.approx([slope / 0.7 for slope in SLOPES.values()], abs=0.01)


def test_weights_decide_the_ranking_its_intervals_and_the_advice(tmp_path):
    weights = {"en": 1, "hi": 9}
    report = {"metric": weights, "target_tokens": "1M"}
    summary = mixed(tmp_path, mixture_params(runs=spanning_runs(), report=report))
    for model in summary.models.values():
        assert model.bpb == pytest.approx(0.1 * model.evals["en"]["bpb"] + 0.9 * model.evals["hi"]["bpb"])
    first, second = (summary.models[place.models[0]] for place in summary.ranking[:2])
    behind = summary.ranking[1].behind
    assert first.bpb == min(model.bpb for model in summary.models.values())
    assert behind.value == pytest.approx(second.bpb - first.bpb)
    assert behind.high - behind.value == pytest.approx(2.04 * math.hypot(0.1, 0.9) * 0.002 * (2 / 30) ** 0.5, rel=0.3)
    best = summary.mixture_law.best
    assert best.mixture["hi"] / best.mixture["en"] == pytest.approx(0.9 * 0.1 / (0.1 * 0.3), rel=0.1)
    assert (best.least_tried, best.tokens) == (["de", "zh"], 1_000_000)


@pytest.mark.parametrize(
    ("report", "named"),
    [
        ({"metric": {"en": 1, "dee": 1}}, "report.metric.*dee"),
        ({"metric": {"en": 1, "de": -1}}, "report.metric.*de must be"),
        ({"metric": {"en": "much"}}, "report.metric.*en must be"),
        ({"columns": ["optimiser.lr"]}, "report.columns.*optimizer.lr"),
    ],
)
def test_a_wrong_report_setting_is_named(tmp_path, report, named):
    with pytest.raises(LehrError, match=named):
        planned(project_of(tmp_path, mixture_params(report=report)))


@pytest.mark.parametrize(("temperature", "ratio"), [(1, 16), (2, 4), (4, 2)])
def test_a_temperature_mixes_by_size(tmp_path, temperature, ratio):
    for name, lines in (("big", 1600), ("little", 100)):
        (tmp_path / f"{name}.txt").write_text("A line of text.\n" * lines)
    runs = {"all": {"temperature": temperature}, "tilted": {"temperature": temperature, "mixture": {"en": 1, "de": 3}}}
    values = mixture_params(sources={"en": {"path": "big.txt"}, "de": {"path": "little.txt"}}, runs=runs)
    models = planned(tmp_path, values).models
    for name, expected in (("all", ratio), ("tilted", ratio / 3)):
        mixture = models[name].training.mixture
        assert mixture["en"] / mixture["de"] == pytest.approx(expected, rel=0.01)


def test_a_sweep_of_mixtures_varies_nothing_else_and_is_small_by_default(tmp_path):
    values = mixture_params(defaults={"temperature": 2})
    values["sources"] |= {"en": {"path": "long.txt"}, "for-the-tokenizer": {"path": "notes.txt", "validation": 0}}
    (project_of(tmp_path, values) / "long.txt").write_text("Some more notes.\n" * 50_000)
    (tmp_path / "notes.txt").write_text("Some notes.\n" * 20_000)
    lehr(tmp_path, "sweep", "--mixtures", "8")
    assert "already" in lehr(tmp_path, "sweep", "--mixtures", "8")
    assert "Added 4 runs" in lehr(tmp_path, "sweep", "--mixtures", "12")
    configs = [info.training for info in planned(tmp_path).models.values()]
    assert [list(config.mixture.values()) for config in configs] == spanning_mixtures(4, 12)
    assert len({config.model_dump_json(exclude={"mixture"}) for config in configs}) == 1
    usual = planned(tmp_path, values | {"runs": {"a": {"mixture": dict.fromkeys(SLOPES, 1), "temperature": None}}})
    assert configs[0].model.width < usual.models["a"].shape.width / 1.5


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ([], "--mixtures 12"),
        (["--mixtures", "6"], "needs 7"),
        (["--mixtures", "100000000"], "limit"),
        (["--mixtures", "8", "mixture=en,de"], "mixture=en,de"),
        (["--mixtures", "8", "--budgets", "1M,2M"], "--budgets"),
    ],
)
def test_a_sweep_that_could_give_no_law_is_refused(tmp_path, arguments, named):
    with pytest.raises(LehrError, match=named):
        lehr(project_of(tmp_path, mixture_params()), "sweep", *arguments)
    assert "runs" not in read_yaml(tmp_path / "params.yaml")


@pytest.mark.parametrize(("at_scale", "verdict"), [(SLOPES, "better"), (dict.fromkeys(SLOPES, 0.2), "worse")])
def test_the_advice_is_added_at_four_times_the_size_and_judged(summary, tmp_path, at_scale, verdict):
    runs = spanning_runs()
    runs["mix-01"]["temperature"] = 2  # The sources are of one size.
    project_of(tmp_path, mixture_params(runs=runs))
    (tmp_path / "results").mkdir()
    write_summary(tmp_path / "results/summary.json", summary)
    assert json.loads(lehr(tmp_path, "predict", "--json"))["mixture_law"]["best"]["beats_equal"]
    lehr(tmp_path, "predict", "--add", "--name", "big")
    values = read_yaml(tmp_path / "params.yaml")
    assert values["runs"]["big"]["mixture"] == summary.mixture_law.best.mixture
    assert "temperature" not in values["runs"]["big"]

    later = mixed(tmp_path, values, lambda name: at_scale if name.startswith("big") else SLOPES)
    (check,) = later.mixture_law.checks
    assert (check.advised, check.equal, check.change.verdict) == (["big"], ["big-equal"], verdict)
    assert (check.parameters, check.tokens) == pytest.approx((4 * later.models["mix-01"].parameters, 512_000), rel=0.15)
    assert later.mixture_law.best == summary.mixture_law.best
    (answer,) = answers_of(later)
    assert ("lost" in answer.headline) == (verdict == "worse")

    moved = mixed(tmp_path / "moved", values | {"report": {"metric": {"en": 1, "hi": 9}}})
    (other,) = moved.mixture_law.other_checks
    assert (moved.mixture_law.checks, other.advised) == ([], ["big"])
    assert [answer.kind for answer in answers_of(moved)] == ["mixture"] and "big-equal" in closing_text(moved)


@pytest.mark.parametrize(
    ("small", "large", "verdict"),
    [
        (0.05, 0.05, "holds"),
        (0.05, 0.1, "grows"),
        (0.05, 0.02, "shrinks"),
        (0.05, 0, "shrinks"),
        (0.05, -0.03, "reverses"),
        (0, 0.05, "emerges"),
        (0, 0, "absent"),
    ],
)
def test_an_effect_is_followed_across_sizes(tmp_path, small, large, verdict):
    effects = {32: small, 64: (small + large) / 2, 128: large}
    runs = {
        f"w{width}-{norm}": {"model": {"width": width, "qk_norm": norm}, "tokens": 12_800 * width}
        for width in effects
        for norm in (True, False)
    }

    def extra(name):
        width, norm = name[1:].split("-")
        bits = np.full(30, 3 - int(width) / 200) + (norm == "False") * (
            effects[int(width)] + np.resize([0.01, -0.01], 30)
        )
        return {"notes": Score({"bpb": bits.mean()}, np.stack([100 * bits, np.full(30, 100.0)]))}

    def precision(name):
        return {"runtime": {"precision": "bf16" if name.startswith("w128") else "fp32"}}

    summary = simulate(tmp_path, study((), (), runs=runs), extra=extra, more_facts=precision)
    (trend,) = next(sweep for sweep in summary.sweeps if sweep.factor == "model.qk_norm").trends
    assert (trend.verdict, len(trend.effects)) == (verdict, 3)
    assert abs(trend.effects[-1].change.value) == pytest.approx(abs(large), abs=1e-9)
    assert closing_text(summary).count("The effect of model.qk_norm ") == 1
