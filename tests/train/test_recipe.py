"""`recipe: scaled`, and the weight decay of embeddings that it uses on repeated text."""

import copy

import pytest
import torch
from helpers import TINY, Sandbox

from lehr.analysis.recipe import factors, training_step
from lehr.errors import LehrError
from lehr.model.transformer import Transformer
from lehr.params import scaled_recipe as recipe
from lehr.params.model import Shape
from lehr.params.optimizer import OptimizerSettings
from lehr.params.training import TrainingConfig
from lehr.pipeline.plan.build import make_plan
from lehr.train.optim.optimizers import build_optimizer

SCALED = {"recipe": "scaled"}


@pytest.fixture
def unset(tmp_path):
    """A project that leaves the batch size and the optimiser open."""
    params = copy.deepcopy(TINY) | {"runs": {}}
    del params["defaults"]["batch_tokens"], params["defaults"]["optimizer"]
    return Sandbox(tmp_path / "unset", params)


def test_the_rule_stays_as_stored_runs_were_trained_by_it():
    found = []
    for tokens, parameters, context in ((10**6, 10**6, 256), (4 * 10**6, 10**6, 256), (25 * 10**8, 124 * 10**6, 1024)):
        batch = recipe.batch_tokens(tokens, context)
        planned = recipe.PlannedRecipe(name="scaled", tokens=tokens, sets=recipe.OPTIMIZER_KEYS + recipe.DROPOUT_KEYS)
        found += [(batch, *planned.values(batch, None, parameters, epochs).values()) for epochs in (0.5, 8)]
    assert found == [
        (2048, 0.024, 0.085, 0, 0, 0),
        (2048, 0.024, 1.0, 0.95, 0.14, 0.2),
        (4096, 0.021, 0.098, 0, 0, 0),
        (4096, 0.021, 1.2, 1.1, 0.14, 0.2),
        (524_288, 0.028, 0.034, 0, 0, 0),
        (524_288, 0.028, 0.41, 0.37, 0.14, 0.2),
    ]


def test_the_rule_is_near_nanochats_at_its_twelve_layers():
    """It takes 2^19 tokens a step at a rate of 0.02, for 1.3B tokens."""
    batch = recipe.batch_tokens(1_300_000_000, 2048)
    assert 2**18 <= batch <= 2**19 and recipe.learning_rate(1_300_000_000, batch) == pytest.approx(0.02, rel=0.25)


@pytest.mark.parametrize("tokens", [1, 10**3, 10**6, 10**9, 10**13])
@pytest.mark.parametrize("context", [24, 8192])
def test_any_size_gets_whole_sequences_and_a_decay_that_leaves_the_weights_standing(tokens, context):
    batch = recipe.batch_tokens(tokens, context)
    assert batch >= context and batch % context == 0
    lr = recipe.learning_rate(tokens, batch)
    assert all(0 <= lr * decay < 0.05 for decay in recipe.weight_decays(tokens, batch, lr, 10**4, epochs=1000))


def test_embedding_decay_shrinks_both_tables_by_muons_rate_and_nothing_else():
    model = Transformer(Shape(layers=1, width=16, context=8), 20)
    before = copy.deepcopy(model.state_dict())
    optimizer = build_optimizer(model, OptimizerSettings(lr=0.02, embedding_decay=0.5), torch.float32)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step(0.5, torch.zeros(()))
    for name, weight in model.state_dict().items():
        kept = 1 - 0.5 * 0.02 * 0.5 if name in ("embed.weight", "head.weight") else 1
        torch.testing.assert_close(weight, before[name] * kept)


def test_a_run_by_recipe_equals_the_same_numbers_by_hand_and_its_cooldown_keeps_them(unset):
    repeating = {"tokens": 8192, "schedule": {"decay": 2048}}
    unset.set(sources={"notes": {"max_bytes": 8000}})
    unset.set(runs={"scaled": SCALED | repeating}, cooldowns={"cool": {"from": "scaled", "tokens": 1024}})
    unset.build("models/cool")
    chosen = unset.facts("models/scaled")["recipe"]
    assert unset.facts("models/cool")["recipe"] == chosen
    outside_optimizer = {key: chosen.pop(key) for key in ("batch_tokens", *recipe.DROPOUT_KEYS)}
    assert unset.rows("scaled")[-1]["epochs"]["notes"] > 2 and chosen["embedding_decay"] > 0
    unset.set(runs={"by-hand": repeating | outside_optimizer | {"optimizer": chosen}}).build("models/by-hand")
    assert unset.weights()["by-hand"] == unset.weights()["scaled"]


def test_what_the_user_writes_stays_even_where_it_is_the_default(unset):
    unset.set(runs={"small": SCALED | {"batch_tokens": 2048, "optimizer": {"lr": 0.011, "weight_decay": 0}}})
    plan = make_plan(unset.project)
    config = TrainingConfig.model_validate(plan.specs["models/small"].settings)
    values = config.settled(10_000, {"notes": 1000}, config.curve.steps).recipe_values()
    assert (values["batch_tokens"], values["lr"], values["weight_decay"]) == (2048, 0.011, 0)
    assert any(note.startswith("runs.small.recipe") and "0.011" in note for note in plan.notes)


def test_what_the_recipe_moves_is_no_difference_between_runs(unset):
    runs = {"short": SCALED, "long": SCALED | {"tokens": "1M"}, "fast": SCALED | {"optimizer": {"lr": 0.1}}, "off": {}}
    models = make_plan(unset.set(runs=runs).project).models
    steps = {name: (training_step(info.training, "bpe"),) for name, info in models.items()}
    assert models["short"].training.batch_tokens < models["long"].training.batch_tokens
    assert list(factors(steps["short"], steps["long"])) == ["tokens"]
    assert list(factors(steps["short"], steps["fast"])) == ["optimizer.lr"]
    assert factors(steps["off"], steps["short"]) == {"recipe": ("none", "scaled")}


def test_the_plan_names_the_edit_and_not_what_followed_from_it(unset):
    unset.set(runs={"small": SCALED}).build("models/small")
    assert unset.set(runs={"small": {"tokens": 40_960}}).statuses()["models/small"].why == "tokens changed"


@pytest.mark.parametrize("run", [{"optimizer": {"name": "adamw"}}, {"model": {"weights": "ternary"}}])
def test_an_optimiser_that_it_was_not_made_for_is_refused(unset, run):
    with pytest.raises(LehrError, match=r"runs\.small\.recipe: is for Muon"):
        unset.set(runs={"small": SCALED | run}).statuses()
