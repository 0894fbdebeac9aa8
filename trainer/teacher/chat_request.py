"""One chat completion request: negotiates the parameters that the endpoint supports, and decodes the response."""

import re
from typing import Any, NamedTuple

import httpx2
import msgspec
import openai

from winsum.trainer.settings.teacher import TeacherSettings
from winsum.trainer.teacher.prompts import Prompt
from winsum.trainer.teacher.replies import RESPONSE_FORMAT
from winsum.trainer.teacher.schema import FAILED, REFUSED, REJECTED, TRUNCATED, Reply

_REJECTION_STATUSES = (400, 413, 422)  # caused by the text, the parameters or the account
_TRANSIENT_STATUSES = (408, 429)  # in addition to 5xx
_JSON_WRAPPER_TOKENS = 16  # added to the default max_tokens for the syntax of RESPONSE_FORMAT
_TEXT_ERROR_PATTERN = re.compile(r"context.(?:length|size|window)|too long|content.(?:filter|policy|management)", re.I)
# Any other finish_reason, such as "abort" or "error", is a failure.
_ERRORS_BY_FINISH_REASON = {
    **dict.fromkeys(["", "stop", "stop_sequence", "eos", "eos_token", "end_turn", "complete", "completed"]),
    **dict.fromkeys(["length", "max_tokens", "model_length"], TRUNCATED),
    **dict.fromkeys(["content_filter", "refusal", "safety"], REFUSED),
}


class _ContentPart(msgspec.Struct):
    type: str = "text"
    text: Any = ""


class _Message(msgspec.Struct):
    content: str | list[_ContentPart | str] | None = None
    refusal: str | None = None


class _Choice(msgspec.Struct):
    message: _Message | None = None
    finish_reason: str | None = None


class _Completion(msgspec.Struct):
    choices: list[_Choice]


class Outcome(NamedTuple):
    reply: Reply  # its summary is the unparsed completion
    cause: str = ""  # the server's response, if reply.error is FAILED or REJECTED
    is_text_specific: bool = False  # the response attributes the error to this text
    is_denied: bool = False  # the status, such as 401 or 404, applies to every request


class ChatRequester:
    """Thread-safe. The first parameters that the endpoint accepts are used for all later requests."""

    def __init__(self, client: openai.OpenAI, settings: TeacherSettings, prompt: Prompt) -> None:
        self._client = client
        self._model_name = settings.teacher
        self._prompt = prompt
        self._preferred_parameters = {
            "max_tokens": settings.teacher_max_tokens or prompt.max_tokens + _JSON_WRAPPER_TOKENS,
            "temperature": 0,
            "response_format": RESPONSE_FORMAT,
        }
        self._accepted_parameters: dict[str, Any] | None = None

    def request_reply(self, teacher_input: str) -> Outcome:
        is_negotiating = self._accepted_parameters is None
        parameters = self._preferred_parameters if self._accepted_parameters is None else self._accepted_parameters
        messages = self._prompt.build_messages(teacher_input)
        while True:
            try:
                request = {"model": self._model_name, "messages": messages} | parameters
                response = self._client.post("/chat/completions", body=request, cast_to=httpx2.Response)
            except openai.APIStatusError as error:
                outcome = _convert_status_error(error)
                fallback = _select_fallback_parameters(parameters, outcome) if is_negotiating else None
                if fallback is None:
                    return outcome
                parameters = fallback
            except (openai.APIError, ValueError) as error:
                return Outcome(Reply("", FAILED), str(error))
            else:
                self._accepted_parameters = parameters
                return _decode_response(response.content)


def _convert_status_error(error: openai.APIStatusError) -> Outcome:
    status = error.status_code
    cause = f"{status}: {error.response.text}"
    if status in _REJECTION_STATUSES:
        return Outcome(Reply("", REJECTED), cause, status == 413 or bool(_TEXT_ERROR_PATTERN.search(cause)))
    return Outcome(Reply("", FAILED), cause, is_denied=status < 500 and status not in _TRANSIENT_STATUSES)


def _select_fallback_parameters(parameters: dict[str, Any], outcome: Outcome) -> dict[str, Any] | None:
    """Returns `parameters` without the one that caused `outcome`, or None if no parameter can be the cause."""
    if outcome.is_text_specific or outcome.is_denied:
        return None
    candidates = [name for name in parameters if name in outcome.cause]
    # An error can echo the whole request, and servers describe a lack of structured output in many ways.
    if "response_format" in parameters and (
        "response_format" in candidates or (not candidates and outcome.reply.error == REJECTED)
    ):
        candidates = ["response_format"]
    if not candidates:
        return None
    fallback = dict(parameters)
    value = fallback.pop(candidates[0])
    return fallback | {"max_completion_tokens": value} if candidates[0] == "max_tokens" else fallback


def _decode_response(body: bytes) -> Outcome:
    try:
        choice = msgspec.json.decode(body, type=_Completion).choices[0]
    except (msgspec.DecodeError, UnicodeDecodeError, IndexError):
        return Outcome(Reply("", FAILED), f"the response is not a chat completion: {body.decode(errors='replace')}")
    error = _ERRORS_BY_FINISH_REASON.get((choice.finish_reason or "").lower(), FAILED)
    message = choice.message or _Message()
    content = message.content or []
    parts = [
        _ContentPart(text=part) if isinstance(part, str) else part
        for part in (content if isinstance(content, list) else [content])
    ]
    if message.refusal or any(part.type == "refusal" for part in parts):
        return Outcome(Reply("", REFUSED))
    if error:
        return Outcome(Reply("", error), f"finish_reason is {choice.finish_reason!r}", is_text_specific=True)
    texts = [part.text for part in parts if part.type in ("text", "output_text") and isinstance(part.text, str)]
    return Outcome(Reply("".join(texts)))
