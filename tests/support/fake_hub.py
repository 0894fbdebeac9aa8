"""A fake Hugging Face Hub on loopback, with the endpoints that model uploads and downloads use."""

import base64
import hashlib
import json
import re
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

USER = "someone"
TOKEN = "hf_fake_token"
_LFS_EXTENSIONS = (".safetensors", ".model", ".onnx", ".npz")  # uploaded with Git LFS


@dataclass
class Repository:
    private: bool
    files: dict = field(default_factory=dict)

    @property
    def commit_hash(self):
        return compute_sha1(json.dumps({name: compute_sha1(self.files[name]) for name in sorted(self.files)}).encode())


def compute_sha1(content):
    return hashlib.sha1(content).hexdigest()


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.lfs_objects = {}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def handle_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, content, *headers = self.route_request(self.path.partition("?")[0], body)
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in [("Content-Length", len(content)), *headers]:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = handle_request

    def route_request(self, path, body):
        hub = self.server
        is_authenticated = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if self.command == "PUT":
            hub.lfs_objects[hashlib.sha256(body).hexdigest()] = body
            return 200, {}
        if self.command == "POST" and not is_authenticated:
            return 401, {"error": "Invalid username or password."}
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            request = json.loads(body)
            name = f"{request['organization'] or USER}/{request['name']}"
            status = 409 if name in hub.repositories else 200
            hub.repositories.setdefault(name, Repository(request.get("visibility") == "private"))
            return status, {"url": f"{hub.url}/{name}"}

        name, action, subpath = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/.]+)(?:\.git)?/?([^/]*)/?(.*)", path).groups()
        repository = hub.repositories.get(name)
        if repository is None or (repository.private and not is_authenticated):
            return 404, {"error": "Repository not found"}, ("X-Error-Code", "RepoNotFound")
        files = repository.files
        match action:
            case "" | "revision":
                siblings = [{"rfilename": file} for file in files]
                return 200, {
                    "id": name,
                    "private": repository.private,
                    "sha": repository.commit_hash,
                    "siblings": siblings,
                }
            case "tree":
                return 200, [
                    {"type": "file", "path": file, "size": len(content), "oid": compute_sha1(content)}
                    for file, content in files.items()
                ]
            case "resolve":
                content = files[subpath.partition("/")[2]]
                return 200, content, ("ETag", f'"{compute_sha1(content)}"'), ("X-Repo-Commit", repository.commit_hash)
            case "preupload":
                paths = [file["path"] for file in json.loads(body)["files"]]
                modes = {path: "lfs" if path.endswith(_LFS_EXTENSIONS) else "regular" for path in paths}
                return 200, {
                    "files": [{"path": file, "uploadMode": mode, "shouldIgnore": False} for file, mode in modes.items()]
                }
            case "info":
                actions = {"actions": {"upload": {"href": f"{hub.url}/lfs"}}}
                return 200, {"objects": [lfs_object | actions for lfs_object in json.loads(body)["objects"]]}
            case "commit":
                for line in map(json.loads, body.splitlines()):
                    self.apply_operation(files, line["key"], line["value"])
                return 200, {
                    "commitUrl": f"{hub.url}/{name}/commit/{repository.commit_hash}",
                    "commitOid": repository.commit_hash,
                }
        return 404, {"error": "No such route"}

    def apply_operation(self, files, operation, file):
        if operation == "file":
            files[file["path"]] = base64.b64decode(file["content"])
        elif operation == "lfsFile":
            files[file["path"]] = self.server.lfs_objects[file["oid"]]
        elif operation == "deletedFile":
            del files[file["path"]]
