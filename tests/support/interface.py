"""The public interface as lines, each of which must stay true. Run as a program, it lists the code that it imports."""

import inspect
import re
import tempfile
import typing
from importlib import import_module

import httpx
import typer
from pydantic import TypeAdapter

from support.console import Console
from trainwright import backend
from trainwright.backend.config.schema import RunConfig
from trainwright.webui import main

# Earlier releases have it in `main`.
app = getattr(main, "app", None) or import_module("trainwright.webui.commands").app

_RETURNING_RESULTS = (
    *("data", "import_config", "check", "show", "metrics", "timeline", "checkpoints", "verify", "export"),
    *("waiting", "doctor", "gpu_report"),
)
"""One method for each kind of result."""


def _fields(schema, document, path=""):
    """Each field by its dotted path, each word that it takes (`= word`), and each other type (`: type`)."""
    if reference := schema.get("$ref"):
        schema = document
        for part in reference.split("/")[1:]:
            schema = schema[part]
    within = [schema.get("items"), schema.get("additionalProperties"), *schema.get("anyOf", ())]
    for option in within:
        if isinstance(option, dict):
            yield from _fields(option, document, path)
    for name, field in schema.get("properties", {}).items():
        yield f"{path}.{name}"
        yield from _fields(field, document, f"{path}.{name}")
    if words := schema.get("enum") or [schema[key] for key in ("const",) if key in schema]:
        yield from (f"{path} = {word}" for word in words)
    elif schema.get("type") not in (None, "object", "null"):
        yield f"{path} : {schema['type']}"


def _result_fields(schema, document):
    """Without types and choices, which the manual does not promise, but for a run's statuses."""
    return (line for line in _fields(schema, document) if " " not in line or line.startswith(".status = "))


def keys():
    schema = RunConfig.model_json_schema()
    return (f"key {line[1:]}" for line in _fields(schema, schema))


def commands():
    group = typer.main.get_command(app)
    for name, command in {"": group, **group.commands}.items():
        yield (head := f"command trainwright {name}".strip())
        options = [each for each in command.params if each.opts[0].startswith("-")]
        for option in options:
            kind = option.type_descriptor.annotation
            words = typing.get_args(kind) if typing.get_origin(kind) is typing.Literal else ()
            for flag in (*option.opts, *option.secondary_opts):
                yield f"{head} {flag}"
                yield from (f"{head} {flag} = {word}" for word in words)
        yield from (f"{head} with argument {place + 1}" for place in range(len(command.params) - len(options)))


def python():
    yield from (f"python {name}" for name in backend.__all__ if hasattr(backend, name))
    for name, method in inspect.getmembers(backend.Workspace, inspect.isfunction):
        if not name.startswith("_"):
            yield (head := f"python Workspace.{name}")
            for place, parameter in list(enumerate(inspect.signature(method).parameters.values()))[1:]:
                where = "by keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"in place {place}"
                yield f"{head} takes .{parameter.name} {where}"
                if parameter.default is not parameter.empty:
                    yield f"{head} needs no .{parameter.name}"
            if name in _RETURNING_RESULTS:
                schema = TypeAdapter(typing.get_type_hints(method)["return"]).json_schema(mode="serialization")
                yield from (f"{head} returns {line}" for line in _result_fields(schema, schema))


def routes():
    with tempfile.TemporaryDirectory() as folder, Console(folder) as console:
        headers = {"Authorization": f"Bearer {console.token}"}
        document = httpx.get(f"{console.origin}/api/openapi.json", headers=headers, timeout=120, trust_env=False).json()
    for path, methods in document["paths"].items():
        for method, route in methods.items():
            yield (head := f"route {method.upper()} {re.sub(r'{[^}]*}', '*', path)}")
            yield from (
                f"{head} takes ?{each['name']}" for each in route.get("parameters", ()) if each["in"] == "query"
            )
            for body in route.get("requestBody", {}).get("content", {}).values():
                yield from (f"{head} takes {line}" for line in _result_fields(body.get("schema", {}), document))
            for status, response in route["responses"].items():
                for body in response.get("content", {}).values() if status.startswith("2") else ():
                    yield from (f"{head} returns {line}" for line in _result_fields(body.get("schema", {}), document))


if __name__ == "__main__":
    print(*sorted({*keys(), *commands(), *python(), *routes()}), sep="\n")
