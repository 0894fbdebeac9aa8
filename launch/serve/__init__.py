"""Serve POST /summarize over HTTP. The decoding flags set the defaults, which a request may override."""

import contextlib
from collections.abc import Sequence

from winsum.errors import InputError
from winsum.launch.arguments import parse_arguments
from winsum.launch.serve.settings import ServeSettings
from winsum.modeling.settings import SearchSettings
from winsum.settings import build_settings


def main(argv: Sequence[str]) -> None:
    values = parse_arguments("serve", __doc__, (ServeSettings, SearchSettings), argv)
    settings = build_settings(ServeSettings, values)
    search_overrides = SearchSettings.parse_overrides(values)
    try:  # after parsing, so that --help and invalid flags do not import aiohttp
        from winsum.launch.serve.server import run_server
    except ModuleNotFoundError as error:
        raise InputError(f"serving needs {error.name}, from the 'serve' extra: pip install aiohttp uvloop") from None
    from winsum.modeling.summarizer import Summarizer

    summarizer = Summarizer.from_pretrained(str(settings.model), settings.device, settings.precision)
    with contextlib.suppress(InputError):  # a multi-field model rejects a plain string
        summarizer.generate(["This warm-up call absorbs the latency of the first request."], **search_overrides)
    run_server(summarizer, summarizer.bundle.search_settings.apply_overrides(search_overrides), settings)
