"""The one verdict: what may win, on which items, and what a model gained on its parent and lost."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from helpers import REPOSITORY
from results_helpers import simulate, study

from lehr.analysis.parents import forgetting_flags
from lehr.analysis.scores import Score
from lehr.analysis.summary import FORMAT
from lehr.report.answers import answers_of, closing_text
from lehr.report.before_and_after import gguf_sentence, own_estimates
from lehr.report.rankings import experiments_answer
from lehr.report.summary_file import load_summary, revealed, write_summary
from lehr.report.tables import metrics, table_files

TWO_RATES = {"a": {"optimizer": {"lr": 0.01}}, "b": {"optimizer": {"lr": 0.02}}}


def text(name, bpb, passages=40, seen=None, documents=None, counts=3.0, noise=0.01):
    """A text score whose passages each score about `bpb`, which may be an array."""
    sizes = np.full(passages, 100.0)
    bits = sizes * (bpb + np.random.default_rng(list(name.encode())).normal(0, noise, passages))
    seen = np.zeros(passages, bool) if seen is None else seen
    value = bits[~seen].sum() / sizes[~seen].sum() if (~seen).sum() > 2 or not seen.any() else None
    figures = {"task": "validation", "bpb": value, "counts_bpb": counts}
    figures |= {"seen": int(seen.sum()), "unseen": int((~seen).sum())}
    return Score(figures, np.stack([bits, sizes]), seen=seen, documents=documents)


def questions(right, count=60):
    hits = (np.arange(count) < right) * 1.0
    return Score({"task": "generate", "accuracy": hits.mean()}, np.stack([hits, np.ones(count)]))


def table(summary, name):
    return pd.read_csv(io.StringIO(table_files(summary)[f"tables/{name}.csv"]))


def verdicts(summary):
    """Return the verdicts on runs a and b from the study's ranking, which the sweep must repeat."""
    found = {place.models[0]: place.verdict for place in summary.ranking}
    for sweep in summary.sweeps:
        assert {level.models[0]: level.verdict for level in sweep.series[0].levels} == found
    return found


def two_runs(root, score_of, **options):
    return simulate(root, study((), runs=TWO_RATES), extra=lambda name: {"notes": score_of(name)}, **options)


def test_one_document_is_paired_over_its_passages_and_one_passage_is_untested(tmp_path):
    bpb = {"a": 2.68, "b": 2.43}
    long = two_runs(tmp_path / "long", lambda name: text(name, bpb[name], documents=np.zeros(40, int)))
    assert verdicts(long) == {"b": "best", "a": "worse"}
    short = two_runs(tmp_path / "short", lambda name: text(name, bpb[name], passages=1))
    assert verdicts(short) == {"b": "best", "a": "untested"}
    assert list(table(short, "differences")["verdict"]) == ["untested"]
    assert "no clear" not in closing_text(short).lower()


def test_seeds_alone_give_one_passage_no_interval(tmp_path):
    runs = {f"{name}{seed}": run | {"seed": seed} for name, run in TWO_RATES.items() for seed in range(3)}
    summary = simulate(
        tmp_path, study((), runs=runs), extra=lambda name: {"notes": text(name, 2 + (name < "b") / 2, 1)}
    )
    assert (summary.best.lead.low, summary.best.lead.verdict) == (None, "untested")


def test_a_model_that_is_worse_than_token_counts_never_wins(tmp_path):
    # Its own tokenizer's counts are better than it, though it has the lower score.
    summary = two_runs(
        tmp_path / "one", lambda name: text(name, {"a": 2.5, "b": 2.4}[name], counts=3 - 0.7 * (name == "b"))
    )
    assert verdicts(summary) == {"a": "best", "b": "worse than token counts"}
    assert (summary.best.model, summary.best.unranked) == ("a", ["b"])

    both = two_runs(tmp_path / "both", lambda name: text(name, 3.5))
    assert both.best is None and all(model.not_ranked for model in both.models.values())
    assert "best" not in answers_of(both)[0].headline
    answer = experiments_answer({"both": both, "one": summary})
    assert [row["verdict"] for row in answer.table.records] == ["best", "worse than token counts"]


