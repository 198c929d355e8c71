"""The model card: what a model is, the data and the recipe that made it, and its scores.

A card is published, so it holds no text from the user's data, and no name of a file or a folder.
"""

import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from ruamel.yaml import YAML

from lehr.analysis.checks import PARTLY_SEEN, check
from lehr.console import duration, short
from lehr.params.methods import METHODS, FineTune
from lehr.params.training import Cooldown, Training

_MEASURES = {"bpb": "bits per byte", "perplexity": "perplexity", "accuracy": "accuracy"}
# Settings that quote the data, or name its files or fields.
_PRIVATE = {"pairs", "prompt", "system", "chat_template", "columns"}
_WORD = re.compile(r"[\w-]+")
_PUBLISHED = re.compile(r"hf://datasets/[\w.-]+/[\w.-]+|package://\w+")
_TITLES = {"runs": "Pretraining", "cooldowns": "Cooldown", "phases": "Further training"}


@dataclass(frozen=True)
class Card:
    """The facts that the export stage gathers about a model, from which each format's README.md is written."""

    name: str
    lineage: list[dict[str, Any]]
    """How the model and its ancestors were made, oldest first."""
    manifest: dict[str, Any]
    scores: dict[str, dict[str, Any]]
    """The finished model's scores, by evaluation."""
    snapshot: dict[str, Any] | None = None
    """For a snapshot, its row of train.jsonl."""
    license: str | None = None
    chats: bool = False
    file_note: str = ""
    """A sentence on the exported file, such as what quantising it cost."""

    def text(self, library: str) -> str:
        """Write README.md, for a folder that `transformers`, `peft` or `gguf` loads."""
        paragraphs = [
            f"---\n{_yaml(self._metadata(library))}---",
            f"# {self.name}",
            self._introduction(library),
            "## Data",
            self._data(),
            "## Scores",
            self._scores(),
            "## Recipe",
            self._recipe(),
        ]
        return "\n\n".join(paragraphs) + "\n"

    @property
    def _facts(self) -> dict[str, Any]:
        return self.manifest["facts"]

    def _metadata(self, library: str) -> dict[str, Any]:
        """Return the front matter, which the Hub reads."""
        metadata: dict[str, Any] = {"library_name": library, "pipeline_tag": "text-generation", "tags": ["lehr"]}
        oldest = self.lineage[0]
        if oldest.get("revision"):  # Only a model from the Hub has one.
            metadata["base_model"] = oldest["origin"]
        license_name = self.license or oldest.get("license")
        if license_name:
            metadata["license"] = license_name
        return metadata

    def _introduction(self, library: str) -> str:
        opening = "A LoRA adapter for a" if library == "peft" else "A"
        size = short(self._facts["parameters"])
        sentences = [f"{opening} causal language model of {size} parameters, exported by lehr."]
        if self.snapshot:
            sentences.append(f"It is the snapshot at step {self.snapshot['step']:,} of {self._facts['steps']:,}.")
        if self._facts.get("four_bit"):
            base = "the base's weights rounded to 4 bits by bitsandbytes"
            use = "Load the base so for it" if library == "peft" else "These are those weights, with its update added"
            sentences.append(f"Its adapter was trained on {base}. {use}.")
        if self.chats:
            sentences.append("It chats under its template.")
        else:
            sentences.append("It continues text, and was not taught to chat.")
        return " ".join([*sentences, self.file_note]).strip()

    def _data(self) -> str:
        *ancestors, last = self.lineage
        if "tokens" in last and "epochs" in last["settings"]:  # Training has counted what the plan estimated.
            last = last | {"tokens": self._facts["own_tokens"]}
        text = "\n".join(_data_line(model, child) for model, child in zip_longest([*ancestors, last], self.lineage[1:]))
        examples = self._facts.get("examples")
        if examples:
            dropped = ", ".join(f"{count:,} {reason}" for reason, count in examples["dropped"].items()) or "none"
            text += f" {examples['train']:,} examples, and {examples['validation']:,} held out. Dropped: {dropped}."
        return text

    def _scores(self) -> str:
        rows = [
            f"| {name} | {measure} | {score:.4f} |" for name, measure, score in self._score_rows() if score is not None
        ]
        if not rows:
            return "Not scored."
        table = "\n".join(["| set | measure | score |", "| --- | --- | ---: |", *rows])
        return "\n\n".join([table, *self._cautions()])

    def _cautions(self) -> list[str]:
        """Say which scores a reader should not set beside another model's."""
        if self.snapshot:
            return []
        cooled = None if "kept_step" in self._facts else self._facts.get("cooled")  # A best step counts as finished.
        own_texts = [source for model in self.lineage if "tokens" in model for source in model["data"]]
        flags = check(self.scores, cooled, own_texts=own_texts)
        return [f"Note that {flag.reason}." for flag in flags if flag.is_grave or flag.label == PARTLY_SEEN]

    def _score_rows(self) -> Iterator[tuple[str, str, float | None]]:
        if self.snapshot:  # The finished model's scores would say nothing of it.
            measure = "loss, in nats a token" if "examples" in self._facts else "bits per byte"
            for name, score in self.snapshot.get("evals", {}).items():
                yield f"held-out {name}", measure, score
            return
        for when, loss in self._facts.get("completion_loss", {}).items():
            yield "held-out completions", f"loss {when} fine-tuning", loss
        for name, figures in self.scores.items():
            for key, measure in _MEASURES.items():
                yield name, measure, figures.get(key)

    def _recipe(self) -> str:
        sections: dict[str, Any] = {}
        for model in self.lineage:
            sections.setdefault(model["section"], {})[model["name"]] = _public_settings(model)
        versions = ", ".join(f"{name} {version}" for name, version in self.manifest["versions"].items())
        return (
            "The settings that differ from lehr's defaults, without paths and text:\n\n"
            f"```yaml\n{_yaml(sections)}```\n\n"
            f"{self._training_time()}{versions}."
        )

    def _training_time(self) -> str:
        if "steps" not in self._facts:
            return ""
        hardware = self._facts.get("hardware")
        where = f" on {hardware}" if isinstance(hardware, str) else ""
        return f"The last stage trained for {duration(self._facts['train_seconds'])}{where}. "


