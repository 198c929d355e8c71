"""A run with no settings on the first chapters of the novels, against a tuned run and against `lehr size`.

Each is a project of its own, timed from `snakemake --cores all` to its end. All are scored on three chapters from
between those that they train on. The default takes about six minutes on two cores.
"""

import contextlib
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import header, parser, project, row

from lehr.commands.size import size
from lehr.disk import read_json

HELD_OUT = (3, 9, 15)
TUNED = {
    "model": {"layers": 2, "width": 96, "heads": 3, "feed_forward": 192, "context": 256, "rope_base": 500},
    "tokens": "2M",
    "recipe": "scaled",
    "optimizer": {"momentum": 0.9, "orthogonal_steps": 3},
    "counted_start": True,
    "sampled_softmax": {},
    "shift_windows": True,
    "average_weights": 0.99,
    "eval_every": [{"every": "25k", "until": "100k"}, {"every": "200k"}],
    "eval_tokens": "16k",
    "keep": "best",
}
"""Settings that were tuned for about 600 kB of text, under a vocabulary of 4,096."""


def write_text(data, folder, kilobytes):
    """Write the training text and the held-out chapters, and return their source."""
    with gzip.open(data / "novels/train.jsonl.gz", "rt") as lines:
        chapters = [json.loads(line)["text"] for line in lines]
    training, left = [], kilobytes * 1000
    for number, chapter in enumerate(chapters):
        if number not in HELD_OUT and left > 0:
            training.append(chapter[:left])
            left -= len(chapter)
    for name, texts in (("train", training), ("valid", [chapters[number] for number in HELD_OUT])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return {"path": str(folder / "train.jsonl"), "validation": str(folder / "valid.jsonl")}


def measure(label, made):
    """Build a project, print its row, and return its seconds."""
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    started = time.perf_counter()
    subprocess.run(["snakemake", "--cores", "all"], cwd=made.root, env=environment, check=True, capture_output=True)
    seconds = time.perf_counter() - started
    shape = read_json(made.root / "results/models/a/config.json")["model"]
    model = read_json(made.root / "results/summary.json")["models"]["a"]
    row(label, f"{shape['layers']} × {shape['width']}", f"{model['tokens']:,}", f"{seconds:.0f}", f"{model['bpb']:.3f}")
    return seconds


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("--kilobytes", type=int, default=500)
    arguments = flags.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        sources = {"novels": write_text(arguments.data, scratch, arguments.kilobytes)}
        tokenizer = {"train_on": ["novels"]}
        bare = {"sources": sources, "tokenizers": {"bpe": tokenizer}, "runs": {"a": {}}}
        tuned = bare | {"tokenizers": {"bpe": tokenizer | {"vocab_size": 4096}}, "runs": {"a": TUNED}}

        header("run", "model", "tokens", "seconds", "bits per byte")
        seconds = measure("`runs: {a: {}}`", project(scratch / "bare", bare))
        measure("tuned settings", project(scratch / "tuned", tuned))
        sized = project(scratch / "sized", tuned)
        with contextlib.chdir(sized.root), contextlib.redirect_stdout(sys.stderr):
            size(sized, "a", f"{seconds:.0f}s", dry_run=False, afresh=True)
        measure("those, after `lehr size` for the first row's time", sized)
