"""What the races share: a corpus, the peers in processes of their own, and the two units of time."""

import json
import re
import subprocess
import sys
import time
from collections import Counter
from itertools import cycle
from pathlib import Path
from unittest.mock import patch

import numpy as np
from common import REPOSITORY, build

from lehr.data.corpus.parts import documents
from lehr.data.tokens.tokenizer import Tokenizer
from lehr.params.base import merged
from lehr.params.load import read_yaml
from lehr.train.loaders.feed import Prefetcher
from lehr.train.loop import Loop

REFERENCE = {"layers": 4, "width": 128, "heads": 2, "feed_forward": 384, "context": 256}
"""The Llama that both units are times of."""
BATCH = 2048
MILLION = 488
"""The steps of BATCH tokens that make a million."""
LITGPT_RATE = 0.004
_STEPS_A_TURN = 3


class Worker:
    """One side in a process of its own, which waits between slices."""

    def __init__(self, python, script, **job):
        command = [python, Path(__file__).parent / "peers" / script, json.dumps({"rows": 8, **job})]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.compile_seconds = json.loads(self.process.stdout.readline())["compile_seconds"]
        self.planned, self.steps, self.seconds = job["steps"], 0, 0

    def ask(self, line):
        print(line, file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def train(self, steps):
        seconds = self.ask(steps)["seconds"]
        self.steps, self.seconds = self.steps + steps, self.seconds + seconds
        return seconds

    @property
    def peak(self):
        """Its most resident bytes. getrusage would count those of this process, which it was forked from."""
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1])

    def end(self):
        self.process.communicate()


class Units:
    """The yardsticks, which take turns with a timed run so that they feel the same changes in the machine's speed.

    S is one step of an eager transformers Llama, and U is a million tokens of the same in compiled litgpt.
    """

    def __init__(self, track):
        self.llama = Worker(sys.executable, "llama_worker.py", **track.job(), **REFERENCE, steps=0)
        self.litgpt = track.peer(REFERENCE, MILLION)
        self.start()

    def start(self, every=1):
        """Forget earlier steps. From now on, one in `every` calls of `take_turn` times some."""
        self.step_seconds = {self.llama: [], self.litgpt: []}
        pause = [None] * (every - 1)
        self.turns = cycle([self.llama, *pause, self.litgpt, *pause])

    def take_turn(self):
        worker = next(self.turns)
        if worker:
            self.step_seconds[worker].append(worker.train(_STEPS_A_TURN) / _STEPS_A_TURN)

    def of(self, seconds):
        """A time in both units, by the steps since `start`."""
        llama_step, litgpt_step = (np.mean(taken) for taken in self.step_seconds.values())
        return {"S": seconds / llama_step, "U": seconds / (litgpt_step * 1e6 / BATCH)}


class Track:
    """A corpus, with lehr's project on it, and the same tokens for the peers."""

    def __init__(self, folder, litgpt, **source):
        self.root, self.litgpt = folder, litgpt
        preset = read_yaml(REPOSITORY / "workflow/presets/race.yaml")
        self.params = merged(preset, {"sources": {"corpus": source}})

    def ours(self, units, run=None, every=2, **sections):
        """The run's entry in the summary, with its time in S and U, and the share that went on data, log and saving.

        `run` replaces the preset's. The units take a turn after one in `every` log lines, when lehr's clock is stopped.
        """
        params = merged(self.params, sections)
        if run:
            params["runs"] = {"race": {"recipe": None} | run}
        spent = Counter()

        def timed(owner, name):
            real = getattr(owner, name)

            def wrapper(*arguments, **options):
                started = time.perf_counter()
                result = real(*arguments, **options)
                result = list(result) if name == "batches" else result
                spent[name] += time.perf_counter() - started
                if name == "_write_rows":
                    units.take_turn()
                return result

            return patch.object(owner, name, wrapper)

        units.start(every)
        with timed(Prefetcher, "batches"), timed(Loop, "_write_rows"), timed(Loop, "_save"):
            model = build(self.root, params)["models"]["race"]
        seconds = model["train_seconds"]
        aside = spent.total() / (seconds + spent.total() - spent["batches"])
        return model | {"aside": aside} | units.of(seconds)

    def job(self):
        """The files and the vocabulary of the peer's job."""
        if not (self.root / "train.npy").exists():
            build(self.root, self.params, until="gates/models/race")
            tokenizer, source = Tokenizer(self.root / "results/tokenizers/bpe"), self.root / "results/sources/corpus"
            texts = {split: list(documents(source, split)) for split in ("train", "validation")}
            ids = {s: [[tokenizer.boundary, *each] for each in tokenizer.encode_all(texts[s])] for s in texts}
            np.save(self.root / "train.npy", np.concatenate(ids["train"]).astype(np.uint16))
            size = sum(len(text.encode()) for text in texts["validation"])
            (self.root / "validation.json").write_text(json.dumps({"documents": ids["validation"], "bytes": size}))
        files = {"train": str(self.root / "train.npy"), "validation": str(self.root / "validation.json")}
        return files | {"vocab_size": 4096}

    def peer(self, shape, steps, lr=LITGPT_RATE):
        return Worker(self.litgpt, "litgpt_worker.py", **self.job(), **shape, steps=steps, lr=lr, compile=True)
