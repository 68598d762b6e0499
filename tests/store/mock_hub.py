"""As much of the Hugging Face Hub's HTTP API as pushing and fetching small files takes, on loopback."""

import base64
import hashlib
import json
import re
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

TOKEN, USER = "made-up-token", "someone"
_REPOSITORY = r"(?P<name>[^/]+/[^/]+)"


def _hash(content):
    return hashlib.sha1(content).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        routes = {
            r"/api/repos/create": self.create,
            r"/api/validate-yaml": lambda: self.send({}),
            rf"/api/models/{_REPOSITORY}/branch/(?P<branch>[^/]+)": self.branch,
            rf"/api/models/{_REPOSITORY}/preupload/(?P<revision>[^/]+)": self.preupload,
            rf"/api/models/{_REPOSITORY}/commit/(?P<revision>[^/]+)": self.commit,
            rf"/api/models/{_REPOSITORY}/tree/(?P<revision>[^/]+)/?": self.tree,
            rf"/api/models/{_REPOSITORY}(/revision/(?P<revision>[^/]+))?": self.info,
            rf"/{_REPOSITORY}/resolve/(?P<revision>[^/]+)/(?P<file>.+)": self.resolve,
        }
        for pattern, route in routes.items():
            if found := re.fullmatch(pattern, urlsplit(self.path).path):
                arguments = {key: unquote(value) for key, value in found.groupdict().items() if value}
                if "name" in arguments:
                    self.repository = self.server.repositories.get(arguments["name"])
                    if not self.repository or (self.repository.private and not self.is_owner):
                        return self.missing("RepoNotFound")
                    revision = arguments.get("revision", "main")
                    self.sha = self.repository.branches.get(revision, revision)
                    if self.sha not in self.repository.commits:
                        return self.missing("RevisionNotFound")
                    self.files = self.repository.commits[self.sha]
                return route(**arguments)
        return self.missing("EntryNotFound")

    do_GET = do_HEAD = do_POST = answer

    @property
    def is_owner(self):
        return self.headers.get("Authorization") == f"Bearer {TOKEN}"

    def create(self):
        if not self.is_owner:
            return self.send({"error": "no such token"}, 401)
        wanted, first = json.loads(self.body), _hash(b"")
        name = f"{wanted.get('organization') or USER}/{wanted['name']}"
        private = wanted.get("private") or wanted.get("visibility") == "private"
        status = 409 if name in self.server.repositories else 200
        new = SimpleNamespace(private=private, branches={"main": first}, commits={first: {}})
        self.server.repositories.setdefault(name, new)
        return self.send({"url": f"{self.server.url}/{name}"}, status)

    def branch(self, name, branch):
        status = 409 if branch in self.repository.branches else 200
        self.repository.branches.setdefault(branch, self.sha)
        self.send({}, status)

    def preupload(self, name, revision):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        self.send(
            {"files": [{"path": path, "uploadMode": "regular", "shouldIgnore": False} for path in paths]}
        )

    def commit(self, name, revision):
        added = [line["value"] for line in map(json.loads, self.body.splitlines()) if line["key"] == "file"]
        sha = self.repository.branches[revision] = _hash(self.sha.encode() + self.body)
        self.repository.commits[sha] = self.files | {
            file["path"]: base64.b64decode(file["content"]) for file in added
        }
        self.send({"commitUrl": f"{self.server.url}/{name}/commit/{sha}", "commitOid": sha})

    def info(self, name, revision="main"):
        self.send({"id": name, "sha": self.sha, "siblings": [{"rfilename": file} for file in self.files]})

    def tree(self, name, revision):
        files = self.files.items()
        self.send(
            [{"type": "file", "path": path, "size": len(data), "oid": _hash(data)} for path, data in files]
        )

    def resolve(self, name, revision, file):
        if file not in self.files:
            return self.missing("EntryNotFound")
        return self.send(
            self.files[file], headers={"X-Repo-Commit": self.sha, "ETag": _hash(self.files[file])}
        )

    def missing(self, code):
        self.send({"error": code}, 404, {"X-Error-Code": code})

    def send(self, content, status=200, headers=None):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for key, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextmanager
def mock_hub():
    """Yields a server with its `url` and its `repositories` by name."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.repositories, server.url = {}, f"http://127.0.0.1:{server.server_port}"
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
