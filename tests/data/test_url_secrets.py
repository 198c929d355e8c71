"""A token in a URL reaches the server, and no file or message."""

import json
import os
import random

import numpy as np
import pytest
from helpers import stories

from lehr.data.io import network
from lehr.errors import LehrError
from lehr.pipeline import runner
from lehr.pipeline.engines import check, plan_for_dvc
from lehr.url_secrets import masked, masked_text, masked_url, unmasked

SECRET = "madeUp7Secret"
VARIABLE = "LEHR_URL_SECRETS"


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setenv(VARIABLE, "{}")
    monkeypatch.setattr(network, "FIRST_WAIT_SECONDS", 0)


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def files_with_secret(sandbox):
    files = [file for file in sandbox.root.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]
    return {str(file.relative_to(sandbox.root)) for file in files}


@pytest.mark.parametrize("seed", range(30))
def test_masking_hides_a_secret_and_can_be_undone(seed):
    chance = random.Random(seed)
    secret = SECRET + "".join(chance.choices("aZ9%+=_-.:*", k=6))
    url = chance.choice(
        [
            f"https://host/a.jsonl?token={secret}",
            f"HTTP://host:80/my file?q=a b&sig=x/{secret}",
            f"https://{secret}@host/a?{secret}",
            f"ftp://me:p@{secret}@host/a",
            f"zip://a/*::https://host/b.zip?k={secret}",
            f"https://host/a?next=https://{secret}@other/b",
            f"az://box/a.txt?sig={secret}",
        ]
    )
    found, settings = {}, {"a": [{"path": url}], "n": 1}
    hidden = masked(settings, found)
    assert SECRET not in json.dumps(hidden) and masked(hidden) == hidden
    assert unmasked(hidden, found) == settings
    assert masked_url(url) != masked_url(url.replace(SECRET, "other"))
    if " " not in url:
        assert SECRET not in str(LehrError(f"'{url}', line 3: wrong."))


@pytest.mark.parametrize(
    "text",
    ["hf://gpt2@main/a", "hf://datasets/a/b@refs/pr/4", "s3://b/part-?.txt", "abfs://box@account/a", "a?x=1"],
)
def test_what_holds_no_secret_stays(text):
    assert masked_url(text) == masked_text(text) == text


def test_a_prompt_that_mentions_a_url_stays_text():
    settings = {"prompt": "See https://host/a?b=c"}
    assert masked(settings) == settings


def test_a_whole_study_stores_and_prints_no_secret(sandbox, server, capfd):
    texts = stories(60)
    pairs = [{"prompt": text[:9], "completion": text[9:30]} for text in texts]
    tokens = np.arange(4000, dtype="<u2") % 250
    notes = jsonl({"text": text} for text in texts)
    server.commit({"a.jsonl": notes, "pairs.jsonl": jsonl(pairs), "ids/0.bin": tokens.tobytes()})
    signed = f"{server.url}/files/{{}}?sig=a/b*{SECRET}"
    with_login = f"http://{SECRET}@127.0.0.1:{server.server_port}/files/{{}}"
    tokenizer = next(iter(sandbox.params["tokenizers"]))
    ready = {"kind": "tokens", "dtype": "uint16", "tokenizer": tokenizer}
    sandbox.set(
        sources={
            "notes": {"path": signed.format("a.jsonl"), "validation": "1kB", "max_bytes": "1MB"},
            "signed": {"path": signed.format("ids/0.bin"), **ready},
            "login": {"path": with_login.format("ids/0.bin"), **ready},
        },
        sft={"tuned": {"from": "small", "pairs": signed.format("pairs.jsonl"), "stop_after": 2}},
        evals={"prose": {"task": "text", "path": with_login.format("a.jsonl"), "limit": 2}},
        exports={"tuned": {"from": "tuned"}},
    )
    sandbox.build()
    assert files_with_secret(sandbox) == {"params.yaml"}
    assert SECRET not in "".join(capfd.readouterr())
    assert all(SECRET in target or "Authorization" in headers for _, target, headers in server.requests)
    assert sandbox.facts("sources/notes")["documents"] == 60
    assert {status.state for status in sandbox.statuses().values()} == {"cached"}


@pytest.mark.parametrize("form", ["{url}/files/a.jsonl?token={secret}", "http://{secret}@{host}/files/a.jsonl"])
def test_no_error_or_warning_shows_a_secret(sandbox, server, form):
    path = form.format(url=server.url, host=server.url.removeprefix("http://"), secret=SECRET)
    sandbox.set(sources={"notes": {"path": path}})
    server.commit({})
    server.failures = 2
    messages = list(check(sandbox.project)[0].lock.unresolved.values())
    for files in ({}, {"a.jsonl": b"not JSON\n"}):
        server.commit(files)
        with pytest.raises(LehrError, match=r"a\.jsonl") as caught:
            sandbox.build("sources/notes")
        messages.append(str(caught.value))
    assert len(messages) == 3 and SECRET not in "".join(messages)


def test_a_stage_finds_its_secret_in_the_environment_or_in_params(sandbox, server):
    server.commit({"a.txt": b"words"})
    path = f"{server.url}/files/a.txt?token={SECRET}"
    plan_for_dvc(sandbox.set(sources={"notes": {"path": path}}).project)
    handed_down = os.environ.pop(VARIABLE)
    assert runner.context_of(sandbox.project, "sources/notes").spec.settings["path"] == path
    sandbox.set(sources={"notes": {"path": "data/notes.jsonl"}})
    with pytest.raises(LehrError, match="no longer has the URL"):
        runner.context_of(sandbox.project, "sources/notes")
    os.environ[VARIABLE] = handed_down
    assert runner.context_of(sandbox.project, "sources/notes").spec.settings["path"] == path
