import json
import struct
import sys

import pytest
from train.tiny import make_job, power_cut, run, scorer

from lehr.errors import LehrError
from lehr.train import trackers
from lehr.train.ranks import Ranks


def test_every_row_has_the_figures_of_its_step(tmp_path):
    job = make_job()
    result = run(tmp_path, job, peak_flops=1e9)
    for step, row in enumerate(result.rows, 1):
        assert (row["step"], row["tokens"]) == (step, 40 * step)
        assert row["mfu"] == pytest.approx(40 / row["seconds"] * job.model.sizes()["flops_per_token"] / 1e9, rel=0.01)
        assert row["grad_norm"] > 0 and row["tokens_per_second"] > 0 and row["memory"] > 10**7
    served = [job.feed.mixture.pick(position)[0] for position in range(60)].count("up")
    assert result.rows[-1]["mixture"]["up"] == pytest.approx(served / 60, abs=1e-5)
    assert result.rows[-1]["epochs"]["up"] == pytest.approx(served / 15, abs=1e-5)


def test_tensorboard_has_each_step_once_after_a_resume(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    marks, runtime = {"checkpoints": [(3, None)], "evals": [(6, None)]}, {"trackers": ["tensorboard"], "log_every": 1}
    with pytest.raises(LehrError, match="power"):
        run(tmp_path, make_job(marks=marks, validate=scorer(Ranks()), events={8: power_cut}), **runtime)
    result = run(tmp_path, make_job(marks=marks, validate=scorer(Ranks())), **runtime)
    read = events.EventAccumulator(str(tmp_path / "tensorboard/tiny"), purge_orphaned_data=False).Reload()
    assert [each.step for each in read.Scalars("loss")] == list(range(1, 13))
    assert [each.value for each in read.Scalars("loss")] == pytest.approx(result.losses)
    assert [each.step for each in read.Scalars("evals/up")] == [6, 12]


@pytest.mark.slow
def test_wandb_offline_records_the_rows(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    wandb = pytest.importorskip("wandb")
    from wandb.proto.wandb_internal_pb2 import Record

    result = run(tmp_path, trackers=["wandb"])
    wandb.teardown()
    # The file is a LevelDB log after a 7-byte header, and this one is smaller than a block.
    data, at, losses = next(tmp_path.glob("wandb/offline-run-*/*.wandb")).read_bytes(), 7, []
    while at < len(data):
        (length,) = struct.unpack_from("<H", data, at + 4)
        items = Record.FromString(data[at + 7 : (at := at + 7 + length)]).history.item
        losses += [json.loads(item.value_json) for item in items if "loss" in (item.key, *item.nested_key)]
    assert losses == result.losses


@pytest.mark.parametrize("moment", ["__init__", "log", "close"])
def test_a_trackers_failure_never_stops_a_run(tmp_path, monkeypatch, capsys, moment):
    def fail(*_):
        raise ConnectionError("the service is down")

    methods = dict.fromkeys(["__init__", "log", "close"], lambda *_: None) | {moment: fail}
    monkeypatch.setitem(trackers.KINDS, "wandb", type("Broken", (), methods))
    assert len(run(tmp_path, trackers=["wandb"]).rows) == 12
    assert capsys.readouterr().err.count("the service is down") == 1


def test_a_missing_tracker_names_its_extra(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert run(tmp_path, trackers=["wandb"]).facts["status"] == "done"
    assert "'trackers' extra" in capsys.readouterr().err
