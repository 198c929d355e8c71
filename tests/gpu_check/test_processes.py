"""The check goes on after any failure, keeps its deadline, and writes a file that is safe to publish."""

import getpass
import json
import socket
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from typer.testing import CliRunner

from lehr.cli import app, project_commands
from lehr.commands.gpu_check import command, processes
from lehr.commands.gpu_check.command import redacted
from lehr.commands.gpu_check.processes import Options, Part, in_turn, side_by_side
from lehr.errors import LehrError


@pytest.fixture(autouse=True)
def fake_workers(monkeypatch):
    monkeypatch.setattr(processes, "WORKER", [sys.executable, str(Path(__file__).with_name("fake_worker.py"))])


def run(checks, folder):
    return list(Part(checks, Options(), folder).run(time.monotonic() + 300))


def statuses(results):
    return [(result.check, result.status) for result in results]


def test_a_crash_fails_one_check_and_keeps_its_last_words(tmp_path):
    results = run("first,crash,last", tmp_path)
    assert statuses(results) == [("first", "ok"), ("crash", "failed"), ("last", "ok")]
    assert "signal 9" in results[1].detail
    assert [result.log for result in results] == [["starting first"], ["starting crash"], ["starting last"]]


def test_a_process_is_replaced_after_an_error_and_not_after_a_wrong_result(tmp_path):
    first, wrong, _, last = (result.figures.get("pid") for result in run("first,wrong,error,last", tmp_path))
    assert first == wrong != last


def test_a_worker_that_cannot_start_fails_its_part(tmp_path):
    (result,) = run("unimportable", tmp_path)
    assert (result.status, result.log) == ("failed", ["No module named 'torch'"])


def test_a_hang_is_killed_with_its_ranks_and_the_rest_goes_on(tmp_path):
    part, rank = Part("first,hang,last", Options(), tmp_path), tmp_path / "rank"
    results = part.run(time.monotonic() + 300)
    assert next(results).status == "ok"

    def time_is_up(seconds):
        while not (rank.exists() and rank.read_text()):
            time.sleep(0.01)
        return False

    part.connection.poll = time_is_up
    assert next(results).status == "timed out"
    process = psutil.Process(int(rank.read_text()))
    assert statuses(results) == [("last", "ok")]
    assert not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


def test_checks_after_the_deadline_are_listed_and_not_run(tmp_path, monkeypatch):
    deadline = time.monotonic() + 300
    results = Part("first,second,third", Options(), tmp_path).run(deadline)
    assert next(results).status == "ok"
    monkeypatch.setattr(processes, "time", SimpleNamespace(monotonic=lambda: deadline))
    assert statuses(results) == [("second", "timed out"), ("third", "timed out")]


def test_parts_that_all_hang_each_get_time_and_end_by_the_deadline(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(processes, "time", SimpleNamespace(monotonic=lambda: clock[-1]))

    def hang(deadline):
        yield deadline - clock[-1]
        clock.append(deadline)

    limits = list(in_turn([SimpleNamespace(run=hang)] * 6, 300))
    assert sum(limits) == pytest.approx(300)
    assert limits[0] == pytest.approx(100)
    assert min(limits) > 10


def test_parts_side_by_side_give_all_their_results(tmp_path):
    runs = [Part(checks, Options(), tmp_path).run(time.monotonic() + 300) for checks in ("a,crash,b", "c,d")]
    results = side_by_side(runs)
    assert sorted(result.check for result in results) == ["a", "b", "c", "crash", "d"]


def test_the_file_is_written_as_the_check_goes_and_a_failure_is_an_error(tmp_path):
    output = tmp_path / "figures.json"
    lines = command.run(Options(only=("gpt2", "study")), output)
    assert next(lines) == "A fake"
    assert next(lines).split()[:2] == ["FAILED", "study"]
    written = json.loads(output.read_text())
    assert (written["format"], written["complete"], len(written["results"])) == (1, False, 1)
    with pytest.raises(LehrError, match="1 of the checks failed"):
        list(lines)
    written = json.loads(output.read_text())
    assert written["complete"]
    assert [result["status"] for result in written["results"]] == ["failed", "ok"]
    assert written["results"][1]["figures"]["loss"] is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "gpt2,hybird"], "--only: there is no part 'hybird'. Did you mean 'hybrid'?"),
        (["--only", ""], "--only: there is no part ''"),
        (["--only", "compiled", "--no-compile"], "--no-compile leaves it out"),
        (["--device", "gpu"], "--device: 'gpu' is not a device"),
        (["--output", f"{__file__}/figures.json"], "figures.json cannot be written"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    error = CliRunner().invoke(app, ["gpu-check", *arguments]).exception
    assert isinstance(error, LehrError)
    assert message in str(error)


def test_a_device_that_fails_ends_the_check_with_its_last_words(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "WORKER", [*processes.WORKER[:1], "-c", "raise SystemExit('no driver')"])
    with pytest.raises(LehrError, match="no driver"):
        next(command.run(Options(), tmp_path / "figures.json"))


def test_the_help_names_every_part():
    assert project_commands._CHECK_PARTS.split(", ") == [*command.CHECKS, *command.TIMINGS]


@pytest.mark.parametrize(
    ("text", "public"),
    [
        ('File "/home/Ada L/env/lib/python3.12/site-packages/torch/nn/x.py", line 3', 'File "torch/nn/x.py", line 3'),
        ('File "/mnt/secret project/src/lehr/train/loop.py", line 9', 'File "lehr/train/loop.py", line 9'),
        ("cannot open /home/Ada L/notes.txt: denied", "cannot open notes.txt: denied"),
        ("gcc -I/opt/acme/include /tmp/torchinductor_ada/ab/c.cpp", "gcc include c.cpp"),
        ("torchinductor_ada on node7.acme.example, node7:41", "torchinductor_<user> on <host>, <host>:41"),
        ("Connection closed by [10.1.2.3]:99 and [fe80::1]:98", "Connection closed by [<address>]:99 and <address>:98"),
        ("401 with hf_abcdefghij at https://me:pw@proxy.acme.example/a", "401 with <secret> at <url>"),
        (
            "adamw: 3/4 of 1,000 tokens/s in torch 2.11.0, at [1:2]",
            "adamw: 3/4 of 1,000 tokens/s in torch 2.11.0, at [1:2]",
        ),
    ],
)
def test_messages_lose_whatever_names_the_user_or_the_machine(monkeypatch, text, public):
    monkeypatch.setenv("HOME", "/home/Ada L")
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefghij")
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(socket, "gethostname", lambda: "node7.acme.example")
    assert redacted(text) == public
