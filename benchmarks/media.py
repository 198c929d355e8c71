"""Five phases on real images, speech and video, through the real engines: does the model use its inputs?

The float model goes through Snakemake from clean, and then DVC. The ternary one follows under DVC, and then Snakemake.
"""

import json
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from common import parser, project, table
from PIL import Image
from sklearn.datasets import load_digits

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def write_digits(folder):
    """scikit-learn's handwritten digits, every fifth held out."""
    folder.mkdir(parents=True, exist_ok=True)
    digits, rows = load_digits(), []
    for number, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        Image.fromarray((pixels * 255 / 16).astype(np.uint8)).save(folder / f"{number}.png")
        rows.append({"file_name": f"{number}.png", "text": WORDS[label], "split": "train" if number % 5 else "test"})
    (folder / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def study(data, kinds):
    params = {
        "sources": {
            "text": {
                "path": f"{data}/novels/train.jsonl.gz",
                "max_bytes": "2MB",
                "validation": 0.03,
                "adjust_split": False,
            },
            "code": {"path": "package://rich/*.py", "validation": 0.05, "adjust_split": False},
            "digits": {"path": "digits", "kind": "image"},
            "stories": {"path": f"{data}/storybook-images", "kind": "image", "validation": 0.1},
            "speech": {"path": f"{data}/spoken-digits", "kind": "audio"},
            "clips": {"path": f"{data}/videos", "kind": "video", "validation": 0},
        },
        "media": {
            "image": {"size": 16, "patch": 8},
            "audio": {"sample_rate": 8000, "mels": 24, "stack": 6, "codes": 64},
            "video": {"size": 16, "frames": 6, "latent": 16},
        },
        "tokenizers": {"bpe": {"train_on": ["text", "code"], "vocab_size": 1024}},
        "defaults": {"recipe": None, "model": {"layers": 2, "width": 64, "context": 64}, "batch_tokens": 1024},
        "report": {"validation_bytes": 50_000},
        "runs": {},
        "phases": {},
    }
    phases = {
        "code": ({"text": 0.95, "code": 0.05}, 50, []),
        "sees": ({"text": 1, "digits": 0.5, "stories": 0.1}, 200, []),
        "hears": ({"text": 1, "digits": 0.3, "speech": 1}, 400, ["image"]),
        "films": ({"text": 1, "digits": 0.3, "speech": 0.5, "clips": 0.2}, 200, ["image", "audio"]),
    }
    for kind in kinds:
        last = f"{kind}-text"
        params["runs"][last] = {"model": {"weights": kind}, "mixture": {"text": 1}, "tokens": 200 * 1024}
        for name, (mixture, steps, freeze) in phases.items():
            entry = {"from": last, "mixture": mixture, "tokens": steps * 1024, "freeze": freeze}
            params["phases"][last := f"{kind}-{name}"] = entry
    return params


def show(summary):
    def cell(score, *keys):
        return " / ".join(f"{score[key]:.3f}" for key in keys) if score else ""

    columns = {
        "text, bits per byte": ("text", "bpb"),
        "digits right / shuffled": ("digits", "accuracy", "accuracy_shuffled"),
        "speech right / shuffled": ("speech", "accuracy", "accuracy_shuffled"),
        "nats an audio code / shuffled": ("speech", "nats_per_code", "nats_per_code_shuffled"),
        "video error / shuffled / mean": ("clips", "mse", "mse_shuffled", "chance"),
    }
    models = sorted(summary["models"].items(), key=lambda each: (each[0].partition("-")[0], each[1]["tokens"]))
    rows = [[n, *(cell(m["evals"].get(source), *keys) for source, *keys in columns.values())] for n, m in models]
    table(["model", *columns], rows)


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("--keep", type=Path, help="A folder to build in, so that the dashboard outlives the run.")
    arguments = flags.parse_args()
    snakemake, dvc, times = ["snakemake", "--cores", "all"], ["dvc", "repro"], []
    with tempfile.TemporaryDirectory() as scratch:
        root = (arguments.keep or Path(scratch) / "media").resolve()
        write_digits(root / "digits")
        for kinds, engines in ((["float"], (snakemake, dvc)), (["float", "ternary"], (dvc, snakemake))):
            project(root, study(arguments.data, kinds))
            for engine in engines:
                started = time.perf_counter()
                subprocess.run(engine, cwd=root, check=True)
                times.append([kinds[-1], engine[0], f"{time.perf_counter() - started:.0f}"])
        show(json.loads((root / "results/summary.json").read_text()))
        table(["weights", "engine", "seconds"], times)
