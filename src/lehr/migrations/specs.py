"""A spec of format 1 as today's plan would make it. That format left out each setting that had its default."""

from typing import Any

from lehr.params.base import merged
from lehr.params.bookkeeping import without_bookkeeping
from lehr.params.data import Reading, Source, TokenizerSettings
from lehr.params.methods import METHODS
from lehr.params.modalities import Media
from lehr.params.results import Eval
from lehr.params.training import TrainingConfig
from lehr.pipeline.plan import data_specs, media_specs
from lehr.pipeline.spec import Spec
from lehr.train.checkpoint.timeline import run_key

Values = dict[str, Any]

# The defaults of format 1 that have changed since, as params.yaml would have them.
_TEXT_SOURCE: Values = {"adjust_split": False}
_TRAINED_TOKENIZER: Values = {"vocab_size": 4096}
_TRAINING: Values = {"recipe": None}
_WARMUP_STEPS = 20
DROPPING: Values = {"bad_rows": "skip", "max_dropped": 1.0}
"""All that a fine-tune keeps if it is trained again for a fault. Without these, its file might now stop it."""
_FINE_TUNE: Values = DROPPING | {"split": "hash", "chat": False, "bos": False, "system": "", "lr": None}


def defaults_of(kind: str, settings: Values) -> Values:
    """Return the values that a stage's entry in params.yaml had, at the keys whose defaults are others today."""
    if kind == "source" and settings.get("kind", "text") == "text":
        return _TEXT_SOURCE
    if kind == "tokenizer" and settings.get("train_on"):
        return _TRAINED_TOKENIZER
    if kind in METHODS:
        return _FINE_TUNE
    if kind != "pretrain" or settings.get("branch"):  # A cooldown takes all from its trunk.
        return {}
    if settings.get("curve", {}).get("warmup") != _WARMUP_STEPS:
        return _TRAINING
    # The default warm-up had this length even in a run that was shorter.
    return _TRAINING | {"schedule": {"warmup": _WARMUP_STEPS * settings["sequences"] * settings["context"]}}


def full_settings(kind: str, settings: Values, defaults: Values) -> Values:
    """Return a spec's settings with every value that decided its result."""
    if kind == "pretrain":  # These are resolved, and so in other terms than `defaults`.
        return TrainingConfig.model_validate(settings).full()
    values = merged(defaults, settings)
    if kind in METHODS:
        return METHODS[kind].settings.model_validate(values).full()
    if kind == "source":
        return data_specs.own_settings(Source.model_validate(values).full())
    if kind == "tokenizer":
        return data_specs.own_settings(TokenizerSettings.model_validate(values).full())
    if kind == "media":
        source = Source.model_validate(values["source"])
        media = Media.model_validate({source.kind: values["media"]})
        return media_specs.source_settings(source, getattr(media, source.kind))
    if kind == "gate" and "evals" in values:
        evals = {name: each | {"reading": Reading(**each["reading"]).full()} for name, each in values["evals"].items()}
        return values | {"evals": evals}
    if kind == "evaluate":
        evals = {name: Eval.model_validate(entry).full() for name, entry in values["evals"].items()}
        for entry in evals.values():
            del entry["models"]
        return values | {"evals": evals}
    return values


def checkpoint_keys(old: Spec, new: Spec, inputs: dict[str, str], examples_hash: str | None) -> list[str]:
    """Return the `run_key`s by which format 1 named a fine-tune's checkpoints. A run's are still the same.

    Commit 13d81cb added `examples_hash` to them if it read the records otherwise than ccac724 had.
    """
    naming = {*without_bookkeeping(old.settings), "eval_every", "eval_examples", "snapshot_every"}
    settings = {key: value for key, value in old.settings.items() if key in naming - {"stop_after", "keep"}}
    start = [old.revision, settings, list(old.files.values()), inputs["model"]]
    end = [examples_hash] if examples_hash else []
    marks = METHODS[new.kind].settings.model_validate(new.settings).marks
    return [run_key([*start, moments, *end], marks) for moments in ("fp32", "8bit")]
