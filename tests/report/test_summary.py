import io
import json
import re

import numpy as np
import pandas as pd
import pytest
from helpers import REPOSITORY
from results_helpers import simulate, study, true_loss, varied

from lehr.analysis.scores import Score
from lehr.errors import LehrError
from lehr.report import tables
from lehr.report.answers import scaling_markdown
from lehr.report.dashboard import page_data
from lehr.report.summarise import read_curve
from lehr.report.summary_file import load_summary, read_summary, write_summary

NASTY = '=HYPERLINK("x") | <b>50% \\input{y} [\n 1,\n 2\n ]'


@pytest.fixture(scope="module")
def summary(tmp_path_factory):
    return varied(tmp_path_factory.mktemp("varied"), NASTY)


def pairs(summary, factor):
    found = [each for each in summary.comparisons if each.factor == factor]
    return {(each.first.models[0], each.second.models[0]): each for each in found}


def test_a_law_takes_only_cooled_models_of_one_recipe(summary):
    (law,) = summary.laws
    reasons = {name: model.not_fitted for name, model in summary.models.items() if name not in law.models}
    assert reasons == {
        **dict.fromkeys(("bytes1", "bytes2", "bytes3"), "it differs from the models of law 1 in tokenizer"),
        "hot": "it has not cooled down",
        "wild": "it diverged",
        "orphan": "it was skipped",
        "tuned": "it was not trained from scratch in one run",
    }
    assert (law.fit.alpha, law.fit.beta) == pytest.approx((0.3, 0.35), abs=0.02)
    far = law.frontier[-1]
    assert far.loss.value == pytest.approx(true_loss(far.parameters.value, far.tokens.value), rel=0.01)


def test_a_rate_for_each_size_splits_a_law_unless_it_may_vary(tmp_path):
    runs = {f"w{width}": {"model": {"width": width}, "optimizer": {"lr": 1 / width}} for width in (32, 64, 128)}
    (apart,) = simulate(tmp_path / "a", study((32, 64, 128), runs=runs)).laws
    assert apart.fit.verdict == "undetermined"
    assert "differ in optimizer.lr" in apart.notes[0]
    values = study((32, 64, 128), runs=runs, report={"may_vary": ["optimizer.lr"]})
    (together,) = simulate(tmp_path / "b", values).laws
    assert (len(together.models), together.fit.verdict) == (12, "loose")


def test_replicates_and_one_factor_pairs_follow_from_the_specs(summary):
    assert summary.replicates == [["bpe1", "bpe2", "bpe3"], ["bytes1", "bytes2", "bytes3"]]
    assert {each.factor for each in summary.comparisons} == {
        "tokenizer",
        "size",
        "tokens",
        "schedule",
        "fine-tuning",
    }
    assert sorted(pair for pair in pairs(summary, "tokens") if pair[0].startswith("w32")) == [
        ("w32-1", "w32-2"),
        ("w32-2", "w32-4"),
        ("w32-4", "w32"),
    ]
    sizes = pairs(summary, "size")
    assert ("w32-1", "w64-1") in sizes
    assert ("w32-1", "w128-1") not in sizes
    assert "One seed only" in sizes["w32-1", "w64-1"].notes[0]


def test_tokenizers_are_compared_by_the_byte_with_the_text_that_each_saw(summary):
    found, models = pairs(summary, "tokenizer")["bpe1", "bytes1"], summary.models
    change = found.differences["notes"]
    assert (change.measure, change.over, change.better) == ("bpb", ["documents", "seeds"], "first")
    assert (
        change.low
        < true_loss(models["bytes1"].parameters, 1024e3) - true_loss(models["bpe1"].parameters, 1024e3)
        < change.high
    )
    assert (found.first.bytes_seen, found.second.bytes_seen) == (3_072_000, 1_024_000)
    assert found.notes == ["bytes1 saw 67% less text than bpe1."]


