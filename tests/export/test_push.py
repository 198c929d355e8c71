"""Pushing, through the real client, to a stand-in for the Hub on the loopback interface."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from lehr.data.io import network
from lehr.errors import LehrError
from lehr.export import push

FILES = {"hf/config.json": "model", "hf/README.md": "card", "README.md": "gguf card", "model.gguf": "gguf"}
FILES |= {"adapter/adapter_config.json": "adapter", "manifest.json": "{}"}


class Hub(BaseHTTPRequestHandler):
    def do_POST(self):
        body, state = self.rfile.read(int(self.headers["Content-Length"])), self.server.state
        address, status, answer = f"{state['endpoint']}/me/model", 200, {}
        if self.path.endswith("/repos/create"):
            state["created"], answer = json.loads(body), {"url": address}
        elif "/preupload/" in self.path:
            files = json.loads(body)["files"]
            answer = {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]}
        elif "/commit/" in self.path and state["faults"]:
            status = state["faults"].pop()
        elif "/commit/" in self.path:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            state["commits"].append({each["path"]: base64.b64decode(each["content"]).decode() for each in files})
            answer = {"commitUrl": f"{address}/commit/{'a' * 40}", "commitOid": "a" * 40}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch):
    server = HTTPServer(("127.0.0.1", 0), Hub)
    server.state = {"endpoint": f"http://127.0.0.1:{server.server_port}", "faults": [], "commits": []}
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.state["endpoint"])
    monkeypatch.setattr(network, "FIRST_WAIT_SECONDS", 0)
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    yield server.state
    server.shutdown()
    server.server_close()


@pytest.fixture
def export(tmp_path):
    for name, text in FILES.items():
        (tmp_path / "out" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "out" / name).write_text(text)
    return tmp_path / "out"


def test_an_export_goes_up_privately_in_one_commit_despite_a_busy_hub(hub, export):
    hub["faults"] = [429, 503]
    assert push.push_export(export, "me/model") == f"{hub['endpoint']}/me/model"
    assert hub["created"].get("private") or hub["created"]["visibility"] == "private"
    expected = {"config.json": "model", "README.md": "card", "model.gguf": "gguf"}
    assert hub["commits"] == [expected | {"adapter/adapter_config.json": "adapter"}]


def test_a_refused_token_is_neither_retried_nor_shown(hub, export):
    hub["faults"] = [403]
    with pytest.raises(LehrError, match="refused the token") as caught:
        push.push_export(export, "me/model")
    assert "hf_made_up" not in str(caught.value) and not hub["commits"]


def test_mistakes_are_found_before_any_request(hub, export, monkeypatch):
    with pytest.raises(LehrError, match="Did you mean 'out'"):
        push.push_export(export.with_name("oat"), "me/model")
    with pytest.raises(LehrError, match="OWNER/NAME"):
        push.push_export(export, "model")
    monkeypatch.setattr(push, "hub_token", lambda: None)
    with pytest.raises(LehrError, match="HF_TOKEN"):
        push.push_export(export, "me/model")
    assert "created" not in hub
