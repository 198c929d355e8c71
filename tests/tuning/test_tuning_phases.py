"""Phases with what fine-tunes have: LoRA, `epochs` and 8-bit moments."""

import pytest
import torch
from safetensors.torch import load_file
from train.harness import on_ranks
from tuning_helpers import save_tokenizer, steps_taken, tiny_model, train_on

import lehr
from lehr.commands.cleanup import discard
from lehr.commands.examples import describe_examples
from lehr.errors import LehrError
from lehr.model.four_bit import import_bitsandbytes
from lehr.pipeline.plan.build import make_plan
from lehr.train.step import Stepper

LORA = {"method": "lora", "rank": 4, "dropout": 0.1}


def with_phase(sandbox, kind="lehr", **phase):
    """Make a project whose phase `read` goes on from a tiny model in a folder, beside a run that is never built."""
    save_tokenizer(sandbox.root / "base")
    tiny_model(kind).save(sandbox.root / "base")
    read = {"from": "base", "context": 32} | phase
    return sandbox.set(pretrained={"base": {"from": "base"}}, phases={"read": read})


def settings(sandbox):
    return sandbox.statuses()["models/read"].spec.settings


def curve(sandbox):
    return [(row["step"], row["loss"], row["lr"]) for row in sandbox.rows("read")]


@pytest.mark.parametrize(("kind", "phase"), [("lehr", LORA), ("llama", LORA), ("llama", {"moments": "8bit"})])
def test_a_killed_phase_resumes_to_the_same_bits(sandbox, monkeypatch, kind, phase):
    if "moments" in phase and not import_bitsandbytes():
        pytest.skip("needs the 8bit extra")
    monkeypatch.setattr("lehr.train.optim.fine_tuning._SMALLEST_8BIT", 300)
    with_phase(sandbox, kind, epochs=0.1, checkpoint_every=512, **phase).build("models/read")
    unbroken = sandbox.weights()["read"], curve(sandbox)
    state = load_file(max(sandbox.results.glob("models/read/checkpoints/*/optimizer.safetensors")))
    assert all("lora" in name for name in state) == (phase is LORA)
    assert any(name.endswith(".mean8") for name in state) == ("moments" in phase)
    discard(sandbox.project, "read")

    step = Stepper.step
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Stepper, "step", lambda self, at, *rest: step(self, at, *rest) if at < 6 else 1 / 0)
        sandbox.build("models/read")
    assert sandbox.statuses()["models/read"].forecast.last == len(unbroken[1])
    taken = steps_taken(monkeypatch)
    sandbox.build("models/read")
    assert taken == list(range(4, len(unbroken[1])))
    assert (sandbox.weights()["read"], curve(sandbox)) == unbroken


@pytest.mark.parametrize(("kind", "rate"), [("lehr", 0.003), ("llama", 2e-4)])
def test_a_lora_phase_is_a_model_like_any_other(sandbox, kind, rate):
    with_phase(sandbox, kind, recipe="auto", tokens=2048, batch_tokens=128, **LORA)
    children = {"sft": {"tuned": {"from": "read", "pairs": "data/pairs.jsonl", "stop_after": 1, "replies": 0}}}
    children["cooldowns"] = {"cooled": {"from": "read", "tokens": 256}}
    children["exports"] = {"out": {"from": "read", "formats": ["hf"]}}
    sandbox.set(**children).build("evals/base", "exports/out", "models/tuned", "models/cooled")

    facts = sandbox.facts("models/read")
    assert (
        facts["recipe"]["lr"] == rate and facts["lora"]["rank"] == sandbox.facts("models/cooled")["lora"]["rank"] == 4
    )
    before, after = (sandbox.read(f"evals/{name}/scores.json")["evals"]["notes"]["bpb"] for name in ("base", "read"))
    assert after < before
    base, merged = (load_file(sandbox.results / f"models/{name}/model.safetensors") for name in ("base", "read"))
    changed = {name for name in base if not torch.equal(base[name], merged[name])}
    assert merged.keys() == base.keys() and changed and not any("embed" in name or "norm" in name for name in changed)
    tuned, exported = (lehr.load(sandbox.results / folder) for folder in ("models/read", "exports/out/hf"))
    assert tuned.generate("The fox", max_tokens=8) == exported.generate("The fox", max_tokens=8)


@pytest.mark.parametrize("shape", [{"weights": "ternary"}, {"experts": 3}], ids=str)
def test_a_lora_phase_follows_any_architecture_and_another_lora_phase(sandbox, shape):
    sandbox.set(
        defaults={"tokens": 512, "schedule": {"warmup": 0}}, runs={"small": {"model": shape, "branch_points": []}}
    )
    sandbox.set(phases={"read": {"from": "small"} | LORA, "again": {"from": "read"} | LORA}).build("models/again")
    assert len(set(sandbox.weights().values())) == 3


