"""A spec of format 1 as today's plan would make it. That format left out each setting that had its default."""

from typing import Any

from lehr.params.base import merged
from lehr.params.bookkeeping import without_bookkeeping
from lehr.params.data import Source, TokenizerSettings
from lehr.params.modalities import Media
from lehr.params.results import Eval
from lehr.params.training import TrainingConfig
from lehr.params.tuning import FINE_TUNES
from lehr.pipeline.plan import data_specs, media_specs
from lehr.pipeline.spec import Spec
from lehr.pipeline.training_path import TrainingPath
from lehr.train.checkpoint.timeline import run_key

Values = dict[str, Any]

# The defaults of format 1 that have changed since, as params.yaml would have them.
_TEXT_SOURCE: Values = {}
_TRAINING: Values = {"recipe": None}
_FINE_TUNE: Values = {}
_WARMUP_STEPS = 20


def defaults_of(kind: str, settings: Values) -> Values:
    """Return the values that a stage's entry in params.yaml had, at the keys whose defaults are others today."""
    if kind == "source" and settings.get("kind", "text") == "text":
        return _TEXT_SOURCE
    if kind in FINE_TUNES:
        return _FINE_TUNE
    if kind != "pretrain" or settings.get("branch"):  # A cooldown takes all from its trunk.
        return {}
    if settings.get("curve", {}).get("warmup") != _WARMUP_STEPS:
        return _TRAINING
    # The default warm-up had this length even in a run that was shorter.
    return _TRAINING | {"schedule": {"warmup": _WARMUP_STEPS * settings["sequences"] * settings["context"]}}


def full_settings(kind: str, settings: Values) -> Values:
    """Return a spec's settings with every value that decided its result."""
    if kind == "pretrain":
        return TrainingConfig.model_validate(settings).full()
    as_written = merged(defaults_of(kind, settings), settings)
    if kind in FINE_TUNES:
        return FINE_TUNES[kind].model_validate(as_written).full()
    if kind == "source":
        return data_specs.own_settings(Source.model_validate(as_written).full())
    if kind == "tokenizer":
        return data_specs.own_settings(TokenizerSettings.model_validate(as_written).full())
    if kind == "media":
        source = Source.model_validate(settings["source"])
        block = getattr(Media.model_validate({source.kind: settings["media"]}), source.kind)
        unread = media_specs._NOT_FOR_DECODING | ({"latent"} if getattr(block, "encoder", None) == "pca" else set())
        return {
            "source": source.full(),
            "media": {key: value for key, value in block.full().items() if key not in unread},
        }
    if kind == "evaluate":
        evals = {name: Eval.model_validate(entry).full() for name, entry in settings["evals"].items()}
        for entry in evals.values():
            del entry["models"]
        return settings | {"evals": evals}
    return settings


def checkpoint_keys(old: Spec, new: Spec, inputs: dict[str, str], examples_hash: str | None) -> list[str]:
    """Return the `run_key`s by which format 1 named a fine-tune's checkpoints. A run's are still the same.

    Commit 13d81cb added `examples_hash` to them if it read the records otherwise than ccac724 had.
    """
    scoring = {
        key: old.settings[key] for key in ("eval_every", "eval_examples", "snapshot_every") if key in old.settings
    }
    learning = {
        key: value for key, value in without_bookkeeping(old.settings).items() if key not in ("stop_after", "keep")
    }
    start = [old.revision, learning | scoring, list(old.files.values()), inputs["model"]]
    end = [examples_hash] if examples_hash else []
    marks = TrainingPath(new, inputs).marks
    return [run_key([*start, moments, *end], marks) for moments in ("fp32", "8bit")]
