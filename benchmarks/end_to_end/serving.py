"""Load-tests `winsum serve` with single-text requests, then with ten times the load. Other flags go to the server.

Batch composition can change the winner of a near tie, so an unexpected summary does not prove that a response went to
the wrong client. One request in 64 is therefore a probe: a unique number, which the model can only copy.
"""

import argparse
import asyncio
import itertools
import json
import re
import subprocess
import time
import urllib.request
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import uvloop

from benchmarks.timing import WINSUM_COMMAND, describe_machine, format_table_header, format_table_row, read_jsonl_column
from winsum.console import write_stdout
from winsum.launch.serve.server import raise_open_file_limit

CONNECTION_COUNT = 64
OVERLOAD_FACTOR = 10
OPEN_LOOP_CONNECTION_COUNT = 2048  # twice the server's queue size, so that the generator never blocks
PROBE_INTERVAL = 64
RESPONSE_TIMEOUT_SECONDS = 30  # a later response counts as lost
COLUMN_NAMES = (
    "Load",
    "Sent/s",
    "Served/s",
    "p50 (ms)",
    "p99 (ms)",
    "503",
    "Lost",
    "Mismatched",
    "Expected summary",
    "HTTP (CPU µs per request)",
    "Peak memory (MB)",
)


@dataclass(frozen=True, slots=True)
class RequestCase:
    """Serialized in advance, because the load generator shares the server's cores."""

    request: bytes
    expected_response: bytes
    is_probe: bool


@dataclass
class LoadStatistics:
    sent_count: int = 0
    rejected_count: int = 0
    mismatched_count: int = 0
    expected_count: int = 0
    latencies: list[float] = field(default_factory=list)  # of the responses with status 200

    @property
    def lost_count(self) -> int:
        """Includes responses with an error status other than 503."""
        return self.sent_count - self.rejected_count - len(self.latencies)


class LoadGenerator:
    """In a closed loop, each response triggers the next request. An open loop sends at a fixed rate."""

    def __init__(self, cases: list[RequestCase]) -> None:
        self.cases = itertools.cycle(cases)
        self.statistics = LoadStatistics()
        self.probe_responses = {case.expected_response for case in cases if case.is_probe}
        self.idle_connections: deque[Connection] = deque()
        self.is_closed_loop = False

    async def send_requests(self, port: int, connection_count: int, seconds: float, rate: float | None = None) -> float:
        """Returns the seconds until the last response."""
        loop = asyncio.get_running_loop()
        connections = [
            await loop.create_connection(lambda: Connection(self), "127.0.0.1", port) for _ in range(connection_count)
        ]
        self.is_closed_loop = rate is None
        start = time.perf_counter()
        while (elapsed_seconds := time.perf_counter() - start) < seconds:
            due_count = connection_count if rate is None else int(rate * elapsed_seconds) - self.statistics.sent_count
            for _ in range(min(due_count, len(self.idle_connections))):
                self.idle_connections.popleft().send_request()
            await asyncio.sleep(seconds if rate is None else 0.002)
        self.is_closed_loop = False
        while self.statistics.lost_count and time.perf_counter() - start < seconds + RESPONSE_TIMEOUT_SECONDS:
            await asyncio.sleep(0.002)
        elapsed_seconds = time.perf_counter() - start
        for transport, _ in connections:
            transport.close()
        return elapsed_seconds

    def record_response(self, case: RequestCase, status: bytes, response: bytes, seconds: float) -> None:
        statistics = self.statistics
        if status == b"503":
            statistics.rejected_count += 1
        elif status == b"200":
            statistics.latencies.append(seconds)
            if response == case.expected_response:
                statistics.expected_count += 1
            elif case.is_probe or response in self.probe_responses:
                statistics.mismatched_count += 1


class Connection(asyncio.Protocol):
    """A minimal HTTP client with one request in flight."""

    def __init__(self, load: LoadGenerator) -> None:
        self.load = load
        self.buffer = b""

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        self.load.idle_connections.append(self)

    def send_request(self) -> None:
        self.case = next(self.load.cases)
        self.send_time = time.perf_counter()
        self.load.statistics.sent_count += 1
        self.transport.write(self.case.request)

    def data_received(self, data: bytes) -> None:
        self.buffer += data
        headers, _, response = self.buffer.partition(b"\r\n\r\n")
        if not response or b"Content-Length: %d\r" % len(response) not in headers:
            return
        self.buffer = b""
        self.load.record_response(self.case, headers[9:12], response, time.perf_counter() - self.send_time)
        if self.load.is_closed_loop:
            self.send_request()
        else:
            self.load.idle_connections.append(self)


