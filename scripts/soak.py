"""Kill a two-rank run at random moments, saves included, and compare its end with an unbroken run's.

    python scripts/soak.py [--kills 50] [--seed 0] [--parallelism ddp] [--cold] [--meddle 0.3]

Before a share `--meddle` of the kills, the run is frozen while an engine builds another tokenizer in its place,
`lehr gc` frees all that it may, and `lehr discard` is tried on its inputs. The next attempt then scores and takes
snapshots at other steps.

The seed fixes the step, the manner and the delay of each kill. Each attempt is torchrun with two ranks, all forked from
a process that has imported torch. With --cold it is the engines' very command, which takes many times as long to start.
"""

import argparse
import contextlib
import io
import json
import logging
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import psutil

from lehr.commands.init import init_project
from lehr.disk import file_digest
from lehr.pipeline.engines import plan_for_dvc
from lehr.pipeline.plan.build import make_plan
from lehr.pipeline.project import Project
from lehr.pipeline.runner import run_stage

STAGE, BATCH, STEPS_A_KILL, STEPS_A_SAVE = "models/soak", 160, 8, 4
MANNERS = ["SIGKILL to the launcher", "SIGKILL to every process", "SIGKILL to one rank", "SIGTERM", "SIGINT"]
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    ["torch.distributed.run", "torch._dynamo", "lehr.train.fsdp", "lehr.pipeline.stages.pretrain"]
)
ENTRY = "import sys, lehr.stage\nif status := lehr.stage.main(sys.argv[1]): sys.exit(status)"


def prepare(root: Path, steps: int, parallelism: str) -> None:
    """Make a project, and build all that the run needs."""
    pick = random.Random(0)
    words = ["".join(pick.choices("etaoinshrd", k=pick.randint(2, 6))) for _ in range(60)]
    run = {
        "model": {"layers": 2, "width": 32, "heads": 2, "context": 32},
        "recipe": None,
        "tokens": steps * BATCH,
        "batch_tokens": BATCH,
        "checkpoint_every": STEPS_A_SAVE * BATCH,
        "eval_every": 10 * BATCH,
        "eval_tokens": 256,
    }
    params = {
        "runtime": {"devices": 2, "accelerator": "cpu", "threads": 1, "log_every": 1, "parallelism": parallelism},
        "sources": {"words": {"path": "words.jsonl", "validation": 0.1}},
        "tokenizers": {"bytes": {"kind": "bytes"}},
        "runs": {"soak": run},
    }
    init_project(root)
    (root / "params.yaml").write_text(json.dumps(params))
    rows = [json.dumps({"text": " ".join(pick.choices(words, k=30))}) + "\n" for _ in range(200)]
    (root / "words.jsonl").write_text("".join(rows))
    build_inputs(root)


def build_inputs(root: Path) -> None:
    """Plan, and build or publish all that the run needs."""
    with contextlib.chdir(root), contextlib.redirect_stderr(io.StringIO()):
        plan_for_dvc(project := Project.here())
        specs, wanted = make_plan(project).specs, {STAGE}
        for stage in reversed(specs):
            wanted |= {need.stage for need in specs[stage].needs.values() if stage in wanted}
        for stage in specs:
            if stage in wanted - {STAGE}:
                run_stage(project, stage)


def launcher(root: Path, cold: bool) -> None:
    """Become the run's torchrun."""
    os.chdir(root)
    log = os.open("output.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(log, stream)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs start deaf to it.
    arguments = Path(f".plan/launch/{STAGE}.args").read_text().split()
    if cold:
        command = [sys.executable, "-m", "lehr.launch", "torchrun", *arguments, "-m", "lehr.stage", STAGE]
        os.execv(sys.executable, command)
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    Path("entry.py").write_text(ENTRY)
    logging.disable(logging.ERROR)
    forked = ["--start-method", "fork", "--run-path", str(root / "entry.py"), STAGE]
    try:
        torchrun.run(torchrun.parse_args([*arguments, *forked]))
    except (SignalException, ChildFailedError):
        sys.exit(1)


def launch(root: Path, cold: bool) -> Any:
    """Start an attempt."""
    job = FORKS.Process(target=launcher, args=(root, cold))
    job.start()
    return job


def reached(root: Path, since: float) -> int:
    """The rows that the attempt begun at `since` has in its log."""
    with contextlib.suppress(FileNotFoundError):
        for log in root.glob(".work/*/partial/train.jsonl"):
            if log.stat().st_mtime > since:
                return log.read_bytes().count(b"\n")
    return 0


def saving(root: Path) -> bool:
    """Whether a checkpoint is half written."""
    return any(root.glob(".work/*/partial/checkpoints/.s*"))


class Outrun(Exception):
    """The run reached its end before the kill came."""


def meddle(root: Path, ranks: list[psutil.Process], pick: random.Random) -> None:
    """Do in a project what a user might while a run trains. The run is frozen meanwhile, or it would soon be over."""
    file = root / "params.yaml"
    params = json.loads(file.read_text())
    other_tokenizer = {"bytes": {"train_on": ["words"], "vocab_size": pick.randrange(280, 320)}}
    engines = [["dvc", "repro", "tokenizer@bytes"], ["snakemake", "-c1", "results/tokenizers/bytes/manifest.json"]]
    commands = [
        (pick.choice(engines), 0),
        (["lehr", "gc", "--yes", "--unfinished"], 0),
        (["lehr", "discard", "bytes"], 1),
    ]
    for rank in ranks:
        rank.suspend()
    try:
        file.write_text(json.dumps(params | {"tokenizers": other_tokenizer}))
        for command, expected in commands:
            done = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)
            if done.returncode != expected:
                sys.exit(f"`{' '.join(command)}` ended with {done.returncode}:\n{done.stdout}{done.stderr}")
    finally:
        for rank in ranks:
            rank.resume()
    params["runs"]["soak"] |= {
        "eval_every": pick.choice([7, 10, 16]) * BATCH,
        "eval_tokens": pick.choice([128, 256]),
        "snapshot_every": pick.choice([20, 50]) * BATCH,
    }
    file.write_text(json.dumps(params))


