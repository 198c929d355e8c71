"""Does a law fitted to small models predict a larger one?

Trains five sizes to four budgets each on English novels, three of the budgets as cooldowns off one trunk, and prints
how well the law that leaves out the largest size predicts it. About 2e13 FLOPs: some 8 minutes on one core.
"""

import argparse
import contextlib
import json
import os
import tempfile
from pathlib import Path

from ruamel.yaml import YAML

from lehr.evaluate.scaling import Fit
from lehr.pipeline.engines import check, plan_for_dvc
from lehr.pipeline.project import Project
from lehr.pipeline.runner import run_stage
from lehr.pipeline.scaffold import init_project
from lehr.report.points import read_points

WIDTHS = (24, 32, 48, 64, 96)
BATCH = 2048


def ladder(data, steps):
    """The params of the study. The longest run takes `steps`, and each other budget is half of the next."""
    halves = [steps * BATCH // 2**power for power in (4, 3, 2)]
    return {
        "runtime": {"threads": 1, "compile": False, "on_code_change": "keep"},
        "sources": {"novels": {"path": str(data / "novels/train.jsonl.gz"), "validation": 0.02}},
        "tokenizers": {"bpe": {"train_on": ["novels"], "vocab_size": 512}},
        "defaults": {
            "optimizer": {"name": "muon", "lr": 0.02},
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


def build(root, params):
    """Run every stage in this process, which spares each its own start-up."""
    if not (root / "params.yaml").exists():
        init_project(root)
    YAML().dump(json.loads(json.dumps(params)), root / "params.yaml")
    project = Project(root, root / ".work")
    with contextlib.chdir(root):
        plan_for_dvc(project)
        for stage in check(project)[1]:
            run_stage(project, stage)
    return root / "results"


def show(results, metrics):
    print("| scored on | tokens | measured | predicted | error | next size down | its error |")
    print("| --- | ---: | ---: | ---: | ---: | ---: | ---: |")
    for metric in metrics:
        for point in Fit(read_points(results, loss=metric).points).holdout["points"]:
            measured, predicted, naive = point["loss"], point["predicted"], point["next_size_down"]
            print(
                f"| {metric} | {point['tokens']:,.0f} | {measured:.4f} | {predicted:.4f} "
                f"| {predicted / measured - 1:+.2%} | {naive:.4f} | {naive / measured - 1:+.2%} |"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("LEHR_DATA", "../shared/data"))
    parser.add_argument("--keep", type=Path, help="A folder to build in, so that the dashboard outlives the run.")
    parser.add_argument("--steps", type=int, default=1600, help="Steps of the longest run; a multiple of 16.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.keep or Path(scratch) / "ladder").resolve()
        show(build(folder, ladder(arguments.data.resolve(), arguments.steps)), ["novels", "other-books"])
