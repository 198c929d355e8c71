"""A source built without a project, and a small Hub and web server on loopback."""

import hashlib
import json
import random
import re
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from urllib.parse import parse_qs, unquote, urlsplit

from lehr.data.corpus.build import write_corpus
from lehr.data.corpus.parts import documents
from lehr.data.io.files import list_files
from lehr.data.pieces import Pieces
from lehr.disk import file_digest
from lehr.params.data import Source

_BUILDS = count()


class Corpus:
    """The source that some settings make of the files under `root`."""

    def __init__(self, root, path="in", pieces="pieces", **settings):
        source = Source(path=path, **settings)
        dropped = Counter()
        files = list_files(path, root, dropped=dropped)
        own = list_files(source.validation, root) if isinstance(source.validation, str) else []
        ids = {file.location: file_digest(file.location) for file in (*files, *own)}
        self.folder = root / f"out-{next(_BUILDS)}"
        self.folder.mkdir()
        self.facts = write_corpus(source, files, own, ids, Pieces(root / pieces), self.folder, "notes", dropped)
        self.train, self.validation = (list(documents(self.folder, split)) for split in ("train", "validation"))


def prose(count, seed, words=40):
    """Documents of random words in sentences, which share no n-gram by chance."""
    draw = random.Random(str(seed))
    return [
        " ".join(f"w{draw.randrange(5000)}{'.' if place % 10 == 9 else ''}" for place in range(words))
        for _ in range(count)
    ]


def edited(text, every, seed):
    """A near copy, in which about one word in `every` is another."""
    draw = random.Random(f"{seed}{text}")
    return " ".join(f"x{draw.randrange(5000)}" if draw.randrange(every) == 0 else word for word in text.split(" "))


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


class Server(ThreadingHTTPServer):
    """Serves the newest commit under /files/, and every commit as the Hub serves any repository."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.head, self.fetched, self.failures = {}, None, [], 0
        self.requests = []
        self.ranges = True
        self.sizes = True
        """Whether it tells the length of a reply."""
        self.date = None
        """If set, files have this Last-Modified, and no ETag."""
        self.send = lambda connection, body: connection.write(body)
        """Writes the body of a file."""

    def commit(self, files):
        self.head = hashlib.sha1(repr([self.url, sorted(files.items())]).encode()).hexdigest()
        self.commits[self.head] = files
        return self.head

    def handle_error(self, request, client_address):
        """A client that has read enough hangs up."""


@contextmanager
def serving(monkeypatch, tmp_path):
    from huggingface_hub import constants

    server = Server()
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        path = unquote(url.path)
        server.requests.append((self.command, self.path, dict(self.headers)))
        if server.failures:
            server.failures -= 1
            return self.reply(503)
        if path.startswith("/files/"):
            return self.file(server.head, path.removeprefix("/files/"))
        if "/buckets/me/" in path:
            return self.bucket(path.partition("/buckets/me/")[2])
        match = re.fullmatch(r"(?:/api)?(?:/datasets|/models)?/me/([^/]+)(?:/([\w-]+)/([^/]+)/?(.*))?", path)
        if not match or match[1] == "missing":
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        commit = server.head if match[3] in (None, "main") else match[3]
        if commit not in server.commits:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if match[2] == "resolve":
            return self.file(commit, match[4])
        entries = self.entries(commit)
        if match[2] == "tree":
            deep = parse_qs(url.query).get("recursive", [""])[0].lower() == "true"
            below = re.escape(f"{match[4]}/".lstrip("/")) + (".+" if deep else "[^/]+")
            answer = [entry for name, entry in entries.items() if re.fullmatch(below, name)]
            if not answer:
                return self.reply(404, {"X-Error-Code": "EntryNotFound"})
        elif match[2] == "paths-info":
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            answer = [entries[name] for name in asked if name in entries]
        else:
            answer = {"id": f"me/{match[1]}", "sha": commit, "siblings": [{"rfilename": name} for name in entries]}
        return self.reply(200, {"Content-Type": "application/json"}, json.dumps(answer).encode())

    do_HEAD = do_POST = do_CONNECT = do_GET

    def bucket(self, path):
        """The bucket holds the newest commit."""
        _, action, name = [*path.split("/", 2), "", ""][:3]
        if action == "resolve":
            return self.file(self.server.head, name)
        entries = self.entries(self.server.head).values()
        files = [entry | {"xetHash": entry["oid"]} for entry in entries if entry["type"] == "file"]
        if action == "tree":
            answer = [entry for entry in files if entry["path"].startswith(name)]
            if "recursive=true" not in self.path.lower():
                below = re.escape(f"{name}/".lstrip("/")) + "[^/]+"
                folders = [entry for entry in entries if entry["type"] == "directory"]
                answer = [entry for entry in (*folders, *files) if re.fullmatch(below, entry["path"])]
        elif action == "paths-info":
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["paths"]
            answer = [entry for entry in files if entry["path"] in asked]
        else:
            answer = {"id": "me/any", "private": True, "createdAt": "2025-01-01T00:00:00Z", "size": 0, "totalFiles": 0}
        return self.reply(200, {"Content-Type": "application/json"}, json.dumps(answer).encode())

    def entries(self, commit):
        found = {}
        for name, content in self.server.commits[commit].items():
            found[name] = {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            while name := name.rpartition("/")[0]:
                found[name] = {"type": "directory", "path": name, "oid": "0" * 40}
        return found

    def file(self, commit, name):
        files, headers = self.server.commits[commit], {"X-Repo-Commit": commit}
        if not name or name.endswith("/"):
            page = "".join(f'<a href="{self.server.url}/files/{each}">x</a>' for each in files)
            return self.reply(200, {"Content-Type": "text/html"}, page.encode())
        if name not in files:
            return self.reply(404, headers | {"X-Error-Code": "EntryNotFound"})
        content, status = files[name], 200
        headers |= {"ETag": f'"{hashlib.sha1(content).hexdigest()}"', "Accept-Ranges": "bytes"}
        if self.server.date:
            del headers["ETag"]
            headers["Last-Modified"] = self.server.date
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if span and self.server.ranges:
            start, stop = int(span[1]), min(len(content), int(span[2] or len(content)) + 1)
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(content)}"
            content, status = content[start:stop], 206
        if self.command == "GET":
            self.server.fetched.append(name)
        return self.reply(status, headers, content, self.server.send)

    def reply(self, status, headers=(), body=b"", send=lambda connection, body: connection.write(body)):
        self.send_response(status)
        length = {"Content-Length": len(body)} if self.server.sizes else {}
        for key, value in {**dict(headers), **length}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command != "HEAD":
            send(self.wfile, body)
