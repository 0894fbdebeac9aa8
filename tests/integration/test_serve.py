"""Tests against a server process whose model records each batch, and blocks or raises on specific texts."""

import contextlib
import http.client
import json
import re
import socket
import sys

import pytest

from tests.support.paths import REPOSITORY_ROOT
from tests.support.polling import wait_until
from tests.support.processes import run_command, start_process
from tests.support.training import format_flags, write_pairs
from winsum import Summarizer
from winsum.data_tools.corpus.synthetic import generate_reviews
from winsum.modeling.settings import SearchSettings
from winsum.settings import get_setting_names

TEXTS = [text for text, _ in generate_reviews(40, 7)]
LIMITS = {"max_body_bytes": 8000, "max_texts": 10, "max_queue": 20, "max_batch": 8, "body_seconds": 2, "workers": 1}
LIMITS |= {"max_request_tokens": 40000}
SERVER_SOURCE = """
import json, pathlib, time
from winsum import InputError, Summarizer
from winsum.launch import cli

generate = Summarizer.generate

def generate_instrumented(self, texts, **options):
    with open("batches", "a") as file:
        print(json.dumps(texts), file=file)
    while "block" in texts and pathlib.Path("blocked").exists():
        time.sleep(0.005)
    for text in texts:
        while text == "repeat":
            generate(self, ["a text that is summarized until the request is cancelled"], **options)
        if isinstance(text, dict):
            raise InputError("lacks a field")
        if text and text.startswith("crash"):
            raise KeyError(text)
    return generate(self, texts, **options)

Summarizer.generate = generate_instrumented
cli.main()
"""


