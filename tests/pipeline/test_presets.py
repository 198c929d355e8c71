"""Every preset plans at its real size without a network, and runs shrunk."""

import contextlib
import json
import re
import runpy

import numpy as np
import pytest
import torch
from chat_helpers import bytes_tokenizer, read_examples
from helpers import REPOSITORY, Sandbox, stories, write_jsonl
from media.material import write_media
from tuning_helpers import save_tokenizer, tiny_pretrained

from lehr.commands.init import presets
from lehr.commands.smoke import shrunk, write_trial
from lehr.data.tokens.tokenizer import Tokenizer, train_bpe
from lehr.params.load import check_params, read_yaml
from lehr.pipeline.plan.build import make_plan, plan
from lehr.pipeline.store.sources_lock import Lock

PINS = {"vocab_size": 50_257, "context": 131_072, "revision": "0" * 40, "digest": "0", "files": 1, "bytes": 10**12}
SIZES = {  # A model of each, its parameters, and its own steps.
    "default": ("large", 166e3, 500),
    "race": ("race", 971e3, 448),
    "race-long": ("race", 1.54e6, 960),
    "t4": ("t4", 104e6, 10_000),
    "gpt2": ("base", 124e6, 4714),
    "ladder": ("w640", 74e6, 6104),
    "hybrid": ("hybrid", 345e6, 26_300),
    "multilingual": ("five-en-ar", 1.09e9, 30_017),
    "ternary": ("code", 284e6, 1_000_000),
}


def with_own_files(sandbox):
    write_jsonl(sandbox.root / "data/text/stories.jsonl", [{"text": text} for text in stories(300)])
    (sandbox.root / "data/chat.jsonl").write_bytes((sandbox.root / "data/pairs.jsonl").read_bytes())
    pairs = [{"prompt": text, "chosen": "Yes.", "rejected": "No."} for text in stories(20, sentences=1)]
    write_jsonl(sandbox.root / "data/preferences.jsonl", pairs)
    write_jsonl(sandbox.root / "data/documents/stories.jsonl", [{"text": text} for text in stories(30)])
    with contextlib.chdir(sandbox.root):
        runpy.run_path(presets()["reward"].with_suffix(".py"))
    return sandbox


def test_the_presets_are_these():
    assert set(presets()) == {*SIZES, "own-text", "long-sft", "assistant", "knowledge", "reward"}


@pytest.mark.parametrize("name", presets())
def test_a_preset_plans_at_full_size_without_a_network(sandbox, monkeypatch, name):
    params = check_params(read_yaml(presets()[name]))
    with_own_files(sandbox)

    def unreachable(lock, key, pinned, resolve):
        lock.unresolved[key] = "no network"

    monkeypatch.setattr(Lock, "remote", unreachable)
    assert {f"models/{model}" for _, model, _ in params.models()} <= set(plan(params, Lock(sandbox.project)).specs)

    monkeypatch.setattr(Lock, "remote", lambda *_: PINS | {"share": 0.001})
    planned = plan(params, Lock(sandbox.project))
    if name in SIZES:
        model, parameters, steps = SIZES[name]
        info = planned.models[model]
        assert (info.profile.parameters, info.training.curve.steps) == pytest.approx((parameters, steps), rel=0.01)
    assert len(plan(check_params(shrunk(params)), Lock(sandbox.project)).models) <= 6


