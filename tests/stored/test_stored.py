"""What a release stored still opens, whole. Each format's folder is a project as that release left it."""

import json
import shutil
from collections import defaultdict

import numpy as np
import pytest
from pydantic import BaseModel
from stored_projects import FIRST, LATER, copy_of

import lehr
from lehr.commands.settings_reference import blocks
from lehr.data.tokens.shards import open_shards
from lehr.data.tokens.tokenizer import Tokenizer
from lehr.errors import LehrError
from lehr.evaluate.scorer import score_text
from lehr.params.load import load_params
from lehr.report.summary_file import read_summary
from lehr.train.checkpoint.on_disk import Checkpoint
from lehr.train.ranks import Ranks
from lehr.train.step import Stepper

MODELS = [folder for project in (FIRST, LATER) for folder in sorted(project.glob("results/models/*"))]


@pytest.fixture
def stored(tmp_path):
    return copy_of(FIRST, tmp_path)


@pytest.mark.parametrize("folder", MODELS, ids=lambda folder: f"{folder.parents[2].name}-{folder.name}")
def test_a_model_loads_and_scores_as_it_did(folder):
    from lehr.data.corpus.parts import documents

    results = folder.parent.parent
    speaker = lehr.load(folder, plugins=[LATER / "ideas.py"])
    texts = list(documents(results / "sources/notes", "validation"))
    recorded = read_summary(results)["models"][folder.name]["evals"]["notes"]["bpb"]
    assert score_text(speaker.model, speaker.tokenizer, texts, Ranks())["bpb"] == pytest.approx(recorded, abs=1e-4)


def test_shards_decode_to_the_text():
    (shard,) = open_shards(FIRST / "results/shards/bpe/notes")
    texts = (
        Tokenizer(FIRST / "results/tokenizers/bpe").decode(shard.read(0, len(shard)).tolist()).split("<|endoftext|>")
    )
    assert {json.loads(line)["text"] for line in (FIRST / "data/notes.jsonl").read_text().splitlines()} > set(texts[1:])


def test_checkpoints_resume(stored, capsys):
    recorded = [row["loss"] for row in stored.rows("plain")[4:]]
    stored.set(cooldowns={"again": {"from": "plain", "tokens": 256}}, runs={"trits": {"tokens": 640}})
    stored.set(phases={"senses": {"tokens": 640}}).build("models/again", "models/trits", "models/senses")
    assert [row["loss"] for row in stored.rows("again")] == pytest.approx(recorded, abs=1e-4)
    assert capsys.readouterr().err.count("resuming from step 8 of 10") == 2


@pytest.mark.parametrize(
    ("project", "generations"),
    [
        (FIRST, [["plain", "senses", "tuned", "trits"]]),
        (LATER, [["liked"], ["tuned"], ["plain", "scaled", "idea", "cooled", "senses", "onward"]]),
    ],
    ids=["ccac724", "13d81cb"],
)
def test_the_same_input_still_gives_the_same_output(tmp_path, project, generations):
    """If this fails on purpose, raise the stage kind's revision, and store a project of the new one beside these.

    CPUs round differently, and a fine-tune magnifies that. So the youngest models come first, from stored parents.
    """
    stored = copy_of(project, tmp_path)
    stored.statuses()  # sources.lock is then all that tells of the defaults that they had.
    for names in generations:
        models = {f"models/{name}" for name in names}
        gone = [stored.results] if names == generations[-1] else [stored.results / model for model in models]
        for folder in (*gone, stored.project.work):
            shutil.rmtree(folder)
        assert stored.build(*models) >= models
        for name in names:
            log = (project / f"results/models/{name}/train.jsonl").read_text()
            before = [json.loads(line)["loss"] for line in log.splitlines()]
            # A vote that rounds the other way on another CPU moves a ternary weight a whole step.
            tolerance = 0.05 if name == "trits" else 2e-3
            assert [row["loss"] for row in stored.rows(name)] == pytest.approx(before, abs=tolerance), name
    for file in project.glob("results/shards/*/*/**/*.npy"):
        assert np.array_equal(np.load(file), np.load(stored.root / file.relative_to(project))), file


def test_the_summary_draws(stored):
    stored.lehr("dashboard", "results/summary.json")
    assert any("trits" in page.read_text() for page in stored.root.glob("**/dashboard.html"))


def test_the_file_of_every_setting_has_them_all_and_plans(stored):
    used = defaultdict(set)

    def note(value):
        if isinstance(value, BaseModel):
            used[type(value)] |= value.model_fields_set
            value = vars(value)
        for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
            note(inner)

    for file in (FIRST / "every-setting.yaml", *FIRST.parent.glob("later-settings/*.yaml")):
        note(load_params(file))
    for block, names in list(used.items()):  # A setting that blocks share need be used in only one of them.
        for base in block.__mro__:
            used[base] |= names & getattr(base, "model_fields", {}).keys()
    unused = {
        block.__name__: set(block.model_fields).difference(*map(used.__getitem__, block.__mro__)) for block in blocks()
    }
    assert {block: names for block, names in unused.items() if names} == {}
    shutil.copyfile(FIRST / "every-setting.yaml", stored.root / "params.yaml")
    assert {"exports/tuned", "models/exotic", "codecs/video"} < set(stored.statuses())


@pytest.mark.parametrize("file", sorted(FIRST.parent.glob("later-settings/*.yaml")), ids=lambda file: file.stem)
def test_the_settings_of_later_releases_plan(stored, file):
    shutil.copytree(file.parent, stored.root, dirs_exist_ok=True)
    shutil.copyfile(file, stored.root / "params.yaml")
    assert "report" in stored.statuses()


def test_a_newer_format_gets_a_clear_message(stored):
    results = stored.results
    checkpoint = next(results.glob("models/plain/checkpoints/step-*"))
    readers = {
        results / "shards/bpe/notes/shards.json": lambda: open_shards(results / "shards/bpe/notes"),
        checkpoint / "checkpoint.json": Checkpoint(checkpoint).damage,
        results / "models/plain/config.json": lambda: lehr.load(results / "models/plain"),
        results / "summary.json": lambda: read_summary(results),
        results / "sources/notes/manifest.json": stored.statuses,
    }
    for file, read in readers.items():
        file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 1000}))
        with pytest.raises(LehrError, match=r"has format 1000.*Upgrade lehr"):
            read()


def test_released_checkpoints_are_found_under_other_bookkeeping(stored, monkeypatch):
    monkeypatch.setattr(Stepper, "step", lambda *arguments: pytest.fail("a step was trained again"))
    weights = stored.weights()
    stored.set(runs={"plain": {"eval_every": 128, "eval_tokens": 64}}, sft={"tuned": {"snapshot_every": 2}})
    assert stored.build("models/tuned") == {"models/plain", "models/tuned"}
    assert stored.weights()["plain"] == weights["plain"]
