from itertools import product

import numpy as np
import pytest
from scipy import stats

from lehr.analysis.intervals import Scored, by_unit, difference, standard_error, uncertainty


def null_study(random, seeds, documents, by_seed, by_document, shared_seeds=0.0):
    """Two equally good recipes. Documents differ in length and difficulty, and each suits one a little more."""
    sizes = np.exp(random.normal(7, 0.7, documents))
    difficulty, luck = random.normal(2, 0.3, documents), random.normal(0, shared_seeds, (max(seeds), 1))

    def group(count):
        own = random.normal(0, by_seed, (count, 1)) + random.normal(0, by_document, documents)
        return sizes * (difficulty + luck[:count] + own + random.normal(0, 0.01, (count, documents)))

    return Scored(group(seeds[0]), group(seeds[1]), sizes)


def coverage(trials, seeds, *spreads):
    random = np.random.default_rng(0)
    found = (difference([null_study(random, seeds, *spreads)], seeds[0] == seeds[1]) for _ in range(trials))
    return np.mean([each.low <= 0 <= each.high for each in found])


@pytest.mark.parametrize(
    "study",
    [
        ((2, 2), 100, 0.005, 0.03),
        ((3, 3), 100, 0.01, 0.0),
        ((3, 3), 100, 0.005, 0.03),
        ((3, 3), 100, 0.0, 0.03),
        ((5, 5), 20, 0.01, 0.03, 0.05),
        ((2, 4), 100, 0.005, 0.03),
        ((1, 3), 100, 0.01, 0.01),
        ((1, 1), 30, 0.0, 0.03),
    ],
)
def test_intervals_cover_a_null_effect_93_to_97_percent_of_the_time(study):
    assert 0.93 <= coverage(2000, *study) <= 0.97


def test_one_document_gives_the_t_tests_of_scipy():
    first, second = np.random.default_rng(0).normal(size=(2, 5, 1))
    for paired, test in ((True, stats.ttest_rel), (False, stats.ttest_ind)):
        found = difference([Scored(first, second, np.ones(1))], paired)
        assert (found.low, found.high) == pytest.approx(test(second[:, 0], first[:, 0]).confidence_interval())
        assert found.over == ["seeds"]


def test_one_seed_gives_the_paired_t_test_over_items():
    first, second = np.random.default_rng(0).normal(size=(2, 1, 40))
    found = difference([Scored(first, second, np.ones(40))], True)
    assert (found.low, found.high) == pytest.approx(stats.ttest_rel(second[0], first[0]).confidence_interval())
    assert found.over == ["documents"]
    assert standard_error(first[0], np.ones(40)) == pytest.approx(stats.sem(first[0]))


def test_one_seed_and_one_document_give_no_interval():
    found = difference([Scored(np.ones((1, 1)), np.full((1, 1), 3.0), np.ones(1))], True)
    assert (found.value, found.low, found.over) == (2, None, [])


def test_two_seeds_are_enough_where_seeds_vary_more_than_documents():
    assert 0.935 <= coverage(6000, (2, 2), 100, 0.02, 0.03) <= 0.965