@pytest.mark.parametrize(
    ("name", "optimizer", "batch"),
    [
        ("t4", {"name": "adamw", "lr": 3e-4, "betas": [0.9, 0.95], "weight_decay": 0.1, "clip": 1}, 32_768),
        ("multilingual", {"name": "adamw", "lr": 3e-3, "betas": [0.9, 0.95], "weight_decay": 0.1, "clip": 1}, 999_424),
        ("race", {"lr": 0.02, "momentum": 0.9, "orthogonal_steps": 3}, 2048),
        ("ternary", {}, 16_384),
        (
            "hybrid",
            {"lr": 0.01, "nesterov": False, "orthogonal_steps": 3, "normalize_rows": False, "clip": 1}
            | {"betas": [0.8, 0.95], "embedding_lr": 0.02, "head_lr": 0.002, "vector_lr": 0.01},
            262_144,
        ),
    ],
)
def test_a_published_or_measured_recipe_takes_nothing_from_the_defaults(sandbox, monkeypatch, name, optimizer, batch):
    monkeypatch.setattr(Lock, "remote", lambda *_: PINS | {"share": 0.001})
    models = plan(check_params(read_yaml(presets()[name])), Lock(sandbox.project)).models
    for config in [model.training for model in models.values() if model.training]:
        assert (config.optimizer.chosen(), config.batch_tokens) == (optimizer, batch)
        assert not {"recipe", "dropout", "shift_windows", "keep"} & set(config.chosen())
        assert config.average_weights == (0.96 if name == "race" else None)


def test_a_trial_keeps_away_from_mirrors_and_finds_the_projects_files(sandbox):
    (sandbox.root / "chat.jinja").write_text("{{ messages }}")
    (sandbox.root / "data/pairs.jsonl").rename(sandbox.root.parent / "outside.jsonl")
    sandbox.set(sft={"tuned": {"from": "small", "pairs": "../outside.jsonl", "chat_template": "chat.jinja"}})
    sandbox.set(runtime={"mirror": "hf://me/real"}, runs={"small": {"runtime": {"trackers": ["wandb"]}}, "twin": {}})
    real, trial = make_plan(sandbox.project), make_plan(Sandbox(write_trial(sandbox.project), fill=False).project)
    runtime = trial.specs["models/small"].runtime
    assert (runtime.mirror, runtime.trackers) == (None, []) and not trial.lock.absent
    assert all(trial.specs[stage].files == real.specs[stage].files for stage in ("sources/notes", "models/tuned"))
    assert trial.specs["models/tuned"].settings["chat_template"] == "{{ messages }}"


def test_only_a_brief_evaluation_takes_one_thread(sandbox):
    sandbox.set(runtime={"threads": "auto"}, runs={"vast": {"model": {"layers": 48, "width": 4096, "heads": 32}}})
    specs = make_plan(sandbox.project).specs
    threads = [specs[stage].runtime.threads for stage in ("evals/small", "evals/vast", "models/small")]
    assert threads == [1, "auto", "auto"]


def test_threads_by_size_give_one_to_a_small_model_and_to_all_that_comes_of_it(sandbox):
    before = {stage: spec.essence() for stage, spec in make_plan(sandbox.project).specs.items()}
    sandbox.set(runtime={"threads": "by_size"})
    assert {stage: spec.essence() for stage, spec in make_plan(sandbox.project).specs.items()} == before
    sandbox.set(
        runs={"vast": {"model": {"layers": 48, "width": 4096, "heads": 32}}, "fixed": {"runtime": {"threads": 3}}},
        phases={"later": {"from": "small"}},
        sft={f"{name}-tuned": {"from": name, "pairs": "data/pairs.jsonl"} for name in ("small", "vast")},
    )
    specs = make_plan(sandbox.project).specs
    expected = {"small": 1, "later": 1, "small-tuned": 1, "vast": "auto", "vast-tuned": "auto", "fixed": 3}
    for folder in ("models", "evals"):
        assert {name: specs[f"{folder}/{name}"].runtime.threads for name in expected} == expected


