import contextlib
import gzip
import io
import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import read_records, stories

from lehr.cli.data_commands import repin
from lehr.data.corpus import ingest
from lehr.data.corpus.parts import documents
from lehr.data.tokens.tokenizer import save_bytes_tokenizer
from lehr.errors import LehrError
from lehr.pipeline.engines import check

TEXTS = stories(90)
HUB = "hf://datasets/me/web"


def jsonl(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def parquet(texts):
    pq.write_table(pa.table({"text": texts}), sink := io.BytesIO())
    return sink.getvalue()


FILES = {
    "data/0.parquet": parquet(TEXTS[:30]),
    "data/1.jsonl.gz": gzip.compress(jsonl(TEXTS[30:60])),
    "data/2.jsonl": jsonl(TEXTS[60:]),
    ".gitattributes": b"*",
}


def built(sandbox, path, **settings):
    sandbox.set(sources={"notes": {"path": path, "validation": 0, **settings}}).build("sources/notes")
    return list(documents(sandbox.results / "sources/notes", "train"))


def locked(sandbox):
    return json.loads((sandbox.root / "sources.lock").read_text())["paths"]


@pytest.mark.parametrize("path", [HUB, f"{HUB}/data", f"{HUB}@main/data/*", "{url}/files/data/*"])
def test_remote_files_are_read(server, tmp_path, path):
    server.commit(FILES)
    assert [record.text("text") for record in read_records(path.format(url=server.url), tmp_path)] == TEXTS


def test_the_pinned_revision_is_read_until_it_is_repinned(sandbox, server, capsys):
    first, path = server.commit(FILES), f"{HUB}/data/*"
    sandbox.set(sources={"notes": {"path": path}}).statuses()
    second = server.commit(FILES | {"data/2.jsonl": jsonl(["new"])})
    assert built(sandbox, path) == TEXTS
    assert sandbox.read("sources/notes/manifest.json")["spec"]["files"]["sources.notes.path"]["revision"] == first
    with contextlib.chdir(sandbox.root):
        repin()
    assert f"{path}: changed" in capsys.readouterr().out
    assert locked(sandbox)[path]["revision"] == second
    server.fetched.clear()
    assert built(sandbox, path) == [*TEXTS[:60], "new"]


def test_a_url_that_changed_after_it_was_pinned_is_refused(sandbox, server):
    server.commit(FILES)
    sandbox.set(sources={"notes": {"path": f"{server.url}/files/data/2.jsonl"}}).statuses()
    server.commit({"data/2.jsonl": jsonl(["new"])})
    with pytest.raises(LehrError, match="lehr repin"):
        sandbox.build("sources/notes")


def test_max_bytes_does_not_fetch_the_rest(sandbox, server, monkeypatch):
    monkeypatch.setattr(ingest, "BUNDLE_BYTES", 100)
    server.commit(FILES)
    assert built(sandbox, f"{HUB}/data", max_bytes=len("".join(TEXTS[:40]))) == TEXTS[:40]
    assert "data/2.jsonl" not in server.fetched


def test_planning_needs_no_network(sandbox, server):
    server.commit(FILES)
    built(sandbox, HUB)
    server.failures = 1000
    assert sandbox.statuses()["sources/notes"].state == "cached"
    assert server.failures == 1000
    sandbox.set(sources={"more": {"path": f"{HUB}/data", "validation": "1kB"}}, tokenizers={"t": {"from": "me/tok"}})
    assert set(check(sandbox.project)[0].lock.unresolved) == {"sources.more.path", "tokenizers.t.from"}
    with pytest.raises(LehrError, match=r"sources.more.path: .*cannot be reached"):
        sandbox.build()


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("hf://datasets/me/missing", "does not exist, or is closed to you"),
        (f"{HUB}@v9/data", "does not exist"),
        (f"{HUB}/data/*.csv", "no file matches"),
        ("{url}/files/none.txt", "HTTP 404"),
        ("nosuch://a/b", "Protocol not known"),
        ("http://me:secret@127.0.0.1:{port}/files/a", "a password in a URL"),
    ],
)
def test_a_wrong_name_is_no_outage(sandbox, server, path, message):
    server.commit(FILES)
    with pytest.raises(LehrError, match=f"sources.notes.path: .*{message}") as caught:
        sandbox.set(sources={"notes": {"path": path.format(url=server.url, port=server.server_port)}}).statuses()
    assert "secret" not in str(caught.value)


def test_a_tokenizer_in_a_repositorys_subfolder(sandbox, server, tmp_path):
    save_bytes_tokenizer(folder := tmp_path / "saved")
    commit = server.commit({f"tok/v1/{file.name}": file.read_bytes() for file in folder.iterdir()})
    sandbox.set(tokenizers={"far": {"from": "me/tokens/tok/v1"}}).statuses()
    assert locked(sandbox)["hf://me/tokens@main/tok/v1/tokenizer.json"] == {"revision": commit, "vocab_size": 259}
    server.commit({})
    shutil.rmtree(tmp_path / "hub")
    sandbox.build("tokenizers/far")
    for file in folder.iterdir():
        assert (sandbox.results / "tokenizers/far" / file.name).read_bytes() == file.read_bytes()
    with pytest.raises(LehrError, match=r"me/tokens has no other/tokenizer.json"):
        sandbox.set(tokenizers={"far": {"from": "me/tokens/other"}}).statuses()
