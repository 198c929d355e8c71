"""Time to a given score on the novels, beside release 13d81cb. Run it on an idle machine, in a clone with its history.

short    the `race` preset, to 1.78 bits per byte
long     the `race-long` preset, to 1.615. The first seed compiles from an empty cache
unseen   both presets on the State of the Union addresses, which nothing was tuned on
large    tokens a second at 10M parameters and a context of 1,024, with the same settings on both sides
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from common import REPOSITORY, header, parser, row

from lehr.hardware import HUGE_PAGES
from lehr.params.base import merged
from lehr.params.load import read_yaml

RELEASE = "13d81cb"
RELEASED_LONG = {
    "model": {"layers": 3, "width": 128, "heads": 4, "feed_forward": 256},
    "short_context": {"context": 64, "until": 0.75},
    "optimizer": {"lr": 0.027, "weight_decay": 0.05},
    "batch_tokens": 4096,
    "tokens": 4_194_304,
}
"""What the release's long race changed in its `race` preset."""
LARGE = {
    "model": {"layers": 6, "width": 320, "heads": 5, "feed_forward": 960, "context": 1024},
    "batch_tokens": 4096,
    "tokens": 12 * 4096,
    "runtime": {"log_every": 1},
}


class Side:
    """A pipeline in a process of its own, whose training waits for its turn whenever it has logged."""

    def __init__(self, command, **environment):
        # This is OpenMP's default. Unless it is set, lehr takes the other side for another program, and yields to it.
        environment = os.environ | {"GOMP_SPINCOUNT": "300000"} | environment
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, text=True, env=environment, **pipes)
        self.state = {"done": 0}

    def take_turn(self):
        print(file=self.process.stdin, flush=True)
        self.state = json.loads(self.process.stdout.readline() or sys.exit("A side of the race has failed."))


def lehr_side(checkout, project, params):
    command = [sys.executable, Path(__file__).parent / "race_worker.py", project, json.dumps(params)]
    paths = os.pathsep.join(str(checkout / folder) for folder in ("src", "benchmarks"))
    as_launched = dict([HUGE_PAGES]) if checkout == REPOSITORY else {}
    return Side(command, PYTHONPATH=paths, TORCHINDUCTOR_CACHE_DIR=str(project.parent / "compiled"), **as_launched)


def in_turns(*sides):
    """Give each turn to the side that is furthest behind, so that all feel the same changes in the machine's speed."""
    while unfinished := [side for side in sides if "done" in side.state]:
        min(unfinished, key=lambda side: side.state["done"]).take_turn()
    for side in sides:
        side.process.communicate()
    return [side.state for side in sides]


def released_checkout():
    folder = REPOSITORY / ".peers" / RELEASE
    if not folder.exists():
        archive = subprocess.run(["git", "archive", RELEASE], cwd=REPOSITORY, check=True, capture_output=True).stdout
        folder.mkdir(parents=True)
        subprocess.run(["tar", "-x"], cwd=folder, input=archive, check=True)
    return folder


def both_params(part, source, seed):
    """The params.yaml of this checkout and of the release."""
    ours = read_yaml(REPOSITORY / f"workflow/presets/{'race-long' if part == 'long' else 'race'}.yaml")
    theirs = read_yaml(released_checkout() / "workflow/presets/race.yaml")
    if part == "long":
        theirs = merged(theirs, {"runs": {"race": RELEASED_LONG}})
    if part == "large":
        ours["runs"], theirs["runs"] = {"race": LARGE | {"recipe": None}}, {"race": LARGE}
    shared = {"sources": {"corpus": source}, "runs": {"race": {"seed": seed}}}
    return merged(ours, shared), merged(theirs, shared)


def race(name, scratch, params, *others):
    """Print a row for this checkout against the release. Returns the results of any other sides."""
    checkouts = {"ours": REPOSITORY, "theirs": released_checkout()}
    sides = [lehr_side(checkouts[who], scratch / who, each) for who, each in zip(checkouts, params, strict=True)]
    ours, theirs, *rest = in_turns(*sides, *others)
    seconds, compiling, released = ours["train_seconds"], ours["compile_seconds"], theirs["train_seconds"]
    times = [f"{seconds:.1f}", f"{compiling:.0f}", f"{released:.1f}"]
    ratios = [f"{seconds / released:.2f}", f"{(seconds + compiling) / released:.2f}"]
    row(name, ours["runtime"]["precision"], f"{ours['bpb']:.4f}", f"{theirs['bpb']:.4f}", *times, *ratios)
    return rest


def novels(data):
    return {"path": f"{data}/novels/train.jsonl.gz", "validation": f"{data}/novels/valid.jsonl"}


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("parts", nargs="*", default=["short", "long", "large"])
    flags.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = flags.parse_args()
    header("", "precision", "score", "release's", "seconds", "compiling", "release's", "ratio", "with compiling")
    for part in arguments.parts:
        with tempfile.TemporaryDirectory() as scratch:
            if part == "unseen":
                for length in ("short", "long"):
                    race(f"speeches, {length}", Path(scratch), both_params(length, {}, 0))
                continue
            for seed in arguments.seeds[: 1 if part == "large" else None]:
                race(f"{part}, seed {seed}", Path(scratch), both_params(part, novels(arguments.data), seed))