def kill_once(root: Path, step: int, pick: random.Random, cold: bool, meddling: bool) -> tuple[str, bool]:
    """Run to a step and a little further, and kill. Returns the manner, and whether it cut a save in two."""
    manner, at_save, delay, victim = pick.choice(MANNERS), pick.random() < 0.5, pick.random(), pick.randrange(2)
    started, job = time.time(), launch(root, cold)

    def wait_until(ready, pause: float) -> None:  # noqa: ANN001
        while not ready():
            if job.exitcode == 0:
                raise Outrun
            if job.exitcode:
                sys.exit(f"The run failed before its kill:\n{(root / 'output.log').read_text()[-3000:]}")
            time.sleep(pause)

    wait_until(lambda: reached(root, started) >= step, 0.02)
    ranks = []
    with contextlib.suppress(psutil.NoSuchProcess):
        ranks = psutil.Process(job.pid).children(recursive=True)[-2:]
    if len(ranks) < 2:
        raise Outrun
    if meddling:
        meddle(root, ranks, pick)
    if at_save:
        wait_until(lambda: saving(root), 0.0005)
    time.sleep(delay * (0.004 if at_save else 0.05))
    everyone = [*(each.pid for each in ranks), job.pid]
    targets = {MANNERS[1]: everyone, MANNERS[2]: [everyone[victim]]}.get(manner, [job.pid])
    for pid in targets:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.Signals[manner.split()[0]])
    for _ in range(2400):
        if not job.is_alive() and not any(map(alive, ranks)):
            return manner, saving(root)
        time.sleep(0.05)
    sys.exit(f"A rank outlived {manner}.")


def alive(process: psutil.Process) -> bool:
    """Whether a process still runs."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def finish(root: Path, cold: bool) -> tuple[str, list[tuple[int, float]]]:
    """Run to the end. Returns the hashes of the weights and the tokenizer, and the log's losses."""
    (job := launch(root, cold)).join()
    if job.exitcode:
        sys.exit(f"The run failed:\n{(root / 'output.log').read_text()[-3000:]}")
    folder = root / "results" / STAGE
    rows = map(json.loads, (folder / "train.jsonl").read_text().splitlines())
    hashes = file_digest(folder / "model.safetensors") + file_digest(folder / "tokenizer.json")
    return hashes, [(row["step"], row["loss"]) for row in rows]


def main() -> None:
    """Soak, and exit with 0 only if the two runs end alike."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--parallelism", choices=["ddp", "fsdp"], default="ddp")
    parser.add_argument("--cold", action="store_true")
    parser.add_argument("--meddle", type=float, default=0.3)
    options = parser.parse_args()
    pick, span = random.Random(options.seed), STEPS_A_KILL * options.kills
    os.environ |= {"OMP_NUM_THREADS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR", "GLOO_SOCKET_IFNAME": "lo"}
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as folder:
        whole, broken = Path(folder, "whole"), [Path(folder, "broken-0")]
        for root in (whole, *broken):
            prepare(root, span + 40, options.parallelism)
        expected, kills = finish(whole, options.cold), []
        steps = sorted(pick.sample(range(1, span), options.kills))
        meddled = 0
        while len(kills) < len(steps):
            step = steps[len(kills)]
            meddling = pick.random() < options.meddle
            meddled += meddling
            try:
                kills.append(kill_once(broken[-1], step, pick, options.cold, meddling))
                build_inputs(broken[-1])
            except Outrun:  # That run is still compared below, and a new one takes the kills that are left.
                build_inputs(broken[-1])
                broken.append(Path(folder, f"broken-{len(broken)}"))
                prepare(broken[-1], span + 40, options.parallelism)
                continue
            print(f"kill {len(kills)}, after step {step}: {kills[-1][0]}{', in a save' * kills[-1][1]}", flush=True)
        ends = [finish(root, options.cold) for root in broken]
        output = "".join((root / "output.log").read_text() for root in broken)
    if "Traceback" in output:
        print(output[output.index("Traceback") :][:3000])
    print(f"{len(kills)} kills: {dict(Counter(manner for manner, _ in kills))}")
    print(f"{sum(cut for _, cut in kills)} cut a save in two; {output.count('resuming from')} attempts resumed")
    print(f"tracebacks: {output.count('Traceback')}; damaged checkpoints: {output.count('is damaged')}")
    print(f"{meddled} attempts were meddled with; restarts: {output.count('So it starts from step 0')}")
    if "So it starts from step 0" in output:
        sys.exit("FAILED: an edit that changes no weight threw training away.")
    if any(end != expected for end in ends):
        sys.exit("FAILED: the weights or the log differ from the unbroken run's.")
    weights, losses = expected
    print(f"The weights ({weights[:12]}) and all {len(losses)} losses equal the unbroken run's.")


if __name__ == "__main__":
    main()
