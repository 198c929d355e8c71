"""The model card: what a model is, the data and the recipe that made it, and its scores."""

import io
import json
import re
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from ruamel.yaml import YAML

from lehr.console import duration, short

_MEASURES = {"bpb": "bits per byte", "perplexity": "perplexity", "accuracy": "accuracy"}
_PATHS = ("from", "pairs", "validation")
_STEPS = {"runs": "Pretraining", "cooldowns": "Cooldown", "phases": "Further training", "sft": "Fine-tuning"}


@dataclass(frozen=True)
class Card:
    """What a card is written from."""

    name: str
    lineage: list[dict[str, Any]]
    """How the model and its ancestors were made, oldest first."""
    manifest: dict[str, Any]
    scores: dict[str, dict[str, Any]]
    """The finished model's, by evaluation."""
    snapshot: dict[str, Any] | None = None
    """For a snapshot, its row of train.jsonl."""
    license: str | None = None
    chats: bool = False

    def text(self, library: str) -> str:
        """README.md, for a folder that `transformers`, `peft` or `gguf` loads."""
        root, facts = self.lineage[0], self.manifest["facts"]
        header: dict[str, Any] = {"library_name": library, "pipeline_tag": "text-generation", "tags": ["lehr"]}
        header |= {"base_model": root["origin"]} if root.get("revision") else {}
        header |= {"license": terms} if (terms := self.license or root.get("license")) else {}
        what = "A LoRA adapter for a" if library == "peft" else "A"
        summary = f"{what} causal language model of {short(facts['parameters'])} parameters, exported by lehr."
        if self.snapshot:
            summary += f" It is the snapshot at step {self.snapshot['step']:,} of {facts['steps']:,}."
        summary += " It chats under its template." if self.chats else " It continues text, and was not taught to chat."
        parts = [f"---\n{_yaml(header)}---", f"# {self.name}", summary]
        parts += ["## Data", self._data(), "## Scores", self._scores(), "## Recipe", self._recipe()]
        return "\n\n".join(parts) + "\n"

    def _data(self) -> str:
        lines = []
        for link in self.lineage:
            if "origin" in link:
                revision = f" at revision {_code(link['revision'])}" if link["revision"] else ""
                lines.append(f"- Base: {_code(_public(link['origin']))}{revision}. See its own card for its data.")
            else:
                paths = ", ".join(_code(_public(path)) for path in link["data"].values())
                tokens = f"{short(link['tokens'])} tokens of " if "tokens" in link else ""
                lines.append(f"- {_STEPS[link['section']]} ({_code(link['name'])}): {tokens}{paths}.")
        if examples := self.manifest["facts"].get("examples"):
            dropped = ", ".join(f"{count:,} {reason}" for reason, count in examples["dropped"].items()) or "none"
            lines[-1] += (
                f" {examples['train']:,} examples, and {examples['validation']:,} held out. Dropped: {dropped}."
            )
        return "\n".join(lines)

    def _scores(self) -> str:
        facts = self.manifest["facts"]
        if self.snapshot:  # The finished model's scores would say nothing of it.
            measure = "loss, in nats a token" if "examples" in facts else "bits per byte"
            rows = [(f"held-out {name}", measure, score) for name, score in self.snapshot.get("evals", {}).items()]
        else:
            losses = facts.get("completion_loss", {}).items()
            rows = [("held-out completions", f"loss {when} fine-tuning", loss) for when, loss in losses]
            rows += [(name, _MEASURES[k], each.get(k)) for name, each in self.scores.items() for k in _MEASURES]
        table = [f"| {name} | {measure} | {value:.4f} |" for name, measure, value in rows if value is not None]
        return "\n".join(["| set | measure | score |", "| --- | --- | ---: |", *table]) if table else "Not scored."

    def _recipe(self) -> str:
        sections: dict[str, Any] = {}
        for link in self.lineage:
            settings = {k: _public(v) if k in _PATHS and isinstance(v, str) else v for k, v in link["settings"].items()}
            sections.setdefault(link["section"], {})[link["name"]] = settings
        facts, recipe = self.manifest["facts"], _yaml(sections)
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", recipe))])
        versions = ", ".join(f"{name} {version}" for name, version in self.manifest["versions"].items())
        hardware = f" on {facts['hardware']}" if isinstance(facts.get("hardware"), str) else ""
        took = f"The last stage trained for {duration(facts['train_seconds'])}{hardware}. " if "steps" in facts else ""
        return f"The settings that differ from lehr's defaults:\n\n{fence}yaml\n{recipe}{fence}\n\n{took}{versions}."


def _public(path: str) -> str:
    """A path without what should not be published: a URL's password and query, or the folders of one machine."""
    if path.startswith(("/", "~")):
        return f".../{PurePosixPath(path).name}"
    return re.sub(r"://[^/]*@", "://", path).partition("?")[0] if "://" in path else path


def _code(text: str) -> str:
    """A code span, inside which nothing is markup."""
    return "`" + re.sub(r"[`\r\n]", " ", text) + "`"


def _yaml(values: Any) -> str:
    yaml, text = YAML(), io.StringIO()
    yaml.width = 1000
    yaml.dump(json.loads(json.dumps(values)), text)
    return text.getvalue()
