"""/openapi.json. The routes read their own bodies, so FastAPI cannot describe them; pydantic's schemas do."""

from collections.abc import Iterable

from fastapi.routing import APIRoute
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from vattn.runtime.api.calls.json_parts import Json
from vattn.runtime.api.openai.response_schemas import ModelCard, ModelList
from vattn.runtime.api.routes import CALL_ROUTES, ROUTES, error_format
from vattn.runtime.version import __version__


class Version(BaseModel):
    version: str


class SleepState(BaseModel):
    is_sleeping: bool


class PauseState(BaseModel):
    is_paused: bool


class WorldSize(BaseModel):
    world_size: int


RESPONSES: dict[str, type[BaseModel]] = {"/v1/models": ModelList, "/version": Version, "/is_sleeping": SleepState}
RESPONSES |= {"/v1/models/{model}": ModelCard, "/is_paused": PauseState, "/get_world_size": WorldSize}
RESPONSES |= {path: route.response_schema for path, route in ROUTES.items()}


def describe(routes: Iterable[object], has_key: bool, root: str) -> Json:
    models = [*RESPONSES.values(), *(model for route in ROUTES.values() for model in (route.body, route.errors.schema))]
    references, definitions = models_json_schema(
        [(model, "validation") for model in models], ref_template="#/components/schemas/{model}"
    )

    def content(model: type[BaseModel]) -> Json:
        return {"application/json": {"schema": references[model, "validation"]}}

    paths: dict[str, Json] = {}
    for route in (route for route in routes if isinstance(route, APIRoute)):
        success: Json = {"description": "Done."}
        if route.path_format in RESPONSES:
            streams = route.path in CALL_ROUTES and "stream" in CALL_ROUTES[route.path].body.model_fields
            events: Json = {"text/event-stream": {}} if streams else {}
            success["content"] = content(RESPONSES[route.path_format]) | events
        failure = {"description": "Refused, or failed.", "content": content(error_format(route.path).schema)}
        operation: Json = {"responses": {"200": success, "default": failure}}
        if route.path in ROUTES:
            operation["requestBody"] = {"required": True, "content": content(ROUTES[route.path].body)}
        if names := route.param_convertors:
            parameter = {"in": "path", "required": True, "schema": {"type": "string", "minLength": 1}}
            operation["parameters"] = [{"name": name, **parameter} for name in names]
        if has_key and route.dependencies:
            operation["security"] = [{"key": []}]
        operations = {method.lower(): operation for method in sorted(route.methods or ())}
        paths.setdefault(route.path_format, {}).update(operations)
    return {
        "openapi": "3.1.0",
        "info": {"title": "vattn", "version": __version__},
        "servers": [{"url": root or "/"}],
        "paths": paths,
        "components": {
            "schemas": definitions["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }
