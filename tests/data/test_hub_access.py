"""Revisions with slashes, and Kaggle's secret."""

import os
import sys

import pytest
from data_helpers import _Handler
from media.material import write_media

from lehr.commands.init import presets
from lehr.data.io.network import find_kaggle_token
from lehr.data.media.clips import Clips
from lehr.params.load import read_yaml

SECRET = "a-made-up-secret"


def test_the_ternary_presets_clips_are_read_from_a_pull_request(sandbox, server, tmp_path, monkeypatch):
    write_media(tmp_path)
    videos = {f"videos/{number}.gif": (tmp_path / f"clips/{number}.gif").read_bytes() for number in range(32)}
    rows = "".join(f'{name},"A mouse, number {number}."\n' for number, name in enumerate(videos))
    pull_request = server.commit(videos | {"metadata.csv": f"file_name,prompt\n{rows}".encode()})
    server.commit(videos | {"prompt.txt": b"A mouse.\n", "videos.txt": "\n".join(videos).encode()})
    serve = _Handler.do_GET

    def serve_with_the_reference(handler):
        handler.path = handler.path.replace("refs%2Fpr%2F4", pull_request)  # The Hub wants its slashes quoted.
        serve(handler)

    monkeypatch.setattr(_Handler, "do_GET", serve_with_the_reference)
    source = read_yaml(presets()["ternary"])["sources"]["clips"]
    source["path"] = source["path"].replace("Wild-Heart", "me")
    sandbox.set(sources={"clips": source}, media={"video": {"size": 4, "frames": 3}}).build("sources/clips")
    (pin,) = sandbox.read("sources/clips/manifest.json")["spec"]["files"].values()
    clips = Clips(sandbox.results / "sources/clips")
    captions = {caption for split in clips.parts for _, caption in clips.examples(split)}
    assert (pin["revision"], captions) == (pull_request, {f"A mouse, number {number}." for number in range(32)})


@pytest.fixture
def kaggle(tmp_path, monkeypatch):
    """A notebook whose own python3, unlike this one, finds Kaggle's module. Gives that module's file."""
    python = tmp_path / "python3"
    python.write_text(f"#!/bin/sh\nPYTHONPATH='{tmp_path}' exec '{sys.executable}' \"$@\"\n")
    python.chmod(0o755)
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}{os.pathsep}{tmp_path}")
    monkeypatch.setenv("KAGGLE_USER_SECRETS_TOKEN", "made-up")
    return tmp_path / "kaggle_secrets.py"


def client(answer):
    return f"class UserSecretsClient:\n    def get_secret(self, label):\n        {answer}\n"


def test_kaggles_secret_is_read_from_inside_a_virtual_environment(kaggle, monkeypatch, capfd):
    kaggle.write_text(client(f"return {{'HF_TOKEN': '{SECRET}'}}[label]"))
    assert find_kaggle_token.__wrapped__() == SECRET
    monkeypatch.delenv("KAGGLE_USER_SECRETS_TOKEN")
    assert find_kaggle_token.__wrapped__() == ""
    assert capfd.readouterr() == ("", "")


def test_on_kaggle_a_secret_that_cannot_be_read_is_said(kaggle, capfd):
    kaggle.write_text(client(f"raise OSError('the server said {SECRET}')"))
    assert find_kaggle_token.__wrapped__() == ""
    printed = "".join(capfd.readouterr())
    assert "Kaggle's secret HF_TOKEN cannot be read" in printed and SECRET not in printed