def build_request_cases(texts: list[str], port: int) -> list[RequestCase]:
    """Requests each text's expected summary from the idle server."""
    probes = {index: str(900_001 + index) for index in range(0, len(texts), PROBE_INTERVAL - 1)}
    texts_with_probes = [
        item for index, text in enumerate(texts) for item in (probes.get(index), text) if item is not None
    ]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    cases = []
    for start in range(0, len(texts_with_probes), PROBE_INTERVAL):
        group = texts_with_probes[start : start + PROBE_INTERVAL]
        with opener.open(f"http://127.0.0.1:{port}/summarize", _encode_json({"texts": group})) as response:
            summaries = json.load(response)["summaries"]
        if summaries[0] != group[0]:
            raise SystemExit(
                f"The model does not copy the probe {group[0]}, so mismatched responses cannot be detected."
            )
        for index, (text, summary) in enumerate(zip(group, summaries, strict=True)):
            body = _encode_json({"texts": [text]})
            headers = b"POST /summarize HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
            request = b"%bContent-Length: %d\r\n\r\n%b" % (headers, len(body), body)
            cases.append(RequestCase(request, _encode_json({"summaries": [summary]}), is_probe=index == 0))
    return cases


def _encode_json(content: object) -> bytes:
    return json.dumps(content, ensure_ascii=False, separators=(",", ":")).encode()


def read_event_loop_cpu_seconds(pid: int) -> float:
    """The CPU time of the server's main thread, which handles HTTP and runs no inference."""
    return next(thread.user_time + thread.system_time for thread in psutil.Process(pid).threads() if thread.id == pid)


def read_peak_megabytes(pid: int) -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def measure_load(
    name: str,
    cases: list[RequestCase],
    pid: int,
    port: int,
    connection_count: int,
    seconds: float,
    rate: float | None = None,
) -> float:
    """Writes a table row, and returns the served requests per second."""
    load = LoadGenerator(cases)
    initial_cpu_seconds = read_event_loop_cpu_seconds(pid)
    elapsed_seconds = uvloop.run(load.send_requests(port, connection_count, seconds, rate))
    statistics = load.statistics
    served_count = len(statistics.latencies)
    p50, p99 = np.percentile(statistics.latencies or [np.nan], [50, 99]) * 1000
    cells = [
        name,
        f"{statistics.sent_count / seconds:,.0f}",
        f"{served_count / elapsed_seconds:,.0f}",
        f"{p50:,.0f}",
        f"{p99:,.0f}",
        f"{statistics.rejected_count / statistics.sent_count:.1%}",
        statistics.lost_count,
        statistics.mismatched_count,
        f"{statistics.expected_count / max(1, served_count):.1%}",
        f"{(read_event_loop_cpu_seconds(pid) - initial_cpu_seconds) / statistics.sent_count * 1e6:,.0f}",
        f"{read_peak_megabytes(pid):,.0f}",
    ]
    write_stdout(format_table_row(cells))
    if statistics.lost_count or statistics.mismatched_count:
        raise SystemExit(
            f"{statistics.lost_count} responses were lost and {statistics.mismatched_count} were mismatched."
        )
    return served_count / elapsed_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", required=True)
    parser.add_argument(
        "--data", type=Path, required=True, help="JSON Lines with 'text', or a directory with test.jsonl"
    )
    parser.add_argument("--texts", type=int, default=1000, help="number of texts, sent round-robin")
    parser.add_argument("--seconds", type=float, default=20, help="duration of each load level")
    options, server_flags = parser.parse_known_args()
    texts = read_jsonl_column(options.data / "test.jsonl" if options.data.is_dir() else options.data, "text")
    raise_open_file_limit(OPEN_LOOP_CONNECTION_COUNT)

    command = [*WINSUM_COMMAND, "serve", "--model", options.model, "--port", "0", *server_flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr is not None
            server_log = ""
            while not (port_match := re.search(r"Listening on \S+:(\d+)", server_log)):
                server_log += (line := server.stderr.readline())
                if not line:
                    raise SystemExit(server_log)
            port = int(port_match[1])
            target = build_request_cases(texts[: options.texts], port), server.pid, port
            write_stdout(f"{describe_machine()}, shared with the load generator; {options.seconds:g} s per load\n")
            write_stdout(format_table_header(*COLUMN_NAMES))
            served_rate = measure_load(f"{CONNECTION_COUNT} connections", *target, CONNECTION_COUNT, options.seconds)
            measure_load(
                f"{OVERLOAD_FACTOR * CONNECTION_COUNT} connections",
                *target,
                OVERLOAD_FACTOR * CONNECTION_COUNT,
                options.seconds,
            )
            offered_rate = OVERLOAD_FACTOR * served_rate
            measure_load(
                f"{offered_rate:,.0f} requests/s offered",
                *target,
                OPEN_LOOP_CONNECTION_COUNT,
                options.seconds,
                offered_rate,
            )
        finally:
            server.terminate()
            server.communicate()


if __name__ == "__main__":
    main()