@pytest.mark.parametrize(("lowest", "runner_up"), [(2.7, "c"), (2.3, None)])
def test_a_winner_is_ahead_of_unsound_models_only_if_it_is_ahead_of_them_all(tmp_path, lowest, runner_up):
    runs = {"a": {}, "b": {"tokens": "2M", "seed": 1, "optimizer": {"lr": 0.1}}, "c": {"tokens": "3M", "dropout": 0.1}}
    bpb = {"a": 2.5, "b": 2.9, "c": lowest}

    def scores(name):
        return {"notes": text(name, bpb[name], counts=3 if name == "a" else 2)}

    summary = simulate(tmp_path, study((), runs=runs), extra=scores)
    (answer,) = [each for each in answers_of(summary) if each.kind == "best"]
    assert (summary.best.model, summary.best.runner_up) == ("a", runner_up)
    assert ("ahead of c" in answer.headline, "ahead" in answer.headline) == (bool(runner_up),) * 2
    # They stand in the ranking's table, and each has a figure of its own.
    assert "not ranked" not in closing_text(summary).lower() and "same goes" not in closing_text(summary)


def test_experiments_that_saw_different_items_are_told_from_those_on_other_text(tmp_path):
    clean = two_runs(tmp_path / "clean", lambda name: text(name, 2.5))
    leaky = two_runs(tmp_path / "leaky", lambda name: text(name, 2.0, seen=np.arange(40) < 10))
    answer = experiments_answer({"clean": clean, "leaky": leaky})
    assert answer.table is None and answer.lines[0].startswith("leaky") and "trained on" in answer.lines[0]


def test_an_only_model_that_is_worse_than_token_counts_is_headlined_with_both_figures(tmp_path):
    summary = simulate(tmp_path, study((), runs={"lone": {}}), extra=lambda name: {"notes": text(name, 3.5, noise=0)})
    headline, *rest = closing_text(summary).splitlines()
    assert summary.best is None and all(part in headline for part in ("lone", "3.50", "3.00"))
    assert "3.00" not in "".join(rest)


def test_a_source_that_no_model_learnt_does_not_bar_them_all(tmp_path):
    values = study((), runs=TWO_RATES, sources={name: {"path": "notes.txt"} for name in ("notes", "greek")})
    summary = simulate(tmp_path, values, extra=lambda name: {"notes": text(name, 2), "greek": text(name, 9)})
    assert [(flag.scores, flag.ranked) for flag in summary.models["a"].flags] == [(["greek"], "yes")]
    assert summary.best is not None


def test_models_are_ranked_on_the_items_that_none_of_them_saw(tmp_path):
    """The run that trained on the hard half has the lower score of its own, and is the worse on the same passages."""
    is_hard = np.arange(40) < 20

    def score_of(name):
        if name == "a":
            return text(name, np.where(is_hard, 2.9, 2.0))
        return text(name, np.where(is_hard, 0.1, 2.2), seen=is_hard)

    summary = two_runs(tmp_path, score_of)
    assert summary.models["b"].bpb < summary.models["a"].bpb
    assert verdicts(summary) == {"a": "best", "b": "worse"}
    assert [place.mean for place in summary.ranking] == pytest.approx([2.0, 2.2], abs=0.01)
    lead = summary.best.lead
    assert (lead.value, lead.unseen, lead.seen) == (pytest.approx(-0.2, abs=0.01), 20, 20)
    assert "20 of the 40 passages" in closing_text(summary)
    assert [figures.get("flags") for figures in metrics(summary).values()] == [None, "partly seen"]

    # The table of tasks is in the same order, and has the same means.
    summary = simulate(
        tmp_path / "tasks",
        study((), runs=TWO_RATES),
        extra=lambda name: {"notes": score_of(name), "quiz": questions(30)},
    )
    rows = [line.split() for line in closing_text(summary).splitlines() if "50.0%" in line]
    assert [(row[0], row[3]) for row in rows] == [(each.models[0], f"{each.mean:.4f}") for each in summary.ranking]


@pytest.mark.parametrize("seen_by_a", [np.zeros(40, bool), np.arange(40) < 15])
def test_a_score_with_too_few_unseen_items_is_not_ranked(tmp_path, seen_by_a):
    """In the second case each has enough of its own, but they share none."""
    seen = {"a": seen_by_a, "b": ~seen_by_a}
    summary = two_runs(tmp_path, lambda name: text(name, {"a": 2.5, "b": 0.2}[name], seen=seen[name]))
    assert verdicts(summary) == {"a": "best", "b": "not ranked"}
    assert summary.comparisons[0].differences == {} and summary.models["b"].not_ranked


