"""A tiny project to test in, and text to fill it with."""

import atexit
import contextlib
import copy
import functools
import hashlib
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path
from unittest import mock

import pytest
from ruamel.yaml import YAML

from lehr.commands.init import init_project
from lehr.data.io.files import list_files
from lehr.data.records import Reader
from lehr.disk import write_text
from lehr.params.base import merged
from lehr.pipeline.engines import check, plan_for_dvc
from lehr.pipeline.kinds import KINDS
from lehr.pipeline.project import Project
from lehr.pipeline.runner import run_stage
from lehr.pipeline.store.hashes import code_hashes

REPOSITORY = Path(__file__).parent.parent
SOURCE = REPOSITORY / "src"
HANG_SECONDS = 900
"""The limit on any wait in a test. It only ends a hang, so it is far above what a busy machine needs."""

TINY = {
    "runtime": {"threads": 1},
    "sources": {"notes": {"path": "data/notes.jsonl", "validation": 0.1}},
    "tokenizers": {"bpe": {"train_on": ["notes"], "vocab_size": 320}},
    "defaults": {
        "recipe": None,
        "tokenizer": "bpe",
        "mixture": {"notes": 1},
        "model": {"layers": 1, "width": 32, "heads": 2, "context": 32},
        "optimizer": {"lr": 0.02},
        "schedule": {"warmup": 512, "decay": 0.25},
        "tokens": 5120,
        "batch_tokens": 128,
    },
    "runs": {"small": {"branch_points": [1280]}},
}
EVALS = {
    "more": {"path": "data/more.txt", "stride": 8},
    "news": {"task": "parallel", "languages": {"en": "data/more.txt", "up": "data/upper.txt"}},
    "last": {"task": "last_word", "path": "data/more.txt"},
    "quiz": {"task": "choice", "path": "data/quiz.jsonl", "prompt": "{q}", "choices": ["{a}", "{b}"]},
    "ends": {"task": "generate", "path": "data/quiz.jsonl", "prompt": "{q}", "answer": "{b}", "max_tokens": 6}
    | {"stop": ["."], "models": ["small"]},
}
"""An entry of `evals` for each of lehr's own tasks."""


def shared_data(name):
    """A path in the folder of real data that LEHR_DATA names. The test skips without it."""
    path = Path(os.environ.get("LEHR_DATA", REPOSITORY.parent / "shared" / "data")) / name
    if not path.exists():
        pytest.skip(f"needs {name} in the folder that LEHR_DATA names")
    return path


def stories(count, seed=0, sentences=6):
    """Distinct documents from a small grammar, which a tiny model can learn something of."""
    pick = random.Random(seed).choice
    animals = ["fox", "heron", "otter", "badger", "wren", "hare", "stoat", "toad"]
    verbs = ["watches", "follows", "greets", "avoids", "feeds", "outruns"]
    places = ["by the river", "under the oak", "in the barn", "on the hill", "near the mill"]

    def sentence():
        return f"The {pick(animals)} {pick(verbs)} the {pick(animals)} {pick(places)}."

    return [" ".join(sentence() for _ in range(sentences)) for _ in range(count)]


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


@functools.cache
def _scanned_code():
    """What a project remembers of lehr's source files. Reading them all takes a new project over a second."""
    with tempfile.TemporaryDirectory() as folder:
        code_hashes([kind.module for kind in KINDS.values()], Path(folder) / "code.json")
        return (Path(folder) / "code.json").read_text()


