import json
import re
import shutil
from statistics import fmean

import pytest
from results_helpers import simulate, study, true_loss
from ruamel.yaml import YAML
from typer.testing import CliRunner

from lehr.analysis.laws import Member, ShapeFamily
from lehr.cli import app
from lehr.errors import LehrError
from lehr.model.profiles import profile_of
from lehr.params.load import read_yaml
from lehr.params.model import Shape
from lehr.pipeline.plan.build import make_plan
from lehr.pipeline.project import Project
from lehr.report.answers import closing_text
from lehr.report.points import read_points
from lehr.report.summary_file import load_summary, write_summary
from lehr.report.tables import table_files

PARAMS = """# My study.
sources: {en: {path: notes.txt}, de: {path: notes.txt}}
tokenizers:
  bpe: {train_on: [en], vocab_size: 512}
  bytes: {kind: bytes}
defaults:
  tokenizer: bpe
  mixture: {en: 1}
  schedule: {decay: 0.25}
  tokens: 1M
  branch_points: [500k]

runs:        # Keep   this.
    base:
        optimizer: {lr: 3e-4}   # Tuned.

# About the report.
report: {prompts: [Once]}
"""


def lehr(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    root, values = tmp_path_factory.mktemp("finished"), study(runs={"hot": {"schedule": {"decay": 0}}})
    summary = simulate(root, values)
    write_summary(root / "results/summary.json", summary)
    (root / "results/scaling.csv").write_text(table_files(summary)["scaling.csv"])
    values["runs"] |= {"next": {"model": {"width": 512}, "tokens": "2.56M"}, "odd": {"optimizer": {"name": "adamw"}}}
    YAML().dump(values, root / "params.yaml")
    return root


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "params.yaml").write_text(PARAMS)
    (tmp_path / "notes.txt").write_text("Notes.")
    monkeypatch.chdir(tmp_path)
    return Project.here()


def test_fit_gives_the_reports_law_from_its_summary_and_its_table(finished, monkeypatch):
    monkeypatch.chdir(finished)
    law = json.loads((finished / "results/summary.json").read_text())["laws"][0]["fit"]
    for source in ([], ["results/scaling.csv"]):
        found = json.loads(lehr("fit", *source, "--json"))
        assert [found[key] for key in ("E", "A", "B", "alpha", "beta", "points")] == pytest.approx(
            [law[key] for key in ("E", "A", "B", "alpha", "beta", "points")]
        )


def test_predict_answers_for_a_budget_and_for_planned_runs(finished, monkeypatch):
    monkeypatch.chdir(finished)
    (optimum,) = json.loads(lehr("predict", "--json"))["optima"]
    run, advice = optimum["run"], lehr("predict")
    assert optimum["times"] == pytest.approx(10)
    assert f"width {run['model']['width']} " in advice and f"{run['loss']['value']:.3f}" in advice
    assert "1e+40 FLOPs" in lehr("predict", "--compute", "1e40")
    planned, odd, given = json.loads(lehr("predict", "next", "odd", "1M:30M", "--json"))["predictions"]
    assert planned["loss"]["value"] == pytest.approx(true_loss(planned["parameters"], 2.56e6), rel=0.005)
    assert (planned["notes"], given["tokens"]) == ([], 30e6)
    assert "differs from the fitted runs in optimizer" in odd["notes"][0]
    for arguments, message in (
        (["nxt"], "Did you mean 'next'"),
        (["--compute", "lots"], "--compute: 'lots'"),
        (["1M:"], "is not PARAMETERS"),
    ):
        with pytest.raises(LehrError, match=message):
            lehr("predict", *arguments)


