import shutil
import sys
import threading
import types

import pytest
from fsspec.implementations.local import LocalFileSystem
from helpers import HANG_SECONDS, Sandbox
from huggingface_hub import HfApi, constants, get_token
from train.hub_server import Hub
from train.tiny import assert_same, make_job, run, saved_steps, scorer, terminate

from lehr.data.io import network
from lehr.data.io import network as hub_access
from lehr.data.io.network import translated
from lehr.errors import LehrError
from lehr.train.checkpoint import mirror, remotes
from lehr.train.ranks import Ranks

TOKEN = "hf_" + "madeUpForThisTest" * 2
MARKS = {"branches": [3, 8], "checkpoints": [(1, None)], "snapshots": [(5, None)]}


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(network, "FIRST_WAIT_SECONDS", 0.001)
    monkeypatch.setattr(network, "LONGEST_WAIT_SECONDS", 0.01)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = Hub(TOKEN, tmp_path / "xet")
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    settings = {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": template,
        "HF_TOKEN_PATH": str(tmp_path / "login"),
    }
    for name, value in (settings | {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True}).items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet-cache"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    send_batch = HfApi.batch_bucket_files

    def tell_sizes(api, bucket, add=(), **others):
        server.sizes |= {path: source.stat().st_size for source, path in add}
        send_batch(api, bucket, add=list(add), **others)

    monkeypatch.setattr(HfApi, "batch_bucket_files", tell_sizes)
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture(params=["folder", "memory", "hub", "bucket"])
def url(request, tmp_path):
    if request.param in ("hub", "bucket"):
        request.getfixturevalue("hub")
    places = {
        "folder": str(tmp_path / "mirror"),
        "memory": f"memory:/{tmp_path}",
        "hub": "hf://me/runs",
        "bucket": "hf://buckets/me/runs",
    }
    return places[request.param]


def job(stop=None, **more):
    return make_job(marks=MARKS, validate=scorer(Ranks()), events={stop - 1: terminate} if stop else {}, **more)


def test_an_empty_machine_goes_on_and_ends_with_every_branch_point(tmp_path, url):
    whole = run(tmp_path / "whole", job())
    run(tmp_path / "first", job(stop=9), mirror=url)
    second, third = (run(tmp_path / name, job(), mirror=url) for name in ("second", "third"))
    assert (second.steps, third.steps) == ([9, 10, 11], [])
    for name, result in {"second": second, "third": third}.items():
        assert result.losses == whole.losses
        assert_same(result.weights, whole.weights)
        assert saved_steps(tmp_path / name / "checkpoints") == {3: True, 5: False, 8: True, 10: False, 12: True}
        assert not list(tmp_path.glob(f"{name}/checkpoints/.*"))
    local = tmp_path / "whole/checkpoints"
    files = {str(file.relative_to(local)) for file in local.glob("*/*")}
    assert remotes.open_remote(f"{url}/tiny").files() == files | {"mirror.json"}


def test_other_settings_under_the_same_name_stop_the_run(tmp_path):
    run(tmp_path / "first", job(stop=4), mirror=str(tmp_path / "mirror"))
    before = sorted((tmp_path / "mirror").rglob("*"))
    with pytest.raises(LehrError, match=r"other settings or data, the last at step 4.*rename the run"):
        run(tmp_path / "second", job(sequences=4), mirror=str(tmp_path / "mirror"))
    assert sorted((tmp_path / "mirror").rglob("*")) == before


def test_other_code_stops_the_run_unless_it_is_to_be_kept(tmp_path):
    url = str(tmp_path / "mirror")
    run(tmp_path / "first", job(stop=4), site={"code": "old"}, mirror=url)
    with pytest.raises(LehrError, match="on_code_change: keep"):
        run(tmp_path / "second", job(), site={"code": "new", "any_code": False}, mirror=url)
    assert run(tmp_path / "second", job(), site={"code": "new"}, mirror=url).steps[0] == 4


def test_a_longer_run_uses_the_shared_path_and_leaves_the_old_end(tmp_path):
    run(tmp_path / "first", job(), mirror=str(tmp_path / "mirror"))
    end = next(tmp_path.glob("mirror/tiny/step-00000012-*"))
    assert run(tmp_path / "second", job(steps=16), mirror=str(tmp_path / "mirror")).steps[0] == 8
    assert (end / "optimizer.safetensors").exists()