def read_response(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        return response.status, json.load(response)


class ServerClient:
    def __init__(self, directory, log_file):
        self.directory = directory
        self.log_file = log_file
        address = wait_until(lambda: re.search(r"Listening on http://127\.0\.0\.1:(\d+)\n", log_file.read_text()))
        self.port = int(address[1])

    def open_connection(self):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        connection.connect()
        return connection

    def send_request(self, body, path="/summarize", method="POST"):
        connection = self.open_connection()
        connection.request(method, path, json.dumps(body).encode() if isinstance(body, dict) else body)
        return connection

    def send_partial_request(self, body_prefix, header, value):
        """Sends the headers and `body_prefix`, and leaves the request incomplete."""
        connection = self.open_connection()
        connection.putrequest("POST", "/summarize")
        connection.putheader(header, value)
        connection.endheaders(body_prefix)
        return connection

    def post_summarize(self, body):
        return read_response(self.send_request(body))

    def get_json(self, path):
        return read_response(self.send_request(None, path, "GET"))

    def wait_for_queued_texts(self, count):
        wait_until(lambda: self.get_json("/health") == (200, {"status": "ok", "queued_texts": count}))

    def enqueue_request(self, body):
        queued_count = self.get_json("/health")[1]["queued_texts"]
        connection = self.send_request(body)
        self.wait_for_queued_texts(queued_count + len(body["texts"]))
        return connection

    def read_batches(self):
        return [json.loads(line) for line in (self.directory / "batches").read_text().splitlines()]

    @contextlib.contextmanager
    def block_model(self):
        """Blocks the worker in a batch of one text until the context exits."""
        (self.directory / "batches").write_text("")
        (self.directory / "blocked").touch()
        try:
            blocking_connection = self.send_request({"texts": ["block"]})
            wait_until(self.read_batches)
            yield
        finally:
            (self.directory / "blocked").unlink()
        assert read_response(blocking_connection)[0] == 200


@contextlib.contextmanager
def start_server(directory, *arguments):
    """Yields a client and the server process."""
    command = [sys.executable, "-c", SERVER_SOURCE, "serve", *arguments, "--port=0", "--precision=fp32", "--device=cpu"]
    log_file = directory / "log"
    with log_file.open("w") as log_stream:
        process = start_process(command, cwd=directory, stdout=log_stream, stderr=log_stream)
    try:
        wait_until(lambda: "Listening" in log_file.read_text() or process.poll() is not None)
        assert process.poll() is None, log_file.read_text()
        yield ServerClient(directory, log_file), process
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def server(model_dir, tmp_path_factory):
    with start_server(tmp_path_factory.mktemp("server"), *format_flags(model=model_dir, **LIMITS)) as (server, _):
        yield server


@pytest.fixture(scope="module")
def summarizer(model_dir):
    return Summarizer.from_pretrained(model_dir, "cpu", "fp32")


def test_response_matches_python_api(server, summarizer):
    texts = [*TEXTS[:5], "", "Crème brûlée 🍮"]
    assert server.post_summarize({"texts": texts, "beam_size": None}) == (
        200,
        {"summaries": summarizer.summarize(texts)},
    )
    assert server.post_summarize({"texts": []}) == (200, {"summaries": []})

    _, content = server.post_summarize({"texts": texts, "scores": True, "n_best": 3, "max_length": 4})
    results = summarizer.generate(texts, n_best=3, max_length=4)
    assert content["flags"] == [result.flags for result in results]
    assert content["confidence"] == pytest.approx([result.confidence for result in results], abs=1e-3)
    assert content["scores"][0] == pytest.approx(results[0].candidates[0].score, abs=1e-3)
    assert [candidate["text"] for candidate in content["n_best"][0]] == [
        candidate.text for candidate in results[0].candidates
    ]
    assert (content["summaries"][5], content["scores"][5], content["n_best"][5]) == ("", None, [])


def test_lone_surrogate_byte_order_mark_and_null_are_accepted(server, summarizer):
    texts = [TEXTS[0] + "\ud83d", None, "\ude00\ufeff" + TEXTS[1]]
    expected = (200, {"summaries": summarizer.summarize([TEXTS[0], "", TEXTS[1]])})
    assert server.post_summarize({"texts": texts}) == expected
    assert server.post_summarize(json.dumps({"texts": texts}).encode("utf-8-sig")) == expected
    assert server.post_summarize({"texts": [], "\ud83d": 1})[0] in (400, 422)


def test_running_batch_is_counted_and_stops_when_its_client_disconnects(server):
    (server.directory / "batches").write_text("")
    (server.directory / "blocked").touch()
    connection = server.enqueue_request({"texts": ["block", "repeat"]})
    wait_until(server.read_batches)
    connection.close()
    for _ in range(3):  # the server handles the disconnect before the later requests
        assert server.get_json("/health")[1]["queued_texts"] == 2
    (server.directory / "blocked").unlink()
    server.wait_for_queued_texts(0)
    assert server.post_summarize({"texts": TEXTS[:1]})[0] == 200


def test_batch_does_not_exceed_the_token_limit(model_dir, tmp_path):
    with start_server(tmp_path, *format_flags(model=model_dir, max_texts=1, max_request_tokens=512, workers=1)) as (
        server,
        _,
    ):
        with server.block_model():
            options = {"beam_size": 1, "max_length": 256}
            connections = [server.enqueue_request({"texts": [text]} | options) for text in TEXTS[:3]]
        assert [read_response(connection)[0] for connection in connections] == [200] * 3
        assert server.read_batches()[1:] == [TEXTS[:2], TEXTS[2:3]]


def test_queued_requests_with_equal_options_are_batched(server, summarizer):
    bodies = [{"texts": TEXTS[start : start + 3]} for start in range(0, 15, 3)]
    bodies[1] |= {"max_length": 1}
    bodies[2] |= {"beam_size": summarizer.bundle.search_settings.beam_size}  # explicit, but equal to the default
    with server.block_model():
        connections = [server.enqueue_request(body) for body in bodies]
    expected = [summarizer.summarize(**body) for body in bodies]
    assert len(set(map(tuple, expected))) == len(bodies)
    assert [read_response(connection)[1]["summaries"] for connection in connections] == expected
    assert server.read_batches()[1:] == [TEXTS[:3] + TEXTS[6:9], TEXTS[3:6], TEXTS[9:15]]


def test_failing_request_is_isolated_and_log_is_redacted(server, summarizer):
    fields = {"title": "a secret", "stars": 5, "price": 1.5, "note": None}
    with server.block_model():
        connections = [
            server.enqueue_request({"texts": [text]}) for text in (TEXTS[0], fields, TEXTS[1], "crash secret", TEXTS[2])
        ]
    responses = [read_response(connection) for connection in connections]
    assert responses[::2] == [(200, {"summaries": [summary]}) for summary in summarizer.summarize(TEXTS[:3])]
    assert responses[1] == (422, {"error": "lacks a field"}) and responses[3][0] == 500
    assert json.dumps(server.read_batches()[1][1]) == json.dumps(fields)

    with socket.create_connection(("127.0.0.1", server.port), 60) as raw_socket:
        raw_socket.sendall(b"POST /summarize?secret HTTP/1.1\r\nHost: x\r\nmy secret text\r\n\r\n")
        assert b" 400 " in raw_socket.recv(100)
    log = server.log_file.read_text()
    assert "KeyError" in log and "in generate_instrumented" in log and "secret" not in log


@pytest.mark.parametrize(
    ("body", "status", "reason"),
    [
        (b"", 400, "not JSON"),
        (b'{"texts": ["a"', 400, "not JSON"),
        (b'{"texts": ["\xff"]}', 400, "UTF-8"),
        (b"[" * 7000, 400, "not JSON"),
        ({"texts": ["a"] * 10, "beam_size": 16, "min_length": 256}, 422, "exceeds 40000 tokens; split the request"),
        ({}, 422, "missing required field `texts`"),
        ({"texts": "a"}, 422, "$.texts"),
        ({"texts": [["a"]]}, 422, "$.texts[0]"),
        ({"texts": [{"a": ["b"]}]}, 422, "$.texts[0]"),
        ({"texts": ["a"] * 11}, 422, "<= 10"),
        ({"texts": ["a"], "beam_size": 17}, 422, "<= 16"),
        ({"texts": ["a"], "n_best": 17}, 422, "<= 16"),
        ({"texts": ["a"], "min_length": 257}, 422, "<= 256"),
        ({"texts": ["a"], "max_length": 257}, 422, "<= 256"),
        ({"texts": ["a"], "guidance": -1}, 422, "$.guidance"),
        ({"texts": ["a"], "min_length": 5, "max_length": 3}, 422, "min_length 5 exceeds max_length 3"),
        ({"texts": ["a"], "batch_size": 1}, 422, "unknown field `batch_size`"),
        ({"texts": ["a" * 8000]}, 413, "8000 bytes"),
    ],
)
def test_invalid_request_is_rejected_before_queueing(server, body, status, reason):
    with server.block_model():
        actual_status, content = server.post_summarize(body)
    assert actual_status == status and reason in content["error"]


def test_oversized_body_is_rejected_early_and_chunked_body_is_accepted(server):
    assert read_response(server.send_partial_request(b"{", "Content-Length", 10**10))[0] == 413
    assert (
        read_response(
            server.send_partial_request(b"1388\r\n%b\r\n" % (b" " * 5000) * 2, "Transfer-Encoding", "chunked")
        )[0]
        == 413
    )
    assert server.post_summarize(iter([b'{"texts":', b'[""]}'])) == (200, {"summaries": [""]})


def test_full_queue_returns_503_until_client_disconnects(server):
    with server.block_model():
        cancelled_connection = server.enqueue_request({"texts": TEXTS[:10]})
        queued_connection = server.enqueue_request({"texts": TEXTS[10:20]})
        with contextlib.closing(server.send_request({"texts": ["one more"]})) as rejected_connection:
            response = rejected_connection.getresponse()
            assert (response.status, response.getheader("Retry-After")) == (503, "1")
        cancelled_connection.close()
        server.wait_for_queued_texts(11)
        retry_connection = server.enqueue_request({"texts": ["one more"]})
    assert read_response(queued_connection)[0] == read_response(retry_connection)[0] == 200
    assert server.read_batches()[1:] == [TEXTS[10:20], ["one more"]]


def test_partial_bodies_count_toward_buffer_limit_until_timeout(server):
    max_size_body = b'{"texts": [""]}'.ljust(8000)
    stalled_connections = [
        server.send_partial_request(max_size_body[:-1], "Content-Length", len(max_size_body)) for _ in range(32)
    ]
    server.wait_for_queued_texts(0)  # the server reads the earlier connections before it responds
    assert server.post_summarize(max_size_body)[0] == 503
    assert {read_response(connection)[0] for connection in stalled_connections} == {408}
    assert server.post_summarize(max_size_body)[0] == 200


def test_openapi_document_has_search_settings_and_server_limits(server):
    _, document = server.get_json("/openapi.json")
    schemas = document["components"]["schemas"]
    assert set(re.findall(r'"#/components/schemas/(\w+)"', json.dumps(document))) == set(schemas)
    request = schemas["Request"]["properties"]
    assert set(request) == {"texts", "scores", *get_setting_names(SearchSettings)} - {"batch_size"}
    assert request["texts"]["maxItems"] == 10 and request["beam_size"]["anyOf"][0]["maximum"] == 16


def test_documented_requests_connection_limit_and_graceful_shutdown(model_dir, summarizer, tmp_path):
    page = (REPOSITORY_ROOT / "docs/serving.md").read_text(encoding="utf-8")
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/x").symlink_to(model_dir.parent)
    documented_flags = (
        re.search(r"^\$ \S*winsum serve (.*)", page, re.MULTILINE)[1].replace("portable", "model").split()
    )
    with start_server(tmp_path, *documented_flags, "--max-length=2", "--max-connections=8") as (server, process):
        first_example, second_example = re.findall(r"^\$ curl .* '(.*)'\n(.*)", page, re.MULTILINE)
        for body, documented_response in (first_example, second_example):
            assert server.post_summarize(body.encode())[1].keys() == json.loads(documented_response).keys()

        connections = [server.open_connection() for _ in range(9)]
        assert connections[-1].sock.recv(1) == b""
        for connection in connections:
            connection.sock.shutdown(socket.SHUT_WR)
            assert connection.sock.recv(1) == b""
            connection.close()

        body = json.dumps({"texts": TEXTS[:1]}).encode()
        with server.block_model():
            partial_connection = server.send_partial_request(body[:9], "Content-Length", len(body))
            idle_connection = server.open_connection()
            health_connection = server.open_connection()
            queued_connection = server.enqueue_request({"texts": TEXTS[:1]})
            process.terminate()
            wait_until(lambda: "Stopping" in server.log_file.read_text())
            process.terminate()
            with pytest.raises(ConnectionRefusedError):
                server.open_connection()
            idle_connection.request("POST", "/summarize", body)
            health_connection.request("GET", "/health")
            assert read_response(idle_connection)[0] == read_response(health_connection)[0] == 503
            partial_connection.send(body[9:])
        expected = (200, {"summaries": summarizer.summarize(TEXTS[:1], max_length=2)})
        assert read_response(queued_connection) == read_response(partial_connection) == expected
        assert process.wait(60) == 0 and len(server.log_file.read_text().splitlines()) == 2


def test_server_imports_no_torch_and_reports_missing_extra():
    source = "import sys, winsum.launch.serve.server; print('torch' in sys.modules)"
    assert run_command([sys.executable, "-c", source], preload=False).strip() == "False"
    source = "import sys; sys.modules['uvloop'] = None; from winsum.launch import cli; cli.main()"
    (line,) = run_command([sys.executable, "-c", source, "serve", "--model", "x"], 2, preload=False).splitlines()
    assert line.startswith("winsum: error: serving needs uvloop") and "pip install" in line


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_load_causes_no_lost_or_mismatched_responses(model_dir, tmp_path):
    data = write_pairs(tmp_path / "test.jsonl", generate_reviews(100, 7))
    flags = format_flags(model=model_dir, data=data, seconds=0.3, max_queue=128)
    output = run_command([sys.executable, "-m", "benchmarks.end_to_end.serving", *flags])
    header, _, *rows = ([cell.strip() for cell in line.split("|")] for line in output.splitlines() if "|" in line)
    normal_load, overload, _ = loads = [dict(zip(header, row, strict=True)) for row in rows]
    assert all(load["Lost"] == load["Mismatched"] == "0" for load in loads)
    assert normal_load["503"] == "0.0%" != overload["503"]