@pytest.mark.parametrize("count", [1, 8, 200])
def test_the_interval_of_an_accuracy_is_the_exact_one_and_its_error_never_zero(count):
    for right in {0, count // 3, count}:
        found = uncertainty((np.arange(count) < right) * 1.0, np.ones(count))
        assert (found["low"], found["high"]) == pytest.approx(stats.binomtest(right, count).proportion_ci())
        assert count == 1 or found["stderr"] > 0.5 / count


def test_the_interval_of_a_text_score_holds_for_few_documents():
    random, covered = np.random.default_rng(0), []
    for _ in range(2000):
        sizes = np.exp(random.normal(7, 0.7, 5))
        found = uncertainty(sizes * random.normal(2, 0.3, 5), sizes)
        covered.append(found["low"] <= 2 <= found["high"])
    assert 0.935 <= np.mean(covered) <= 0.98


@pytest.mark.parametrize("count", [2, 8, 40, 200])
def test_intervals_on_accuracies_hold_for_few_questions_and_for_ties(count):
    """The coverage is summed over every outcome, given the chances that only one model is right on a question."""
    outcomes = [each for each in product(range(min(count, 40) + 1), repeat=2) if sum(each) <= count]
    intervals = []
    for only_first, only_second in outcomes:
        first = np.arange(count) < only_first
        second = np.arange(count) >= count - only_second
        found = difference([Scored(first[None] * 1.0, second[None] * 1.0, np.ones(count))], True)
        assert -1 <= found.low <= found.value <= found.high <= 1 and found.low < found.high
        intervals.append((found.low, found.high))
    low, high = np.transpose(intervals)
    counts = [(*each, count - sum(each)) for each in outcomes]
    for first_wins, second_wins in product([0, 0.005, 0.02, 0.1] + [0.3] * (count < 200), repeat=2):
        chances = stats.multinomial.pmf(counts, count, [first_wins, second_wins, 1 - first_wins - second_wins])
        truth = second_wins - first_wins
        assert chances[(low <= truth) & (truth <= high)].sum() >= 0.93, (first_wins, second_wins)


@pytest.mark.parametrize("seeds", [2, 3])
def test_intervals_on_accuracies_hold_over_seeds(seeds):
    random, covered = np.random.default_rng(0), []
    for _ in range(500):
        chances = random.choice([0.02, 0.98], 8) + np.zeros((2, seeds, 1))
        first, second = (random.random(chances.shape) < chances) * 1.0
        found = difference([Scored(first, second, np.ones(8))], True)
        covered.append(found.low < 0 < found.high)
    assert np.mean(covered) >= 0.95


def test_copies_of_one_document_give_no_interval_in_place_of_one_of_no_width():
    sizes = np.full(30, 203.0)
    assert uncertainty(2.1 * sizes, sizes) == {"stderr": None, "low": None, "high": None}
    found = difference([Scored(2.1 * sizes[None], 2.0 * sizes[None], sizes)], True)
    assert (found.value, found.low, found.high) == (pytest.approx(-0.1), None, None)


def mean_over_sets(random, seeds, documents):
    return difference(
        [null_study(random, (seeds, seeds), count, 0.002 * (seeds > 1), 0.03) for count in documents], True
    )


@pytest.mark.parametrize("seeds", [1, 3])
@pytest.mark.parametrize("documents", [(30, 30, 30, 30), (2, 30, 30, 30), (3, 5, 100), (1, 30, 30, 30)])
def test_a_mean_over_sources_covers_a_null_effect_however_few_documents_one_has(seeds, documents):
    random = np.random.default_rng(0)
    found = [mean_over_sets(random, seeds, documents) for _ in range(600)]
    assert np.mean([each.low is None or each.low <= 0 <= each.high for each in found]) >= 0.93
    assert {each.low is None for each in found} == {1 in documents}


def test_a_source_of_two_documents_does_not_take_the_other_sources_degrees_of_freedom():
    random = np.random.default_rng(0)
    noisy, quiet = null_study(random, (1, 1), 100, 0, 0.3), null_study(random, (1, 1), 2, 0, 0.0)
    alone, both = difference([noisy], True), difference([noisy, quiet], True)
    assert both.high - both.low == pytest.approx((alone.high - alone.low) / 2, rel=0.2)


def test_passages_count_by_their_documents_unless_those_are_few():
    random = np.random.default_rng(0)
    sizes, documents = np.full(400, 100.0), np.repeat(np.arange(100), 4)
    bits = sizes * (random.normal(2, 0.3, 100)[documents] + random.normal(0, 0.01, 400))
    by_document = stats.sem(bits.reshape(100, 4).sum(1) / 400)
    assert uncertainty(bits, sizes, documents)["stderr"] == pytest.approx(by_document)
    stretches = by_unit(sizes, sizes, np.zeros(400, int))
    assert (len(stretches), stretches.sum()) == (32, sizes.sum())
