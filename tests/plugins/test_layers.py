"""Mixers and feed-forwards from a project's own file."""

import json
import re
import shutil

import pytest
import torch
from helpers import REPOSITORY, Sandbox
from plugin_helpers import edit, with_ideas
from ruamel.yaml import YAML

import lehr
from lehr.commands.smoke import write_trial
from lehr.commands.sweep import sweep
from lehr.errors import LehrError
from lehr.pipeline.plan.build import make_plan
from lehr.pipeline.project import Project

MODEL = {"layers": 2, "pattern": "XA", "mixer": {"name": "ShortConv", "kernel": 3}, "mlp": "SquaredRelu"}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    sandbox = with_ideas(Sandbox(tmp_path_factory.mktemp("plugins") / "project"))
    sandbox.set(runs={"small": {"model": MODEL}}, sft={"tuned": {"from": "small", "pairs": "data/pairs.jsonl"}})
    sandbox.build()
    return sandbox


def test_it_learns_and_is_counted_right(trained, monkeypatch):
    monkeypatch.chdir(trained.root)
    model, rows = lehr.load("small").model, trained.rows("small")
    assert rows[-1]["loss"] < 0.6 * rows[0]["loss"]
    assert model.blocks[0].mixer.layer.conv.kernel_size == (3,)
    real = sum(parameter.numel() for parameter in model.parameters())
    planned = make_plan(trained.project).models["small"].profile.parameters
    assert trained.facts("models/small")["parameters"] == real
    assert planned == real + 2 * 32 * (320 - model.vocab_size)  # The text may give fewer tokens than were asked for.


def test_generation_needs_no_cache_in_the_plugin(trained, monkeypatch):
    monkeypatch.chdir(trained.root)
    model, ids = lehr.load("small").model, torch.randint(300, (2, 9))
    with torch.no_grad():
        logits = model.decode(ids[:, :4], cache := model.new_cache())
        for end in range(5, 10):
            logits = model.decode(ids[:, end - 1 : end], cache)
            torch.testing.assert_close(logits, model.logits(ids[:, :end])[:, -1], atol=1e-4, rtol=1e-4)


def test_lora_is_merged_into_its_projections(trained, monkeypatch):
    monkeypatch.chdir(trained.root)
    before, after = (lehr.load(name).model.blocks[0].mixer.layer for name in ("small", "tuned"))
    assert not torch.equal(before.out.weight, after.out.weight)
    assert torch.equal(before.conv.weight, after.conv.weight)
    assert not trained.facts("models/tuned")["packed"]


def test_a_model_from_elsewhere_runs_only_code_that_the_user_names(trained, tmp_path, monkeypatch, capsys):
    folder = shutil.copytree(trained.results / "models/small", tmp_path / "download")
    (folder / "ideas.py").write_text("open('ran', 'w')\n")
    (folder / "params.yaml").write_text("plugins: [ideas.py]\n")
    monkeypatch.chdir(folder)
    with pytest.raises(LehrError, match=r"ShortConv and SquaredRelu, from ideas\.py.*--plugin"):
        lehr.load(".")
    assert not (folder / "ran").exists()

    (tmp_path / "mine.py").write_text((trained.root / "ideas.py").read_text())
    assert lehr.load(".", plugins=[tmp_path / "mine.py"]).generate("The fox", max_tokens=4)
    assert "changed" not in capsys.readouterr().err
    (tmp_path / "mine.py").write_text((trained.root / "ideas.py").read_text().replace(".square())", ")"))
    lehr.load(".", plugins=[tmp_path / "mine.py"])
    assert "the feed-forward SquaredRelu in mine.py has changed" in capsys.readouterr().err


def test_a_plain_models_config_has_no_new_keys(sandbox):
    sandbox.build("models/small")
    stored = json.loads((REPOSITORY / "tests/stored/format-1/results/models/plain/config.json").read_text())
    config = sandbox.read("models/small/config.json")
    assert (config.keys(), config["model"].keys()) == (stored.keys(), stored["model"].keys())


LAYER = """
@plugin.{kind}
class Idea(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.out = nn.Linear(shape.width, shape.width)
        nn.init.zeros_(self.out.weight)

    def forward(self, x{more}):
        return {body}
"""


@pytest.mark.parametrize(
    ("kind", "more", "body", "message"),
    [
        ("mixer", "", "self.out(x.roll(-1, 1))", "Idea in ideas.py is not causal: token 1"),
        ("mixer", "", "self.out(x - x.mean(0))", "lets one sequence of a batch change"),
        ("mixer", "", "x[..., :3]", r"must return the shape of its input, \[2, 12, 32\], and returns \[2, 12, 3\]"),
        ("mixer", "", "self.typo(x)", r"ideas.py, line \d+: Idea fails at width 32: AttributeError"),
        ("mixer", ", state", "x.cumsum(1)", "gives token 1 another output in generation"),
        ("feed_forward", "", "x.cumsum(1)", "mixes positions"),
    ],
)
def test_a_faulty_layer_is_refused_before_any_work(sandbox, kind, more, body, message):
    key = "mixer" if kind == "mixer" else "mlp"
    with_ideas(sandbox, LAYER.format(kind=kind, more=more, body=body)).set(runs={"small": {"model": {key: "Idea"}}})
    with pytest.raises(LehrError, match=rf"runs\.small\.model\.{key}: .*{message}"):
        sandbox.statuses()


