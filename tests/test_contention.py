"""Sharing the CPU. benchmarks/busy.py measures what it gains."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from lehr import contention

TESTS = Path(__file__).parent
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux builds of torch use GNU's OpenMP")


def test_threads_sleep_from_the_first_crowded_sample_until_it_has_been_calm_for_a_while(monkeypatch):
    samples, sleeping, states = "..X..X.......X", False, []

    @contextmanager
    def sleeping_at_barriers():
        nonlocal sleeping
        sleeping = True
        yield
        sleeping = False

    def crowded(watcher):
        for sample in samples:
            yield sample == "X"
            states.append("z" if sleeping else "-")

    monkeypatch.setattr(contention, "sleeping_at_barriers", sleeping_at_barriers)
    monkeypatch.setattr(contention._Watcher, "_samples", crowded)
    with pytest.raises((StopIteration, RuntimeError)):
        contention._Watcher().run()
    assert "".join(states) == "--zzzzzzzz---z"


@pytest.mark.parametrize(
    ("cores", "threads", "others", "crowded"),
    [(2, 2, 0.1, False), (2, 2, 0.7, True), (8, 4, 4.0, False), (8, 4, 5.0, True)],
)
def test_a_machine_is_crowded_when_others_leave_fewer_cores_than_threads(monkeypatch, cores, threads, others, crowded):
    clock, used = iter([0.0, 1.0]), iter([0.0, others])
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(cores)))
    monkeypatch.setattr(contention, "time", SimpleNamespace(monotonic=lambda: next(clock), sleep=lambda seconds: None))
    monkeypatch.setattr(contention, "_seconds_used_by_others", lambda cores: next(used))
    watcher = contention._Watcher()
    watcher.threads = threads
    assert next(watcher._samples()) == crowded


SWITCHING = """
import contextlib, hashlib, os, torch
from lehr.contention import sleeping_at_barriers
from train.tiny import make_job
from lehr.params.runtime import Runtime
from lehr.train.ranks import Ranks
from lehr.train.step import Stepper

torch.set_num_threads(2)

def train(context):
    stepper = Stepper(make_job(shape={"width": 128}, sequences=64, optimizer={}), Runtime(), Ranks())
    stepper.step(0, 1.0, 0)
    with context():
        threads = len(os.listdir("/proc/self/task"))
        stepper.step(1, 1.0, 0)
    weights = torch.cat([each.flatten() for each in stepper.weights().values()])
    print(threads, hashlib.sha256(weights.numpy()).hexdigest())

train(contextlib.nullcontext)
train(sleeping_at_barriers)
"""


def test_sleeping_starts_an_idle_team_and_changes_no_bit():
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "GOMP_"))}
    output = subprocess.check_output([sys.executable, "-c", SWITCHING], cwd=TESTS, env=environment, text=True)
    (threads, weights), (more_threads, same_weights) = map(str.split, output.splitlines())
    assert int(more_threads) - int(threads) == len(os.sched_getaffinity(0))
    assert weights == same_weights
