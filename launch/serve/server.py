"""Server lifecycle: listening, redacted logging and graceful shutdown."""

import asyncio
import contextlib
import logging
import resource
import signal
import traceback
from typing import TYPE_CHECKING

import uvloop
from aiohttp import web
from aiohttp.http import HttpProcessingError

from winsum.console import write_stderr
from winsum.launch.serve.batching import DynamicBatcher
from winsum.launch.serve.messages import RequestParser
from winsum.launch.serve.openapi import build_openapi_document
from winsum.launch.serve.routes import Routes
from winsum.launch.serve.settings import ServeSettings
from winsum.modeling.settings import SearchSettings

if TYPE_CHECKING:
    from winsum.modeling.summarizer import Summarizer

logger = logging.getLogger(__name__)

_KEEPALIVE_TIMEOUT_SECONDS = 75  # exceeds the 60 s idle timeout of typical load balancers
_RESERVED_FILE_DESCRIPTOR_COUNT = 256


class _RedactingHandler(logging.Handler):
    """Logs only the exception type and traceback, because messages, such as aiohttp's, can contain request data."""

    def emit(self, record: logging.LogRecord) -> None:
        _, error, error_traceback = record.exc_info or (None, None, None)
        if not isinstance(error, HttpProcessingError):  # a malformed request, which the response reports
            label = type(error).__name__ if error else record.levelname.lower()
            stack_trace = "".join(traceback.format_tb(error_traceback))
            write_stderr(f"winsum: {label} in {record.name}, line {record.lineno}\n{stack_trace}".rstrip())


class _RejectingProtocol(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        transport.close()


def run_server(summarizer: "Summarizer", default_search: SearchSettings, settings: ServeSettings) -> None:
    """Serves until SIGINT, SIGTERM or SIGHUP, and returns when the in-flight requests are complete."""
    _redact_logs()
    raise_open_file_limit(settings.max_connections)
    uvloop.run(_serve_until_signal(summarizer, default_search, settings))


def raise_open_file_limit(connection_count: int) -> None:
    """Raises the soft RLIMIT_NOFILE, often 1,024, to fit `connection_count` sockets, up to the hard limit."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    required_limit = connection_count + _RESERVED_FILE_DESCRIPTOR_COUNT
    if hard_limit != resource.RLIM_INFINITY:
        required_limit = min(required_limit, hard_limit)
    if soft_limit != resource.RLIM_INFINITY and soft_limit < required_limit:
        resource.setrlimit(resource.RLIMIT_NOFILE, (required_limit, hard_limit))


def _redact_logs() -> None:
    """Redacts the records of libraries and route handlers. The handlers' records bypass the `winsum` logger."""
    handler = _RedactingHandler()
    logging.basicConfig(handlers=[handler], force=True)
    routes_logger = logging.getLogger(Routes.__module__)
    routes_logger.handlers = [handler]
    routes_logger.propagate = False


async def _serve_until_signal(
    summarizer: "Summarizer", default_search: SearchSettings, settings: ServeSettings
) -> None:
    parser = RequestParser(default_search, settings)
    stop_event = _install_signal_handlers()
    openapi_document = build_openapi_document(parser.request_type, summarizer.bundle.max_source_length, settings)
    batcher = DynamicBatcher(summarizer, settings.max_batch, parser.max_request_tokens, settings.workers)
    with contextlib.closing(batcher):
        routes = Routes(batcher, parser, openapi_document, settings)
        runner = web.AppRunner(
            routes.create_application(),
            access_log=None,
            handler_cancellation=True,  # cancel a handler when its client disconnects
            auto_decompress=False,  # a small compressed body could expand beyond max_body_bytes
            read_bufsize=1 << 16,
            keepalive_timeout=_KEEPALIVE_TIMEOUT_SECONDS,
            shutdown_timeout=5,  # bounds the wait for a client that does not read its response
        )
        await runner.setup()
        listener = await _start_listener(runner, settings)
        await stop_event.wait()
        listener.close()
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second SIGINT terminates immediately
        logger.info("Stopping after the in-flight requests complete.")
        await routes.drain_requests()  # runner.cleanup() alone stops reading partially received bodies
        await runner.cleanup()


def _install_signal_handlers() -> asyncio.Event:
    """Returns an event that SIGINT, SIGTERM and SIGHUP set."""
    stop_event = asyncio.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) != signal.SIG_IGN:  # nohup ignores SIGHUP
            asyncio.get_running_loop().add_signal_handler(signal_number, stop_event.set)
    return stop_event


async def _start_listener(runner: web.AppRunner, settings: ServeSettings) -> asyncio.Server:
    server = runner.server
    assert server is not None

    def create_protocol() -> asyncio.Protocol:
        return server() if len(server.connections) < settings.max_connections else _RejectingProtocol()

    loop = asyncio.get_running_loop()
    listener = await loop.create_server(create_protocol, settings.host, settings.port, backlog=2048)
    for host, port, *_ in (socket.getsockname() for socket in listener.sockets):
        logger.info("Listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)
    return listener
