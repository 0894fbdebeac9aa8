"""The HTTP client of an endpoint teacher, and the credentials that each host receives."""

import ipaddress
import os
import threading
from urllib.parse import urlsplit

import httpx2
import openai

from winsum.trainer.settings.teacher import API_KEY_VARIABLE, OPENAI_API_KEY_VARIABLE, TeacherSettings

_OPENAI_HOST = "api.openai.com"  # regional hosts are its subdomains


class RequestCancelled(BaseException):
    """Not an Exception, which the OpenAI client would retry as a connection error."""


def get_api_key_variable(url: str) -> str:
    return OPENAI_API_KEY_VARIABLE if _is_openai_url(url) else API_KEY_VARIABLE


def get_api_key(url: str) -> str:
    return os.environ.get(get_api_key_variable(url), "").strip()


def create_client(settings: TeacherSettings, cancelled: threading.Event) -> openai.OpenAI:
    """Once `cancelled` is set, each new attempt of a request raises RequestCancelled."""
    url = str(settings.teacher_url)
    api_key = get_api_key(url)
    is_openai = _is_openai_url(url)

    def prepare_request(request: httpx2.Request) -> None:
        if cancelled.is_set():
            raise RequestCancelled
        if not is_openai:
            # The OpenAI client adds headers from OPENAI_* variables under arbitrary names, so replace all of them.
            headers = {
                "Host": request.url.netloc.decode(),
                "User-Agent": "winsum",
                "Accept": "application/json",
                "Content-Type": "application/json",
                "Content-Length": str(len(request.content)),
            }
            request.headers = httpx2.Headers(headers | ({"Authorization": f"Bearer {api_key}"} if api_key else {}))

    return openai.OpenAI(
        base_url=url,
        api_key=api_key or "none",  # the client requires a key even if the server does not
        timeout=settings.teacher_timeout,
        # The client implements the retry backoff: exponential with jitter, or the server's Retry-After header.
        max_retries=settings.teacher_retries,
        http_client=openai.DefaultHttpxClient(
            follow_redirects=False,  # send texts only to teacher_url
            event_hooks={"request": [prepare_request]},
            # An explicit transport disables the proxy environment variables.
            transport=httpx2.HTTPTransport(limits=openai.DEFAULT_CONNECTION_LIMITS) if _is_loopback_url(url) else None,
        ),
    )


def _is_openai_url(url: str) -> bool:
    parts = urlsplit(url)
    return parts.scheme == "https" and f".{parts.hostname}".endswith(f".{_OPENAI_HOST}")


def _is_loopback_url(url: str) -> bool:
    hostname = str(urlsplit(url).hostname).removesuffix(".")
    try:
        address = ipaddress.ip_address(hostname)
    except ValueError:
        return f".{hostname}".endswith(".localhost")
    return address.is_loopback or address.is_unspecified
