"""Checkpoints share the parts of a long log. Here a part has about three rows."""

import json
import shutil
from pathlib import Path

import pytest
from train.tiny import assert_same, make_job, power_cut, run, terminate

from lehr.errors import LehrError
from lehr.pipeline.spec import Artefact, Need
from lehr.train.checkpoint import on_disk, remotes
from lehr.train.checkpoint.on_disk import Checkpoint

STEPS = 30


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(on_disk, "PART_BYTES", 500)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return run(tmp_path_factory.mktemp("unbroken"), make_job(STEPS))


def job(events=None, **marks):
    return make_job(STEPS, marks={"checkpoints": [(1, None)]} | marks, events=events)


def checkpoints(folder):
    return [Checkpoint(path) for path in sorted(folder.glob("checkpoints/step-*"))]


def cut_short(folder):
    with pytest.raises(LehrError, match="power"):
        run(folder, job({20: power_cut}))
    return checkpoints(folder)


def assert_resumed(resumed, unbroken, step):
    assert resumed.steps[0] == step
    assert resumed.losses == unbroken.losses
    assert_same(resumed.weights, unbroken.weights)


def test_late_saves_write_no_more_of_the_log_than_early_ones(tmp_path, monkeypatch):
    written, write_log = [], on_disk.write_log

    def measure(log, folder, earlier_parts):
        checksums = write_log(log, folder, earlier_parts)
        files = [file.stat() for file in folder.glob("train*")]
        written.append(sum(file.st_size for file in files if file.st_nlink == 1))
        return checksums

    monkeypatch.setattr("lehr.train.checkpoint.on_disk.write_log", measure)
    run(tmp_path, job(snapshots=[(25, None)]))
    log = (tmp_path / "train.jsonl").read_bytes()
    assert len(written) == STEPS and max(written) < 1200 < len(log) / 3
    snapshot, last = checkpoints(tmp_path)
    assert b"".join(file.read_bytes() for file in sorted(last.folder.glob("train*"))) == log
    assert not list(snapshot.folder.glob("train*"))


def test_another_run_resumes_with_every_row_after_the_first_is_deleted(tmp_path, unbroken):
    first = run(tmp_path / "first", job({19: terminate}))
    second = job({20: lambda: shutil.rmtree(tmp_path / "first")})
    resumed = run(tmp_path / "second", second, shelves=[tmp_path / "first/checkpoints"])
    assert_resumed(resumed, unbroken, 20)
    assert resumed.rows[:20] == first.rows
    assert list(checkpoints(tmp_path / "second")[-1].rows()) == resumed.rows


def test_a_damaged_part_spares_the_checkpoint_before(tmp_path, unbroken, capsys):
    part = next(iter(cut_short(tmp_path)[-1].log_parts))
    part.write_bytes(part.read_bytes().replace(b"1", b"2"))
    assert_resumed(run(tmp_path, job()), unbroken, 19)
    assert f"{part.name} does not match its checksum" in capsys.readouterr().err
    assert checkpoints(tmp_path)[-1].damage() is None


def test_a_long_log_in_one_file_is_read_and_only_parts_need_the_new_format(tmp_path, unbroken, monkeypatch):
    def format_of(checkpoint):
        return json.loads((checkpoint.folder / "checkpoint.json").read_text())["format"]

    with monkeypatch.context() as patch:
        patch.setattr(on_disk, "PART_BYTES", 2**20)
        assert format_of(cut_short(tmp_path)[-1]) == 1
    assert_resumed(run(tmp_path, job()), unbroken, 20)
    assert format_of(checkpoints(tmp_path)[-1]) == 2


def test_the_parts_of_another_log_are_not_taken(tmp_path):
    other = cut_short(tmp_path / "other")[-1]
    own = run(tmp_path / "own", job())
    checkpoint = Checkpoint(tmp_path / "step-00000030-0")
    checkpoint.write({}, {}, tmp_path / "own/train.jsonl", other)
    assert list(checkpoint.rows()) == own.rows


def test_each_part_goes_to_the_mirror_once_and_an_empty_machine_resumes(tmp_path, unbroken, monkeypatch):
    uploaded, change = [], remotes.FsspecFolder.change

    def record(self, add, delete):
        uploaded.extend(Path(name).name for name in add)
        change(self, add, delete)

    monkeypatch.setattr(remotes.FsspecFolder, "change", record)
    url = str(tmp_path / "mirror")
    run(tmp_path / "first", job({9: terminate}), mirror=url)
    first = run(tmp_path / "first", job({19: terminate}), mirror=url)
    resumed = run(tmp_path / "second", job(), mirror=url)
    assert_resumed(resumed, unbroken, 20)
    assert resumed.rows[:20] == first.rows
    parts = sorted(name for name in uploaded if name.startswith("train-"))
    assert parts == [part.name for part in checkpoints(tmp_path / "second")[-1].log_parts]


@pytest.mark.parametrize("harm", [Path.unlink, lambda part: part.write_text("torn")])
def test_a_part_that_is_lost_from_the_mirror_is_damage_and_is_replaced(tmp_path, unbroken, capsys, harm):
    url = str(tmp_path / "mirror")
    run(tmp_path / "first", job({19: terminate}, branches=[2]), mirror=url)
    harm(sorted(tmp_path.glob("mirror/tiny/train-*"))[2])
    assert run(tmp_path / "second", job({3: terminate}, branches=[2]), mirror=url).steps[0] == 2
    assert "is damaged" in capsys.readouterr().err
    run(tmp_path / "first", job({24: terminate}, branches=[2]), mirror=url)
    assert_resumed(run(tmp_path / "third", job(branches=[2]), mirror=url), unbroken, 25)


def test_a_cooldown_does_not_depend_on_its_trunks_timings(tmp_path):
    digests = set()
    for name in ("one", "other"):
        run(tmp_path / name, make_job(STEPS))
        (last,) = checkpoints(tmp_path / name)
        checksums = json.loads((last.folder / "checkpoint.json").read_text())["sha256"]
        files = {file: {"sha256": checksum} for file, checksum in checksums.items()}
        assert last.log_parts
        digests.add(Artefact(last.folder, {"status": "done", "files": files}).digest(Need("models/trunk")))
    assert len(digests) == 1
