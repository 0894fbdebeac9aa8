"""The teacher backend for an OpenAI-compatible endpoint: concurrent requests, stop requests and outage detection."""

import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

from winsum.errors import InputError, StopRequestedError
from winsum.trainer.settings.teacher import TeacherSettings
from winsum.trainer.teacher.chat_request import ChatRequester, Outcome
from winsum.trainer.teacher.client import RequestCancelled, create_client, get_api_key, get_api_key_variable
from winsum.trainer.teacher.prompts import Prompt
from winsum.trainer.teacher.schema import FAILED, REJECTED, ReplyCallback

_MAX_CONSECUTIVE_FAILURES = 16
_MAX_CAUSE_LENGTH = 300  # characters of the server's response in an error message
_STOP_POLL_SECONDS = 0.1
_STOP_GRACE_SECONDS = 4.0  # for in-flight requests, which are billed; launchers kill a process after 5 s or more
_PROBE_TEXT = "The library opens at nine on weekdays and is closed on Sundays."


class EndpointBackend:
    """HTTP 400 can mean an invalid text or an exhausted account. A later success, or a probe request, decides which.

    Each request runs in a daemon thread, so that neither a stop request nor process exit waits for its timeout.
    """

    def __init__(self, settings: TeacherSettings, prompt: Prompt, check_stop: Callable[[], None]) -> None:
        self._url = str(settings.teacher_url)
        self._concurrency = settings.teacher_concurrency
        self._check_stop = check_stop
        self._probe_input = "\n" * len(prompt.columns) + _PROBE_TEXT
        self._cancelled = threading.Event()
        self._requester = ChatRequester(create_client(settings, self._cancelled), settings, prompt)
        # (input, start time, result) of each finished request
        self._results = queue.SimpleQueue[tuple[str, float, Outcome | BaseException]]()
        self._in_flight_count = 0
        # (receipt time, outcome) of the errors after which no successful request has started
        self._recent_errors: list[tuple[float, Outcome]] = []

    def generate_replies(self, inputs: Sequence[str], on_reply: ReplyCallback) -> None:
        """After an exception no request or retry starts, but replies to in-flight requests still reach `on_reply`."""
        pending = deque(inputs)
        try:
            while pending or self._in_flight_count:
                while pending and self._in_flight_count < self._concurrency and not self._has_reached_error_limit():
                    self._start_request(pending.popleft())
                if self._in_flight_count:
                    self._check_stop()
                    if result := self._poll_result():
                        self._handle_result(*result, on_reply)
                else:
                    self._probe_endpoint()
            if not all(outcome.is_text_specific for _, outcome in self._recent_errors):
                self._probe_endpoint()
        except BaseException as error:
            self._cancelled.set()
            self._drain_requests(on_reply, is_stopping=not isinstance(error, InputError))
            raise

    def _start_request(self, teacher_input: str) -> None:
        start_time = time.monotonic()

        def send_request() -> None:
            try:
                self._results.put((teacher_input, start_time, self._requester.request_reply(teacher_input)))
            except (Exception, RequestCancelled) as error:
                self._results.put((teacher_input, start_time, error))

        threading.Thread(target=send_request, daemon=True).start()
        self._in_flight_count += 1

    def _poll_result(self) -> tuple[str, float, Outcome] | None:
        """Returns None after _STOP_POLL_SECONDS, or for a request that ended with an exception after cancellation."""
        try:
            teacher_input, start_time, result = self._results.get(timeout=_STOP_POLL_SECONDS)
        except queue.Empty:
            return None
        self._in_flight_count -= 1
        if isinstance(result, Outcome):
            return teacher_input, start_time, result
        if not self._cancelled.is_set():
            raise result
        return None

    def _handle_result(self, teacher_input: str, start_time: float, outcome: Outcome, on_reply: ReplyCallback) -> None:
        if outcome.is_denied:
            description = f"denied the request; check the URL, --teacher and {get_api_key_variable(self._url)}"
            raise self._create_error(description, outcome)
        if outcome.reply.error in (FAILED, REJECTED):
            self._recent_errors.append((time.monotonic(), outcome))
        else:
            self._recent_errors = [entry for entry in self._recent_errors if entry[0] > start_time]
        on_reply(teacher_input, outcome.reply)
        if sum(error.reply.error == FAILED for _, error in self._recent_errors) >= _MAX_CONSECUTIVE_FAILURES:
            raise self._create_error(f"failed {_MAX_CONSECUTIVE_FAILURES} consecutive requests", outcome)

    def _has_reached_error_limit(self) -> bool:
        errors = [outcome.reply.error for _, outcome in self._recent_errors]
        return errors.count(REJECTED) >= _MAX_CONSECUTIVE_FAILURES

    def _probe_endpoint(self) -> None:
        """Raises InputError unless the endpoint replies to _PROBE_TEXT. Requires that no request is in flight."""
        self._start_request(self._probe_input)
        while not (result := self._poll_result()):
            self._check_stop()
        if (outcome := result[2]).reply.error in (FAILED, REJECTED):
            raise self._create_error("accepts no request", outcome)
        self._recent_errors.clear()

    def _drain_requests(self, on_reply: ReplyCallback, is_stopping: bool) -> None:
        """Passes on the replies to in-flight requests, for at most _STOP_GRACE_SECONDS after a stop request."""
        deadline = math.inf
        while self._in_flight_count and time.monotonic() < deadline:
            if is_stopping:
                deadline = min(deadline, time.monotonic() + _STOP_GRACE_SECONDS)
            try:
                if (result := self._poll_result()) and result[0] != self._probe_input:
                    on_reply(result[0], result[2].reply)
                self._check_stop()
            except StopRequestedError:
                is_stopping = True
            except InputError:
                continue  # the caller raises the first error

    def _create_error(self, description: str, outcome: Outcome) -> InputError:
        """Redacts the API key, which a server may echo in its response."""
        api_key = get_api_key(self._url)
        cause = outcome.cause.replace(api_key, "[key]") if api_key else outcome.cause
        cause = " ".join(cause.split())[:_MAX_CAUSE_LENGTH]
        return InputError(
            f"--teacher-url {self._url} {description} ({cause}). "
            "Completed labels are saved; rerun the command to resume"
        )