def test_runs_in_two_precisions_are_no_replicates_and_the_table_has_the_means_that_were_ranked(tmp_path):
    runs = {f"run{seed}": {"seed": seed} for seed in range(3)}
    summary = simulate(
        tmp_path,
        study((), runs=runs),
        extra=lambda name: {"notes": text(name, 2 + int(name[-1]) ** 3 / 50)},
        more_facts=lambda name: {"runtime": {"precision": "bf16" if name == "run2" else "fp32"}},
    )
    assert summary.replicates == [["run0", "run1"]]
    ranking, scores = table(summary, "ranking"), [model.bpb for model in summary.models.values()]
    assert list(ranking["mean"]) == pytest.approx([np.mean(scores[:2]), scores[2]])
    assert ranking["difference"][1] == pytest.approx(-summary.best.lead.value)
    assert ranking["changes"][1] == "runtime.precision bf16, not fp32"


def tuned(root, prose=1.73, loss=(5.0, 2.0), right=None, **facts):
    """A fine-tune's study. Its parent scores 1.73 on prose, and answers none of the questions."""
    if loss:
        change = loss[1] - loss[0]
        facts["completion_change"] = {"value": change, "low": 1.1 * change, "high": 0.9 * change, "over": ["documents"]}
    facts["completion_loss"] = dict(zip(("before", "after"), loss or (None, None), strict=True))

    def extra(name):
        quiz = {} if right is None else {"quiz": questions(right * (name == "tuned"))}
        return {"notes": text(name, prose if name == "tuned" else 1.73), **quiz}

    values = study((), runs={"base": {}}, sft={"tuned": {"from": "base", "pairs": "pairs.jsonl"}})
    return simulate(root, values, extra=extra, more_facts=lambda name: facts if name == "tuned" else {})


@pytest.mark.parametrize(
    ("case", "outcome", "gained", "forgot"),
    [
        ({"prose": 1.8}, "improves", ["held-out loss"], ["notes"]),
        ({"prose": 2.5}, "trade-off", ["held-out loss"], ["notes"]),
        ({"prose": 7.49, "right": 55}, "damaged", ["held-out loss", "quiz"], ["notes"]),
        ({"loss": (5.0, 4.9)}, "unclear", [], []),
        ({"right": 0}, "unclear", [], []),
        ({"right": 1}, "unclear", [], []),
        ({"loss": (2.0, 3.0)}, "worse", [], []),
        ({"loss": None, "prose": 1.8}, "untested", [], ["notes"]),
        ({"loss": None, "right": 0}, "unclear", [], []),
        ({"loss": None, "right": 40}, "improves", ["quiz"], []),
    ],
)
def test_a_headline_weighs_what_was_learnt_and_lost(tmp_path, case, outcome, gained, forgot):
    summary = tuned(tmp_path, **case)
    against, headline = summary.models["tuned"].against_parent, answers_of(summary)[0].headline
    assert (against.outcome, against.gained, against.forgot) == (outcome, gained, forgot)
    assert ("improves" in headline) == (outcome == "improves")
    assert ("untested" in headline) == (not {"learnt", "answers"}.isdisjoint(against.not_measured))
    assert all(f"{name} goes" in headline for name in gained)
    assert all(f"{name} worsens" in headline for name in forgot)


def test_the_parts_of_an_accuracy_are_in_percent_as_their_sum_is(tmp_path):
    model, part = tuned(tmp_path).models["tuned"], {"value": 0.385, "low": 0.3, "high": 0.45}
    model.evals[model.own_score] = {"change_in_answers": part, "change_in_reward": part}
    answers, reward = own_estimates(model)
    assert "+38.5% (+30.0% to +45.0%)" in answers and "+0.3850" in reward


def test_an_export_gives_the_cost_of_quantising_and_no_second_score_of_the_model():
    cost = {"text": "notes", "before": 1.0466, "value": 0.0038, "low": 0.0026, "high": 0.005}
    sentence = gguf_sentence({"bytes": 1e6, "type": "q8_0", "cost": cost})
    assert "+0.0038" in sentence and "1.0466" not in sentence


def test_a_damaged_fine_tune_does_not_win_on_its_own_examples(tmp_path):
    sft = {name: {"from": "base", "pairs": "pairs.jsonl", "lr": lr} for name, lr in (("mild", 0.001), ("hard", 0.1))}
    prose, losses = {"base": 1.7, "mild": 1.75, "hard": 7.5}, {"mild": 2.0, "hard": 1.0}
    summary = simulate(
        tmp_path,
        study((), runs={"base": {}}, sft=sft),
        extra=lambda name: {"notes": text(name, prose[name])},
        more_facts=lambda name: {"completion_loss": {"before": 5, "after": losses[name]}} if name in sft else {},
    )
    (series,) = summary.sweeps[0].series
    assert [level.verdict for level in series.levels] == ["best", "forgot"]


