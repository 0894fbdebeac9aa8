"""A fake W&B server on loopback. It implements the requests of the real client and records their content."""

import contextlib
import gzip
import json
import re
import threading
from collections import defaultdict
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import yaml

ENTITY = "team"
SWEEP_ID = "sweep1"
TRIAL_ID = "trial1"
HISTORY_FILE = "wandb-history.jsonl"
SUMMARY_FILE = "wandb-summary.json"


@dataclass
class FakeRun:
    attributes: dict = field(default_factory=dict)
    streams: dict = field(default_factory=lambda: defaultdict(dict))  # by file name, then by line number
    files: dict = field(default_factory=dict)
    state: str = "running"

    def get_lines(self, name):
        return [line for _, line in sorted(self.streams[name].items())]

    @property
    def history(self):
        return [json.loads(line) for line in self.get_lines(HISTORY_FILE)]

    @property
    def summary(self):
        return json.loads(self.get_lines(SUMMARY_FILE)[-1]) if self.streams[SUMMARY_FILE] else {}

    @property
    def config(self):
        return {name: entry["value"] for name, entry in json.loads(self.attributes["config"]).items()}

    def apply_file_stream(self, message):
        for name, chunk in message.get("files", {}).items():
            for index, line in enumerate(chunk["content"]):
                self.streams[name][chunk["offset"] + index] = line
        if message.get("preempting"):
            self.state = "preempting"
        if message.get("complete"):
            error_state = "preempted" if self.state == "preempting" else "failed"
            self.state = error_state if message.get("exitcode") else "finished"


class FakeBackend:
    """Each method is named after the GraphQL operation that it resolves. Other operations get an empty response."""

    def __init__(self, url):
        self.url = url
        self.runs = {}
        self.views = []
        self.sweep_config = None
        self.trial_parameters = None

    def Viewer(self, _):
        return {"viewer": {"id": "1", "entity": ENTITY, "username": ENTITY, "flags": "{}", "teams": {"edges": []}}}

    def GetViewer(self, variables):
        user = {"name": ENTITY, "email": None, "admin": False, "deletedAt": None, "apiKeys": None}
        return {"viewer": self.Viewer(variables)["viewer"] | user}

    GetDefaultEntity = Viewer

    def UpsertBucket(self, variables):
        name = variables.get("name") or variables["id"]
        run = self.runs.setdefault(name, FakeRun())
        run.attributes |= {key: value for key, value in variables.items() if value}
        project = {"name": run.attributes.get("project"), "entity": {"name": ENTITY}}
        return {"upsertBucket": {"bucket": {"id": name, "name": name, "project": project}}}

    def RunResumeStatus(self, variables):
        if not (run := self.runs.get(variables["name"])):
            return {"model": {"bucket": None}}
        run.state = "running"
        bucket = {
            "name": variables["name"],
            "config": run.attributes.get("config", "{}"),
            "summaryMetrics": json.dumps(run.summary),
            "historyLineCount": len(run.history),
            "historyTail": json.dumps(run.get_lines(HISTORY_FILE)[-1:]),
            "eventsLineCount": len(run.streams["wandb-events.jsonl"]),
            "eventsTail": "[]",
            "logLineCount": 0,
            "wandbConfig": json.dumps({"t": {}}),  # without this key, the client treats the run as never started
        }
        return {"model": {"bucket": bucket}}

    def CreateRunFiles(self, variables):
        files = [{"name": name, "uploadUrl": f"{self.url}/{variables['run']}/{name}"} for name in variables["files"]]
        return {"createRunFiles": {"files": files}}

    def ArtifactType(self, _):
        return {"project": None}

    def CreateArtifact(self, _):
        """Reports the artifact as committed, to skip its upload. Its table is also uploaded as a run file."""
        return {"createArtifact": {"artifact": {"id": "1", "state": "COMMITTED"}}}

    def UpsertSweep(self, variables):
        self.sweep_config = variables["config"]
        project = {"name": variables["projectName"], "entity": {"name": ENTITY}}
        return {"upsertSweep": {"sweep": {"name": SWEEP_ID, "project": project}, "configValidationWarnings": []}}

    def SweepWithRuns(self, _):
        return {"project": {"sweep": {"name": SWEEP_ID, "config": self.sweep_config, "runs": {"edges": []}}}}

    def CreateAgent(self, _):
        return {"createAgent": {"agent": {"id": "1"}}}

    def Heartbeat(self, _):
        """Returns a command to run `trial_parameters` once, and no command afterwards."""
        values = self.trial_parameters or {}
        self.trial_parameters = None
        arguments = {name: {"value": value} for name, value in values.items()}
        program = yaml.safe_load(self.sweep_config)["program"]
        commands = [{"type": "run", "run_id": TRIAL_ID, "program": program, "args": arguments}] if values else []
        return {"agentHeartbeat": {"commands": json.dumps(commands)}}

    def UpsertView2(self, variables):
        self.views.append(variables)
        return {"upsertView": {"view": {"id": "1", "name": variables["name"]}}}


class FakeWandbServer(ThreadingHTTPServer):
    """`error_statuses` maps an endpoint, "graphql" or "file_stream", to an HTTP error status to respond with."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.backend = FakeBackend(self.url)
        self.error_statuses = {}

    @property
    def environment(self):
        """The client's variables. The metadata URL is set because its default is a cloud metadata address."""
        urls = dict.fromkeys(("WANDB_BASE_URL", "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL"), self.url)
        return urls | {"WANDB_API_KEY": "0" * 40, "WANDB_ERROR_REPORTING": "false", "no_proxy": "127.0.0.1"}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send_json({}, 404)

    def do_PUT(self):
        run, name = self.path[1:].split("/", 1)
        self.server.backend.runs[run].files[name] = self._read_body()
        self._send_json({})

    def do_POST(self):
        backend = self.server.backend
        content = self._read_body()
        *_, run, endpoint = self.path.split("/")
        if status := self.server.error_statuses.get(endpoint):
            self._send_json({"errors": [{"message": "injected error"}]}, status)
        elif endpoint == "file_stream":
            backend.runs[run].apply_file_stream(json.loads(content))
            self._send_json({})
        elif endpoint == "graphql":
            request = json.loads(content)
            operation = getattr(backend, re.search(r"(query|mutation) +(\w+)", request["query"])[2], lambda _: {})
            self._send_json({"data": operation(request.get("variables"))})
        else:
            self._send_json({}, 404)

    def _read_body(self):
        if "Content-Length" in self.headers:
            content = self.rfile.read(int(self.headers["Content-Length"]))
        else:  # chunked transfer encoding: each chunk has a hexadecimal size line and a trailing CRLF
            sizes = iter(lambda: int(self.rfile.readline(), 16), 0)
            content = b"".join(self.rfile.read(size + 2)[:-2] for size in sizes)
        return gzip.decompress(content) if self.headers["Content-Encoding"] == "gzip" else content

    def _send_json(self, content, status=200):
        with contextlib.suppress(ConnectionError):  # the client closes its polling connections when a run ends
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def run_fake_wandb_server():
    with FakeWandbServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
