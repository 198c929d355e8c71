"""What an export takes over from the model that was downloaded."""

import json
import shutil

import pytest
import torch
from gguf import SpecialVocab
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, Gemma3Config
from tuning_helpers import with_base

from lehr.data.model_files import download_processor
from lehr.data.sft.chat_templates import CHATML
from lehr.errors import LehrError
from lehr.inference.generate import generate
from lehr.model.four_bit import import_bitsandbytes
from lehr.model.load_model import load_model
from lehr.pipeline.spec import Artefact, Need

BRIEF_CHAT = {"chat": True, "chat_template": CHATML, "limit": 8, "replies": 0}
OLD_TEMPLATE = "{% for message in messages %}{{ message.content }}<|endoftext|>{% endfor %}"


def add_keys(file, **keys):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | keys))


@pytest.mark.parametrize("kind", ["lehr", "llama"])
def test_an_export_has_one_template_and_no_link_to_another_stage(sandbox, kind):
    with_base(sandbox, kind, **BRIEF_CHAT).set(report={"sample_tokens": 1})
    add_keys(sandbox.root / "base/tokenizer_config.json", chat_template=OLD_TEMPLATE)
    exports = {"out": {"from": "tuned", "formats": ["hf", "adapter"]}, "plain": {"from": "base"}}
    sandbox.set(exports=exports).build("exports/out", "exports/plain")
    for name, template in {"out/hf": CHATML, "out/adapter": CHATML, "plain/hf": OLD_TEMPLATE}.items():
        folder = sandbox.results / "exports" / name
        assert SpecialVocab(folder).chat_template == template  # This is how llama.cpp's converter reads it.
        assert AutoTokenizer.from_pretrained(folder).chat_template == template

    inodes = [file.stat().st_ino for file in sandbox.results.rglob("*") if file.is_file()]
    exported = [file for file in (sandbox.results / "exports").rglob("*") if file.is_file()]
    assert exported and all(inodes.count(file.stat().st_ino) == 1 for file in exported)


def test_processor_files_reach_the_export_and_change_no_fingerprint(sandbox):
    with_base(sandbox, **BRIEF_CHAT)
    sandbox.set(sft={"full": sandbox.params["sft"]["tuned"] | {"method": "full"}}, report={"sample_tokens": 1})
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = small | {"vocab_size": 320, "num_key_value_heads": 1, "head_dim": 8, "max_position_embeddings": 128}
    # The vision tower's block is the larger, and must not pass for the language model's.
    config = Gemma3Config(
        text_config=text, vision_config=small | {"image_size": 8, "patch_size": 4}, mm_tokens_per_image=4
    )
    base = sandbox.root / "base"
    AutoModelForCausalLM.from_config(config).save_pretrained(base)
    sandbox.set(exports={name: {"from": name} for name in ("tuned", "full")}).build("models/base")
    without = Artefact.at(sandbox.results / "models/base")

    add_keys(base / "preprocessor_config.json", image_processor_type="Gemma3ImageProcessor")
    add_keys(base / "processor_config.json", image_seq_length=4, chat_template=OLD_TEMPLATE)
    add_keys(base / "chat_template.json", chat_template=OLD_TEMPLATE)
    for folder in (sandbox.results, sandbox.root / ".work"):
        shutil.rmtree(folder)
    sandbox.build("exports/tuned", "exports/full")
    with_them = Artefact.at(sandbox.results / "models/base")
    assert with_them.manifest["fingerprint"] == without.manifest["fingerprint"]
    assert with_them.digest(Need("models/base")) == without.digest(Need("models/base"))

    for name in ("tuned", "full"):
        folder = sandbox.results / f"exports/{name}/hf"
        assert (folder / "preprocessor_config.json").read_bytes() == (base / "preprocessor_config.json").read_bytes()
        assert json.loads((folder / "processor_config.json").read_text()) == {"image_seq_length": 4}
        assert not (folder / "chat_template.json").exists() and not (folder / "processor").exists()


def test_a_hub_models_processor_files_are_fetched_or_missed_aloud(tmp_path, monkeypatch, capsys):
    commit, model = "a" * 40, tmp_path / "model"
    snapshot = tmp_path / "cache/models--me--eyes/snapshots" / commit
    for folder in (snapshot, model):
        folder.mkdir(parents=True)
    add_keys(snapshot / "preprocessor_config.json", size=8)
    add_keys(model / "config.json", vision_config={})
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(LehrError, match="me/other"):
        download_processor("me/other", commit, model)
    download_processor("me/eyes", commit, model)
    assert [file.name for file in (model / "processor").iterdir()] == ["preprocessor_config.json"]


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_qwen_3_5_keeps_its_vision_tower_and_its_adapter_fits_the_published_class(sandbox, quantize):
    from peft import PeftModel
    from transformers import Qwen3_5Config, Qwen3_5ForConditionalGeneration

    if quantize and not import_bitsandbytes():
        pytest.skip("needs the 4bit extra")
    text = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 320, "head_dim": 32}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "layer_types": ["linear_attention", "full_attention"]}
    text |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 8}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    base = with_base(sandbox, **BRIEF_CHAT, quantize=quantize, lr=0.01).root / "base"
    published = Qwen3_5ForConditionalGeneration(Qwen3_5Config(text_config=text, vision_config=vision)).eval()
    published.save_pretrained(base)
    sandbox.set(exports={"out": {"from": "tuned", "formats": ["hf", "adapter"]}}, report={"sample_tokens": 2})
    sandbox.build("exports/out")

    folder, ids = sandbox.results / "exports/out", torch.arange(1, 13)[None]
    assert load_file(folder / "hf/model.safetensors").keys() == load_file(base / "model.safetensors").keys()
    tuned = load_model(sandbox.results / "models/tuned")
    exported = Qwen3_5ForConditionalGeneration.from_pretrained(folder / "hf")
    torch.testing.assert_close(exported(ids).logits, tuned.logits(ids), atol=1e-4, rtol=0)
    written = list(generate(tuned, ids[0].tolist(), 4))
    assert exported(torch.tensor([ids[0].tolist() + written])).logits[0, 11:-1].argmax(1).tolist() == written
    if not quantize:
        adapted = PeftModel.from_pretrained(published, folder / "adapter")
        torch.testing.assert_close(adapted(ids).logits, tuned.logits(ids), atol=1e-4, rtol=0)
