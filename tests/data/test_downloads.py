"""Remote files over a bad connection, against a stand-in server."""

import base64
import contextlib
import io
import json
import random
import threading
import zipfile

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import HANG_SECONDS, read_records

from lehr.cli.data_commands import repin
from lehr.data.corpus.parts import documents
from lehr.data.io import network, remote
from lehr.data.io.files import list_files
from lehr.data.io.network import Outage
from lehr.errors import LehrError

CONTENT = random.Random(0).randbytes(50_000)
PLACES = ["{url}/files/", "hf://datasets/me/web/", "hf://buckets/me/web/"]


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(network, "FIRST_WAIT_SECONDS", 0)
    fsspec.get_filesystem_class("http").clear_instance_cache()  # A session keeps the timeouts that it was made with.


def served(server, place, name="a.bin", content=CONTENT):
    server.commit({name: content})
    return list_files(place.format(url=server.url) + name, None)[0]


def read(file):
    with file.open(seekable=False) as stream:
        return stream.read()


def read_through_breaks(server, file, lengths, at_break=lambda: None):
    """Read a file whose replies break off after these lengths. Return the bytes read, and those that were sent."""
    received, sent, progress = bytearray(), bytearray(), threading.Condition()
    lengths = iter(lengths)

    def break_off(connection, body):
        part = body[: next(lengths, None)]
        sent.extend(part)
        connection.write(part)
        with progress:  # A client may discard what it has buffered when the connection breaks.
            progress.wait_for(lambda: len(received) >= len(CONTENT) - len(body) + len(part), HANG_SECONDS)
        at_break()

    server.send = break_off
    with file.open(seekable=False) as stream:
        for data in iter(stream.read1, b""):
            with progress:
                received.extend(data)
                progress.notify_all()
    return received, sent


@pytest.mark.parametrize("place", PLACES)
def test_a_download_resumes_however_often_it_breaks_off(server, place):
    received, sent = read_through_breaks(server, served(server, place), [4000] * 12)
    assert received == CONTENT
    assert sent == CONTENT, "no byte should come twice"


@pytest.mark.parametrize("place", PLACES[:2])
def test_six_refusals_do_not_restart_a_file(server, place):
    file = served(server, place)
    received, sent = read_through_breaks(server, file, [4000], lambda: setattr(server, "failures", 6))
    assert received == sent == CONTENT


def test_a_server_without_ranges_is_read_again_up_to_the_break(server):
    server.ranges = False
    received, sent = read_through_breaks(server, served(server, PLACES[0]), [10_000, 5000, 30_000])
    assert received == CONTENT and len(sent) == 95_000


def test_a_lasting_outage_is_an_error_and_not_a_short_file(server):
    file = served(server, PLACES[0])
    server.send = lambda connection, body: connection.write(body[:100] if len(body) == len(CONTENT) else b"")
    with pytest.raises(Outage, match=r"a\.bin"):
        read(file)


def test_the_halves_of_two_versions_are_not_joined(server):
    file = served(server, PLACES[0])
    with pytest.raises(LehrError, match="changed while it was being read"):
        read_through_breaks(server, file, [4000], lambda: server.commit({"a.bin": CONTENT[::-1]}))


def test_only_silence_ends_a_request_and_never_its_length(server, monkeypatch):
    monkeypatch.setattr(remote, "SILENCE_SECONDS", 0.5)
    file = served(server, PLACES[0])

    def stall_once(connection, body):
        is_first = len(server.fetched) == 1
        connection.write(body[:30_000] if is_first else body)
        if is_first:
            finished.wait(HANG_SECONDS)
            gave_up.append(not finished.is_set())

    finished, gave_up = threading.Event(), []
    server.send = stall_once
    assert read(file) == CONTENT and not any(gave_up)
    finished.set()
    file_system, _ = remote.file_system_of(file.location)
    assert fsspec.asyn.sync(file_system.loop, file_system.set_session).timeout.total is None


def test_the_proxy_of_the_environment_is_used(server, monkeypatch):
    server.commit({"a.bin": CONTENT})
    for name in ("no_proxy", "NO_PROXY", "http_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HTTP_PROXY", server.url)
    url = f"{server.url}/files/a.bin"
    assert read(list_files(url, None)[0]) == CONTENT
    assert {target for _, target, _ in server.requests} == {url}, "a proxy is sent the whole URL, and a server its path"


