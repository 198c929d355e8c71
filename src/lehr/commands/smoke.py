"""`lehr smoke`: the project's job, shrunk, through the real DAG in a folder of its own.

The trial has every kind of stage and setting, and so little of each that it takes a minute.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from lehr.console import say
from lehr.disk import digest, remove
from lehr.errors import LehrError
from lehr.params.base import Settings
from lehr.params.data import Source, TokenizerSettings
from lehr.params.methods import METHODS
from lehr.params.root import MODEL_SECTIONS, Params
from lehr.params.training import Run, Training
from lehr.pipeline.kinds import STAGE_SECTIONS
from lehr.pipeline.plan.build import make_plan
from lehr.pipeline.project import SMOKE, Project

Values = dict[str, Any]
_STEPS = 8
_SEQUENCES = 2  # In a step.
_SOURCE_BYTES = 2_000_000
# The runtime settings that a trial drops. Above all, it must never reach the real run's mirror.
_NOT_IN_A_TRIAL = ("mirror", "trackers", "nodes", "hosts", "compile", "threads")
# The model settings whose defaults follow the width, so that they shrink with it once they are dropped.
_FROM_WIDTH = ("heads", "kv_heads", "feed_forward", "expert_width", "codes")


def write_trial(project: Project) -> Path:
    """Check the real params.yaml, and lay the shrunk project out in .smoke/."""
    plan = make_plan(project)
    folder = project.root / SMOKE
    plan.lock.save()
    remove(folder)
    for name in ("profiles", "workflow"):
        shutil.copytree(project.root / name, folder / name)
    for name in ("Snakefile", "sources.lock"):
        shutil.copyfile(project.root / name, folder / name)
    values = shrunk(plan.params)
    # Data is found through `Project.home`. Plug-ins and templates are code, and their paths start at the trial's root.
    values["plugins"] = [os.path.join("..", file) for file in plan.params.plugins]
    for section in METHODS:
        for name, entry in values[section].items():
            entry["chat_template"] = plan.specs[f"models/{name}"].settings["chat_template"]
    YAML().dump(values, folder / "params.yaml")
    return folder


def smoke(project: Project) -> None:
    """Run the trial. It touches neither results/ nor any mirror or tracker."""
    folder = write_trial(project)
    environment = {key: value for key, value in os.environ.items() if key != "DVC_ROOT"}
    command = [sys.executable, "-m", "snakemake", "--cores", "all"]
    if subprocess.run(command, cwd=folder, env=environment, check=False).returncode:
        raise LehrError("The smoke run failed, as the messages above say. Its settings are in .smoke/params.yaml.")
    say("The smoke run passed, in .smoke/. Its scores mean nothing, and it does not show what fits in memory.")


def shrunk(params: Params) -> Values:
    """Return the values of a trial's params.yaml. Downloaded models and the lengths of contexts stay as they are."""
    # Tiny jobs mostly start up, on one core, so they run side by side. Downloaded models take turns in memory.
    threads = "auto" if params.pretrained else 1
    values: Values = {
        "runtime": _written(params.runtime, *_NOT_IN_A_TRIAL) | {"compile": False, "threads": threads},
        "sources": {name: _source(source) for name, source in params.sources.items()},
        "media": _written(params.media),
        "tokenizers": {name: _tokenizer(tokenizer) for name, tokenizer in params.tokenizers.items()},
        "synthetic": {name: _written(entry) | {"limit": 2, "rounds": 1} for name, entry in params.synthetic.items()},
        "evals": {name: _written(entry, "models") | {"limit": 8} for name, entry in params.evals.items()},
        "report": _written(params.report) | {"validation_bytes": 10_000, "sample_tokens": 8},
    }
    entries: dict[str, Values] = {section: {} for section in MODEL_SECTIONS}
    for section, name, entry in params.models():
        context = _context(params, name)
        small = _written(entry, "runtime")
        if isinstance(entry, Training):
            small = _training(entry, context)
        elif section == "cooldowns":
            # With the four steps of its trunk's decay, it would take the trunk's last checkpoint, and train nothing.
            small |= {"at": "stable", "tokens": 5 * _SEQUENCES * context}
        elif section in METHODS:
            small |= {"limit": 16, "batch_examples": 4, "epochs": 1, "stop_after": 2, "replies": 1}
        entries[section][name] = small | {"runtime": _written(entry.runtime, *_NOT_IN_A_TRIAL)}
    stands_for = _merge_alike(entries, params.sources)
    for entry in values["synthetic"].values():
        entry["teacher"] = stands_for.get(entry.get("teacher"), entry.get("teacher"))
    exports = {}
    for name, export in params.exports.items():
        exports[name] = _written(export, "at") | {"from": stands_for[export.origin], "scored_bytes": 1000}
    # A section that has no smaller form above runs as it was written, so that the trial leaves no stage out.
    as_written = params.model_dump(mode="json", by_alias=True, exclude_unset=True, include=set(STAGE_SECTIONS))
    return {section: {} for section in STAGE_SECTIONS} | as_written | values | entries | {"exports": exports}