@functools.cache
def _new_project():
    """A project with its data. Copying it is quicker than `lehr init`, which runs git."""
    folder = Path(tempfile.mkdtemp(prefix="lehr-project-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    init_project(folder)
    write_jsonl(folder / "data/notes.jsonl", [{"text": text} for text in stories(200)])
    pairs = [text.split(" the ", 1) for text in stories(80, seed=1, sentences=1)]
    write_jsonl(folder / "data/pairs.jsonl", [{"prompt": f"{a} the", "completion": f" {b}"} for a, b in pairs])
    return folder


class Sandbox:
    """A project folder. `build` runs its stages in this process; `snakemake` and `dvc` use the real engines."""

    def __init__(self, root, params=TINY, fill=True):
        self.root, self.params = root, copy.deepcopy(params)
        self.project = Project(root, root / ".work")
        self.results = root / "results"
        if fill:
            shutil.copytree(_new_project(), root, dirs_exist_ok=True)
            self.set()
        if root.exists():
            write_text(self.project.work / "cache/code.json", _scanned_code())

    def set(self, **sections):
        """Merge sections into params.yaml. None removes one."""
        self.params = {key: value for key, value in merged(self.params, sections).items() if value is not None}
        YAML().dump(json.loads(json.dumps(self.params)), self.root / "params.yaml")
        return self

    def copy(self, root):
        """The project as it is now, in another folder. Its results are still hard links into its store."""
        subprocess.run(["cp", "-a", self.root, root], check=True)
        return Sandbox(root, self.params, fill=False)

    def statuses(self):
        return check(self.project)[1]

    def build(self, *targets):
        """Run the stale stages that the targets need, or all of them, and return those that did real work."""
        # No DVC has read dvc.yaml here, and checking it would take a tenth of the time.
        with contextlib.chdir(self.root), mock.patch("lehr.pipeline.engines.dvc_problems", return_value=[]):
            statuses, before = plan_for_dvc(self.project), self.builds()
            wanted = set(targets or statuses)
            for stage in reversed(statuses):
                wanted |= {need.stage for need in statuses[stage].spec.needs.values() if stage in wanted}
            for stage, status in statuses.items():
                if stage in wanted and not status.published:
                    run_stage(self.project, stage)
        return self.built_since(before)

    def builds(self):
        """The stage of every finished artefact in the store, under a key that no other build has."""
        stages = {}
        for manifest in self.root.glob(".work/*/built-*/manifest.json"):
            # Two builds can be equal in every byte. But a rebuild replaces the folder, and so removes this label.
            label = manifest.with_name("test-label")
            if not label.exists():
                label.write_text(uuid.uuid4().hex)
            stages[label.read_text()] = json.loads(manifest.read_text())["stage"]
        return stages

    def built_since(self, before):
        return {stage for key, stage in self.builds().items() if key not in before}

    def environment(self, **extra):
        return os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", **extra}

    def run(self, *command, ok=True, **environment):
        """Run a command in the project, and return all that it printed."""
        result = subprocess.run(
            command,
            cwd=self.root,
            env=self.environment(**environment),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=HANG_SECONDS,
            check=False,
        )
        assert (result.returncode == 0) == ok, result.stdout
        return result.stdout

    def snakemake(self, *arguments, **options):
        return self.run("snakemake", *arguments, "--cores", "all", **options)

    def dvc(self, *arguments, **options):
        return self.run("dvc", *arguments, **options)

    def lehr(self, *arguments, **options):
        return self.run(sys.executable, "-m", "lehr", *arguments, **options)

    def commit(self):
        self.run("git", "add", "--all")
        self.run("git", "commit", "--quiet", "--allow-empty", "--message", "Save")

    def read(self, name):
        """A JSON file under results/."""
        return json.loads((self.results / name).read_text())

    def facts(self, stage):
        return self.read(f"{stage}/manifest.json")["facts"]

    def rows(self, model):
        return [json.loads(line) for line in (self.results / f"models/{model}/train.jsonl").read_text().splitlines()]

    def weights(self):
        """The hash of each model's weights."""
        files = self.results.glob("models/*/model.safetensors")
        return {file.parent.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in files}


def read_records(path, root, options=None, dropped=None, wanted=(), documents=False):
    """The records of every file that a `path` setting names."""
    return Reader(options, dropped, wanted, documents).all(list_files(path, root, dropped=dropped))
