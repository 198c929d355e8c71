"""What `lehr size` chooses, against the next smaller and the next larger shape in the same time.

Each run takes one thread, and as many run at once as there are cores. The defaults take about 12 minutes on two.
"""

import contextlib
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from common import build, header, parser, project, row

from lehr import hardware
from lehr.commands.machine_speed import forget_speeds, speed_of
from lehr.commands.size import Sizer
from lehr.disk import read_json
from lehr.params.auto_recipe import SHAPES, shape_of


def base_params(data, megabytes):
    """The start of the novels, scored on the held-out books."""
    novels = {"path": f"{data}/novels/train.jsonl.gz", "validation": f"{data}/novels/valid.jsonl"}
    return {
        "runtime": {"threads": 1},
        "sources": {"novels": novels | {"max_bytes": int(megabytes * 1e6), "overlap": "ignore"}},
        "tokenizers": {"bpe": {"train_on": ["novels"], "vocab_size": 4096}},
        "runs": {"run": {"recipe": None, "model": {"rope_base": 500}}},
    }


def candidates(sizer, seconds):
    """The chosen run's settings, and then those of its two neighbours, each with as many tokens as fit."""
    chosen, tokens = sizer.choose(seconds)
    place = SHAPES.index((chosen.layers, chosen.width))
    runs = [sizer.settings(chosen, tokens)]
    for layers, width in (SHAPES[place - 1], SHAPES[place + 1]):
        shape = shape_of(layers, width, chosen.context)
        runs.append(sizer.settings(shape, sizer.affordable(shape, seconds)))
    return runs


def train(folder, params, run):
    """Return a run's score, and the seconds of its stage. Each process has a project of its own."""
    root = folder / multiprocessing.current_process().name
    run = run | {"recipe": None, "model": run["model"] | params["runs"]["run"]["model"]}
    model = build(root, params | {"runs": {"run": run}})["models"]["run"]
    return model["bpb"], read_json(root / "results/models/run/manifest.json")["seconds"]


def described(run, score):
    return f"{run['model']['layers']}×{run['model']['width']}, {run['tokens'] / 1e6:.2f}M: {score:.3f}"


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("--megabytes", type=float, nargs="+", default=[0.3, 3, 20])
    flags.add_argument("--seconds", type=float, nargs="+", default=[30, 90])
    arguments = flags.parse_args()
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(hardware.cores(), spawn) as pool:
        forget_speeds()
        cases = []
        for megabytes in arguments.megabytes:
            params = base_params(arguments.data, megabytes)
            planned = project(Path(scratch) / f"plan-{megabytes}", params)
            with contextlib.chdir(planned.root):
                sizer = Sizer.of(planned, "run")
            cases += [(megabytes, seconds, params, candidates(sizer, seconds)) for seconds in arguments.seconds]
        # The runs are started here, in processes that have torch loaded, so the measured start-up is added to each.
        start_up = speed_of(sizer.entry.runtime).start_up
        started = [[pool.submit(train, Path(scratch), params, run) for run in runs] for _, _, params, runs in cases]
        header("text, MB", "time, s", "took, s", "chosen", "smaller", "larger", "behind the best")
        for (megabytes, seconds, _, runs), futures in zip(cases, started, strict=True):
            scores, times = zip(*(future.result() for future in futures), strict=True)
            behind = f"{scores[0] / min(scores) - 1:.1%}"
            row(f"{megabytes:g}", f"{seconds:g}", f"{times[0] + start_up:.0f}", *map(described, runs, scores), behind)
