"""Models that gain modalities, phase by phase."""

import numpy as np
import pytest
import torch
from helpers import Sandbox, write_jsonl
from media.material import write_media
from PIL import Image
from safetensors.torch import load_file
from train.harness import on_ranks
from tuning_helpers import train_on

from lehr.commands.cleanup import discard
from lehr.errors import LehrError
from lehr.model.load_model import load_model
from lehr.model.media import Multimodal

pytestmark = pytest.mark.xdist_group("media")

SECTIONS = {
    "media": {
        "image": {"size": 8, "patch": 4},
        "audio": {"sample_rate": 8000, "mels": 8, "codes": 8},
        "video": {"size": 4, "frames": 3, "latent": 4},
    },
    "sources": {
        name: {"path": f"data/{name}", "kind": kind, "validation": 0.25}
        for name, kind in (("pictures", "image"), ("tones", "audio"), ("clips", "video"))
    },
}
EVERYTHING = {"notes": 1, "pictures": 1, "tones": 1, "clips": 1}


def with_media(sandbox):
    write_media(sandbox.root / "data")
    return sandbox.set(**SECTIONS)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    sandbox = with_media(Sandbox(tmp_path_factory.mktemp("media") / "project")).set(
        phases={
            "longer": {"from": "small", "mixture": {"pictures": 1}, "context": 64, "tokens": 256},
            "sees": {"from": "small", "mixture": {"notes": 1, "pictures": 1}, "eval_every": 2560},
            "all": {"from": "sees", "mixture": EVERYTHING, "tokens": 10240, "freeze": ["image", "embed"]},
        },
        cooldowns={"early": {"from": "all", "tokens": 256}},
        sft={"tuned": {"from": "all", "pairs": "data/pairs.jsonl"}},
    )
    sandbox.build()
    return sandbox


def test_the_model_uses_its_inputs(study):
    scores = study.read("summary.json")["models"]["all"]["evals"]
    for source in ("pictures", "tones"):
        assert scores[source]["accuracy"] == 1
        assert scores[source]["accuracy_shuffled"] < 0.8
    assert scores["tones"]["nats_per_code"] < scores["tones"]["nats_per_code_shuffled"]
    assert scores["clips"]["mse"] < 0.5 * min(scores["clips"]["mse_shuffled"], scores["clips"]["chance"])


def test_each_model_is_scored_on_text_and_on_the_modalities_that_it_has(study):
    models = study.read("summary.json")["models"]
    assert [set(models[name]["evals"]) for name in ("small", "sees")] == [{"notes"}, {"notes", "pictures"}]
    assert all(set(models[name]["evals"]) == set(EVERYTHING) for name in ("all", "early", "tuned"))
    samples = study.read("evals/all/scores.json")["samples"]
    assert {key for sample in samples for key in sample} == {"prompt", "text", "image", "audio"}
    assert set(study.rows("sees")[-1]["evals"]) == {"notes", "pictures"}


def test_a_phase_lists_its_adapters_and_the_plan_counts_them(study):
    assert study.facts("models/sees")["added_adapters"] == ["image.caption"]
    assert study.facts("models/all")["added_adapters"] == ["audio.transcribe", "audio.speak", "video.film"]
    built = sum(parameter.numel() for parameter in load_model(study.results / "models/all").parameters())
    planned = study.statuses()["models/all"].spec.workload.model.parameters
    assert study.facts("models/all")["parameters"] == planned == built


def test_a_phase_can_lengthen_the_context(study):
    assert [load_model(study.results / "models" / name).context for name in ("small", "longer")] == [32, 64]


def test_frozen_parts_keep_their_bits(study):
    before, after = (load_file(study.results / f"models/{name}/model.safetensors") for name in ("sees", "all"))
    unchanged = {name for name in before if torch.equal(before[name], after[name])}
    assert unchanged == {name for name in before if name.startswith(("image.", "embed."))}


