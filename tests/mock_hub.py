"""A loopback stand-in for the Hub's /resolve/ route, with the real one's redirects and headers.

Weights redirect to a second server, which plays the storage; small files redirect within the Hub.
"""

import hashlib
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote

REPOSITORY = "owner/tiny"
COMMIT = "1234567890" * 4


class Seen(NamedTuple):
    is_storage: bool
    method: str
    name: str
    authorization: str | None
    range: str | None


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def reply(self, status, headers):
        self.send_response(status)
        for name, value in ({"Content-Length": 0} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()

    def do_GET(self):
        hub = self.server.hub
        name = re.sub(r"^/(.*?/resolve/[^/]*/|cache/)?", "", self.path)
        is_storage = self.server is hub.storage
        hub.seen.append(
            Seen(
                is_storage, self.command, name, self.headers["Authorization"], self.headers["Range"]
            )
        )
        if is_storage and self.command == "GET" and (mishap := next(hub.mishaps, None)):
            with suppress(ConnectionError):
                self.wfile.write(mishap)
        elif not is_storage and hub.faults.get(name):
            if fault := hub.faults[name].pop(0):
                self.reply(*fault)
        elif self.path == f"/api/models/{REPOSITORY}" and hub.lists_files:
            body = json.dumps({"siblings": [{"rfilename": name} for name in hub.files]}).encode()
            self.reply(200, {"Content-Length": len(body)})
            self.wfile.write(body)
        elif is_storage or self.path.startswith("/cache/"):
            self.send_file(hub, name, is_storage)
        elif not self.path.startswith(f"/{REPOSITORY}/resolve/"):
            self.reply(401, {"X-Error-Code": "RepoNotFound"})
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self.reply(401, {"X-Error-Code": "GatedRepo"})
        elif unquote(self.path.split("/")[4]) not in {*hub.revisions, hub.commit}:
            self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        elif name not in hub.files:
            self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": hub.commit})
        else:
            self.redirect(hub, name)

    do_HEAD = do_GET

    def redirect(self, hub, name):
        headers = {"X-Repo-Commit": hub.commit, "X-Linked-Etag": f'"{hub.etag(name)}"'}
        if name.endswith(".safetensors"):
            location = f"http://{hub.storage_host}:{hub.storage.server_port}/{name}"
            self.reply(302, headers | {"Location": location, "X-Linked-Size": len(hub.files[name])})
        else:
            self.reply(307, headers | {"Location": f"/cache/{name}"})

    def send_file(self, hub, name, is_storage):
        data = hub.files[name]
        headers = {"X-Repo-Commit": hub.commit, "ETag": f'W/"{hub.etag(name)}"'}
        if is_storage:
            headers = {"ETag": '"storage-own"'}
        bounds = self.headers["Range"] if hub.honours_ranges else None
        start, size = 0, len(data)
        if bounds:
            first, last = bounds.removeprefix("bytes=").split("-")
            start, data = int(first), data[: int(last) + 1 if last else size]
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{size}"
        self.reply(206 if bounds else 200, headers | {"Content-Length": len(data) - start})
        if self.command == "HEAD":
            return
        with suppress(ConnectionError):
            if is_storage and hub.cut_at is not None:
                self.wfile.write(data[start : hub.cut_at])
                if hub.holds:
                    hub.release.wait(60)
                    self.wfile.write(data[hub.cut_at :])
            else:
                self.wfile.write(data[start:])


class MockHub:
    def __init__(self, files, tls=None):
        self.tls = tls  # an ssl.SSLContext, for the Hub itself
        self.files = files
        self.commit = COMMIT
        self.revisions = {"main"}  # the branches and tags, which all point at it
        self.token = None  # makes the repository gated
        self.cut_at = None  # where the storage's replies break off
        self.holds = False  # they go on from there once `release` is set
        self.release = threading.Event()
        self.honours_ranges = True
        self.mishaps = iter([])  # raw replies that the storage gives to its next downloads
        self.faults = {}  # by file, the next replies: (status, headers), or None to hang up
        self.lists_files = True
        self.storage_host = "localhost"  # the Hub itself is 127.0.0.1
        self.seen = []

    def __enter__(self):
        self.front, self.storage = (
            ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2)
        )
        if self.tls:
            self.front.socket = self.tls.wrap_socket(self.front.socket, server_side=True)
        for server in self.front, self.storage:
            server.hub = self
            threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        self.url = f"{'https' if self.tls else 'http'}://127.0.0.1:{self.front.server_port}"
        return self

    def __exit__(self, *exception):
        self.close()

    def close(self):
        self.release.set()
        for server in self.front, self.storage:
            server.shutdown()
            server.server_close()

    def etag(self, name):
        return hashlib.sha256(self.files[name]).hexdigest()

    def weight_downloads(self):
        return [seen for seen in self.seen if seen.is_storage and seen.method == "GET"]