def test_predict_adds_the_run_that_it_advises(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(finished, tmp_path / "copy"))
    before = (tmp_path / "copy/params.yaml").read_text()
    (optimum,) = json.loads(lehr("predict", "--json"))["optima"]
    for arguments, message in ((["next"], "neither runs"), (["--from", "results/scaling.csv"], "how its runs were")):
        with pytest.raises(LehrError, match=message):
            lehr("predict", "--add", *arguments)
    assert (tmp_path / "copy/params.yaml").read_text() == before

    assert "Added 1 run" in lehr("predict", "--add", "--name", "advised")
    planned = make_plan(Project.here()).models["advised"]
    assert planned.parameters == optimum["run"]["parameters"] == pytest.approx(optimum["parameters"]["value"], rel=0.1)
    tokens = planned.training.curve.steps * planned.training.batch_tokens
    assert tokens * planned.profile.flops_per_token(planned.context) == pytest.approx(optimum["flops"], rel=0.01)
    (prediction,) = json.loads(lehr("predict", "advised", "--json"))["predictions"]
    assert prediction["notes"] == []
    assert prediction["loss"]["value"] == pytest.approx(true_loss(planned.parameters, tokens), rel=0.005)
    assert "already" in lehr("predict", "--add", "--name", "advised")


def test_each_stop_of_the_pages_slider_is_the_run_that_its_command_adds(finished, monkeypatch):
    monkeypatch.chdir(finished)
    stops = [optimum for optimum in load_summary(finished / "results").laws[0].frontier if optimum.run]
    budgets = [part for stop in stops for part in ("--compute", f"{stop.times:.3g}x")]
    optima = json.loads(lehr("predict", "--json", *budgets))["optima"]
    assert len(stops) == 13
    assert [(each["run"]["model"], each["run"]["tokens"]) for each in optima] == [
        (stop.run.model, stop.run.tokens) for stop in stops
    ]
    assert lehr("predict", "--compute", "1x").startswith("With the compute of the largest run, w256 (")