def _data_line(model: dict[str, Any], child: dict[str, Any] | None) -> str:
    """Say what one model of the lineage was trained on, as far as `child`, the next one, builds on it."""
    if "origin" in model:
        base = (
            f"{_code(model['origin'])} at revision {_code(model['revision'])}" if model["revision"] else "a local model"
        )
        return f"- Base: {base}. See its own card for its data."
    paths = ", ".join(dict.fromkeys(map(_public_name, model["data"].values())))
    tokens = f"{short(_tokens_passed_on(model, child))} tokens of " if "tokens" in model else ""
    if tokens and "epochs" in model["settings"]:  # The plan could only estimate them.
        tokens = f"about {tokens}"
    title = _TITLES.get(model["section"]) or METHODS[model["section"]].title
    return f"- {title} ({_code(model['name'])}): {tokens}{paths}."


def _tokens_passed_on(model: dict[str, Any], child: dict[str, Any] | None) -> int:
    """A cooldown has only the tokens that its trunk saw before the branch. Any other child has them all."""
    if child is None or child["section"] != "cooldowns":
        return model["tokens"]
    deciding = {key: value for key, value in model["settings"].items() if key in ("schedule", "batch_tokens")}
    trunk = Training.model_validate(deciding)
    batch = trunk.batch_tokens
    curve = trunk.schedule.curve(model["tokens"] // batch, batch)
    return Cooldown.model_validate(child["settings"]).branch_step(curve, batch) * batch


def _public_settings(model: dict[str, Any]) -> dict[str, Any]:
    settings = {key: value for key, value in model["settings"].items() if key not in _PRIVATE}
    if model["section"] in METHODS:  # Any text among a method's own settings may be a template or a path too.
        shared = {"from", "objective", *FineTune.model_fields}
        settings = {key: value for key, value in settings.items() if key in shared or isinstance(value, int | float)}
    if "origin" in model:  # The card's data name it, if it is public.
        del settings["from"]
    if isinstance(settings.get("validation"), str):
        del settings["validation"]
    return _only_words(settings)


def _only_words(value: Any) -> Any:
    """Replace each string that is more than a name. A plug-in's options, for one, may hold any path or text."""
    if isinstance(value, dict):
        return {key: _only_words(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_only_words(inner) for inner in value]
    return "..." if isinstance(value, str) and not _WORD.fullmatch(value) else value


def _public_name(path: str) -> str:
    """Name the data set on the Hub or the package that a path lies in. Any other path may be private."""
    published = _PUBLISHED.match(path)
    return _code(published[0]) if published else "the author's own data"


def _code(text: str) -> str:
    """Put text in a code span, inside which nothing is markup."""
    return "`" + re.sub(r"[`\r\n]", " ", text) + "`"


def _yaml(values: Any) -> str:
    # The trip through JSON copies shared lists and mappings, which YAML would write as anchors.
    plain_values = json.loads(json.dumps(values))
    yaml = YAML()
    yaml.width = 1000
    text = io.StringIO()
    yaml.dump(plain_values, text)
    return text.getvalue()
