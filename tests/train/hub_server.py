"""As much of the Hugging Face Hub as a mirror uses, on loopback, for the real client to talk to."""

import base64
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPO, COMMIT = "me/runs", "c" * 40


class Hub(ThreadingHTTPServer):
    """One repository. `trouble(method, path)` may return a status with which to refuse a request."""

    def __init__(self, token):
        super().__init__(("127.0.0.1", 0), Handler)
        self.token, self.url = token, f"http://127.0.0.1:{self.server_port}"
        self.files, self.uploaded, self.commits = {}, {}, 0
        self.private = None
        """None until the repository is made."""
        self.trouble = lambda method, path: None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(data), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(data if self.command != "HEAD" else b"")

    def route(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        body, said = self.rfile.read(int(self.headers.get("Content-Length", 0))), self.headers.get("Authorization")
        if status := hub.trouble(self.command, path):
            return self.reply(status, {"error": f"refused a request with {said}"})
        if path.startswith("/storage/"):
            hub.uploaded[hashlib.sha256(body).hexdigest()] = body
            return self.reply(200, {})
        if said != f"Bearer {hub.token}":
            return self.reply(401, {"error": f"bad credentials: {said}"})
        if path == "/api/repos/create":
            hub.private = json.loads(body).get("private") or json.loads(body).get("visibility") == "private"
            return self.reply(200, {"url": f"{hub.url}/{REPO}"})
        if hub.private is None or REPO not in path:
            return self.reply(404, {"error": "no such repository"}, X_Error_Code="RepoNotFound")
        action, _, rest = path.partition(REPO)[2].strip("/").partition("/")
        name = rest.partition("/")[2]
        if action == "tree" and (inside := [each for each in hub.files if each.startswith(f"{name}/")]):
            return self.reply(200, [{"type": "file", "path": each, "size": 0, "oid": COMMIT} for each in inside])
        if action == "resolve" and name in hub.files:
            data = hub.files[name]
            return self.reply(200, data, ETag=f'"{hashlib.sha1(data).hexdigest()}"', X_Repo_Commit=COMMIT)
        if action == "preupload":
            paths = [each["path"] for each in json.loads(body)["files"]]
            modes = {each: "lfs" if each.endswith(".safetensors") else "regular" for each in paths}
            files = [{"path": each, "uploadMode": mode, "shouldIgnore": False} for each, mode in modes.items()]
            return self.reply(200, {"files": files})
        if path.endswith("/info/lfs/objects/batch"):
            upload = {"actions": {"upload": {"href": f"{hub.url}/storage/object"}}}
            objects = [each | upload for each in json.loads(body)["objects"]]
            return self.reply(200, {"transfer": "basic", "objects": objects})
        if action == "commit":
            for line in map(json.loads, body.splitlines()):
                kind, value = line["key"], line["value"]
                if kind == "deletedFile":
                    del hub.files[value["path"]]
                elif kind != "header":
                    data = hub.uploaded[value["oid"]] if kind == "lfsFile" else base64.b64decode(value["content"])
                    hub.files[value["path"]] = data
            hub.commits += 1
            return self.reply(200, {"commitUrl": f"{hub.url}/{REPO}/commit/{COMMIT}", "commitOid": COMMIT})
        return self.reply(404, {"error": "no such entry"}, X_Error_Code="EntryNotFound")

    do_GET = do_HEAD = do_POST = do_PUT = route
