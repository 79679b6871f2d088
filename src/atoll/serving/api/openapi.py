"""`/openapi.json`. The routes read their own bodies, to limit their size, so FastAPI cannot describe those."""

from importlib.metadata import version
from typing import Any

from fastapi import Request, Response
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from atoll.serving.api.bodies import ChatCompletionBody, CompletionBody, LoadAdapterBody, RequestBody, UnloadAdapterBody
from atoll.serving.api.request_handler import json_response

_BODIES: dict[str, type[RequestBody]] = {
    "/v1/chat/completions": ChatCompletionBody,
    "/v1/completions": CompletionBody,
    "/v1/load_lora_adapter": LoadAdapterBody,
    "/v1/unload_lora_adapter": UnloadAdapterBody,
}
_TEXT_OR_NULL = {"type": ["string", "null"]}
_ERROR_FIELDS = {
    "message": {"type": "string"},
    "type": {"type": "string"},
    "param": _TEXT_OR_NULL,
    "code": _TEXT_OR_NULL,
}
_ERROR = {
    "type": "object",
    "properties": {"error": {"type": "object", "properties": _ERROR_FIELDS, "required": list(_ERROR_FIELDS)}},
    "required": ["error"],
}


async def openapi_schema(request: Request) -> Response:
    document = get_openapi(title="atoll", version=version("atoll"), routes=request.app.routes)
    references, definitions = models_json_schema(
        [(body, "validation") for body in _BODIES.values()], ref_template="#/components/schemas/{model}"
    )
    document["components"] = {"schemas": definitions["$defs"] | {"Error": _ERROR}}
    refused = {"description": "The request was refused.", **_json({"$ref": "#/components/schemas/Error"})}
    for path, operations in document["paths"].items():
        for operation in operations.values():
            operation["responses"] = {"200": {"description": "Success."}, "4XX": refused}
            if path in _BODIES:
                operation["requestBody"] = {"required": True, **_json(references[_BODIES[path], "validation"])}
    return json_response(document)


def _json(schema: dict[str, Any]) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": schema}}}
