"""A stored stage of format 1: its spec as today's plan would make it, and whether its result is known to be wrong.

That format left out each setting that had its default. A wrong result keeps its old revision, so it is built again.
"""

import json
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from lehr.data.io.files import File, is_remote, list_files, without
from lehr.data.io.formats import DOCUMENT_KINDS, document_kind, format_of, is_archive, is_sidecar, require_language
from lehr.data.io.text_stream import NotText, decoded
from lehr.data.model_files import SUBFOLDER
from lehr.data.sft.chat import ADD_BOS
from lehr.disk import read_json
from lehr.errors import LehrError
from lehr.migrations.misread_examples import misread
from lehr.params.base import merged
from lehr.params.data import Reading, Source, TokenizerSettings, media_settings, own_settings
from lehr.params.methods import METHODS
from lehr.params.modalities import Media
from lehr.params.results import Eval
from lehr.params.training import TrainingConfig, without_bookkeeping
from lehr.pipeline.project import MANIFEST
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
_PACE: Values = {"epochs": 1.0, "batch_examples": 16}
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")


def defaults_of(kind: str, settings: Values) -> Values:
    """Return the values that a stage's entry in params.yaml had, at the keys whose defaults are others today."""
    if kind == "source" and settings.get("kind", "text") == "text":
        return _TEXT_SOURCE
    if kind == "tokenizer" and settings.get("train_on"):
        return _TRAINED_TOKENIZER
    if kind in METHODS:
        return _FINE_TUNE | _PACE | ({"replay": 0.0} if kind == "sft" else {})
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
        return own_settings(Source.model_validate(values).full())
    if kind == "tokenizer":
        return own_settings(TokenizerSettings.model_validate(values).full())
    if kind == "media":
        source = Source.model_validate(values["source"])
        media = Media.model_validate({source.kind: values["media"]})
        return media_settings(source, getattr(media, source.kind))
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


@dataclass(frozen=True)
class StoredWork:
    """A finished or unfinished stage of format 1."""

    kind: str
    settings: dict[str, Any]
    """With every value, as today's specs have them."""
    folder: Path
    is_finished: bool
    is_of_first_release: bool
    root: Path
    """The project's folder."""

    def is_wrong(self) -> bool:
        """Whether today's code would build something else from the same settings and files, as far as one can tell."""
        if self.kind in ("evaluate", "export", "report"):  # They take no training, and all of them have changed.
            return True
        if self.kind == "source":
            return self._misread_documents() or (
                self.is_of_first_release and (self._misread_files() or self._misexcluded())
            )
        if self.kind == "pretrained":  # It lacks the files of its processor.
            has_processor = bool(self._json("config.json").keys() & {"vision_config", "audio_config"})
            return self.is_of_first_release and has_processor
        if self.kind in METHODS:
            was_mistaught = self.is_of_first_release and self._mistaught()
            return was_mistaught or self._misread_examples() or self._lost_its_tower()
        return False

    def _misread_files(self) -> bool:
        """A file with no extension was read as raw text, and a saved data set's caches were read as data."""
        names = [PurePosixPath(file.name) for file in self._files("path", "pairs", "validation")]
        guessed_format = self.settings["format"] == "auto" and any(not name.suffix for name in names)
        return guessed_format or any(name.name == "dataset_info.json" for name in names)

    def _misexcluded(self) -> bool:
        """`exclude` minded case."""
        files = self._files("path", "validation")
        return any(
            fnmatchcase(file.name.lower(), pattern.lower()) and not fnmatchcase(file.name, pattern)
            for pattern in (f"*{pattern}*" for pattern in self.settings["exclude"])
            for file in files
        )

    def _misread_documents(self) -> bool:
        """Documents lost text or changed its meaning, and mail, notebooks, sidecars and base64 were taken for text."""
        if self.settings["kind"] != "text":
            return False
        formats_read = self._json(MANIFEST).get("facts", {}).get("formats", {})  # These tell of remote files too.
        if formats_read.keys() & DOCUMENT_KINDS.values():
            return True
        options = Reading(format=self.settings["format"], encoding=self.settings["encoding"])
        files = without(self._files("path", "validation"), self.settings["exclude"])
        return any(_is_no_plain_data(file, options) for file in files)

    def _mistaught(self) -> bool:
        """Conversations were misread, some tokenizers put a space before each completion, and LoRA skipped experts."""
        if not self.is_finished:  # Nothing tells what it was taught.
            return True
        on_conversations = ADD_BOS not in self._json("generation_config.json")
        tokenizer = self._json("tokenizer.json")
        first_steps = json.dumps([tokenizer.get("normalizer"), tokenizer.get("pre_tokenizer")])
        adds_space = any(sign in first_steps for sign in ('"Prepend"', '"Metaspace"', '"add_prefix_space": true'))
        has_experts = any(map(self._json("config.json").get, _EXPERT_COUNTS))
        skipped_experts = has_experts and self.settings["method"] == "lora"
        return on_conversations or adds_space or skipped_experts or self._misread_files()

    def _lost_its_tower(self) -> bool:
        """A model such as Qwen3.5 was tuned and saved without its vision tower, under other names than its own."""
        has_towers = self._json("config.json").keys() & {"vision_config", "audio_config"}
        return (self.folder / SUBFOLDER).exists() and not has_towers

    def _misread_examples(self) -> bool:
        try:
            return misread(self.kind, self.settings, self._files("pairs"))
        except LehrError:  # The files have changed since, so this result is out of date in any case.
            return False

    def _json(self, name: str) -> dict[str, Any]:
        return read_json(self.folder / name) if (self.folder / name).exists() else {}

    def _files(self, *keys: str) -> list[File]:
        """List the files on this machine that some of its settings name."""
        files = []
        for path in map(self.settings.get, keys):
            if isinstance(path, str) and not is_remote(path):
                with suppress(LehrError):  # A clone may lack them.
                    files += list_files(path, self.root)
        return files


def _is_no_plain_data(file: File, options: Reading) -> bool:
    if document_kind(file, options) or is_archive(file, options) or is_sidecar(file):
        return True
    try:
        file_format = format_of(file, options)
        if file_format == "text" and options.format == "auto":
            with decoded(file, options.encoding) as (text, _):
                require_language(text.read(1 << 16), file.name)
    except LehrError as error:
        return isinstance(error, NotText) and error.reason == "not language"
    return file_format == "mail"
