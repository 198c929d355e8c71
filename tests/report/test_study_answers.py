"""Which question a study is taken to ask, and the words, tables and charts that answer it."""

import io
import re
from dataclasses import replace
from statistics import fmean

import numpy as np
import pandas as pd
import pytest
from results_helpers import simulate, study, varied
from scipy import stats

from lehr.analysis.intervals import Scored, difference, pooled
from lehr.analysis.scores import Score
from lehr.params.methods import METHODS, Sft
from lehr.report.answers import answers_of, closing_text
from lehr.report.charts import curve_charts
from lehr.report.rankings import experiments_answer
from lehr.report.summary_file import load_summary
from lehr.report.tables import table_files


@pytest.fixture(scope="module")
def summary(tmp_path_factory):
    return varied(tmp_path_factory.mktemp("varied"))


def scored(bpb_of):
    """Scores on 20 documents, whose noise is small beside a difference of 0.05."""

    def extra(name):
        sizes = np.full(20, 100.0)
        bits = sizes * (bpb_of(name) + np.random.default_rng(list(name.encode())).normal(0, 0.01, 20))
        return {
            "notes": Score({"bpb": bits.sum() / sizes.sum(), "stderr": 0.02, "bytes": 2000}, np.stack([bits, sizes]))
        }

    return extra


def test_a_varied_setting_comes_before_the_ladder_and_the_fine_tune(summary):
    assert [(answer.kind, answer.factor) for answer in answers_of(summary)] == [
        ("sweep", "tokenizer"),
        ("scaling", None),
        ("tuning", None),
    ]
    text = closing_text(summary)
    assert text.startswith('The best tokenizer is "bpe"') and "FAILED: wild diverged" in text
    assert re.search(r"model .* bits per byte +quiz ", text)


def test_a_ladder_ends_in_a_few_lines_and_advises_no_more_text_than_there_is(tmp_path):
    summary = simulate(tmp_path, study(), text_bytes=3 * 400_000)
    text = closing_text(summary)
    assert len(text.splitlines()) < 15 and "The text is too short for a longer run" in text
    assert max(each.run.tokens for each in summary.laws[0].frontier if each.run) == 4 * 400_000


def test_a_mixture_study_names_mixtures_and_neither_seeds_nor_laws(tmp_path):
    mixtures = {"alone": {"notes": 1}, "both": {"notes": 1, "more": 1}}
    runs = {
        f"{name}-seed{seed}": {"mixture": mix, "seed": seed} for name, mix in mixtures.items() for seed in (0, 1, 2)
    }
    sources = {name: {"path": "notes.txt"} for name in ("notes", "more")}
    values = study((), runs=runs, sources=sources, report={"metric": "notes"})
    text = closing_text(simulate(tmp_path, values, extra=scored(lambda name: 2 - 0.1 * name.startswith("both"))))
    assert text.startswith('The best mixture is "more:notes 1:1", ahead of "notes" by 0.')
    assert "seed0" not in text and "law" not in text


@pytest.mark.parametrize(
    ("scores", "headline"),
    [
        ((2.0, 1.9, 2.1, 2.0), "The best optimizer.lr is 0.02, clearly so in 2 of 2 comparisons"),
        ((2.0, 1.9, 2.0, 2.1), "The best optimizer.lr depends on the other settings"),
        ((2.0, 2.0, 2.1, 2.1), "No optimizer.lr is clearly the best"),
    ],
)
def test_a_grid_is_judged_series_by_series(tmp_path, scores, headline):
    cells = [(tokenizer, rate) for tokenizer in ("bpe", "bytes") for rate in (0.01, 0.02)]
    runs = {f"r{index}": {"tokenizer": name, "optimizer": {"lr": rate}} for index, (name, rate) in enumerate(cells)}
    summary = simulate(tmp_path, study((), runs=runs), extra=scored(lambda name: scores[int(name[1])]))
    answer = answers_of(summary)[0]
    assert answer.headline == headline
    assert {record["with"] for record in answer.table.records} == {"tokenizer bpe", "tokenizer bytes"}


def test_fine_tunes_are_judged_by_their_held_out_loss_and_not_by_prose(sandbox):
    def tuning(rate):
        return {"from": "small", "pairs": "data/pairs.jsonl", "lr": rate, "epochs": 3, "replies": 0}

    sandbox.set(sft={"tuned": tuning(1e-5)}).build()
    before = load_summary(sandbox.results)
    sandbox.set(sft={"tuned": tuning(0.01)}).build()
    after = load_summary(sandbox.results)
    assert answers_of(after)[0].headline.startswith("tuned improves on small")
    assert before.models["tuned"].against_parent.outcome == "unclear"
    assert after.models["tuned"].bpb > before.models["tuned"].bpb
    assert experiments_answer({"before": before, "after": after}).headline.startswith("after wins")


@pytest.mark.parametrize(
    ("other", "is_compared"), [({"lr": 0.1}, True), ({"validation": 0.3}, False), ({"completion": "{prompt}"}, False)]
)
def test_held_out_losses_are_compared_only_on_the_same_examples(tmp_path, other, is_compared):
    tuning = {"from": "a", "pairs": "pairs.jsonl"}
    summary = simulate(tmp_path, study((), runs={"a": {}}, sft={"one": tuning, "other": tuning | other}))
    assert [sweep.score for sweep in summary.sweeps] == ["held-out loss"] * is_compared


