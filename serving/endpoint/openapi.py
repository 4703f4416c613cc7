"""The OpenAPI description of /predict, with the columns of the version that is served."""

from typing import Any

from shardfit.serving.endpoint.served import Served
from shardfit.serving.endpoint.served_module import ServedModule

_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
_VERSION = {"type": ["integer", "null"]}
_REASONS = {"type": "integer", "minimum": 0, "description": "For a table, how many columns to name for each row."}
_REFUSAL = {
    "type": "object",
    "properties": {
        "detail": {"type": "string"},
        "row": {"type": ["integer", "null"], "description": "Its place in `rows`, from 0."},
        "column": {"type": ["string", "null"]},
    },
}


def predict_operation(served: Served | ServedModule) -> dict[str, Any]:
    """Describe the body and the responses of /predict."""
    if isinstance(served, ServedModule):
        # Only the module's code knows its columns.
        request = {"type": "object", "required": ["rows"], "properties": {"rows": _list_of({})}}
        answer = {"type": "object", "properties": {"version": _VERSION, "predictions": _list_of({})}}
        return _operation(_as_json([request]), [answer])
    tasks = list(served.columns)
    examples = {}
    for task, columns in served.columns.items():
        named = {"task": task} if len(tasks) > 1 else {}
        examples[task] = {"value": {**named, "rows": [columns.example]}}
    body = _as_json([_request(served, task) for task in tasks], examples=examples)
    return _operation(body, [_answer(served, task) for task in tasks])


def _operation(body: dict[str, Any], answers: list[dict[str, Any]]) -> dict[str, Any]:
    """Describe /predict in OpenAPI, from its request body and the schemas that a successful answer may have."""
    return {
        "requestBody": {"required": True, **body},
        "responses": {
            "200": {"description": "A prediction for each row.", **_as_json(answers)},
            "413": {"description": "The body is too large."},
            "422": {"description": "A row cannot be read.", **_as_json([_REFUSAL])},
            "503": {"description": "Too many requests are waiting, or there is no champion yet."},
        },
    }


def _request(served: Served, task: str) -> dict[str, Any]:
    """Build the JSON Schema of a request for one task. Only the default task need not be named in it."""
    columns = {each.name: each.json_schema() for each in served.columns[task].all}
    return {
        "type": "object",
        "required": ["rows"] if task == served.default_task else ["task", "rows"],
        "properties": {"task": {"const": task}, "rows": _list_of(columns), "reasons": _REASONS},
    }


def _answer(served: Served, task: str) -> dict[str, Any]:
    """Build the JSON Schema of the answer for one task, from the types in an example prediction."""
    columns = {name: {"type": _JSON_TYPES[type(value)]} for name, value in served.examples[task].items()}
    return {
        "type": "object",
        "properties": {"version": _VERSION, "predictions": _list_of(columns)},
        "examples": [{"version": served.version, "predictions": [served.examples[task]]}],
    }


def _list_of(columns: dict[str, Any]) -> dict[str, Any]:
    """Give the schema of a list of rows that have these columns."""
    return {"type": "array", "items": {"type": "object", "required": list(columns), "properties": columns}}


def _as_json(schemas: list[dict[str, Any]], **more: Any) -> dict[str, Any]:
    """Describe JSON content that has any of these schemas."""
    schema = {"anyOf": schemas} if len(schemas) > 1 else schemas[0]
    return {"content": {"application/json": {"schema": schema, **more}}}
