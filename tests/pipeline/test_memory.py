"""The estimate of memory against real tensors and real processes, and what is done with it."""

import contextlib
import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from fake_gpus import four_gpus
from helpers import Sandbox
from safetensors.numpy import save_file
from safetensors.torch import load_file
from tuning_helpers import tiny_pretrained, with_base

from lehr import hardware
from lehr import launch as launcher
from lehr.commands.init import presets
from lehr.commands.show_plan import show_plan
from lehr.data.model_files import count_parameters
from lehr.errors import LehrError
from lehr.model.hf import Pretrained
from lehr.model.language_model import Batch
from lehr.model.lora import Lora, add_adapters
from lehr.model.profiles import profile_of
from lehr.model.transformer import Transformer
from lehr.params.load import load_params
from lehr.params.model import Shape
from lehr.params.optimizer import OptimizerSettings
from lehr.params.runtime import Runtime
from lehr.pipeline.launch import Launches
from lehr.pipeline.memory_limits import memory_of, memory_warnings
from lehr.pipeline.plan.build import make_plan, plan
from lehr.pipeline.store.sources_lock import Lock
from lehr.pipeline.workload import Workload, estimate, saved_bytes
from lehr.train.optim.optimizers import build_optimizer

GB = 10**9
VOCABULARY = 500
VAST = {"layers": 48, "width": 8192, "heads": 64}  # 42B parameters.
LARGE = {"layers": 24, "width": 2048, "heads": 16}  # 1.3B.


@pytest.fixture
def laptop(monkeypatch):
    monkeypatch.setattr(hardware, "memory", lambda: 16 * GB)
    monkeypatch.setattr(hardware, "swap", lambda: 2 * GB)
    monkeypatch.setattr(hardware, "cluster_has_gpus", lambda: False)
    monkeypatch.setattr("lehr.commands.show_plan.stage_seconds", lambda *_: None)  # Its speed is not measured.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def training(shape, **details):
    return Workload(task="train", model=profile_of(shape, VOCABULARY), length=shape.context, **details)


def warnings_of(sandbox, on_cluster=False):
    return memory_warnings(make_plan(sandbox.project).specs.values(), on_cluster)


@pytest.mark.parametrize(
    ("settings", "optimizer", "rank"),
    [
        ({}, "adamw", None),
        ({"pattern": "SL"}, "muon", None),
        ({"experts": 4}, "muon", None),
        ({"weights": "ternary"}, "muon", None),
        ({}, "adamw", 8),
    ],
)
def test_weights_gradients_and_state_are_those_of_the_real_model(settings, optimizer, rank):
    shape = Shape(layers=2, width=128, context=2, **settings)
    model = Transformer(shape, VOCABULARY)
    if rank:
        add_adapters(model, Lora(rank, 16, 0.0, (), False))
    built = build_optimizer(model, OptimizerSettings(name=optimizer), torch.float32)
    ids = torch.ones(1, 2, dtype=torch.long)
    model(Batch(ids, ids)).backward()
    gradients = [gradient for rule in built.rules for gradient in rule.gradients()]
    real = sum(tensor.nbytes for tensor in (*model.state_dict().values(), *built.state().values(), *gradients))
    least = estimate(
        training(shape, optimizer=optimizer, lora_rank=rank), Runtime(accelerator="cpu", devices=1)
    ).host.least
    assert 0.95 * real <= least <= real


def saved_by_a_token(model, half):
    """The bytes that autograd keeps for one more token. The difference between two batches leaves the weights out."""

    def saved(rows):
        tensors, ids = [], torch.arange(rows * 128).view(rows, -1)
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensors.append(tensor), lambda _: None)
        with hooks, torch.autocast("cpu", torch.bfloat16, enabled=half):
            model.hidden(Batch(ids, ids))
        return sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}.values())

    return (saved(2) - saved(1)) / 128


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("settings", [{"pattern": letter} for letter in "AWSLN"] + [{"experts": 4}])
def test_activations_are_about_what_autograd_saves(settings, half):
    model = Transformer(Shape(layers=2, width=128, context=128, window=64, **settings), VOCABULARY)
    assert saved_bytes(model.profile, half) == pytest.approx(saved_by_a_token(model, half), rel=0.2)


