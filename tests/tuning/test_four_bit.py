"""LoRA on 4-bit weights, against transformers and peft with bitsandbytes' own layers."""

import json
import re
import sys
from functools import partial

import gguf
import pytest
import torch
from fake_gpus import four_gpus
from helpers import TINY, Sandbox
from train.harness import on_ranks
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig
from tuning_helpers import shake_adapters, steps_taken, tiny_pretrained, train_on, with_base, with_four_bits

import lehr
from lehr import hardware
from lehr.commands.cleanup import discard
from lehr.errors import LehrError
from lehr.export.gguf_file import read_weights
from lehr.model.four_bit import four_bit_layers, import_bitsandbytes
from lehr.model.language_model import Batch
from lehr.model.load_model import load_model
from lehr.model.lora import Lora, adapters, add_adapters
from lehr.model.transformer import Transformer
from lehr.params.model import Shape
from lehr.pipeline.memory_limits import memory_of, memory_warnings
from lehr.pipeline.plan.build import make_plan
from lehr.pipeline.workload import held_bytes

pytestmark = pytest.mark.skipif(not import_bitsandbytes(), reason="needs the 4bit extra")

IDS = torch.arange(1, 41).view(2, -1)
BRIEF = {"limit": 24, "batch_examples": 4, "lr": 0.01, "replies": 0, "epochs": 1}
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128_256}
QWEN3_8B = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "vocab_size": 151_936}


def by_bitsandbytes(folder, **settings):
    """It is in training mode, since bitsandbytes' inference on some CPUs rounds to bf16."""
    config = BitsAndBytesConfig(load_in_4bit=True, **{"bnb_4bit_quant_type": "nf4"} | settings)
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, dtype=torch.float32)
    for module in model.modules():
        module.training = type(module).__name__ == "Linear4bit"
    return model


def same_logits(ours, theirs):
    torch.testing.assert_close(ours.logits(IDS), theirs(IDS).logits, atol=1e-4, rtol=1e-4)


def test_the_loss_and_the_gradients_are_those_of_pefts_qlora(sandbox):
    from peft import LoraConfig, get_peft_model

    base = with_four_bits(sandbox).root / "base"
    ours = load_model(base, quantize="nf4")
    assert not any(weight.requires_grad for weight in ours.parameters())
    add_adapters(ours, Lora(4, 8))
    shake_adapters(ours)
    theirs = get_peft_model(by_bitsandbytes(base), LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"))
    pairs = []
    for name, (down, up) in adapters(ours).items():
        layer = theirs.base_model.model.get_submodule(name.removeprefix("inner."))
        pairs += [(down, layer.lora_A["default"].weight), (up, layer.lora_B["default"].weight)]
    for our, their in pairs:
        their.data.copy_(our)

    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda each: each):
        loss = ours(Batch(IDS[:, :-1], IDS[:, 1:])) / IDS[:, 1:].numel()
    expected = theirs(IDS, labels=IDS).loss
    (loss + expected).backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5) and len(pairs) == 28
    for our, their in pairs:
        torch.testing.assert_close(our.grad, their.grad, atol=1e-5, rtol=1e-3)
    assert not {tensor.shape for tensor in saved} & {(128, 64), (64, 128), (64, 64)}  # No matrix waits as floats.
    held = sum(weight.nbytes for weight in ours.parameters() if not weight.requires_grad)
    assert held_bytes(ours.profile, 4, four_bit=True) == held