def test_losses_by_the_token_are_not_compared_across_tokenizers(tmp_path):
    runs = {
        "a": {},
        "b": {"tokenizer": "bytes", "tokens": 3 * 1_024_000},
        "c": {"optimizer": {"name": "adamw", "lr": 0.001}},
    }
    summary = simulate(tmp_path, study((), runs=runs), extra=lambda _: {"raw": Score({"nats_per_token": 2.0})})
    across = pairs(summary, "tokenizer")["a", "b"]
    assert list(across.differences) == ["notes"]
    assert "as many bytes" in across.notes[0]
    assert list(pairs(summary, "optimizer")["a", "c"].differences) == ["notes", "raw"]


def test_an_uncooled_model_is_not_ranked_against_cooled_ones(summary, tmp_path):
    refused = pairs(summary, "schedule")["w256", "hot"]
    assert refused.differences == {}
    assert "hot has not cooled down" in refused.refused
    best = simulate(tmp_path, study((32,), runs={"hot": {"model": {"width": 512}, "schedule": {"decay": 0}}})).best
    assert (best.model, best.unranked) == ("w32", ["hot"])


def test_a_cooldown_that_repeats_its_trunk_is_no_replicate(tmp_path):
    summary = simulate(tmp_path, study((32,), cooldowns={"again": {"from": "w32", "tokens": 512_000}}))
    assert summary.replicates == []
    assert summary.models["again"].not_fitted == "it is w32 again"


def test_a_phases_epochs_and_its_lora_are_each_one_factor(tmp_path):
    phase = {"from": "a", "epochs": 1, "branch_points": []}
    phases = {"once": phase, "twice": phase | {"epochs": 2}, "adapted": phase | {"method": "lora"}}
    values = study((), runs={"a": {"tokens": "1M"}}, phases=phases)
    del values["defaults"]["tokens"]
    steps = {"once": 50, "twice": 100, "adapted": 50}
    summary = simulate(tmp_path, values, more_facts=lambda name: {"planned_steps": steps.get(name)})
    assert summary.models["twice"].settings["tokens"] == 100 * 6400
    assert list(pairs(summary, "phase.epochs")) == [("once", "twice")]
    assert pairs(summary, "phase.lora")["once", "adapted"].second.label == "rank 16"


def test_several_sources_are_ranked_by_their_mean(tmp_path):
    values = study((32,), sources={"notes": {"path": "notes.txt"}, "more": {"path": "notes.txt"}})
    summary = simulate(tmp_path, values)
    model = summary.models["w32"]
    assert model.bpb == pytest.approx((model.evals["notes"]["bpb"] + model.evals["more"]["bpb"]) / 2)
    assert summary.best.lead.value == pytest.approx(model.bpb - summary.models["w32-4"].bpb)


def test_the_summary_is_strict_json_and_documented(summary, tmp_path):
    write_summary(tmp_path / "summary.json", summary)
    stored = json.loads((tmp_path / "summary.json").read_text(), parse_constant=pytest.fail)
    assert stored == read_summary(tmp_path) == summary.model_dump() and "private" not in stored
    assert load_summary(tmp_path).models == summary.models
    law, sweep, comparison = stored["laws"][0], stored["sweeps"][0], stored["comparisons"][-1]
    assert ("run" in law["frontier"][0], "note" in stored["best"]["lead"]) == (False, False)
    model, fit, series = stored["models"]["w32"], law["fit"], sweep["series"][0]
    blocks = [stored, stored["ranking"][0], stored["best"], stored["compute"], model, model["curve"]]
    blocks += [law, fit, fit["holdout"], fit["measured_frontier"][0], law["frontier"][-1], law["frontier"][-1]["run"]]
    blocks += [sweep, series, series["levels"][0], comparison, comparison["differences"]["notes"]]
    blocks.append(stored["models"]["tuned"]["against_parent"])
    documented = set(re.findall(r"`(\w+)`", (REPOSITORY / "docs/summary.md").read_text()))
    assert {key for block in blocks for key in block} - documented == set()