@pytest.mark.slow
def test_two_sharded_ranks_train_the_adapters_that_one_does(sandbox):
    with_phase(sandbox, epochs=0.05, method="lora").build("models/read")
    alone = [loss for _, loss, _ in curve(sandbox)]
    discard(sandbox.project, "read")
    sandbox.set(runtime={"parallelism": "fsdp"}).build("gates/models/read")
    assert on_ranks(2, train_on, sandbox, "read")[0][0] == pytest.approx(alone, rel=1e-4)


def test_epochs_are_counted_in_real_tokens_and_a_longer_phase_goes_on(sandbox, monkeypatch):
    (sandbox.root / "data/greek.txt").write_text("".join(f"η αλεπού {number} τρέχει\n" for number in range(100)))
    sandbox.set(sources={"greek": {"path": "data/greek.txt", "validation": 0}})
    with_phase(sandbox, mixture={"greek": 3, "notes": 1}, epochs=1, method="lora").build("models/read")
    assert sandbox.rows("read")[-1]["epochs"]["greek"] == pytest.approx(1, abs=0.1)
    assert (
        sandbox.facts("models/read")["steps"] > 1.5 * settings(sandbox)["curve"]["steps"]
    )  # The estimate is for English.
    assert sandbox.facts("models/read")["cooled"]
    taken = steps_taken(monkeypatch)
    forecast = sandbox.set(phases={"read": {"epochs": 1.5}}).statuses()["models/read"].forecast
    sandbox.build("models/read")
    assert taken[0] == forecast.start > 0
    assert sandbox.rows("read")[-1]["epochs"]["greek"] == pytest.approx(1.5, abs=0.1)


def test_a_phase_without_them_has_the_spec_that_it_always_had(sandbox):
    assert not settings(with_phase(sandbox)).keys() & {"lora", "moments", "length"}


def test_adapters_neither_take_the_optimiser_of_the_runs_nor_pass_theirs_on(sandbox):
    sandbox.set(phases={"later": {"from": "read", "recipe": "auto"}})
    optimizer = settings(with_phase(sandbox, method="lora"))["optimizer"]
    assert (optimizer["name"], optimizer["lr"]) == ("adamw", None)
    assert sandbox.statuses()["models/later"].spec.settings["optimizer"]["name"] == "muon"


def test_a_phase_and_a_fine_tune_take_the_same_settings_of_lora(sandbox):
    shared = {"from": "small", "method": "lora", "rank": 8, "alpha": 4, "targets": ["up"], "dropout": 0.2, "lr": 0.001}
    sandbox.set(defaults={"embedding_dropout": 0.1}, phases={"read": shared | {"recipe": "auto"}})
    plan = make_plan(sandbox.set(sft={"tuned": shared | {"pairs": "data/pairs.jsonl"}}).project)
    config = plan.models["read"].training.settled(10_000, {"notes": 1}, step=1000)
    assert config.lora == plan.params.sft["tuned"].lora and config.lora.dropout == 0.2
    assert (config.optimizer.lr, config.dropout, config.embedding_dropout) == (0.001, 0, 0)


@pytest.mark.parametrize("recipe", ["auto", None])
def test_a_phase_s_lr_replaces_that_of_defaults_and_auto_moments_keep_its_optimiser(sandbox, recipe):
    config = settings(sandbox.set(phases={"read": {"from": "small", "lr": 0.005, "moments": "auto", "recipe": recipe}}))
    assert (config["optimizer"]["name"], config["optimizer"]["lr"], config.get("moments")) == ("muon", 0.005, None)


def test_lehr_examples_knows_that_a_short_phase_leaves_the_context_whole(sandbox):
    with_phase(sandbox, context=4).set(sft={"tuned": {"from": "read", "pairs": "data/pairs.jsonl"}})
    sandbox.build("models/base")
    assert next(describe_examples(sandbox.project, "tuned", 0)).startswith("80 examples")


@pytest.mark.parametrize(
    ("phase", "key"),
    [
        ({"epochs": 2, "tokens": 512}, "epochs"),
        ({"epochs": 2, "short_context": {"context": 8, "until": 0.5}}, "short_context"),
        ({"method": "lora", "lora": {"rank": 4}}, "lora"),
        ({"rank": 4}, "rank"),
        ({"lr": 0.01, "optimizer": {"lr": 0.02}}, "lr"),
        ({"method": "lora", "freeze": ["embed"]}, "freeze"),
        ({"method": "lora", "moments": "8bit"}, "moments"),
        ({"moments": "8bit", "optimizer": {"name": "muon"}}, "optimizer"),
    ],
)
def test_settings_that_do_not_go_together_are_refused(sandbox, phase, key):
    with pytest.raises(LehrError, match=f"phases.read.{key}:"):
        settings(sandbox.set(phases={"read": {"from": "small"} | phase}))


def test_a_cooldown_needs_a_trunk_whose_steps_are_known(sandbox):
    sandbox.set(phases={"read": {"from": "small", "epochs": 1}}, cooldowns={"early": {"from": "read", "tokens": 256}})
    with pytest.raises(LehrError, match=r"cooldowns\.early\.from:.*`tokens`"):
        settings(sandbox)
