import threading
import time

import pytest

from tests.support.fake_teacher import FakeTeacherServer
from winsum.errors import StopRequestedError
from winsum.trainer.settings.teacher import TeacherSettings
from winsum.trainer.teacher import endpoint
from winsum.trainer.teacher.prompts import Prompt
from winsum.trainer.teacher.schema import Reply


def test_stop_request_keeps_in_flight_replies_but_waits_for_no_timeout_or_retry(monkeypatch):
    monkeypatch.setattr(endpoint, "_STOP_GRACE_SECONDS", 1.5)
    stop_requested = threading.Event()
    test_finished = threading.Event()

    def override_response(text, attempt):
        (test_finished if text == "hangs" else stop_requested).wait(60)
        time.sleep(0.2)
        return 503 if text == "retries" else None

    replies = {}
    with FakeTeacherServer() as server:

        def check_stop():
            if len(server.requests) == 3:
                stop_requested.set()
                raise StopRequestedError

        server.override_response = override_response
        settings = TeacherSettings(teacher="big", teacher_url=server.url, teacher_concurrency=3)
        backend = endpoint.EndpointBackend(settings, Prompt.from_settings(settings, [], is_chat=True), check_stop)
        start_time = time.monotonic()
        with pytest.raises(StopRequestedError):
            backend.generate_replies(["hangs", "retries", "finishes", "queued"], replies.__setitem__)
        elapsed_seconds = time.monotonic() - start_time
        test_finished.set()
    assert elapsed_seconds < 30
    assert replies == {"finishes": Reply("finishes")}
    assert server.attempt_counts == {"hangs": 1, "retries": 1, "finishes": 1}
