"""HTTP route handlers and admission control."""

import asyncio
import logging
from http import HTTPStatus
from typing import Any

import msgspec
from aiohttp import web

from winsum.errors import InputError
from winsum.launch.serve.batching import DynamicBatcher
from winsum.launch.serve.messages import Failure, Health, MalformedBodyError, Reply, RequestParser
from winsum.launch.serve.settings import ServeSettings

logger = logging.getLogger(__name__)


class _RequestError(Exception):
    def __init__(self, status: HTTPStatus, message: str) -> None:
        self.status = status
        self.message = message


class Routes:
    def __init__(
        self, batcher: DynamicBatcher, parser: RequestParser, openapi_document: dict[str, Any], settings: ServeSettings
    ) -> None:
        self._batcher = batcher
        self._parser = parser
        self._openapi_document = openapi_document
        self._settings = settings
        self._is_stopping = False
        self._in_flight_request_count = 0
        self._buffered_bytes = 0  # total size of the in-flight request bodies

    def create_application(self) -> web.Application:
        application = web.Application()
        application.router.add_post("/summarize", self._handle_summarize)
        application.router.add_get("/health", self._handle_health)
        application.router.add_get("/openapi.json", self._handle_openapi)
        return application

    async def drain_requests(self) -> None:
        """Rejects new requests, and waits until the in-flight requests are complete."""
        self._is_stopping = True
        while self._in_flight_request_count:
            await asyncio.sleep(0.02)

    async def _handle_summarize(self, request: web.Request) -> web.Response:
        body = bytearray()
        self._in_flight_request_count += 1
        try:
            self._reject_if_stopping()
            self._check_capacity(0, request.content_length or 0)
            await self._receive_body(request, body)
            return self._create_response(await self._generate_reply(body))
        except _RequestError as error:
            return self._create_response(Failure(error.message), error.status)
        finally:
            self._in_flight_request_count -= 1
            self._buffered_bytes -= len(body)

    async def _handle_health(self, _request: web.Request) -> web.Response:
        health = Health("stopping" if self._is_stopping else "ok", self._batcher.pending_text_count)
        return self._create_response(health, HTTPStatus.SERVICE_UNAVAILABLE if self._is_stopping else HTTPStatus.OK)

    async def _handle_openapi(self, _request: web.Request) -> web.Response:
        return self._create_response(self._openapi_document)

    def _reject_if_stopping(self) -> None:
        if self._is_stopping:
            raise _RequestError(HTTPStatus.SERVICE_UNAVAILABLE, "the server is stopping")

    def _check_capacity(self, received_bytes: int, additional_bytes: int) -> None:
        """Raises status 413 or 503 unless a body of `received_bytes` can grow by `additional_bytes`."""
        settings = self._settings
        if received_bytes + additional_bytes > settings.max_body_bytes:
            raise _RequestError(
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"the request body exceeds {settings.max_body_bytes} bytes"
            )
        # A queue below max_queue admits a request of any size; otherwise small requests would starve large ones.
        is_queue_full = self._batcher.pending_text_count >= settings.max_queue
        if is_queue_full or self._buffered_bytes + additional_bytes > settings.max_buffered_bytes:
            raise _RequestError(HTTPStatus.SERVICE_UNAVAILABLE, "the server is overloaded")

    async def _receive_body(self, request: web.Request, body: bytearray) -> None:
        """Appends to `body`. Only received bytes count, so a stalled client's Content-Length reserves no capacity."""
        stream = request.content
        timeout = self._settings.body_seconds
        try:
            async with asyncio.timeout(None if stream.is_eof() else timeout):  # a fully received body needs no timer
                while not stream.at_eof():
                    chunk = await stream.readany()
                    self._check_capacity(len(body), len(chunk))
                    body += chunk
                    self._buffered_bytes += len(chunk)
        except TimeoutError:
            raise _RequestError(HTTPStatus.REQUEST_TIMEOUT, f"the request body timed out after {timeout:g} s") from None
        except web.RequestPayloadError:
            raise _RequestError(HTTPStatus.BAD_REQUEST, "the request body is not valid HTTP") from None

    async def _generate_reply(self, body: bytearray) -> Reply:
        try:
            texts, options = self._parser.parse_body(body)
            return Reply.from_results(await self._batcher.generate_results(texts, options), options)
        except InputError as error:
            raise _RequestError(HTTPStatus.UNPROCESSABLE_ENTITY, str(error)) from None
        except MalformedBodyError as error:
            raise _RequestError(HTTPStatus.BAD_REQUEST, f"the request body is not JSON in UTF-8: {error}") from None
        except Exception:
            logger.exception("summarizing failed")
            raise _RequestError(HTTPStatus.INTERNAL_SERVER_ERROR, "summarizing failed; see the server's log") from None

    def _create_response(self, content: object, status: int = HTTPStatus.OK) -> web.Response:
        response = web.Response(body=msgspec.json.encode(content), status=status, content_type="application/json")
        if status == HTTPStatus.SERVICE_UNAVAILABLE:
            response.headers["Retry-After"] = "1"
        if self._is_stopping or status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.REQUEST_ENTITY_TOO_LARGE):
            response.force_close()
        return response