def test_https_goes_through_its_proxy_whose_password_is_not_shown(server, monkeypatch):
    for name in ("no_proxy", "NO_PROXY", "https_proxy"):
        monkeypatch.delenv(name, raising=False)
    host = f"127.0.0.1:{server.server_port}"
    monkeypatch.setenv("HTTPS_PROXY", f"http://me:made-up@{host}")
    server.failures = 1000
    with pytest.raises(Outage) as caught:
        list_files(f"https://{host}/a.bin", None)
    assert server.requests[0][:2] == ("CONNECT", host) and "made-up" not in str(caught.value)


def test_a_login_may_come_from_netrc(server, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password made-up\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    assert read(served(server, PLACES[0])) == CONTENT
    expected = "Basic " + base64.b64encode(b"me:made-up").decode()
    assert all(headers["Authorization"] == expected for _, _, headers in server.requests)


def test_headers_from_fsspecs_configuration_are_still_sent(server, monkeypatch):
    configured = {"headers": {"X-One": "1"}, "client_kwargs": {"headers": {"X-Two": "2"}}}
    monkeypatch.setitem(fsspec.config.conf, "http", configured)
    assert read(served(server, PLACES[0])) == CONTENT
    assert all({"X-One", "X-Two"} <= set(headers) for _, _, headers in server.requests)


@pytest.mark.parametrize(("place", "ranges", "sizes"), [(PLACES[1], 1, 1), (PLACES[0], 0, 1), (PLACES[0], 0, 0)])
def test_parquet_takes_a_few_requests_whatever_its_size(server, monkeypatch, place, ranges, sizes):
    monkeypatch.setattr(remote, "BLOCK_BYTES", 1 << 20)
    texts = [random.Random(seed).randbytes(2000).hex() for seed in range(3000)]
    sink = io.BytesIO()
    pq.write_table(pa.table({"id": range(3000), "text": texts}), sink, row_group_size=200, compression="none")
    server.ranges, server.sizes = ranges, sizes
    file = served(server, place, "a.parquet", sink.getvalue())
    server.fetched.clear()
    assert [record.text("text") for record in read_records(file.location, None)] == texts
    assert len(server.fetched) <= 6, "the file has 12 blocks"


@pytest.mark.parametrize("seekable", [False, True])
def test_any_seeks_and_reads_give_the_files_bytes(server, monkeypatch, seekable):
    monkeypatch.setattr(remote, "BLOCK_BYTES", 7000)
    chance = random.Random(1)
    with served(server, PLACES[0]).open(seekable) as stream:
        for _ in range(30):
            start, count = chance.randrange(52_000), chance.randrange(20_000)
            stream.seek(start)
            assert stream.read(count) == CONTENT[start : start + count]


def test_a_file_in_a_remote_archive_is_read(server):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w") as archive:
        archive.writestr("inner/a.bin", CONTENT)
    server.commit({"all.zip": sink.getvalue()})
    assert read(list_files(f"zip://inner/*::{server.url}/files/all.zip", None)[0]) == CONTENT


def texts_of(sandbox, path):
    sandbox.set(sources={"notes": {"path": path, "validation": 0}}).build("sources/notes")
    return list(documents(sandbox.results / "sources/notes", "train"))


@pytest.mark.parametrize("place", ["{url}/files/data/a.txt", "hf://buckets/me/web/data"])
def test_a_change_of_the_same_size_is_noticed_without_an_etag(sandbox, server, place):
    path = place.format(url=server.url)
    server.date = "Mon, 01 Jan 2024 00:00:00 GMT"
    server.commit({"data/a.txt": b"old"})
    assert texts_of(sandbox, path) == ["old"]
    server.date = "Tue, 02 Jan 2024 00:00:00 GMT"
    server.commit({"data/a.txt": b"new"})
    with contextlib.chdir(sandbox.root):
        repin()
    assert texts_of(sandbox, path) == ["new"]


def test_a_pin_from_before_dates_were_noticed_still_holds(sandbox, server, monkeypatch):
    path = f"{server.url}/files/a.txt"
    server.date = "Mon, 01 Jan 2024 00:00:00 GMT"
    server.commit({"a.txt": b"old"})
    with monkeypatch.context() as release:
        release.setattr(remote, "_version", lambda info: "")
        sandbox.set(sources={"notes": {"path": path, "validation": 0}}).statuses()
    pinned = json.loads((sandbox.root / "sources.lock").read_text())
    assert texts_of(sandbox, path) == ["old"]
    assert json.loads((sandbox.root / "sources.lock").read_text()) == pinned