def _written(settings: Settings, *without: str) -> Values:
    """Return the settings that the user wrote, leaving out the keys in `without`."""
    return settings.model_dump(mode="json", by_alias=True, exclude_unset=True, exclude=set(without))


def _source(source: Source) -> Values:
    max_bytes = _SOURCE_BYTES
    if source.kind not in ("text", "tokens"):
        max_bytes *= 5  # Media files are large, so the same bytes would hold too few examples.
    small = _written(source) | {"max_bytes": min(source.max_bytes or max_bytes, max_bytes)}
    if isinstance(source.validation, int):  # It is a size in bytes, which the shrunk source may not reach.
        small["validation"] = 0.1
    return small


def _tokenizer(tokenizer: TokenizerSettings) -> Values:
    return _written(tokenizer) | ({"vocab_size": min(tokenizer.asked_size(), 1024)} if tokenizer.train_on else {})


def _training(entry: Training, context: int) -> Values:
    batch = _SEQUENCES * context
    small = _written(entry, "runtime", "branch_points", "guards", "short_context", "seed", "data_seed", "epochs")
    small |= {key: 4 * batch for key in ("checkpoint_every", "snapshot_every", "eval_every") if getattr(entry, key)}
    small |= {"tokens": _STEPS * batch, "batch_tokens": batch, "eval_tokens": 512}
    small["schedule"] = _written(entry.schedule) | {"warmup": 2 * batch, "decay": 0.5}
    if not isinstance(entry, Run):
        freeze = [re.sub(r"^blocks\.\d+", "blocks.0", part) for part in getattr(entry, "freeze", ())]
        return small | {"context": context, "freeze": freeze}
    shape = entry.model
    tiny = {"layers": max(2, len(shape.pattern)), "width": 32, "heads": 2}
    if shape.key_heads < shape.query_heads:  # Attention stays grouped-query.
        tiny["kv_heads"] = 1
    small["model"] = _written(shape, *_FROM_WIDTH) | tiny
    return small


def _context(params: Params, name: str) -> int:
    """Return a model's context length. That of a downloaded one is not known here, so a short one stands in."""
    entry: Any = params.entry(name)
    if isinstance(entry, Run):
        return entry.model.context
    if name in params.pretrained:
        return 128
    return getattr(entry, "context", None) or _context(params, entry.origin)


def _merge_alike(entries: dict[str, Values], sources: dict[str, Source]) -> dict[str, str]:
    """Merge the models that, once shrunk, differ at most in which sources they train on. `entries` is changed.

    The first model of each group stays, and trains on the sources of the whole group. The result maps every model's
    name to the name of the model that stands for it.
    """
    stands_for: dict[str, str] = {}
    first_of_group: dict[str, str] = {}

    def resolve(name: str) -> str:
        if name in stands_for:
            return stands_for[name]
        section = next(section for section in entries if name in entries[section])
        entry = entries[section][name]
        if section not in ("runs", "pretrained"):
            for setting in ("from", *(METHODS[section].other_models if section in METHODS else ())):
                entry[setting] = resolve(entry[setting])
        source_kinds = sorted({sources[source].kind for source in entry.get("mixture", ())})
        group = digest([section, entry | {"mixture": source_kinds}])
        first = first_of_group.setdefault(group, name)
        if first != name:
            del entries[section][name]
            if entry.get("mixture"):
                kept = entries[section][first]
                kept["mixture"] = entry["mixture"] | kept.get("mixture", {})
        stands_for[name] = first
        return first

    for name in [name for section in entries.values() for name in section]:
        resolve(name)
    return stands_for