@pytest.mark.parametrize(("kind", "quantize"), [("llama", "nf4"), ("llama", None), ("gpt2", None), ("lehr", None)])
def test_an_update_below_bf16s_rounding_still_counts_on_average(sandbox, kind, quantize):
    if kind == "lehr":
        model = Transformer(Shape(layers=1, width=64), 300)
    else:
        model = load_model(with_four_bits(sandbox, kind).root / "base", torch.bfloat16, quantize)
    add_adapters(model, Lora(4, 4))
    name, (down, up) = next(iter(adapters(model).items()))
    layer, inputs = model.get_submodule(name), torch.randn(4000, 64, dtype=torch.bfloat16)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        before = layer(inputs).float()
        torch.nn.init.normal_(up, std=2e-4)
        change = layer(inputs).float() - before
    update = inputs.float() @ down.T @ up.T
    assert ((change * update).sum() / update.square().sum()).item() == pytest.approx(1, abs=0.05)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A fine-tune, DPO and a phase on top of each other, of which only the first says `quantize`."""
    sandbox = with_four_bits(Sandbox(tmp_path_factory.mktemp("nf4") / "project"), **BRIEF)
    liked = {"from": "tuned", "pairs": "data/pairs.jsonl", "chosen": "{completion}", "rejected": " mill"} | BRIEF
    read = {"from": "liked", "method": "lora", "tokens": 256, "context": 32, "batch_tokens": 128}
    sandbox.set(sources=TINY["sources"], dpo={"liked": liked}, phases={"read": read | {"adapt_embeddings": True}})
    exports = {"tuned": {"from": "tuned", "formats": ["hf", "adapter"]}, "read": {"from": "read"}}
    exports["file"] = {"from": "tuned", "formats": ["gguf"], "quantize": "q8_0", "scored_bytes": 2000}
    sandbox.set(exports=exports, report={"sample_tokens": 2, "validation_bytes": 500})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lehr.model.hf._SHARD_BYTES", 100_000)
        sandbox.build()
    return sandbox


@pytest.mark.parametrize(("name", "rank"), [("tuned", 16), ("read", 48)])
def test_the_export_answers_as_the_trained_model_does(tuned, name, rank):
    model = lehr.load(tuned.results / f"models/{name}").model
    assert [len(layer.down) for layer in four_bit_layers(model).values()] == [rank] * 14
    folder = tuned.results / f"exports/{name}/hf"
    assert len(list(folder.glob("model-*.safetensors"))) > 2
    same_logits(model, AutoModelForCausalLM.from_pretrained(folder))
    with pytest.raises(RuntimeError):  # It must not pass for the untrained model.
        AutoModelForCausalLM.from_pretrained(tuned.results / f"models/{name}")


def test_peft_gives_the_trained_model_from_the_adapter_and_the_4_bit_base(tuned):
    from peft import PeftModel

    theirs = PeftModel.from_pretrained(by_bitsandbytes(tuned.root / "base"), tuned.results / "exports/tuned/adapter")
    for module in theirs.modules():
        module.training = type(module).__name__ == "Linear4bit"
    same_logits(load_model(tuned.results / "models/tuned"), theirs)
    loss = tuned.facts("models/tuned")["completion_loss"]
    assert loss["after"] < loss["before"]


def test_the_gguf_file_has_the_trained_weights_and_can_be_scored(tuned):
    file = tuned.results / "exports/file/model.gguf"
    in_4_bits, in_floats = load_model(tuned.results / "models/tuned"), load_model(tuned.results / "exports/tuned/hf")
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}["blk.1.ffn_up.weight"]
    expected = gguf.quantize(in_floats.inner.model.layers[1].mlp.up_proj.weight.detach().numpy(), stored.tensor_type)
    assert (stored.data == expected).all()
    before = in_4_bits.logits(IDS)
    for model in (in_4_bits, in_floats):
        read_weights(model, file)
    same_logits(in_4_bits, in_floats.inner)
    assert 0 < (in_4_bits.logits(IDS) - before).norm() < 0.05 * before.norm()


def test_a_download_is_scored_in_4_bits_unless_something_tunes_its_floats(sandbox):
    assert with_four_bits(sandbox).statuses()["evals/base"].spec.settings["quantize"] == "nf4"
    sandbox.set(sft={"plain": {"from": "base", "pairs": "data/pairs.jsonl"}})
    assert "quantize" not in sandbox.statuses()["evals/base"].spec.settings


def test_gpt2s_transposed_projections_come_back_as_they_were_stored(sandbox):
    with_four_bits(sandbox, "gpt2", **BRIEF, stop_after=2).set(exports={"out": {"from": "tuned"}}).build("exports/out")
    same_logits(load_model(sandbox.root / "base", quantize="nf4"), by_bitsandbytes(sandbox.root / "base"))
    exported = AutoModelForCausalLM.from_pretrained(sandbox.results / "exports/out/hf")
    same_logits(load_model(sandbox.results / "models/tuned"), exported)


def test_a_resume_is_exact(sandbox, monkeypatch):
    with_four_bits(sandbox, **BRIEF, dropout=0.1).build("models/tuned")
    whole = sandbox.weights()["tuned"]
    discard(sandbox.project, "tuned")
    sandbox.set(sft={"tuned": {"stop_after": 2}}).build("models/tuned")
    taken = steps_taken(monkeypatch)
    sandbox.set(sft={"tuned": {"stop_after": None}}).build("models/tuned")
    assert taken[0] == 2 and sandbox.weights()["tuned"] == whole


@pytest.mark.slow
def test_compiled_blocks_follow_eager_ones(sandbox, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    with_four_bits(sandbox, **BRIEF, stop_after=3).build("models/tuned")
    eager = [row["loss"] for row in sandbox.rows("tuned")]
    discard(sandbox.project, "tuned")
    sandbox.set(runtime={"compile": True}).build("models/tuned")
    assert sandbox.facts("models/tuned")["runtime"]["compiled"]
    assert [row["loss"] for row in sandbox.rows("tuned")] == pytest.approx(eager, rel=1e-3)


@pytest.mark.slow
def test_two_ranks_follow_one(sandbox):
    with_four_bits(sandbox, **BRIEF).build("models/base")
    (losses, _), _ = on_ranks(2, train_on, sandbox.copy(sandbox.root.with_name("two")), "tuned")
    sandbox.build("models/tuned")
    assert losses == pytest.approx([row["loss"] for row in sandbox.rows("tuned")], rel=1e-3)


@pytest.mark.parametrize(
    "settings",
    [
        {"bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": ["lm_head", "model.layers.0.mlp"]},
        {"bnb_4bit_quant_type": "fp4", "bnb_4bit_quant_storage": torch.bfloat16},
    ],
    ids=["nested", "fp4"],
)
def test_a_published_4_bit_checkpoint_loads_and_tunes(sandbox, settings):
    base = with_four_bits(sandbox, **BRIEF, quantize=None, stop_after=2).root / "base"
    published = by_bitsandbytes(base, **settings)
    published.save_pretrained(base)
    same_logits(load_model(base), published)
    sandbox.set(exports={"out": {"from": "tuned"}}).build("exports/out")
    assert sandbox.facts("models/tuned")["four_bit"]
    exported = AutoModelForCausalLM.from_pretrained(sandbox.results / "exports/out/hf")
    same_logits(load_model(sandbox.results / "models/tuned"), exported)


@pytest.mark.parametrize(
    "quantisation", [{"quant_method": "gptq", "bits": 4}, {"quant_method": "bitsandbytes", "load_in_8bit": True}]
)
def test_other_quantisations_are_refused_by_the_plan(sandbox, quantisation):
    file = with_four_bits(sandbox).root / "base/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": quantisation}))
    with pytest.raises(LehrError, match=rf"pretrained\.base\.from.*{quantisation['quant_method']}.*quantize: nf4"):
        make_plan(sandbox.project)


@pytest.mark.parametrize(
    ("kind", "sft", "key"),
    [
        ("llama", {"tuned": {"method": "full"}}, "tuned.quantize"),
        ("llama", {"tuned": {"runtime": {"parallelism": "fsdp"}}}, "runtime.parallelism"),
        ("llama", {"more": {"from": "tuned", "pairs": "data/pairs.jsonl", "method": "full"}}, "more.method"),
        ("lehr", {}, "tuned.quantize"),
        ("mixtral", {}, "tuned.quantize"),
    ],
)
def test_what_cannot_work_is_refused_by_the_plan(sandbox, kind, sft, key):
    with pytest.raises(LehrError, match=key):
        make_plan(with_base(sandbox, kind, quantize="nf4").set(sft=sft).project)


@pytest.mark.parametrize(("kind", "sizes"), [("llama", LLAMA_8B), ("qwen3", QWEN3_8B)])
def test_by_the_plan_an_8b_model_tunes_on_a_t4_in_4_bits_alone(sandbox, tmp_path, monkeypatch, kind, sizes):
    with_base(sandbox, "llama").set(runtime={"devices": 1}, exports={"out": {"from": "tuned", "formats": ["gguf"]}})
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 40_960}
    AutoConfig.for_model(kind, **sizes, **heads).save_pretrained(sandbox.root / "base")
    monkeypatch.setattr(hardware, "gpu_memory", lambda _: 15 * 2**30)  # What nvidia-smi says of a T4.
    monkeypatch.setattr(hardware, "memory", lambda: 13e9)  # A free notebook has a little more.
    with four_gpus(tmp_path, monkeypatch):
        warnings = memory_warnings(make_plan(sandbox.project).specs.values(), on_cluster=False)
        assert warnings and all("quantize: nf4" in each for each in warnings)
        specs = make_plan(sandbox.set(sft={"tuned": {"quantize": "nf4"}}).project).specs
        assert specs["models/tuned"].workload.model.parameters == pytest.approx(8.1e9, rel=0.02)
        assert memory_warnings(specs.values(), on_cluster=False) == []
        assert 7e9 < memory_of(specs["models/tuned"], on_cluster=False).gpu.expected < 0.9 * 15 * 2**30


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_no_stage_holds_the_floats_whole(sandbox):
    with_four_bits(sandbox, limit=1, epochs=1, replies=0, validation=0, rank=1)
    exports = {"out": {"from": "tuned", "formats": ["hf", "gguf"]}}
    sandbox.set(exports=exports, report={"sample_tokens": 1}, runtime={"precision": "fp32"})
    program = """if True:
        import gc, sys, lehr.model.hf, lehr.stage
        lehr.model.hf._SHARD_BYTES = 10_000_000
        for stage in sys.argv[1:]:
            lehr.stage.run_stage(lehr.stage.Project.here(), stage)
            gc.collect()
        print(open('/proc/self/status').read())"""

    def peak():
        sandbox.build("nothing")  # This only plans.
        stages = ["models/base", "evals/base", "models/tuned", "evals/tuned", "exports/out"]
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", sandbox.run(sys.executable, "-c", program, *stages))[1])

    of_the_process = peak()
    large = tiny_pretrained("llama", hidden_size=1024, intermediate_size=1024, num_hidden_layers=16)
    large.save_pretrained(sandbox.root / "base")
    assert peak() - of_the_process < 0.75 * 4 * large.num_parameters()