def test_a_phase_is_set_against_its_parent(tmp_path):
    sources = {name: {"path": "notes.txt"} for name in ("notes", "manual")}
    phases = {"more": {"from": "base", "mixture": {"manual": 1}, "tokens": 64_000, "branch_points": []}}
    scores = {"base": {"notes": 0.86, "manual": 1.5}, "more": {"notes": 2.34, "manual": 1.2}}
    summary = simulate(
        tmp_path,
        study((), runs={"base": {}}, sources=sources, phases=phases),
        extra=lambda model: {name: text(model, bpb) for name, bpb in scores[model].items()},
    )
    phase = summary.models["more"]
    assert [getattr(phase.against_parent, key) for key in ("outcome", "gained", "forgot")] == [
        "trade-off",
        ["manual"],
        ["notes"],
    ]
    assert [(flag.label, flag.scores) for flag in phase.flags] == [("forgot", ["notes"])]
    for kind, has_replay in ((phase.kind, True), ("sft", True), ("dpo", False)):
        (flag,) = forgetting_flags(phase.model_copy(update={"kind": kind}))
        assert ("`replay`" in flag.remedy) == has_replay
    assert "0.86 to 2.34" in closing_text(summary).splitlines()[0]


@pytest.mark.parametrize(("phases", "kinds"), [(1, ["tuning"]), (2, ["tuning", "best"])])
def test_a_ranking_is_not_shown_where_it_would_only_repeat_the_changes_from_the_parents(tmp_path, phases, kinds):
    options = [{"tokens": "1M"}, {"tokens": "2M", "dropout": 0.1}][:phases]
    further = {f"more{index}": {"from": "a"} | each for index, each in enumerate(options)}
    summary = simulate(tmp_path, study((), runs={"a": {}}, phases=further))
    assert [answer.kind for answer in answers_of(summary)] == kinds


def test_the_closing_text_counts_the_rows_that_a_fine_tune_dropped(tmp_path):
    examples = {"train": 190, "validation": 20, "dropped": {"malformed": 500, "overlong": 290}}
    assert "790 of 1,000 rows" in closing_text(tuned(tmp_path, examples=examples))


def test_scores_by_group_have_a_table_and_their_labels_stay_out_of_git(tmp_path):
    groups = {"islands": {"accuracy": 0.25, "items": 40}, "agreement": {"accuracy": 0.75, "items": 20}}
    quiz = Score(questions(25).figures | {"groups": groups})
    summary = simulate(tmp_path, study((), runs={"a": {}}), extra=lambda _: {"quiz": quiz})
    assert revealed(summary).models["a"].evals["quiz"]["groups"] == groups
    write_summary(tmp_path / "summary.json", summary)
    assert "islands" not in (tmp_path / "summary.json").read_text()
    assert table(summary, "groups")[["group", "value"]].values.tolist() == [["islands", 0.25], ["agreement", 0.75]]


def test_a_score_of_an_earlier_revision_is_not_ranked_with_todays(tmp_path):
    summary = two_runs(tmp_path, lambda name: text(name, {"a": 2.5, "b": 2.0}[name]), scored_earlier=["b"])
    assert verdicts(summary) == {"a": "best", "b": "not ranked"}
    assert summary.comparisons[0].differences == {} and summary.models["b"].law is None

    older = two_runs(tmp_path / "older", lambda name: text(name, 1.0), scored_earlier=["a", "b"])
    newer = two_runs(tmp_path / "newer", lambda name: text(name, 2.0))
    assert older.best and experiments_answer({"HEAD": older, "workspace": newer}).table is None


def test_summaries_of_format_1_get_todays_keys_and_keep_their_scores(tmp_path):
    summaries = {}
    for release in ("format-1", "format-1-13d81cb"):
        folder = REPOSITORY / "tests/stored" / release / "results"
        stored = json.loads((folder / "summary.json").read_text())
        summary = summaries[release] = load_summary(folder)
        write_summary(tmp_path / "summary.json", summary)
        assert summary.format == FORMAT and load_summary(tmp_path).model_dump() == summary.model_dump()
        assert summary.best.model == stored["best"]["model"] == summary.ranking[0].models[0]
        assert all(model.bpb == stored["models"][name]["bpb"] for name, model in summary.models.items())
        assert summary.models["tuned"].against_parent.scores["notes"].second == pytest.approx(
            summary.models["tuned"].bpb
        )
        assert closing_text(summary) and table_files(summary)
        assert len(experiments_answer({"one": summary, "other": summary}).table.records) == 2
    answer = experiments_answer(summaries)
    assert answer.table is None and "another version" in answer.lines[0]