def test_added_runs_stand_beside_what_was_predicted_even_if_they_are_not_the_largest(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    YAML().dump(study(), tmp_path / "params.yaml")
    summary, predicted = simulate(tmp_path, study()), {}
    for name, budget in (("small", "0.2x"), ("big", "3x")):
        write_summary(tmp_path / "results/summary.json", summary)
        lehr("predict", "--add", "--name", name, "--compute", budget)
        predicted[name] = json.loads(lehr("predict", name, "--json"))["predictions"][0]["loss"]
        summary = simulate(tmp_path, read_yaml(tmp_path / "params.yaml"))
    checks = summary.laws[0].checks
    assert {check.model: check.predicted.model_dump() for check in checks} == predicted
    assert [check.measured for check in checks] == [summary.models[name].bpb for name in predicted]
    assert f"small was predicted to score {predicted['small']['value']:.3f}" in closing_text(summary)


def test_an_added_run_cools_down_even_if_the_ladders_trunks_leave_that_to_their_cooldowns(tmp_path, monkeypatch):
    values = study()
    values["defaults"]["schedule"]["decay"] = 0
    write_summary(tmp_path / "results/summary.json", simulate(tmp_path, values))
    YAML().dump(values, tmp_path / "params.yaml")
    monkeypatch.chdir(tmp_path)
    assert "differs" not in lehr("predict", "--add", "--name", "advised")
    curve = make_plan(Project.here()).models["advised"].training.curve
    assert curve.cooled and curve.stable / curve.steps == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(
    "ladder",
    [
        [{"layers": 1, "width": width, "heads": 2, "feed_forward": 2 * width} for width in (16, 40, 96)],
        [{"layers": width // 64, "width": width} for width in (128, 256, 512)],
        [
            {"layers": width // 32, "width": width, "heads": width // 32, "kv_heads": width // 64}
            for width in (64, 128, 256)
        ],
        [{"layers": layers, "width": 96, "heads": 3, "experts": 4, "expert_width": 64} for layers in (2, 4, 8)],
    ],
)
def test_an_advised_shape_can_be_built_and_keeps_the_ladders_proportions(ladder):
    def member(shape):
        profile = profile_of(shape, 512)
        return Member(shape, profile.non_embedding_parameters, profile.parameters - profile.non_embedding_parameters)

    family, largest = ShapeFamily({str(shape): member(Shape(**shape)) for shape in ladder}), Shape(**ladder[-1])
    size = profile_of(largest, 512).parameters
    for times in (0.001, 1, 2.5, 10, 100):
        shape = Shape.model_validate(family.shape_for(times * size).full())
        assert shape.hidden / shape.width == largest.hidden / largest.width
        assert times < 1 or profile_of(shape, 512).parameters == pytest.approx(times * size, rel=0.2)
    assert family.shape_for(size) == largest


def test_a_law_that_is_not_pinned_down_prints_no_single_numbers(tmp_path):
    rows = [f"{n},{d},{true_loss(n, d)}" for n in (1e5, 2e5, 4e5) for d in (1e6, 2e6, 4e6)]
    (tmp_path / "few.csv").write_text("\n".join(["parameters,tokens,loss", *rows]))
    printed = lehr("fit", tmp_path / "few.csv")
    assert "do not pin a scaling law down" in printed
    assert "Add a size of about 800k parameters" in printed
    assert "L = " not in printed and "cannot tell what to train" in printed
    (tmp_path / "few.csv").write_text("\n".join(["parameters,tokens,loss", *rows[:3]]))
    with pytest.raises(LehrError, match="cannot determine a law"):
        lehr("fit", tmp_path / "few.csv", "--json")


@pytest.mark.parametrize(
    "table",
    [
        "parameters,tokens,loss\n124000,2500000000,3.125\n1500000,1e10,2.5\n",
        '\ufeffMy runs\r\n\r\nLoss,Parameters,Tokens\r\n3.125,"124,000",2.5B\r\n2.5,"1,500,000",10B\r\n,,\r\n',
        "parameters;tokens;loss\n124.000;2,5E+09;3,125\n1.500.000;1,0E+10;2,500\n",
        "parameters;tokens;loss\n124.000;2.500.000.000;3,125\n1500000;10000000000;2,5\n",
        "parameters\ttokens\tloss\n124\u202f000\t2 500 000 000\t3,125\n1'500'000\t10_000_000_000\t2,5\n",
    ],
)
def test_tables_read_the_same_however_they_were_saved(tmp_path, table):
    (tmp_path / "runs.csv").write_bytes(table.encode())
    found = [(each.parameters, each.tokens, each.loss) for each in read_points(tmp_path / "runs.csv").points]
    assert found == [(124e3, 2.5e9, 3.125), (1.5e6, 1e10, 2.5)]


@pytest.mark.parametrize("cell", ["", "nan", "inf", "-2", "0", "2.1.3", "n/a"])
def test_a_bad_cell_is_named(tmp_path, cell):
    (tmp_path / "runs.csv").write_text(f"parameters,tokens,loss\n1e6,1e8,2.5\n2e6,1e8,{cell}\n")
    with pytest.raises(LehrError, match="line 3: loss should be a number above 0"):
        read_points(tmp_path / "runs.csv")


RUNS = [(size, tokens, round(true_loss(size, tokens), 3)) for size in (1e5, 3e5, 9e5) for tokens in (1e6, 4e6, 16e6)]


def table_of_runs(folder, header="run,parameters,tokens,loss", last_row=None, slip=("", "")):
    rows = [f"r{index},{size / 1e6:.3f}M,{tokens:.0f},{loss:.3f}" for index, (size, tokens, loss) in enumerate(RUNS)]
    (folder / "runs.csv").write_text("\n".join([header, *rows, last_row or ""]).replace(*slip, 1))
    return folder / "runs.csv"


def last_row(label, combine):
    return ",".join([label, *(f"{combine(column):.3f}" for column in zip(*RUNS, strict=True))])


@pytest.mark.parametrize(
    ("table", "options"),
    [
        ({"header": "run,N,D,loss"}, {}),
        ({"header": "run,n,d,L"}, {"size": "N"}),
        ({"header": "run,weights,seen,nll"}, {"size": "weights", "tokens": "seen", "loss": "nll"}),
        ({"last_row": last_row("Total", sum)}, {}),
        ({"last_row": "Average:,,,2.0"}, {}),
        ({"slip": (f"{RUNS[4][2]:.3f}", f'"{RUNS[4][2]:.3f}"'.replace(".", ","))}, {}),
    ],
)
def test_other_column_names_a_total_and_a_stray_comma_leave_the_runs_as_they_are(tmp_path, table, options):
    found = read_points(table_of_runs(tmp_path, **table), **options)
    assert [(each.parameters, each.tokens, each.loss) for each in found.points] == RUNS
    assert ["line 11" in note for note in found.notes] == [True] * ("last_row" in table)


@pytest.mark.parametrize(
    ("table", "named"),
    [
        ({"last_row": last_row("Gesamt", sum)}, "line 11"),
        ({"last_row": last_row("", fmean)}, "line 11"),
        ({"last_row": last_row("All", lambda column: sum(column) if column[0] > 100 else fmean(column))}, "line 11"),
        ({"slip": ("r0,", last_row("Average of 9", fmean) + "\nr0,")}, "line 2"),
        ({"slip": (f"{RUNS[4][2]:.3f}", f"{RUNS[4][2] * 1000:.0f}")}, "line 6"),
        ({"slip": ("0.300M", '"0,3M"')}, "line 5"),
        ({"header": "run,parameters,seen,loss"}, "--tokens"),
    ],
)
def test_a_row_that_is_no_run_is_named(tmp_path, table, named):
    with pytest.raises(LehrError, match=named):
        read_points(table_of_runs(tmp_path, **table))


def test_sweep_adds_a_grid_and_changes_no_other_line(project):
    axes = ["tokenizer=bpe,bytes", "mixture=en,en:3+de", "size=1x32,2x64", "seed=0,1"]
    assert "Would add 16 runs" in lehr("sweep", *axes, "--from", "base", "--dry-run")
    assert (project.root / "params.yaml").read_text() == PARAMS
    lehr("sweep", *axes, "--from", "base")
    lines = (project.root / "params.yaml").read_text().splitlines()
    assert [line for line in lines if not line.startswith("    base-")] == PARAMS.splitlines()
    assert lines[-4].startswith("    base-")
    run = make_plan(project).params.runs["base-bytes-en3_de-l1w32-seed1"]
    assert (run.tokenizer, run.mixture, run.model.width, run.seed) == ("bytes", {"en": 3, "de": 1}, 32, 1)
    assert run.optimizer.lr == 3e-4
    assert "already" in lehr("sweep", *axes, "--from", "base")


def test_a_sweep_writes_no_empty_block(project):
    sized = PARAMS.replace("defaults:\n", "defaults:\n  model: {layers: 1, width: 32, context: 64}\n")
    (project.root / "params.yaml").write_text(sized)
    printed = lehr("sweep", "tokenizer=bpe,bytes", "--dry-run")
    assert "Would add 2 runs" in printed and "{}" not in printed


def test_a_ladders_cooldowns_end_at_each_budget_with_the_trunks_shape(project):
    lehr("sweep", "size=1x32,2x64", "--budgets", "5x,20x,10x")
    models = make_plan(project).models
    for name, times in (("l2w64-5x", 5), ("l2w64-10x", 10), ("l2w64", 20), ("l1w32-5x", 5)):
        curve = models[name].training.curve
        batch = models[name].training.batch_tokens
        assert curve.steps * batch == pytest.approx(times * models[name].parameters, abs=batch / 2)
        assert curve.stable / curve.steps == pytest.approx(0.75, abs=0.01)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model.widht=32,64"], "Did you mean 'width'?"),
        (["tokenizer=bpe,gpt"], "there is no tokenizer 'gpt'"),
        (["seed"], "is not KEY=A,B"),
        (["seed=0,0"], "given twice"),
        (["size=big"], "is not LAYERSxWIDTH"),
        (["schedule.name=cosine", "--budgets", "1M,2M"], "needs schedule.name: wsd"),
        (["seed=1", "--budgets", "1M,1000k"], "too near another"),
        ([f"{key}={','.join(map(str, range(40)))}" for key in ("seed", "data_seed")], "the limit is 1,000"),
    ],
)
def test_a_bad_sweep_writes_nothing(project, arguments, message):
    with pytest.raises(LehrError, match=re.escape(message)):
        lehr("sweep", *arguments)
    assert (project.root / "params.yaml").read_text() == PARAMS
