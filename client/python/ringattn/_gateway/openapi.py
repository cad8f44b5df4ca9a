"""The OpenAPI description, made from the routes' own declarations."""

from collections.abc import Iterable

from .. import __version__
from .routes import STRING, Json, Route, schema_of


def _content(schema: Json) -> Json:
    return {"content": {"application/json": {"schema": schema}}}


def _operation(route: Route) -> Json:
    operation = {
        "summary": route.summary,
        "tags": [route.api.name],
        "responses": {
            "200": {"description": "The result.", **_content(route.reply)},
            "default": {"description": "An error.", **_content(route.api.error_schema)},
        },
    }
    if route.fields:
        operation["requestBody"] = {"required": True, **_content(schema_of(route.fields))}
    if route.path.endswith("{name}"):
        name = {"name": "name", "in": "path", "required": True, "schema": STRING}
        return operation | {"parameters": [name]}
    return operation


def _plain(summary: str, **outcomes: str) -> Json:
    responses = {code[1:]: {"description": meaning} for code, meaning in outcomes.items()}
    return {"summary": summary, "responses": responses}


def describe(routes: Iterable[Route], has_token: bool) -> Json:
    health = _plain("Check health", _200="Requests can run.", _503="They cannot.")
    paths = {
        **{route.path: {route.method.lower(): _operation(route)} for route in routes},
        "/health": {"get": health | {"security": []}},
        "/metrics": {"get": _plain("Report metrics", _200="Prometheus's text format.")},
        "/openapi.json": {"get": _plain("Describe the API", _200="This description.")},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "ringattn gateway", "version": __version__},
        "paths": paths,
        "components": {"securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        "security": [{"token": []}] if has_token else [],
    }