def test_a_mixer_may_take_positions_and_keep_its_own_cache(sandbox):
    code = """
@plugin.mixer
class Sums(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.heads = shape.query_heads

    def forward(self, x, positions, state):
        sums = positions.rotate(x.unflatten(-1, (self.heads, -1))).flatten(-2).cumsum(1)
        if state is not None:
            sums = sums + state.get("sum", 0)
            state["sum"] = sums[:, -1:]
        return sums
"""
    assert "models/small" in with_ideas(sandbox, code).set(runs={"small": {"model": {"mixer": "Sums"}}}).statuses()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"mixer": "ShortConf"}, "model.mixer: there is no mixer 'ShortConf'. Did you mean 'ShortConv'"),
        ({"mixer": "SquaredRelu"}, "There is the feed-forward SquaredRelu in ideas.py"),
        ({"mixer": {"name": "ShortConv", "kernal": 2}}, "model.mixer.kernal: unknown setting. Did you mean 'kernel'"),
        ({"mixer": {"name": "ShortConv", "kernel": "wide"}}, "model.mixer.kernel: should be a valid integer"),
        ({"mixer": {"kernel": 2}}, "model.mixer.name: is required"),
        ({"mixer": "ShortConv", "pattern": "AX"}, "model.pattern: gives no layer an X"),
        ({"pattern": "X"}, "model.mixer: is required"),
        ({"mlp": "SquaredRelu", "experts": 4}, "model.mlp: cannot go with `experts`"),
        ({"mlp": "SquaredRelu", "weights": "ternary"}, "model.weights: cannot be ternary"),
    ],
)
def test_a_wrong_setting_names_its_key(sandbox, model, message):
    with pytest.raises(LehrError, match=message):
        with_ideas(sandbox).set(runs={"small": {"model": model}}).statuses()


@pytest.mark.parametrize("model", [{"mixer": "ShortConv"}, {"mlp": "SquaredRelu"}])
def test_it_is_not_exported(sandbox, model):
    with_ideas(sandbox).set(runs={"small": {"model": model}}, exports={"out": {"from": "small"}})
    with pytest.raises(LehrError, match="small cannot be exported as hf"):
        sandbox.statuses()


def test_a_faulty_file_is_named_with_its_line(sandbox):
    with_ideas(sandbox).set(runs={"small": {"model": {"mixer": "ShortConv"}}})
    edit(sandbox, "import torch\n", "import torch\nimport no_such_package\n")
    with pytest.raises(LehrError, match=r"ideas\.py, line 4: it cannot be loaded: ModuleNotFoundError"):
        sandbox.statuses()
    edit(sandbox, "import no_such_package", "def broken(:")
    with pytest.raises(LehrError, match=r"ideas\.py, line 4: it cannot be loaded: SyntaxError"):
        sandbox.statuses()
    (sandbox.root / "ideas.py").unlink()
    with pytest.raises(LehrError, match=r"plugins: .*ideas\.py does not exist"):
        sandbox.statuses()


def test_the_smoke_run_finds_the_file(sandbox):
    trial = write_trial(with_ideas(sandbox).set(runs={"small": {"model": MODEL}}).project)
    shape = make_plan(Project(trial, trial / ".work")).models["small"].shape
    assert (shape.mixer.name, shape.mlp.name) == ("ShortConv", "SquaredRelu")


def test_a_sweep_reaches_inside_a_plugin_that_was_named_alone(sandbox):
    with_ideas(sandbox).set(runs={"small": {"model": {"mixer": "ShortConv"}}})
    sweep(sandbox.project, ["model.mixer.kernel=2,5"], "small", "try", "", dry_run=False)
    runs = YAML().load(sandbox.root / "params.yaml")["runs"]
    mixers = [run["model"]["mixer"] for name, run in runs.items() if name != "small"]
    assert mixers == [{"name": "ShortConv", "kernel": 2}, {"name": "ShortConv", "kernel": 5}]


def test_the_manuals_walk_ends_in_a_difference_with_an_interval(sandbox):
    page = (REPOSITORY / "docs/plugins.md").read_text()
    code = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    assert len(code.splitlines()) <= 20
    (sandbox.root / "ideas.py").write_text(code)
    sandbox.params["runs"] = {}
    sandbox.set(plugins=["ideas.py"], defaults={"tokens": 1280})
    axes = re.search(r"lehr sweep --name try (.*)", page)[1].split()
    sweep(sandbox.project, axes, None, "try", "", dry_run=False)
    assert len(YAML().load(sandbox.root / "params.yaml")["runs"]) == 6
    sandbox.build()
    (comparison,) = sandbox.read("summary.json")["comparisons"]
    assert (comparison["factor"], comparison["paired"]) == ("model.mlp", True)
    assert {comparison[side]["label"] for side in ("first", "second")} == {"built-in", "SquaredRelu, ratio 4.5"}
    difference = comparison["differences"]["notes"]
    assert difference["low"] < difference["value"] < difference["high"]