def test_users_text_stays_text_in_each_table(summary):
    table = pd.read_csv(io.StringIO(tables.table_files(summary)["scaling.csv"])).set_index("model")
    reference = table.loc[f"'{NASTY}"]
    assert (reference["kind"], reference["flops"]) == ("reference", 6 * 124e6 * 2e9)
    assert reference["percent_optimal"] == pytest.approx(100 * 2e9 / (20 * 124e6))
    rows = [line for line in scaling_markdown(summary).splitlines() if line.startswith("|")]
    assert {len(re.findall(r"(?<!\\)\|", row)) for row in rows} == {8}
    assert "\\<b\\>" in rows[-1]
    assert r"50\% \textbackslash{}input\{y\}" in tables.table_files(summary)["scaling.tex"]


def test_metrics_hold_a_few_figures_a_model(summary):
    found = tables.metrics(summary)
    assert set(found["w32"]) == {"bpb", "quiz", "clips"}
    assert found["tuned"]["completion_loss"] == 2


def test_a_long_log_is_thinned_and_keeps_its_scores(tmp_path):
    rows = [{"step": step, "tokens": 10 * step, "loss": step / 1000, "lr": 0.1} for step in range(1, 20_001)]
    rows[4242] |= {"evals": {"notes": 1.5}, "loss": None}
    (tmp_path / "log").write_text("".join(json.dumps(row) + "\n" for row in rows))
    curve = read_curve(tmp_path / "log", offset=5)
    assert (len(curve.loss), curve.tokens[-1], curve.validation) == (100, 200_005, {"notes": [[42_435, 1.5]]})
    assert curve.loss[-1] == pytest.approx(19.9, abs=0.01)


def test_a_score_that_is_not_finite_is_null_and_stops_nothing(tmp_path):
    broken = Score({"bpb": float("inf"), "stderr": float("nan")}, np.array([[np.inf, 1.0], [9.0, 9.0]]))
    values = study((), runs={"a": {}, "b": {"seed": 1, "dropout": 0.1}})
    summary = simulate(tmp_path, values, extra=lambda name: {"notes": broken} if name == "b" else {})
    assert (summary.models["b"].bpb, summary.best.model) == (None, "a")
    assert tables.table_files(summary) and scaling_markdown(summary)


def test_a_later_releases_keys_and_measures_are_kept(summary, tmp_path):
    stored = summary.model_dump() | {"later_law": {"error": 0.01}}
    stored["models"]["w32"] |= {"kind": "later", "energy": 3}
    stored["comparisons"][0]["differences"]["notes"] |= {"measure": "reward", "chance": 0.5}
    (tmp_path / "summary.json").write_text(json.dumps(stored))
    assert read_summary(tmp_path) == stored


def test_a_summary_of_nothing_but_models_is_drawn(tmp_path):
    (tmp_path / "summary.json").write_text(
        json.dumps({"format": 2, "models": {"a": {"kind": "run", "status": "done"}}})
    )
    summary = load_summary(tmp_path)
    assert "error" not in page_data({"bare": summary})["studies"][0]
    assert tables.table_files(summary) and scaling_markdown(summary)


def test_a_law_that_is_not_pinned_names_shapes_without_building_a_model(tmp_path, monkeypatch):
    monkeypatch.setattr("lehr.analysis.laws.profile_of", pytest.fail)
    assert "2x144x1" in simulate(tmp_path, study((32, 64, 96))).laws[0].fit.advice[-1]


def test_a_summary_that_lacks_a_key_is_refused_with_its_name(summary, tmp_path):
    stored = summary.model_dump()
    del stored["models"]["w32"]["status"]
    (tmp_path / "summary.json").write_text(json.dumps(stored))
    with pytest.raises(LehrError, match=r"summary\.json.*models\.w32\.status"):
        read_summary(tmp_path)
