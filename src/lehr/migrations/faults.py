"""Which results of format 1 are known to be wrong. These keep their old revision, so the plan builds them again."""

import json
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from lehr.data.io.files import File, is_remote, list_files, without
from lehr.data.io.formats import document_kind, is_archive
from lehr.data.sft.chat import ADD_BOS
from lehr.disk import read_json
from lehr.errors import LehrError
from lehr.migrations.misread_examples import misread
from lehr.params.data import Reading
from lehr.params.methods import METHODS

_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")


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
            return self.is_of_first_release and (self._misread_files() or self._misread_documents())
        if self.kind == "pretrained":  # It lacks the files of its processor.
            has_processor = bool(self._json("config.json").keys() & {"vision_config", "audio_config"})
            return self.is_of_first_release and has_processor
        if self.kind in METHODS:
            return (self.is_of_first_release and self._mistaught()) or self._misread_examples()
        return False

    def _misread_files(self) -> bool:
        """A file with no extension was read as raw text, and a saved data set's caches were read as data."""
        names = [PurePosixPath(file.name) for file in self._files("path", "pairs", "validation")]
        guessed_format = self.settings["format"] == "auto" and any(not name.suffix for name in names)
        return guessed_format or any(name.name == "dataset_info.json" for name in names)

    def _misread_documents(self) -> bool:
        """`exclude` minded case, documents and archives were left out, and HTML was read as markup."""
        files, patterns = self._files("path", "validation"), self.settings["exclude"]
        for pattern in (f"*{pattern}*" for pattern in patterns):
            for file in files:
                if fnmatchcase(file.name.lower(), pattern.lower()) and not fnmatchcase(file.name, pattern):
                    return True
        if self.settings["kind"] != "text":
            return False
        options = Reading(format=self.settings["format"])
        return any(document_kind(file, options) or is_archive(file, options) for file in without(files, patterns))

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
                try:
                    files += list_files(path, self.root)
                except LehrError:  # A clone may lack them.
                    continue
        return files