def test_a_machine_that_lags_leaves_a_newer_checkpoint_alone(tmp_path):
    url = str(tmp_path / "mirror")
    run(tmp_path / "ahead", job(stop=11), mirror=str(tmp_path / "elsewhere"))
    newer = next(tmp_path.glob("elsewhere/tiny/step-00000011-*"))
    lagging = job(stop=7)
    lagging.feed.events[0] = lambda: shutil.copytree(newer, tmp_path / "mirror/tiny" / newer.name)
    run(tmp_path / "behind", lagging, mirror=url)
    assert saved_steps(tmp_path / "mirror/tiny") == {3: True, 5: False, 6: True, 7: True, 11: True}


def test_a_damaged_or_half_uploaded_copy_falls_back_and_is_replaced(tmp_path, capsys):
    url = str(tmp_path / "mirror")
    whole = run(tmp_path / "first", job(), mirror=url)
    next(tmp_path.glob("mirror/tiny/step-00000012-*/model.safetensors")).write_bytes(b"torn")
    next(tmp_path.glob("mirror/tiny/step-00000010-*/checkpoint.json")).unlink()
    second = run(tmp_path / "second", job(), mirror=url)
    assert second.steps[0] == 8 and "is damaged" in capsys.readouterr().err
    assert_same(second.weights, whole.weights)
    assert run(tmp_path / "third", job(), mirror=url).steps == []


def test_an_outage_that_looks_like_an_empty_folder_is_not_believed(tmp_path, monkeypatch):
    def absent(*_, **__):
        raise FileNotFoundError

    run(tmp_path / "first", job(stop=4), mirror=str(tmp_path / "mirror"))
    monkeypatch.setattr(LocalFileSystem, "ls", absent)
    with pytest.raises(LehrError, match="could not reach the mirror"):
        run(tmp_path / "second", job(), mirror=str(tmp_path / "mirror"))


def test_a_hub_outage_is_never_read_as_no_checkpoint(tmp_path, hub, monkeypatch):
    run(tmp_path / "first", job(stop=4), mirror="hf://me/runs")
    before, second = dict(hub.files), job()
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)
    for broken in ("/tree/", "model.safetensors"):
        hub.trouble = lambda method, path: 503 if broken in path else None  # noqa: B023
        with pytest.raises(LehrError, match="could not reach the mirror") as caught:
            run(tmp_path / "second", second, mirror="hf://me/runs")
        assert TOKEN not in str(caught.value)
    assert hub.files == before and not second.feed.steps and hub.private


def test_refused_uploads_are_retried_while_training_goes_on(tmp_path, hub, capsys):
    refusals, trained, running = [429, 500, 503], threading.Event(), job()

    def trouble(method, path):
        if "/commit/" in path and hub.commits:
            # The upload stalls until the last step, which a foreground one would never allow.
            assert trained.wait(HANG_SECONDS)
            return refusals.pop() if refusals else None
        return None

    hub.trouble, running.feed.events[11] = trouble, trained.set
    facts = run(tmp_path / "first", running, mirror="hf://me/runs").facts
    printed = capsys.readouterr().err
    assert not refusals and facts["mirror"]["complete"]
    assert "the upload is retried" in printed and TOKEN not in printed
    assert hub.commits <= 4, "orders that waited should have been merged"
    assert run(tmp_path / "second", job(), mirror="hf://me/runs").steps == []


def put(folder, tmp_path, name, content, delete=()):
    (tmp_path / "upload").write_bytes(content)
    folder.files()
    folder.change({name: tmp_path / "upload"}, delete)


def test_a_repository_stores_only_the_checkpoints_that_it_shows(tmp_path, hub):
    for machine, stop in (("first", 2), ("second", 7), ("third", None)):
        run(tmp_path / machine, job(stop=stop), mirror="hf://me/runs")
        shown = {data for name, data in hub.files.items() if name.endswith(".safetensors")}
        assert set(hub.uploaded.values()) == shown


def test_content_that_another_model_or_a_tag_has_is_not_freed(tmp_path, hub):
    trunk, cooldown = (remotes.open_remote(f"hf://me/runs/{name}") for name in ("trunk", "cooldown"))
    put(trunk, tmp_path, "step-1/model.safetensors", b"tagged")
    hub.tags["kept"] = dict(hub.files)
    hub.uploaded["sha"] = b"the user's own history"
    put(cooldown, tmp_path, "step-2/model.safetensors", b"shared")
    for step, content in enumerate([b"shared", b"old", b"new"], 2):
        put(trunk, tmp_path, f"step-{step}/model.safetensors", content, [f"step-{step - 1}/model.safetensors"])
    assert set(hub.uploaded.values()) == {b"tagged", b"shared", b"new", b"the user's own history"}


