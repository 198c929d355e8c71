"""A flagged score is respected by everything that ranks, compares or fits."""

import io

import numpy as np
import pandas as pd
import pytest
from results_helpers import lossy, simulate, study

from lehr.analysis.scores import Score
from lehr.errors import LehrError
from lehr.export.card import Card
from lehr.report import tables
from lehr.report.answers import closing_text, scaling_markdown
from lehr.report.points import read_points
from lehr.report.summary_file import write_summary


@pytest.fixture(scope="module")
def summary(tmp_path_factory):
    return lossy(tmp_path_factory.mktemp("lossy"))


def test_a_tokenizer_that_loses_text_is_never_ranked_compared_or_fitted(summary):
    cheat = summary.models["cheat"]
    assert cheat.bpb < summary.models["w32"].bpb
    assert [(flag.label, flag.scores) for flag in cheat.flags] == [("loses text", ["notes"])]
    assert (summary.best.model, summary.best.unranked) == ("w32", ["cheat"])
    assert cheat.law is None and "loses 94.0% of the text of notes" in cheat.not_fitted
    (comparison,) = [each for each in summary.comparisons if each.factor == "tokenizer"]
    assert list(comparison.differences) == ["other"]
    assert comparison.withheld["notes"].startswith("cheat's tokenizer loses 94.0%")


def test_the_tables_say_so_and_give_other_programs_no_figure_to_sort(summary):
    for text in (closing_text(summary), scaling_markdown(summary)):
        assert "w32 is the best," in text and "Not ranked: cheat." in text and "cheat's tokenizer loses 94.0%" in text
    assert "loses text, not ranked" in tables.table_files(summary)["scaling.tex"]
    table = pd.read_csv(io.StringIO(tables.table_files(summary)["scaling.csv"])).set_index("model")
    assert (table["bpb"].idxmin(), table["evals.notes"].idxmin()) == ("w32", "w32")
    assert tables.metrics(summary)["cheat"] == {"other": 3.0, "flags": "loses text"}


def test_the_card_says_so(summary):
    manifest = {"facts": {"parameters": 1}, "versions": {}}
    lineage = [{"name": "cheat", "section": "runs", "settings": {}, "data": {}}]
    card = Card("cheat", lineage, manifest, summary.models["cheat"].evals)
    assert "its tokenizer loses 94.0% of the text of notes" in card.text("transformers")
    partly_seen = Card("cheat", lineage, manifest, {"quiz": {"accuracy": 0.5, "seen": 190, "unseen": 50}})
    assert "190 of the 240" in partly_seen.text("transformers")


@pytest.mark.parametrize("figure", ["truncated", "fewer_shots"])
def test_a_score_on_cut_prompts_is_never_shown_as_one_on_whole_ones(tmp_path, figure):
    cut = {"accuracy": 0.5, "context": 32, figure: 1234}
    scores = {"quiz": Score(cut), "whole": Score(cut | {figure: 0})}
    summary = simulate(tmp_path, study((32,)), extra=lambda _: scores)
    assert [(flag.label, flag.scores) for flag in summary.models["w32"].flags] == [("cut prompts", ["quiz"])]
    lineage = [{"name": "w32", "section": "runs", "settings": {}, "data": {}}]
    card = Card("w32", lineage, {"facts": {"parameters": 1}, "versions": {}}, {"quiz": cut})
    for text in (closing_text(summary), scaling_markdown(summary), card.text("transformers")):
        assert "1,234" in text
    files = tables.table_files(summary)
    for name in ("scaling.tex", "scaling.csv", "tables/tasks.csv", "tables/tasks.md", "tables/scores.tex"):
        assert "cut prompts (quiz)" in files[name]
    assert all(("quiz" in line) == ("cut prompts" in line) for line in files["tables/means.csv"].splitlines())
    assert tables.metrics(summary)["w32"]["flags"] == "cut prompts (quiz)"


def test_a_flag_on_another_score_leaves_the_ranking_alone_but_bars_a_law_of_that_score(tmp_path):
    summary = simulate(tmp_path, study((32,)), extra=lambda _: {"greek": Score({"bpb": 0.1, "lost_text": 0.5})})
    assert (summary.best.model, summary.best.unranked) == ("w32", [])
    assert "of the text of greek" in closing_text(summary)
    write_summary(tmp_path / "summary.json", summary)
    with pytest.raises(LehrError, match="no law can be fitted to greek"):
        read_points(tmp_path / "summary.json", loss="greek")


def test_where_every_model_loses_text_none_is_best(tmp_path):
    summary = simulate(tmp_path, study((32,)), extra=lambda _: {"notes": Score({"bpb": 0.1, "lost_text": 0.5})})
    assert (summary.best, summary.laws) == (None, [])
    assert all(each.refused for each in summary.comparisons)
    assert "best" not in closing_text(summary)


def test_runs_that_all_stayed_hot_are_ranked_among_themselves_and_not_fitted(tmp_path):
    runs = {f"hot{width}": {"model": {"width": width}, "schedule": {"decay": 0}} for width in (32, 64)}
    summary = simulate(tmp_path, study((), runs=runs))
    assert (summary.best.model, summary.best.unranked, summary.laws) == ("hot64", [], [])


def test_a_decay_of_one_step_is_no_cooldown_and_one_of_the_whole_run_is(tmp_path):
    runs = {"step": {"schedule": {"decay": 6400}}, "whole": {"schedule": {"decay": 1.0}}}
    models = simulate(tmp_path, study((), runs=runs)).models
    assert (models["step"].not_ranked, models["step"].not_fitted) == ("it has not cooled down",) * 2
    assert (models["whole"].law, models["whole"].settings["schedule.decay"]) == (1, models["whole"].tokens)


def test_scores_without_spread_name_no_winner(tmp_path):
    def copies(name):
        bpb, sizes = {"a": 2.0, "b": 1.9}[name], np.full(9, 100.0)
        return {"notes": Score({"bpb": bpb, "stderr": 0.0}, np.stack([bpb * sizes, sizes]))}

    summary = simulate(tmp_path, study((), runs={"a": {}, "b": {"optimizer": {"lr": 0.5}}}), extra=copies)
    assert [flag.label for flag in summary.models["b"].flags] == ["no error bar"]
    assert (summary.best.lead.low, summary.best.lead.better) == (None, None)
    assert summary.best.lead.verdict == "untested" and "untested" in closing_text(summary).splitlines()[0]


def test_a_law_number_is_read_back_after_pandas_saved_the_table(summary, tmp_path):
    (tmp_path / "ours.csv").write_text(tables.table_files(summary)["scaling.csv"])
    pd.read_csv(tmp_path / "ours.csv").to_csv(tmp_path / "theirs.csv", index=False)
    assert ",1.0," in (tmp_path / "theirs.csv").read_text()
    ours, theirs = (read_points(tmp_path / name).points for name in ("ours.csv", "theirs.csv"))
    assert len(ours) == len(theirs) == 4