def test_any_other_mismatch_of_weights_is_an_error(study):
    model = load_model(study.results / "models/sees")
    wider = model.modalities.model_copy(update={"image": model.modalities.image.model_copy(update={"size": 16})})
    with pytest.raises(LehrError, match="size mismatch"):
        Multimodal.grown(model, wider)


def test_generate_reads_and_writes_media(study, tmp_path, monkeypatch):
    from typer.testing import CliRunner

    from lehr.cli import app

    def generate(*arguments):
        return CliRunner().invoke(app, ["generate", "all", *arguments, "--temperature", "0"], catch_exceptions=False)

    monkeypatch.chdir(study.root)
    assert generate("--image", "data/pictures/1.png").stdout.strip() == "toad"
    assert generate("--audio", "data/tones/0.wav").stdout.strip() == "fox"
    generate("fox", "--output", str(tmp_path / "fox.flac"))
    assert generate("--audio", str(tmp_path / "fox.flac")).stdout.strip() == "fox"
    generate("toad", "--output", str(tmp_path / "toad.gif"))
    with Image.open(tmp_path / "toad.gif") as clip:
        first = np.asarray(clip.convert("L")).mean()
        clip.seek(2)
        assert first > np.asarray(clip.convert("L")).mean() + 80
    with pytest.raises(LehrError, match=r"0\.wav: corrupt"):
        generate("--image", "data/tones/0.wav")


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["float", "ternary"])
def test_ranks_stay_in_step_when_their_batches_hold_different_modalities(tmp_path, weights):
    sandbox = with_media(Sandbox(tmp_path / "project")).set(
        runs={"small": {"mixture": EVERYTHING, "tokens": 1280, "model": {"weights": weights}}}
    )
    sandbox.build("models/small")
    alone = [row["loss"] for row in sandbox.rows("small")]
    discard(sandbox.project, "small")
    sandbox.build("gates/models/small")
    losses, _ = on_ranks(2, train_on, sandbox, "small")[0]
    assert losses == pytest.approx(alone, abs=1e-4 if weights == "float" else 0.1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"media": {"image": {"size": 32}}}, "each image takes 64 positions"),
        ({"media": {"video": {"fit_on": ["tones"]}}}, "there is no video source 'tones'"),
        ({"tokenizers": {"bpe": {"train_on": ["tones"]}}}, "tokenizers.bpe.train_on"),
        ({"phases": {"later": {"from": "small", "freeze": ["imag"]}}}, "Did you mean 'image'"),
        ({"exports": {"out": {"from": "small"}}}, "exports.out"),
        ({"runtime": {"parallelism": "fsdp"}}, "fsdp"),
    ],
)
def test_what_cannot_work_is_refused_by_the_plan(sandbox, change, message):
    with pytest.raises(LehrError, match=message):
        with_media(sandbox).set(runs={"small": {"mixture": EVERYTHING}}).set(**change).statuses()


def test_text_users_import_no_media_library(sandbox):
    script = (
        "import sys, lehr.pipeline.stages.pretrain, lehr.pipeline.stages.evaluate, lehr.pipeline.engines, lehr.cli;"
        "assert not {'PIL', 'av'} & set(sys.modules)"
    )
    sandbox.run("python", "-c", script)


def test_the_defaults_train_on_media_and_stop_where_much_of_it_is_too_long(sandbox):
    with_media(sandbox).set(runs={"small": {"recipe": "auto", "mixture": EVERYTHING, "tokens": 1280}})
    sandbox.build("models/small")
    assert set(sandbox.rows("small")[-1]["evals"]) == set(EVERYTHING)
    rows = [{"file_name": f"{number}.wav", "text": "fox " * 2 * number + "toad"} for number in range(32)]
    write_jsonl(sandbox.root / "data/tones/metadata.jsonl", rows)
    with pytest.raises(LehrError, match=r"tones.*context of 32. Raise it to"):
        sandbox.build("models/small")