@pytest.mark.parametrize(("kind", "half"), [("llama", False), ("llama", True), ("mixtral", False)])
def test_a_downloads_activations_are_about_what_autograd_saves(kind, half):
    model = Pretrained(tiny_pretrained(kind, hidden_size=128, intermediate_size=384))
    assert saved_bytes(model.profile, half) == pytest.approx(saved_by_a_token(model, half), rel=0.25)


@pytest.mark.parametrize(
    ("stored", "precision", "a_weight"),
    [(torch.bfloat16, "fp16", 2), (torch.float32, "bf16", 2), (torch.bfloat16, "fp32", 4)],
)
def test_lora_holds_frozen_weights_once_and_as_planned(sandbox, monkeypatch, stored, precision, a_weight):
    with_base(sandbox, "llama", limit=4, batch_examples=4, validation=0, rank=1, targets=["q_proj"], max_length=64)
    base = tiny_pretrained("llama").to(stored)
    base.save_pretrained(sandbox.root / "base")
    sandbox.set(runtime={"precision": precision}, sft={"tuned": {"adapt_embeddings": False, "max_dropped": 1}})
    held, forward = {}, Pretrained.forward

    def watched(model, *arguments, **options):
        """Notes each frozen weight, and each copy of one that waits for the backward pass."""
        frozen = [weight for weight in model.parameters() if not weight.requires_grad]

        def note(tensor):
            if any(
                tensor.shape == weight.T.shape and torch.equal(tensor, weight.T.to(tensor.dtype)) for weight in matrices
            ):
                held[tensor.data_ptr()] = tensor
            return tensor

        matrices = [weight for weight in frozen if weight.ndim == 2]
        held.clear()
        held.update({weight.data_ptr(): weight for weight in frozen})
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss = forward(model, *arguments, **options)
        peaks.append(sum(tensor.nbytes for tensor in held.values()))
        return loss

    peaks = []
    monkeypatch.setattr(Pretrained, "forward", watched)
    sandbox.build("models/tuned")
    assert max(peaks) == a_weight * base.num_parameters()
    planned = memory_of(make_plan(sandbox.project).specs["models/tuned"], on_cluster=False).host.least
    assert planned == pytest.approx(max(peaks), rel=0.1)

    tuned = load_file(sandbox.results / "models/tuned/model.safetensors")
    changed = {name for name, weight in tuned.items() if not torch.equal(weight, base.state_dict()[name].float())}
    assert changed == {name for name in tuned if "q_proj" in name}


def test_fsdp_divides_a_gpus_memory_and_multiplies_the_hosts():
    work = training(Shape(**LARGE))
    layout = {"accelerator": "gpu", "devices": 4, "nodes": 2}
    ddp, fsdp = (estimate(work, Runtime(parallelism=kind, **layout)) for kind in ("ddp", "fsdp"))
    assert (ddp.gpu.least, fsdp.gpu.least) == (16 * work.model.parameters, 16 * work.model.parameters / 8)
    assert (ddp.host.least, fsdp.host.least) == (4 * work.model.parameters, 4 * 4 * work.model.parameters)


def test_a_vast_model_plans_with_a_warning_and_is_refused_before_it_starts(sandbox, laptop, monkeypatch, capsys):
    show_plan(sandbox.set(runs={"vast": {"model": VAST}}).project)
    table, warnings = capsys.readouterr()
    assert re.search(r"models/vast .* 41\.9B .* [\d,]{3,5} GB", table) and re.search(r"models/small .* 0\.\d GB", table)
    assert "models/vast: will not fit" in warnings and "this machine allows 16 GB" in warnings
    assert "evals/vast: will not fit" in warnings and "small" not in warnings.replace("smaller", "")

    sandbox.build("gates/models/vast")  # This plans as DVC does.
    assert "models/vast: will not fit" in capsys.readouterr().err
    monkeypatch.setattr("os.environ", {})
    monkeypatch.setattr(launcher, "_torchrun", lambda *_: 0)
    command = ["torchrun", "--standalone", "--nproc-per-node", "1", "-m", "lehr.stage", "models/vast"]
    with contextlib.chdir(sandbox.root):
        assert launcher.main(command) == 1
        assert capsys.readouterr().err.startswith("error: models/vast: will not fit")
        monkeypatch.setattr("os.environ", {"LEHR_IGNORE_MEMORY": "1"})
        assert launcher.main(command) == 0


