"""Request and response schemas, for both validation and OpenAPI. Struct names and fields are public."""

import dataclasses
import functools
import json
import re
import typing
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct

from winsum.errors import InputError
from winsum.launch.serve.settings import ServeSettings
from winsum.modeling.search.confidence import FLAG_DESCRIPTIONS
from winsum.modeling.settings import SearchSettings

if TYPE_CHECKING:
    from winsum.modeling.results import Result

Text = str | Annotated[dict[str, str | int | float | None], Meta(max_length=64)] | None
_SCORE_DECIMALS = 4
_FLAG_NAMES = ", ".join(FLAG_DESCRIPTIONS)


class RequestOptions(NamedTuple):
    """Requests with equal options can share a batch."""

    search_settings: SearchSettings
    include_scores: bool

    @property
    def tokens_per_text(self) -> int:
        """The upper bound of the tokens that beam search decodes for one text."""
        return self.search_settings.beam_size * self.search_settings.max_length


class MalformedBodyError(Exception):
    """The request body is not JSON."""


class Candidate(Struct):
    text: str
    score: Annotated[float | None, Meta(description="null for a quoted text")]  # -inf is encoded as null


class Reply(Struct, omit_defaults=True):
    """Each list has an entry for each text, in order."""

    summaries: list[str]
    scores: Annotated[
        list[float | None] | None, Meta(description="with scores; null for an empty or quoted summary")
    ] = None
    confidence: Annotated[list[float | None] | None, Meta(description="with scores; 0 to 1, or null")] = None
    flags: Annotated[list[list[str]] | None, Meta(description=f"with scores; any of {_FLAG_NAMES}")] = None
    n_best: Annotated[list[list[Candidate]] | None, Meta(description="with n_best above 1; best first")] = None

    @classmethod
    def from_results(cls, results: Sequence["Result"], options: RequestOptions) -> "Reply":
        reply = cls([result.candidates[0].text for result in results])
        if not options.include_scores and options.search_settings.n_best == 1:
            return reply
        n_best = [
            [Candidate(text, round(score, _SCORE_DECIMALS)) for text, score in result.candidates if text]
            for result in results
        ]
        if options.include_scores:
            reply.scores = [candidates[0].score if candidates else None for candidates in n_best]
            reply.confidence = [result.confidence and round(result.confidence, _SCORE_DECIMALS) for result in results]
            reply.flags = [result.flags for result in results]
        if options.search_settings.n_best > 1:
            reply.n_best = n_best
        return reply


class Failure(Struct):
    error: str


class Health(Struct):
    status: str
    queued_texts: Annotated[int, Meta(description="texts that are waiting or being summarized")]


class RequestParser:
    """Decodes request bodies and validates them against the limits in `settings`."""

    def __init__(self, default_search: SearchSettings, settings: ServeSettings) -> None:
        self._default_search = default_search
        self._search_field_types = _build_search_field_types(default_search, settings)
        # A request with the default search settings is limited only by max_texts.
        default_tokens = settings.max_texts * RequestOptions(default_search, False).tokens_per_text
        self.max_request_tokens = max(settings.max_request_tokens, default_tokens)
        texts_description = (
            f"strings, objects of fields, or null; their count * beam_size * max_length is at most "
            f"{self.max_request_tokens}"
        )
        texts_type = Annotated[list[Text], Meta(max_length=settings.max_texts, description=texts_description)]
        scores_type = Annotated[bool, Meta(description="add each summary's score, confidence and flags")]
        fields: list[Any] = [("texts", texts_type), ("scores", scores_type, False)]
        fields += [(name, field_type, None) for name, field_type in self._search_field_types.items()]
        self.request_type = msgspec.defstruct("Request", fields, forbid_unknown_fields=True)
        # Validating the search settings is the slowest part of parsing a request.
        self._build_options_cached = functools.lru_cache(256)(self._build_options)

    def parse_body(self, body: bytes | bytearray) -> tuple[list[Text], RequestOptions]:
        """Raises `InputError` for a schema or limit violation, and `MalformedBodyError` for invalid JSON."""
        try:
            # Unlike msgspec's decoder, `json` accepts a byte-order mark and lone surrogates.
            request = msgspec.convert(json.loads(body), self.request_type)
        except msgspec.ValidationError as error:
            raise InputError(str(error)) from None
        except (ValueError, RecursionError) as error:
            raise MalformedBodyError(str(error)) from None
        texts, *option_values = msgspec.structs.astuple(request)
        options = self._build_options_cached(*option_values)
        if len(texts) * options.tokens_per_text > self.max_request_tokens:
            search = options.search_settings
            raise InputError(
                f"{len(texts)} texts * beam_size {search.beam_size} * max_length {search.max_length} exceeds "
                f"{self.max_request_tokens} tokens; split the request, or lower beam_size or max_length"
            )
        return texts, options

    def _build_options(self, include_scores: bool, *search_values: Any) -> RequestOptions:
        overrides = dict(zip(self._search_field_types, search_values, strict=True))
        try:
            return RequestOptions(self._default_search.apply_overrides(overrides), include_scores)
        except InputError as error:  # replace flag names in the message with request field names
            raise InputError(re.sub(r"--([\w-]+)", lambda match: match[1].replace("-", "_"), str(error))) from None


def _build_search_field_types(default_search: SearchSettings, settings: ServeSettings) -> dict[str, Any]:
    """Returns the type of each search setting in a request. Each limit is at least its value in `default_search`."""
    beam_size_type = Annotated[int, Meta(ge=1, le=max(settings.max_beam_size, default_search.beam_size))]
    length_type = Annotated[int, Meta(ge=1, le=max(settings.max_summary_length, default_search.max_length))]
    field_types: dict[str, Any] = typing.get_type_hints(SearchSettings, include_extras=True)
    field_types |= dict.fromkeys(("beam_size", "n_best"), beam_size_type)
    field_types |= dict.fromkeys(("min_length", "max_length"), length_type)
    return {
        field.name: Annotated[
            field_types[field.name] | None,
            Meta(description=f"{field.metadata['help']} (default: {getattr(default_search, field.name)})"),
        ]
        for field in dataclasses.fields(default_search)
        if field.name != "batch_size"  # the server controls batching
    }