def stand_ins(root):
    """Small local files in the shapes of the Hub's, by a pattern for the Hub's names."""
    from transformers import GraniteMoeHybridConfig, GraniteMoeHybridForCausalLM

    fields = ("text", "content", "page", "instruction", "output", "context", "response")
    write_jsonl(root / "data/rows.jsonl", [dict.fromkeys(fields, text) for text in stories(300, sentences=3)])
    write_media(root / "data")
    (folder := root / "data/model").mkdir()
    train_bpe(stories(100), 320, folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "shared_intermediate_size": 32, "num_attention_heads": 2}
    mamba = {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16, "num_local_experts": 0}
    layers = {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"], "max_position_embeddings": 131_072}
    config = GraniteMoeHybridConfig(vocab_size=320, num_experts_per_tok=0, **sizes, **mamba, **layers)
    GraniteMoeHybridForCausalLM(config).save_pretrained(folder)
    save_tokenizer(root / "data/llama")
    tiny_pretrained("llama", max_position_embeddings=1024).save_pretrained(root / "data/llama")
    (root / "data/shards").mkdir()
    for seed, name in enumerate(("fineweb_train_000001.bin", "fineweb_val_000000.bin")):
        ids = np.concatenate([[0, *each] for each in Tokenizer(folder).encode_all(stories(99, seed))])
        header = np.pad(np.array([20240520, 1, len(ids)], np.int32), (0, 253))
        (root / "data/shards" / name).write_bytes(header.tobytes() + ids.astype(np.uint16).tobytes())
    return {
        r'"hf://[^"]*\.bin"': "data/shards",
        r'"hf://[^"]*\.tar"': "data/pictures",
        r'"hf://[^"]*librispeech[^"]*"': "data/tones",
        r'"hf://[^"]*Video[^"]*"': "data/clips",
        r"field: prompt": "field: text",
        r'"hf://[^"]*"': "data/rows.jsonl",
        r"openai-community/gpt2|ibm-granite/[\w.-]+": "data/model",
        r"HuggingFaceTB/SmolLM2-135M-Instruct": "data/llama",
        r"devices: \d+": "devices: 1",
        r"size: 64, frames: 16, latent: 64": "size: 16, frames: 4, latent: 8",
        r"expert_passes: 4": "expert_passes: 2",
        r"experts: 8": "experts: 3",
        r"context: 2048": "context: 512",  # A trial keeps the context, whose attention would be most of its time.
        r"validation: \d+MB": "validation: 3kB",
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", presets())
def test_a_preset_runs_shrunk(tmp_path, monkeypatch, name):
    monkeypatch.setattr("lehr.evaluate.media_scores._SAMPLES", 1)  # Generating them would be most of the time.
    sandbox, text = with_own_files(Sandbox(tmp_path / "project")), presets()[name].read_text()
    for pattern, local in stand_ins(sandbox.root).items():
        text = re.sub(pattern, local, text)
    (sandbox.root / "params.yaml").write_text(text)
    if name == "own-text":
        assert "The smoke run passed" in sandbox.lehr("smoke")
    else:  # Most of a smoke run's time goes on starting its processes.
        Sandbox(write_trial(sandbox.project), fill=False).build()
    models = json.loads((sandbox.root / ".smoke/results/summary.json").read_text())["models"]
    assert {model["status"] for model in models.values()} == {"done"}
    assert not sandbox.results.exists()


def test_the_shipped_schema_and_reference_are_current_and_take_every_preset():
    import jsonschema

    from lehr.commands import settings_reference

    schema = json.loads((REPOSITORY / "workflow/params.schema.json").read_text())
    assert schema == settings_reference.json_schema(), "run `make docs`"
    assert (REPOSITORY / "docs/settings.md").read_text() == settings_reference.markdown(), "run `make docs`"
    assert all(all(settings_reference.descriptions(block).values()) for block in settings_reference.blocks())
    validator = jsonschema.Draft202012Validator(schema)
    validator.check_schema(schema)
    for file in presets().values():
        validator.validate(read_yaml(file))
    with pytest.raises(jsonschema.ValidationError, match="widht"):
        validator.validate({"runs": {"small": {"model": {"widht": 64}}}})


def test_long_sft_teaches_an_instruction_with_its_input(tmp_path):
    tuned = read_yaml(presets()["long-sft"])["sft"]["tuned"]
    reading = {key: tuned[key] for key in ("prompt", "completion", "chat", "bos")}
    rows = [{"instruction": "Add.", "input": given, "output": "5", "file": None} for given in ("2 and 3", None)]
    tokenizer = bytes_tokenizer(tmp_path / "tokenizer")
    examples, _ = read_examples(tokenizer, tmp_path / "long.jsonl", rows, **reading)
    assert [tokenizer.decode(each.ids[~each.loss].tolist()) for each in examples] == ["Add.\n\n2 and 3", "Add."]