@pytest.mark.slow
def test_snakemake_warns_before_any_work_and_runs_what_fits(sandbox):
    sandbox.set(runs={"vast": {"model": VAST | {"layers": 4800}}}).build("gates/models/small", "gates/models/vast")
    output = sandbox.snakemake("results/models/small/manifest.json", "results/models/vast/manifest.json", ok=False)
    assert output.index("warning: models/vast: will not fit") < output.index("steps (")
    assert "error: models/vast: will not fit" in output and "Traceback" not in output
    assert sandbox.weights().keys() == {"small"}


def test_the_advice_is_what_makes_it_fit(sandbox, laptop):
    long = {"layers": 48, "width": 512, "heads": 8, "context": 16384}
    sandbox.set(runs={"small": {"model": long, "batch_tokens": 16384, "tokens": "1M", "branch_points": []}})
    (warning,) = warnings_of(sandbox)
    assert warning.startswith("models/small: may not fit") and "Try runtime.activation_checkpointing: true" in warning
    assert warnings_of(sandbox.set(runtime={"activation_checkpointing": True})) == []


def test_lora_is_advised_for_what_starts_from_a_model(sandbox, laptop):
    sandbox.set(runs={"small": {"model": LARGE}}, cooldowns={"cooled": {"from": "small", "tokens": 1280}})
    sandbox.set(phases={"on": {"from": "small"}}, sft={"tuned": {"from": "small", "pairs": "data/pairs.jsonl"}})
    warnings = warnings_of(sandbox.set(sft={"tuned": {"method": "full"}}))
    advised = " ".join(warning for warning in warnings if "method: lora" in warning)
    assert set(re.findall(r"models/(\w+)", advised)) == {"on", "tuned"}
    warnings = warnings_of(sandbox.set(phases={"on": {"method": "lora"}}, sft={"tuned": {"method": "lora"}}))
    assert set(re.findall(r"models/(\w+)", " ".join(warnings))) == {"small", "cooled"}


def test_a_gpus_memory_comes_from_nvidia_smi(sandbox, laptop, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "memory", lambda: 500 * GB)
    sandbox.set(runs={"small": {"model": LARGE, "optimizer": {"name": "adamw"}}})
    with four_gpus(tmp_path, monkeypatch):
        (warning,) = warnings_of(sandbox)
        assert re.search(r"on each GPU, and a GPU here has 17 GB\. Try runtime\.parallelism: fsdp on 2 GPUs", warning)
        assert warnings_of(sandbox.set(runtime={"parallelism": "fsdp", "devices": 2})) == []
        sandbox.set(runtime={"devices": 1, "environment": {"CUDA_VISIBLE_DEVICES": 3}})
        assert warnings_of(sandbox) == []
        assert "will not fit" in warnings_of(sandbox.set(runs={"small": {"model": VAST}}))[0]


def test_a_plan_for_another_machine_is_held_only_to_the_memory_that_it_asks_for(sandbox, laptop):
    sandbox.set(runs={"small": {"model": VAST}})
    assert warnings_of(sandbox, on_cluster=True) == []
    assert warnings_of(sandbox.set(runtime={"accelerator": "gpu", "devices": 8})) == []
    for on_cluster in (False, True):
        warning = warnings_of(sandbox.set(runtime={"memory": "64GB"}), on_cluster)[0]
        assert warning.startswith("models/small") and "runtime.memory asks Slurm for 64 GB" in warning


