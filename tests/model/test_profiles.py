"""A model's sizes against what torch counts and holds, in the plan and in the stages, and the cache that keeps them."""

import json
import subprocess
import sys

import pytest
import torch
from model_helpers import scrambled
from torch.utils.flop_counter import FlopCounterMode
from tuning_helpers import ARCHITECTURES, tiny_model, tiny_pretrained, with_base

from lehr.commands.stage_time import training_size
from lehr.errors import LehrError
from lehr.model import profiles
from lehr.model.hf import Pretrained
from lehr.model.language_model import Batch
from lehr.model.profiles import profile_of, profile_of_download
from lehr.params.model import Shape
from lehr.pipeline.plan.build import make_plan


def counted_flops(model, length):
    """The FLOPs per token that torch counts in a forward and a backward pass."""
    ids = torch.randint(model.vocab_size, (1, length))
    # torch knows nothing of lehr's own operator, which is `left @ right.T`.
    of_onednn = {torch.ops.lehr.product: lambda left, right, **_: 2 * left[0] * left[1] * right[0]}
    counter = FlopCounterMode(display=False, custom_mapping=of_onednn)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), counter:
        model(Batch(ids, ids)).backward()
    return counter.get_total_flops() / length


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LEHR_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(profiles, "_known", {})
    return tmp_path / "cache/profiles"


@pytest.mark.parametrize("length", [8, 32, 128])
def test_flops_follow_the_length_that_a_model_trains_at(length):
    model = scrambled()
    model.extend_context(length)
    assert model.sizes()["flops_per_token"] == model.flops_taken({}) == counted_flops(model, length)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("llama", {"head_dim": 16}), ("gpt2", {}), ("mixtral", {}), ("qwen2_moe", {}), ("gpt_oss", {})],
)
def test_a_downloads_flops_are_what_torch_counts(kind, changes):
    inner = tiny_pretrained(kind, **changes)
    inner.set_experts_implementation("eager")  # torch has no count for grouped products.
    model = Pretrained(inner)
    model.extend_context(32)
    # The count also takes 6 FLOPs for each gain and bias, which are a part of so narrow a model.
    assert model.sizes()["flops_per_token"] == pytest.approx(counted_flops(model, 32), rel=0.03)


def test_a_downloads_active_parameters_are_those_that_one_token_uses():
    model, token = tiny_model("qwen2_moe"), torch.ones(1, 1, dtype=torch.long)
    model(Batch(token, token)).backward()
    stacks = [stack for stack in model.parameters() if stack.ndim == 3]
    idle = sum(matrix.numel() for stack in stacks for matrix in stack.grad if not matrix.any())
    assert model.sizes()["parameters"] - model.sizes()["active_parameters"] == idle > 0


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_downloads_config_gives_the_profile_of_the_real_model(kind, tmp_path):
    model = tiny_model(kind)
    model.inner.config.save_pretrained(tmp_path)
    assert profile_of_download(tmp_path / "config.json", None, 320) == model.profile


def test_a_download_that_needs_its_own_code_is_sized_by_its_parameters(cache, tmp_path):
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"model_type": "unheard-of", "auto_map": {"AutoConfig": "model.Own"}}))
    assert profile_of_download(config, None, 32_000) is None
    profile = profile_of_download(config, 7 * 10**9, 32_000)
    assert profile.parameters == 7 * 10**9 and profile.flops_per_token(1) == pytest.approx(42e9, rel=0.05)


@pytest.mark.parametrize(("kind", "context"), [("lehr", 256), ("mixtral", 32)])
def test_the_plan_the_log_and_the_stage_count_the_same_flops(sandbox, kind, context):
    notes = {"notes": {"path": "data/notes.jsonl", "validation": 0}}
    phase = {"from": "base", "context": context, "batch_tokens": 256, "tokens": 512}
    with_base(sandbox, kind).set(sft=None, sources=notes, phases={"on": phase}, runtime={"peak_flops": 1e9})
    sandbox.build("models/on")
    inner = None if kind == "lehr" else tiny_pretrained(kind, experts_implementation="eager")
    flops = counted_flops(Pretrained(inner) if inner else tiny_model(kind), context)
    plan = make_plan(sandbox.project)
    planned = training_size(plan, plan.specs["models/on"])["flops"]
    assert planned == sandbox.facts("models/on")["own_flops"] == pytest.approx(512 * flops, rel=0.03)
    row = next(row for row in sandbox.rows("on") if "mfu" in row)
    assert row["mfu"] == pytest.approx(256 / row["seconds"] * flops / 1e9, rel=0.04)


def test_a_fine_tunes_flops_go_by_the_length_of_its_examples(sandbox):
    with_base(sandbox, "llama", validation=0, epochs=1).build("models/tuned")
    facts, plan = sandbox.facts("models/tuned"), make_plan(sandbox.project)
    length = round(facts["own_tokens"] / facts["examples"]["train"])
    assert facts["flops_per_token"] == pytest.approx(counted_flops(tiny_model("llama"), length), rel=0.03)
    size = training_size(plan, plan.specs["models/tuned"])
    assert size == {"steps": facts["steps"], "tokens": facts["own_tokens"], "flops": facts["own_flops"]}


def test_only_a_download_without_a_table_of_positions_takes_a_longer_context():
    rotary, table = tiny_model("llama"), tiny_model("gpt2")
    rotary.extend_context(2 * rotary.context)
    table.extend_context(table.context)
    with pytest.raises(LehrError, match="`context`"):
        table.extend_context(table.context + 1)


def test_a_plan_in_which_nothing_has_changed_imports_neither_torch_nor_transformers(sandbox):
    with_base(sandbox, "mixtral").set(sources={"notes": {"path": "data/notes.jsonl"}}, runs={"small": {}})
    sandbox.set(tokenizers={"bytes": {"train_on": ["notes"], "vocab_size": 300}})
    assert all(spec.workload for stage, spec in make_plan(sandbox.project).specs.items() if stage.startswith("models"))
    program = """
import sys
from lehr.pipeline.plan.build import make_plan
from lehr.pipeline.project import Project
make_plan(Project.here())
assert not {"torch", "transformers"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], cwd=sandbox.root, check=True)


def test_a_damaged_cache_and_other_code_only_cost_time(cache, monkeypatch):
    expected = profile_of(Shape(), 100)
    (file,) = cache.iterdir()
    file.write_text("{")
    profiles._known.clear()
    assert profile_of(Shape(), 100) == expected and json.loads(file.read_text())

    monkeypatch.setattr(profiles, "_code_hash", lambda: "other")
    assert profile_of(Shape(), 100) == expected and len(list(cache.iterdir())) == 2


def test_an_unwritable_cache_gives_way_to_a_temporary_folder_that_no_one_else_can_write(cache, tmp_path, monkeypatch):
    (tmp_path / "cache").write_text("A file is in the way.")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    expected = profile_of(Shape(), 100)
    (file,) = tmp_path.glob("lehr-cache-*/profiles/*.json")
    file.write_text(expected.model_copy(update={"parameters": 1}).model_dump_json())
    profiles._known.clear()
    assert profile_of(Shape(), 100).parameters == 1

    file.parents[1].chmod(0o777)
    profiles._known.clear()
    assert profile_of(Shape(), 100) == expected
