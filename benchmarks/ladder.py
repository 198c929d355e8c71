"""Does a law fitted to small models predict a larger one?

Trains five sizes to four budgets each on English novels, three of the budgets as cooldowns off one trunk, and prints
how well the law that leaves out the largest size predicts it. About 2e13 FLOPs: some 8 minutes on one core.

With --clock it builds the same study under Snakemake, and prints how much of the time is not training. Fewer --steps
change that figure little.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import build, header, parser, project, row

from lehr.analysis.scaling_fit import Fit
from lehr.report.points import read_points

WIDTHS = (24, 32, 48, 64, 96)
BATCH = 2048


def ladder(data, steps):
    """The params of the study. The longest run takes `steps`, and each other budget is half of the next."""
    halves = [steps * BATCH // 2**power for power in (4, 3, 2)]
    return {
        "runtime": {"threads": 1, "compile": False, "on_code_change": "keep"},
        "sources": {"novels": {"path": str(data / "novels/train.jsonl.gz"), "validation": 0.02, "adjust_split": False}},
        "tokenizers": {"bpe": {"train_on": ["novels"], "vocab_size": 512}},
        "defaults": {
            "recipe": None,
            "optimizer": {"lr": 0.02, "embedding_lr": 0.2, "head_lr": 0.006, "betas": [0.8, 0.95]},
            "schedule": {"name": "wsd", "decay": 0.5},
            "tokens": steps * BATCH,
            "batch_tokens": BATCH,
            "branch_points": halves,
        },
        "runs": {f"w{w}": {"model": {"layers": 2, "width": w, "heads": 2, "context": 64}} for w in WIDTHS},
        "cooldowns": {
            f"w{w}-{2 * half // 1000}k": {"from": f"w{w}", "at": half, "tokens": half}
            for w in WIDTHS
            for half in halves
        },
        "evals": {"other-books": {"task": "text", "path": str(data / "novels/valid.jsonl")}},
    }


def show(results, metrics):
    print("| scored on | tokens | measured | predicted | error | next size down | its error |")
    print("| --- | ---: | ---: | ---: | ---: | ---: | ---: |")
    for metric in metrics:
        for point in Fit(read_points(results, loss=metric).points).describe().holdout.points:
            measured, predicted, naive = point["loss"], point["predicted"], point["next_size_down"]
            print(
                f"| {metric} | {point['tokens']:,.0f} | {measured:.4f} | {predicted:.4f} "
                f"| {predicted / measured - 1:+.2%} | {naive:.4f} | {naive / measured - 1:+.2%} |"
            )


def manifests(folder):
    return [json.loads(file.read_text()) for file in folder.glob("*/manifest.json")]


def snakemake(root, cores):
    """Build a whole project, and return the seconds that took."""
    # An installed lehr has its byte code, and a checkout must be allowed to write it.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    command = [sys.executable, "-m", "snakemake", "--cores", str(cores)]
    started = time.perf_counter()
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return time.perf_counter() - started


def clock(folder, params, core_counts):
    """Time the study from a clean project. All but the training steps counts: data, scoring and the report too."""
    header("cores", "in all, s", "training, s", "not training, s a model", "of which scoring")
    for cores in core_counts:
        root = project(folder / f"cores-{cores}", params).root
        seconds = snakemake(root, cores)
        models = manifests(root / "results/models")
        # Each job has one thread, so `cores` of them run at once.
        training = sum(manifest["facts"]["train_seconds"] for manifest in models) / cores
        scoring = sum(manifest["seconds"] for manifest in manifests(root / "results/evals")) / cores
        rest = (seconds - training) / len(models)
        row(cores, f"{seconds:.0f}", f"{training:.0f}", f"{rest:.2f}", f"{scoring / len(models):.2f}")


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("--keep", type=Path, help="A folder to build in, so that the dashboard outlives the run.")
    flags.add_argument("--steps", type=int, default=1600, help="Steps of the longest run; a multiple of 16.")
    flags.add_argument("--clock", type=int, nargs="+", metavar="CORES", help="Time Snakemake on so many cores.")
    arguments = flags.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.keep or Path(scratch) / "ladder").resolve()
        params = ladder(arguments.data, arguments.steps)
        if arguments.clock:
            clock(folder, params, arguments.clock)
        else:
            build(folder, params)
            show(folder / "results/summary.json", ["novels", "other-books"])