def test_a_new_methods_own_templates_decide_its_examples_too(tmp_path, monkeypatch):
    class Rewarded(Sft):
        EXAMPLE_FIELDS = (*Sft.EXAMPLE_FIELDS, "answer")
        answer: str = "{answer}"
        samples: int = 4

    def is_ranked(**settings):
        other = summary.model_copy(deep=True)
        other.models["tuned"].settings |= settings
        return experiments_answer({"one": summary, "other": other}).table is not None

    summary = simulate(tmp_path, study((), runs={"a": {}}, sft={"tuned": {"from": "a", "pairs": "pairs.jsonl"}}))
    monkeypatch.setitem(METHODS, "sft", replace(METHODS["sft"], settings=Rewarded))
    assert is_ranked(samples=8) and not is_ranked(answer="{solution}")


def test_experiments_are_judged_where_they_differ_and_only_on_the_same_text(tmp_path):
    scores = scored({"big": 1.0, "a": 2.0, "bb": 1.9, "other": 1.5}.get)

    def experiment(name):
        values = study((), runs={"big": {}, "tried": {"model": {"width": 32}, "seed": len(name)}})
        return simulate(tmp_path / name, values, extra=lambda model: scores(model) if model == "big" else scores(name))

    summaries = {name: experiment(name) for name in ("a", "bb", "other")}
    summaries["other"].models["tried"].blocks["notes"][1][0] += 1
    answer = experiments_answer(summaries)
    assert re.match(r"bb wins, ahead of a by 0\.(09|10)", answer.headline)
    assert "other is not ranked: it was scored on other text." in answer.lines


def test_a_diverged_or_added_model_does_not_decide_between_experiments(tmp_path):
    def experiment(name, diverged=(), sft=None, **small):
        runs = {"big": {}, "small": {"model": {"width": 32}, **small}}
        return simulate(tmp_path / name, study((), runs=runs, sft=sft or {}), diverged)

    base = experiment("base")
    answer = experiments_answer({"base": base, "hot": experiment("hot", ["small"], optimizer={"lr": 9})})
    assert answer.headline.startswith("Only base has") and answer.lines == ["hot is not ranked: small diverged."]
    tuned = experiment("tuned", sft={"tuned": {"from": "small", "pairs": "pairs.jsonl"}})
    assert experiments_answer({"base": base, "tuned": tuned}).headline == "These experiments have the same best score"


def test_a_value_at_which_seeds_diverge_is_shown_and_cannot_win(tmp_path):
    rates = (0.001, 0.01, 0.5, 2)
    runs = {
        f"run-{3 * index + seed}": {"optimizer": {"lr": rate}, "seed": seed}
        for index, rate in enumerate(rates)
        for seed in range(3)
    }
    diverged = [f"run-{number}" for number in range(7, 12)]
    scores = scored(lambda name: 2 - 0.1 * (int(name[4:]) // 3))
    (answer,) = answers_of(simulate(tmp_path, study((), runs=runs), diverged, scores))
    assert answer.headline.startswith("The best optimizer.lr is 0.01, ahead of 0.001 by")
    assert [(record["verdict"], record.get("model")) for record in answer.table.records] == [
        ("worse", "run-0 and 2 more"),
        ("best", "run-3 and 2 more"),
        ("2 of 3 seeds diverged", "run-6"),
        ("diverged", None),
    ]


def test_blocks_give_about_the_interval_that_the_documents_give():
    random = np.random.default_rng(0)
    sizes = random.integers(100, 900, 1000).astype(float)
    first, second = (sizes * random.normal(mean, 0.1, 1000) for mean in (2, 2.01))
    exact = difference([Scored(first[None], second[None], sizes)], paired=True)
    (one, totals), (other, _) = (np.array(pooled(np.stack([bits, sizes]))) for bits in (first, second))
    rough = difference([Scored(one[None], other[None], totals)], paired=True)
    assert rough.value == pytest.approx(exact.value, abs=1e-6)
    assert rough.high - rough.low == pytest.approx(exact.high - exact.low, rel=0.3)


def test_the_tables_have_means_over_seeds_differences_and_tasks(summary):
    files = table_files(summary)
    means, differences, tasks = (
        pd.read_csv(io.StringIO(files[f"tables/{name}.csv"])) for name in ("means", "differences", "tasks")
    )
    scores = [summary.models[f"bpe{seed}"].bpb for seed in (1, 2, 3)]
    (row,) = means.query("model == 'bpe1 and 2 more' and score == 'notes'").itertuples()
    assert (row.seeds, row.value) == (3, pytest.approx(fmean(scores)))
    assert (row.low, row.high) == pytest.approx(tuple(stats.ttest_1samp(scores, 0).confidence_interval()))
    assert list(differences.query("factor == 'tokenizer' and score == 'notes'").verdict) == ["worse"]
    assert tasks.set_index("model").loc["w32", "evals.quiz"] == summary.models["w32"].evals["quiz"]["accuracy"]
    for name, table in (("means", means), ("differences", differences), ("tasks", tasks)):
        assert files[f"tables/{name}.md"].count(" |\n") - 2 == len(table)
        rows = re.findall(r"\\midrule\n(.*?)\\bottomrule", files[f"tables/{name}.tex"], re.DOTALL)
        assert sum(" & " in row for row in "".join(rows).splitlines()) in range(len(table), 4 * len(table), len(table))
        assert not re.search(r"(?<!\\)[%_](?!\n)", files[f"tables/{name}.tex"].split("\n", 1)[1])


def test_a_cooldown_forks_where_it_branches(summary):
    loss, *_ = curve_charts(summary)["pretraining, tokenizer bpe"]
    curves = {row["name"]: row for row in loss.spec["data"]["values"]}
    fork = summary.models["w32-2"].branch_tokens
    assert curves["w32-2"]["x"][0] == fork
    assert curves["w32-2"]["y"][0] == pytest.approx(np.interp(fork, curves["w32"]["x"], curves["w32"]["y"]), rel=1e-4)