def test_under_slurm_each_job_of_long_sft_asks_for_what_it_needs(sandbox, monkeypatch):
    pin = {"vocab_size": 100_352, "context": 131_072, "parameters": 3_200_000_000, "bytes": 10**9}
    monkeypatch.setattr(Lock, "remote", lambda *_: pin)
    monkeypatch.setattr(hardware, "cluster_has_gpus", lambda: True)
    launches = Launches(plan(load_params(presets()["long-sft"]), Lock(sandbox.project)), on_cluster=lambda: True)
    in_bf16 = 2 * pin["parameters"] / 2**20
    assert launches.megabytes(SimpleNamespace(stage="models/granite")) < 2 * in_bf16  # It loads no block.
    # The weights in fp32, beside the file that they are read from.
    assert launches.megabytes(SimpleNamespace(stage="exports/tuned")) > 3 * in_bf16
    assert launches.resources()["mem_mb"](SimpleNamespace(stage="evals/tuned")) > 3 * in_bf16


def test_a_folders_parameters_are_counted_from_its_headers(tmp_path):
    save_file({"a": np.zeros((3, 4), np.float16), "b": np.zeros(5)}, tmp_path / "model.safetensors")
    assert count_parameters(tmp_path, ["config.json", "model.safetensors"]) == 17
    (tmp_path / "model.safetensors").write_bytes(b"damaged")
    assert count_parameters(tmp_path, ["model.safetensors"]) is None
    assert count_parameters(tmp_path / "absent", ["model.safetensors"]) is None


@pytest.mark.parametrize(
    ("membership", "file"), [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")]
)
def test_a_control_groups_limit_counts_as_the_memory(tmp_path, monkeypatch, membership, file):
    (tmp_path / "own").write_text(f"3:cpu:/other\n{membership}\n")
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("1000000\n")
    monkeypatch.setattr(hardware, "_CGROUPS", tmp_path)
    monkeypatch.setattr(hardware, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(hardware, "_cgroup_limits", hardware._cgroup_limits.__wrapped__)
    assert hardware.memory() == 1_000_000


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_the_estimate_is_near_a_real_processs_peak(tmp_path):
    run = {"model": {"layers": 8, "width": 640}, "optimizer": {"name": "adamw", "lr": 1e-4}, "branch_points": []}
    sandbox = Sandbox(tmp_path / "project").set(runtime={"accelerator": "cpu"}, runs={"small": run | {"tokens": 256}})
    sandbox.set(defaults={"schedule": {"warmup": 128}}, exports={"small": {"from": "small"}})
    sandbox.set(report={"validation_bytes": 1000, "sample_tokens": 1}).build("gates/models/small")
    program = "import sys, lehr.stage; lehr.stage.main(sys.argv[1]); print(open('/proc/self/status').read())"
    for stage in ("models/small", "evals/small", "exports/small"):
        peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", sandbox.run(sys.executable, "-c", program, stage))[1])
        estimated = memory_of(make_plan(sandbox.project).specs[stage], on_cluster=False).host
        assert estimated.least < peak and 0.6 < estimated.expected / peak < 1.6, stage


def test_a_stage_outside_torchrun_is_refused_too(sandbox, monkeypatch):
    sandbox.set(exports={"small": {"from": "small"}}).build("models/small", "evals/small")
    monkeypatch.setattr(hardware, "memory", lambda: 1000)
    monkeypatch.setattr(hardware, "swap", lambda: 0)
    with pytest.raises(LehrError, match="exports/small: will not fit"):
        sandbox.build("exports/small")


def test_the_estimate_knows_that_gemma_trains_in_fp32_on_a_t4(monkeypatch):
    work = Workload(task="train", model=Pretrained(tiny_pretrained("gemma2")).profile, length=8, lora_rank=1)
    least = {}
    for capability in ("7.5", "8.6"):
        monkeypatch.setattr(hardware, "_output", lambda *_, printed=capability: f"{printed}\n")
        monkeypatch.setattr("lehr.pipeline.workload.has_gpu_without_bf16", hardware.has_gpu_without_bf16.__wrapped__)
        least[capability] = estimate(work, Runtime(accelerator="gpu", devices=1)).gpu.least
    assert least["7.5"] - least["8.6"] == 2 * work.model.parameters