def test_a_refusal_to_free_storage_is_said_once_and_made_up_for(tmp_path, hub, capsys):
    folder = remotes.open_remote("hf://me/runs/trunk")
    hub.trouble = lambda method, path: 403 if "lfs-files" in path else None
    for content in (b"a", b"b", b"c"):
        put(folder, tmp_path, "step-1/model.safetensors", content)
    printed = capsys.readouterr().err
    assert printed.count("still count as storage") == 1 and TOKEN not in printed
    hub.trouble = lambda method, path: None
    put(folder, tmp_path, "step-1/model.safetensors", b"d")
    assert list(hub.uploaded.values()) == [b"d"]


def test_a_bucket_is_private_and_keeps_the_old_checkpoint_until_the_new_one_is_there(tmp_path, hub):
    base, other = (remotes.open_remote(f"hf://buckets/me/runs/{name}") for name in ("base", "base2"))
    put(other, tmp_path, "step-9/model.safetensors", b"other")
    put(base, tmp_path, "step-1/model.safetensors", b"old")
    hub.trouble = lambda method, path: method == "ADD"
    with pytest.raises(OSError, match="did not store step-2"):
        put(base, tmp_path, "step-2/model.safetensors", b"new", ["step-1/model.safetensors"])
    assert base.files() == {"step-1/model.safetensors"} and hub.private and not hub.files


def test_a_mirror_that_stays_down_does_not_cost_the_result(tmp_path, hub, capsys):
    hub.trouble = lambda method, path: 500 if "/commit/" in path and hub.commits else None
    facts = run(tmp_path, job(), mirror="hf://me/runs").facts
    assert (facts["status"], facts["mirror"]["complete"]) == ("done", False)
    assert "lacks the newest checkpoint" in capsys.readouterr().err


def test_a_failing_upload_gets_six_more_attempts_when_the_run_ends(tmp_path, monkeypatch):
    copy, failed, after_closing = mirror.Mirror(str(tmp_path), "run", None, tmp_path / "scratch"), threading.Event(), []

    def fail():
        after_closing.append(copy.closing.is_set())
        failed.set()
        raise OSError("down")

    monkeypatch.setattr(copy.remote, "files", fail)
    copy.upload([])
    assert failed.wait(HANG_SECONDS)
    copy.close()
    assert sum(after_closing) in (6, 7) and copy.failure == "OSError: down"  # One may have been under way.


def test_the_token_comes_from_the_environment_then_the_login_then_kaggle(tmp_path, hub, monkeypatch):
    (tmp_path / "login").write_text("from-login")
    assert hub_access.hub_token() == TOKEN
    monkeypatch.delenv("HF_TOKEN")
    assert hub_access.hub_token() == "from-login"
    with pytest.raises(LehrError, match="no access to me/runs") as caught:
        run(tmp_path / "run", mirror="hf://me/runs")
    assert "from-login" not in str(caught.value)
    (tmp_path / "login").unlink()
    with pytest.raises(LehrError, match="Set HF_TOKEN"):
        run(tmp_path / "run", mirror="hf://me/runs")
    client = types.SimpleNamespace(get_secret={"HF_TOKEN": "from-kaggle"}.get)
    monkeypatch.setitem(sys.modules, "kaggle_secrets", types.SimpleNamespace(UserSecretsClient=lambda: client))
    monkeypatch.setattr(hub_access, "find_kaggle_token", hub_access.find_kaggle_token.__wrapped__)
    with translated("hf://datasets/me/private-shards"):
        assert get_token() == "from-kaggle"


@pytest.mark.slow
def test_an_empty_project_rebuilds_a_trunk_and_its_cooldown_from_the_hub(tmp_path, hub, capsys):
    first, second = Sandbox(tmp_path / "first"), Sandbox(tmp_path / "second")
    for each in (first, second):
        each.set(runtime={"mirror": "hf://datasets/me/runs/study"})
    first.build("models/small")
    second.set(cooldowns={"short": {"from": "small", "at": 1280, "tokens": 512}}).build("models/short")
    printed = capsys.readouterr().err
    assert "small: resuming from step 40 of 40" in printed and TOKEN not in printed
    assert second.weights()["small"] == first.weights()["small"]
    assert [row["step"] for row in second.rows("short")] == [11, 12, 13, 14]
    assert {name.split("/")[1] for name in hub.files} == {"small", "short"}
    contents = [file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()]
    assert not any(TOKEN.encode() in data for data in (*contents, *hub.files.values()))
