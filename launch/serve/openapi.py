"""The OpenAPI document, with the running server's limits and defaults."""

from typing import Any

import msgspec

from winsum.launch.serve.messages import Failure, Health, Reply
from winsum.launch.serve.settings import ServeSettings


def build_openapi_document(request_type: type, max_source_length: int, settings: ServeSettings) -> dict[str, Any]:
    (request, reply, failure, health), schemas = msgspec.json.schema_components(
        [request_type, Reply, Failure, Health], ref_template="#/components/schemas/{name}"
    )
    retry_headers = {"Retry-After": {"description": "Seconds to wait", "schema": {"type": "integer"}}}
    summarize_operation = {
        "operationId": "summarize",
        "summary": "Summarize texts",
        "description": f"The model reads the first {max_source_length} tokens of each text.",
        "requestBody": _describe_json_body("The texts, and any search settings", request) | {"required": True},
        "responses": {
            "200": _describe_json_body("The summaries", reply),
            "400": _describe_json_body("The body is not JSON", failure),
            "408": _describe_json_body(f"The body timed out after {settings.body_seconds:g} s", failure),
            "413": _describe_json_body(f"The body exceeds {settings.max_body_bytes} bytes", failure),
            "422": _describe_json_body("A text or a setting is invalid, or exceeds its limit", failure),
            "500": _describe_json_body("The model failed", failure),
            "503": _describe_json_body("Overloaded or stopping; the request was not processed", failure)
            | {"headers": retry_headers},
        },
    }
    health_operation = {
        "operationId": "health",
        "summary": "Check that the model is loaded",
        "responses": {"200": _describe_json_body("Serving", health), "503": _describe_json_body("Stopping", health)},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "winsum", "version": "1"},
        "paths": {"/summarize": {"post": summarize_operation}, "/health": {"get": health_operation}},
        "components": {"schemas": schemas},
    }


def _describe_json_body(description: str, schema: dict[str, Any]) -> dict[str, Any]:
    return {"description": description, "content": {"application/json": {"schema": schema}}}
