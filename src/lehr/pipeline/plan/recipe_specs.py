"""The plan's part of `recipe`. It settles the batch size, and the stage settles the rest."""

import math

from lehr.params import scaled_recipe as recipe
from lehr.params.schedule import snap
from lehr.params.training import Run, TrainingConfig
from lehr.pipeline.plan import data_specs
from lehr.pipeline.plan.draft import ModelInfo, Plan, problem


def with_recipe(key: str, run: Run, info: ModelInfo, tokens: int) -> tuple[Run, recipe.PlannedRecipe]:
    """Return a run with its batch size settled, and what its stage needs to settle the rest."""
    assert run.recipe == "scaled"
    if run.optimizer.name != "muon" or run.optimizer.rule or run.model.weights == "ternary" or info.senses:
        message = "is for Muon, on a model of text alone with float weights. Here, write `recipe: null`."
        raise problem(f"{key}.recipe", message)
    sets = [name for name in recipe.OPTIMIZER_KEYS if name not in run.optimizer.model_fields_set]
    if run.optimizer.lr is None and "lr" not in sets:  # `lr: null` undoes a rate in `defaults`.
        sets.insert(0, "lr")
    sets += [name for name in recipe.DROPOUT_KEYS if name not in run.model_fields_set]
    if "batch_tokens" not in run.model_fields_set:
        sets.append("batch_tokens")
        run = run.model_copy(update={"batch_tokens": recipe.batch_tokens(tokens, info.context)})
    whole_steps = snap(tokens, run.batch_tokens) * run.batch_tokens
    return run, recipe.PlannedRecipe(name=run.recipe, tokens=whole_steps, sets=tuple(sets))


def note_recipe(plan: Plan, key: str, config: TrainingConfig, info: ModelInfo) -> None:
    """Tell the user what a recipe comes to. The text's size is only estimated here, and so is what goes by it."""
    if config.recipe is None or info.parameters is None:
        return
    available = {
        source: data_specs.estimated_tokens(plan, info.tokenizer, source) or math.inf for source in config.mixture
    }
    settled = config.settled(info.parameters, available)
    plan.notes.append(
        f"{key}.recipe: {config.batch_tokens:,} tokens a step, a learning rate of {settled.optimizer.lr:g}, "
        f"a weight decay of about {settled.optimizer.weight_decay:g}, and a dropout of about {settled.dropout:g}"
    )
