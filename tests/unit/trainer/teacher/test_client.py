import threading

import httpx2
import pytest

from tests.support.fake_teacher import FakeTeacherServer
from winsum.trainer.settings.teacher import TeacherSettings
from winsum.trainer.teacher.chat_request import ChatRequester
from winsum.trainer.teacher.client import create_client
from winsum.trainer.teacher.prompts import Prompt


def send_request(url):
    settings = TeacherSettings(teacher="big", teacher_url=url, teacher_retries=0)
    prompt = Prompt.from_settings(settings, [], is_chat=True)
    ChatRequester(create_client(settings, threading.Event()), settings, prompt).request_reply("text")


@pytest.mark.parametrize(
    ("url", "is_openai"),
    [
        ("https://api.openai.com/v1", True),
        ("https://eu.api.openai.com/v1", True),
        ("http://api.openai.com/v1", False),
        ("https://api.openai.com.invalid/v1", False),
        ("https://teacher.invalid/api.openai.com", False),
        ("http://localhost:8000/v1", False),
    ],
)
def test_openai_credentials_reach_only_its_own_host(monkeypatch, url, is_openai):
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "openai-secret")
    monkeypatch.setenv("OPENAI_ADMIN_KEY", "admin-secret")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: openai-secret")
    monkeypatch.setenv("WINSUM_TEACHER_API_KEY", "other-key")
    requests = []

    def record_request(transport, request):
        requests.append(request)
        return httpx2.Response(200, json={})

    monkeypatch.setattr(httpx2.HTTPTransport, "handle_request", record_request)  # opens no connection
    send_request(url)
    (request,) = requests
    assert request.headers["Authorization"] == ("Bearer openai-secret" if is_openai else "Bearer other-key")
    assert sum("openai-secret" in value for value in request.headers.values()) == (4 if is_openai else 0)


def test_loopback_request_bypasses_the_proxy(monkeypatch):
    with FakeTeacherServer() as server, FakeTeacherServer() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        send_request(server.url)
    assert (len(server.requests), len(proxy.requests)) == (1, 0)
