"""A mock of the Hugging Face hub on loopback, with the routes that the real client uses to upload and to download."""

import base64
import hashlib
import json
import os
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub

USER = "me"
WRITE_TOKEN = "hf_write"
READ_TOKEN = "hf_read"
_LARGE_SUFFIXES = (".safetensors", ".gguf")


@dataclass
class Repo:
    private: bool = True
    files: dict = field(default_factory=dict)
    titles: dict = field(default_factory=dict)
    """Of the last commit that changed each file."""
    num_commits: int = 0

    @property
    def sha(self):
        return f"{self.num_commits:040x}"

    def commit(self, title, files, deleted=()):
        self.files = {name: content for name, content in (self.files | files).items() if name not in deleted}
        self.titles |= dict.fromkeys(files, title)
        self.num_commits += 1
        return self


class HubMock:
    def __init__(self):
        self.repos = {}
        self.blobs = {}
        self.refuses_blobs = False
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.mock = self
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()


def use_hub_mock(endpoint, home, assign=setattr, set_variable=os.environ.__setitem__):
    """Points this process's client at the mock, and keeps it away from the user's own token and cache."""
    settings = {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(home / "cache"),
        "HF_TOKEN_PATH": str(home / "token"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_XET": True,
    }
    for name, value in settings.items():
        assign(huggingface_hub.constants, name, value)
    assign(huggingface_hub.hf_api.api, "endpoint", endpoint)
    # For child processes.
    variables = {"HF_ENDPOINT": endpoint, "HF_HOME": str(home), "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1"}
    for name, value in (variables | {"HF_TOKEN": WRITE_TOKEN, "no_proxy": "127.0.0.1"}).items():
        set_variable(name, value)
    assert huggingface_hub.HfApi().endpoint == endpoint


def _object_id(name, content):
    if name.endswith(_LARGE_SUFFIXES):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.mock = self.server.mock
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        path = unquote(urlsplit(self.path).path)
        in_repo = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+?)(?:\.git)?(?:/([^/]+)(?:/(.*))?)?", path)
        if path.startswith("/blobs/"):
            self.put_blob(path.removeprefix("/blobs/"))
        elif self.token not in (WRITE_TOKEN, READ_TOKEN):
            self.reply(401, {"error": "Invalid credentials"}, {"X-Error-Code": "RepoNotFound"})
        elif path == "/api/whoami-v2":
            self.reply(200, {"name": USER})
        elif path == "/api/validate-yaml":
            self.reply(200, {})
        elif path == "/api/repos/create":
            self.create(json.loads(self.body))
        elif in_repo and in_repo[1] in self.mock.repos:
            self.serve_repo(*in_repo.groups())
        else:
            self.reply(404, {"error": "Repository not found"}, {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_POST = do_PUT = do_GET

    def may_write(self, owner):
        if self.token == WRITE_TOKEN and owner == USER:
            return True
        self.reply(403, {"error": f"You have no right to write under {owner}"})
        return False

    def create(self, request):
        name = f"{request['organization']}/{request['name']}"
        if self.may_write(request["organization"]):
            is_private = request.get("private") or request.get("visibility") == "private"
            self.mock.repos.setdefault(name, Repo(is_private).commit("initial commit", {".gitattributes": b""}))
            self.reply(200, {"url": f"{self.mock.endpoint}/{name}"})

    def serve_repo(self, name, route, rest):
        repo = self.mock.repos[name]
        if route in (None, "revision"):
            self.reply(200, {"id": name, "sha": repo.sha, "private": repo.private})
        elif route == "tree":
            self.reply(200, [self.tree_entry(repo, path) for path in repo.files])
        elif route == "resolve":
            self.send_file(repo, rest.partition("/")[2])
        elif self.may_write(name.partition("/")[0]):
            routes = {"preupload": self.preupload, "info": self.offer_blobs, "commit": self.commit}
            self.reply(*routes[route](repo) if route != "auth-check" else (200, {}))

    def tree_entry(self, repo, path):
        content = repo.files[path]
        commit = {"id": repo.sha, "title": repo.titles[path], "date": "2026-01-01T00:00:00.000Z"}
        oid = _object_id(path, content)
        return {"type": "file", "path": path, "size": len(content), "oid": oid, "lastCommit": commit}

    def send_file(self, repo, path):
        if path in repo.files:
            etag = _object_id(path, repo.files[path])
            self.reply(200, repo.files[path], {"X-Repo-Commit": repo.sha, "ETag": f'"{etag}"'})
        else:
            self.reply(404, {}, {"X-Repo-Commit": repo.sha, "X-Error-Code": "EntryNotFound"})

    def preupload(self, repo):
        def entry(path):
            mode = "lfs" if path.endswith(_LARGE_SUFFIXES) else "regular"
            oid = _object_id(path, repo.files[path]) if path in repo.files else None
            return {"path": path, "uploadMode": mode, "shouldIgnore": False, "oid": oid}

        return 200, {"files": [entry(file["path"]) for file in json.loads(self.body)["files"]]}

    def offer_blobs(self, repo):
        objects = json.loads(self.body)["objects"]
        for blob in objects:
            if blob["oid"] not in self.mock.blobs:
                blob["actions"] = {"upload": {"href": f"{self.mock.endpoint}/blobs/{blob['oid']}?signature=secret"}}
        return 200, {"objects": objects}

    def put_blob(self, oid):
        if self.mock.refuses_blobs:
            self.reply(403, {"error": "Storage limit reached"})
        else:
            self.mock.blobs[hashlib.sha256(self.body).hexdigest()] = self.body
            self.reply(200 if oid in self.mock.blobs else 400, {})

    def commit(self, repo):
        header, *operations = map(json.loads, self.body.splitlines())
        if header["value"].get("parentCommit") != repo.sha:
            return 412, {"error": "A commit has happened since"}
        files = {}
        deleted = []
        for operation in operations:
            value = operation["value"]
            if operation["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif operation["key"] == "lfsFile":
                files[value["path"]] = self.mock.blobs[value["oid"]]
            else:
                deleted.append(value["path"])
        repo.commit(header["value"]["summary"], files, deleted)
        return 200, {"commitUrl": f"{self.mock.endpoint}/{USER}/repo/commit/{repo.sha}", "commitOid": repo.sha}

    def reply(self, status, content, headers=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "Content-Type": "application/json", **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
