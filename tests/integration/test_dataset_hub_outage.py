"""Loading Hugging Face datasets during a Hub outage, simulated by a server on the loopback interface."""

import os
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import datasets
import huggingface_hub
import pytest

from tests.support.processes import run_process
from winsum.data_tools.corpus import hub
from winsum.errors import InputError


class ReviewsDatasetBuilder(datasets.GeneratorBasedBuilder):
    def _info(self):
        return datasets.DatasetInfo()

    def _split_generators(self, _):
        return [datasets.SplitGenerator(name, {"split": name}) for name in ("train", "test")]

    def _generate_examples(self, split):
        yield 0, {"text": f"a {split} text", "summary": "a summary"}


class UnavailableHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(503)


@pytest.fixture(params=["refused", "timed out", "503"])
def outage(request, monkeypatch, tmp_path):
    """Yields the expected error substring. The dataset owner/reviews is cached."""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path)
    ReviewsDatasetBuilder(repo_id="owner/reviews", dataset_name="reviews", hash="0" * 40).download_and_prepare()
    with HTTPServer(("127.0.0.1", 0), UnavailableHandler) as server:
        if request.param == "refused":
            server.socket.shutdown(socket.SHUT_RDWR)
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setattr(hub, "TIMEOUT_SECONDS", 0.2 if request.param == "timed out" else 30)
        monkeypatch.setattr(huggingface_hub, "dataset_info", huggingface_hub.HfApi(address, token=False).dataset_info)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        for module, endpoint in ((huggingface_hub.constants, "ENDPOINT"), (datasets.config, "HF_ENDPOINT")):
            monkeypatch.setattr(module, endpoint, address)
            monkeypatch.setattr(module, "HF_HUB_OFFLINE", False)
        if request.param == "503":
            threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
            request.addfinalizer(server.shutdown)
        yield request.param


def test_cached_dataset_loads_and_uncached_dataset_reports_outage(outage):
    assert {name: split[0]["text"] for name, split in hub.load_splits("owner/reviews").items()} == {
        "train": "a train text",
        "test": "a test text",
    }
    assert hub.load_splits("owner/reviews:default#test")["all"][0]["text"] == "a test text"
    with pytest.raises(InputError, match=outage):
        hub.load_splits("owner/other")
    assert not datasets.config.HF_HUB_OFFLINE


def test_unresponsive_hub_times_out(tmp_path):
    script = "from winsum.data_tools.corpus import hub; hub.TIMEOUT_SECONDS = 0.2; hub.load_splits('owner/name')"
    with socket.create_server(("127.0.0.1", 0)) as server:
        environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.getsockname()[1]}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_OFFLINE": "0",
            "NO_PROXY": "*",
            "no_proxy": "*",
        }
        result = run_process([sys.executable, "-c", script], preload=False, env=environment, timeout=60)
    assert "InputError: owner/name: no such file or directory, and cannot be loaded" in result.stderr
    assert "timed out" in result.stderr.splitlines()[-1]
