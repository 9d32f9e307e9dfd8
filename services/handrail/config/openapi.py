"""Describes the operations of an OpenAPI 3 document as tools."""

import re
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import unquote

from handrail.config.documents import ConfigError, read_data
from handrail.sdk.endpoints import FRAMING_HEADERS
from handrail.util.errors import suggest
from handrail.util.json import Json, JsonObject

_METHODS = ("get", "post", "put", "patch", "delete")
_FORM_MEDIA_TYPE = "application/x-www-form-urlencoded"
# Handrail or the configuration sets these headers, so they never become arguments.
_RESERVED_HEADERS = (*FRAMING_HEADERS, "accept", "content-type", "authorization", "idempotency-key")
_JSON_MEDIA_TYPE = re.compile(r"[/+]json\s*(;|$)")
_SEPARATORS = {
    "form": "commas",
    "simple": "commas",
    "spaceDelimited": "spaces",
    "pipeDelimited": "|",
}
_SCALARS = ["string", "number", "boolean", "null"]
_DROPPED_KEYWORDS = (
    "nullable",
    "discriminator",
    "xml",
    "externalDocs",
    "example",
    "$id",
    "$schema",
)
_SUBSCHEMA_KEYWORDS = (
    *("items", "prefixItems", "contains", "additionalProperties", "propertyNames"),
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
)
_SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "dependentSchemas")


class Document:
    """Reads an OpenAPI document. The constructor and the methods raise ValueError."""

    def __init__(self, path: Path) -> None:
        try:
            self._root = read_data(path, "its path is taken from the configuration's folder")
        except ConfigError as error:
            raise ValueError(f"cannot read {error}") from None
        if not isinstance(self._root, dict) or not str(self._root.get("openapi")).startswith("3."):
            raise ValueError(f"{path} is not an OpenAPI 3 document")

    def tool(self, name: str, base: str | None, headers: Mapping[str, str]) -> JsonObject:
        """Returns the settings of the tool for an `operationId`, or for `METHOD /path`."""
        try:
            return self._describe(*self._find_operation(name), base, headers)
        except (LookupError, TypeError, AttributeError, RecursionError, StopIteration) as error:
            raise ValueError(f"the document is malformed here ({error!r})") from None

    def dereference(self, node: Json) -> Json:
        """Returns the target of a `$ref` node, or any other node as it is."""
        seen = set()
        while isinstance(node, dict) and (reference := node.get("$ref")):
            if reference in seen or not reference.startswith("#/"):
                raise ValueError(f"$ref {reference!r} must lead to a part of this document")
            seen.add(reference)
            target = self._root
            for part in unquote(reference).split("/")[1:]:
                key = part.replace("~1", "/").replace("~0", "~")
                try:
                    target = target[int(key) if isinstance(target, list) else key]
                except LookupError:
                    raise ValueError(f"$ref {reference!r} leads nowhere") from None
            siblings = {key: value for key, value in node.items() if key != "$ref"}
            node = target | siblings if siblings else target
        return node

    def _find_operation(self, name: str) -> tuple[str, str, JsonObject, JsonObject]:
        """Returns an operation's method, its path, the path's item and the operation itself."""
        known = []
        for path, item in self._root.get("paths", {}).items():
            for method in (m for m in _METHODS if path.startswith("/") and m in item):
                names = item[method].get("operationId"), f"{method.upper()} {path}"
                if name in names:
                    return method, path, item, item[method]
                known.append(names[0] or names[1])
        raise ValueError(f"there is no such operation; {suggest(name, known)}")

    def _describe(
        self,
        method: str,
        path: str,
        item: JsonObject,
        operation: JsonObject,
        base: str | None,
        headers: Mapping[str, str],
    ) -> JsonObject:
        arguments = _Arguments(self)
        places: dict[str, dict[str, str]] = {"path": {}, "query": {}, "header": {}}
        listed = map(
            self.dereference, [*item.get("parameters", ()), *operation.get("parameters", ())]
        )
        fixed_headers = {*_RESERVED_HEADERS, *map(str.lower, headers)}
        for (place, name), parameter in {(p["in"], p["name"]): p for p in listed}.items():
            if place == "header" and name.lower() in fixed_headers:
                continue
            if place == "cookie" and "cookie" in fixed_headers:
                continue
            required = place == "path" or parameter.get("required", False)
            if place in places and (schema := self._parameter_schema(parameter)) is not None:
                places[place][name] = arguments.add(name, schema, required)
            elif required:
                raise ValueError(f"its parameter {name} cannot be sent; declare it under tools")
        base = base or _server_url(operation, item, self._root)
        path = re.sub(r"\{(.+?)\}", lambda match: places["path"][match[1]], path)
        http = {"method": method, "url": base.rstrip("/") + path, "query": places["query"]}
        http["headers"] = places["header"] | dict(headers)
        if "requestBody" in operation:
            body = self.dereference(operation["requestBody"])
            if method != "get":
                self._add_body(body, arguments, http)
            elif body.get("required"):
                raise ValueError("its body cannot be sent with a GET")
        texts = filter(None, (operation.get("summary"), operation.get("description")))
        return {
            "description": "\n".join(dict.fromkeys(text.strip() for text in texts)),
            "parameters": arguments.schema(),
            "level": "read" if method == "get" else "write",
            "http": http,
        }

    def _parameter_schema(self, parameter: JsonObject) -> JsonObject | None:
        """Returns the schema of a parameter's argument, or None if it cannot be sent as described.

        An HTTP tool sends a scalar as text, an object as JSON, and a list as `name=a&name=b`.
        """
        description = parameter.get("description", "")
        if "content" in parameter:
            media_type, media = next(iter(parameter["content"].items()))
            schema = self._media_schema(media_type, self.dereference(media.get("schema", {})))
            return (
                schema | {"description": description}
                if schema is not None and description
                else schema
            )
        declared: JsonObject = self.dereference(parameter.get("schema", {}))
        types = self._types(declared)
        items = self._types(declared, of_items=True)
        style = parameter.get("style", "form" if parameter["in"] == "query" else "simple")
        if style not in _SEPARATORS or "object" in types or items & {"object", "array"}:
            return None
        repeats = parameter["in"] == "query" and parameter.get("explode", style == "form")
        if "array" in types and not repeats:
            description = f"{description} Values are separated by {_SEPARATORS[style]}.".strip()
            declared = {"type": "string"}
        # Where the document allows anything, the schema allows only what can be sent.
        elif not types:
            declared = declared | {"type": [*_SCALARS, "array"] if repeats else _SCALARS}
        if repeats and not items and ("array" in types or not types):
            declared = declared | {"items": declared.get("items", {}) | {"type": _SCALARS}}
        return declared | {"description": description} if description else declared

    def _media_schema(self, media_type: str, schema: JsonObject) -> JsonObject | None:
        """Returns the schema of a value with a media type, or None if the value cannot be sent."""
        types = self._types(schema)
        sendable = {
            "integer",
            "number",
            "boolean",
            "object" if _JSON_MEDIA_TYPE.search(media_type) else "string",
        }
        return schema if types and types <= sendable else None

    def _form_field_schema(self, schema: Json, encoding: JsonObject) -> Json:
        """Returns the schema of a field's argument, or None if it cannot be sent as described."""
        if encoding.keys() & {"style", "explode", "allowReserved"}:
            return self._parameter_schema(encoding | {"in": "query", "schema": schema})
        if media_type := encoding.get("contentType"):
            return self._media_schema(media_type, self.dereference(schema))
        # By default an object is JSON, and each item of a list is a field of the same name.
        return None if "array" in self._types(schema, of_items=True) else schema

    def _types(self, schema: Json, of_items: bool = False) -> set[str]:
        """Returns the types other than null that a schema names for a value, or for its items."""
        found: set[str] = set()
        pending, seen = [schema], set()
        while pending:
            node = pending.pop()
            if id(node) in seen or not isinstance(target := self.dereference(node), dict):
                continue
            seen.add(id(node))
            pending += (p for key in ("allOf", "anyOf", "oneOf") for p in target.get(key, ()))
            if of_items:
                for item in [target.get("items"), *target.get("prefixItems", ())]:
                    found |= self._types(item)
            elif named := target.get("type"):
                found.update([named] if isinstance(named, str) else named)
            elif target.keys() & {"properties", "additionalProperties"}:
                found.add("object")
            elif target.keys() & {"items", "prefixItems"}:
                found.add("array")
        return found - {"null"}

    def _add_body(self, body: JsonObject, arguments: "_Arguments", http: JsonObject) -> None:
        """Adds the body's fields to `arguments`, and the body's template to `http`."""
        json_types = [
            media_type
            for media_type in body["content"]
            if _JSON_MEDIA_TYPE.search(media_type) or "*/*" in media_type
        ]
        if not json_types and _FORM_MEDIA_TYPE not in body["content"]:
            raise ValueError("its body is neither JSON nor a form")
        media_type = json_types[0] if json_types else _FORM_MEDIA_TYPE
        http["encoding"] = "json" if json_types else "form"
        if (
            _JSON_MEDIA_TYPE.search(media_type)
            and media_type != "application/json"
            and "*" not in media_type
        ):
            http["headers"]["Content-Type"] = media_type
        media = body["content"][media_type]
        schema = self.dereference(media.get("schema", {}))
        if "properties" not in schema or schema.keys() & {"allOf", "anyOf", "oneOf"}:
            if not json_types or schema.get("format") == "binary":
                raise ValueError(
                    "its body has no plain fields and cannot be sent; declare it under tools"
                )
            http["body"] = arguments.add("body", schema, body.get("required", False))
            return
        http["body"] = {}
        for name, part in schema["properties"].items():
            if _is_read_only(self, part):
                continue
            required = name in schema.get("required", ())
            encoding = media.get("encoding", {})
            sent = part if json_types else self._form_field_schema(part, encoding.get(name, {}))
            if sent is not None:
                http["body"][name] = arguments.add(name, sent, required)
            elif required:
                raise ValueError(f"its field {name} cannot be sent; declare it under tools")


class _Arguments:
    """Gathers a tool's parameters as plain JSON Schema, with its references in `$defs`."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._properties: JsonObject = {}
        self._required: list[str] = []
        self._definitions: JsonObject = {}
        self._names: dict[str, str] = {}

    def add(self, name: str, schema: Json, required: bool) -> str:
        """Adds an argument, and returns the placeholder that stands for it."""
        name = _unique_name(name, self._properties)
        self._properties[name] = self._convert(self._document.dereference(schema))
        if required:
            self._required.append(name)
        return f"{{{name}}}"

    def schema(self) -> JsonObject:
        optional = {"required": self._required, "$defs": self._definitions}
        whole = {"type": "object", "properties": self._properties, "additionalProperties": False}
        return whole | {key: value for key, value in optional.items() if value}

    def _convert(self, node: Json) -> Json:
        """Converts an OpenAPI schema to plain JSON Schema, without its read-only properties."""
        if isinstance(node, list):
            return [self._convert(part) for part in node]
        if not isinstance(node, dict):
            return node
        schema = {k: v for k, v in node.items() if k not in _DROPPED_KEYWORDS and k[:2] != "x-"}
        if "$ref" in schema:
            schema["$ref"] = self._define(schema["$ref"])
        schema |= {key: self._convert(node[key]) for key in _SUBSCHEMA_KEYWORDS if key in node}
        read_only = [
            n for n, p in node.get("properties", {}).items() if _is_read_only(self._document, p)
        ]
        for key in (key for key in _SCHEMA_MAP_KEYWORDS if key in node):
            schema[key] = {n: self._convert(p) for n, p in node[key].items() if n not in read_only}
        if read_only and "required" in schema:
            schema["required"] = [name for name in schema["required"] if name not in read_only]
        # Convert two forms from OpenAPI 3.0. There an exclusive bound is a boolean beside
        # `minimum` or `maximum`, and `nullable: true` is written instead of the type null.
        for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
            if isinstance(schema.get(flag), bool) and schema.pop(flag):
                schema[flag] = schema.pop(bound)
        return {"anyOf": [schema, {"type": "null"}]} if node.get("nullable") else schema

    def _define(self, reference: str) -> str:
        """Copies a reference's target into `$defs`, and returns the new reference."""
        if reference not in self._names:
            target = self._document.dereference({"$ref": reference})
            name = self._names[reference] = _unique_name(
                reference.split("/")[-1], self._definitions
            )
            self._definitions[name] = {}  # Reserves the name while the parts are converted.
            self._definitions[name] = self._convert(target)
        return f"#/$defs/{self._names[reference]}"


def _unique_name(name: str, taken: JsonObject) -> str:
    name = re.sub(r"\W+", "_", name)
    while name in taken:
        name += "_"
    return name


def _is_read_only(document: Document, schema: Json) -> bool:
    return isinstance(found := document.dereference(schema), dict) and bool(found.get("readOnly"))


def _server_url(*scopes: JsonObject) -> str:
    """Returns the URL of the first server that any of the scopes lists."""
    server: JsonObject = next((scope["servers"][0] for scope in scopes if scope.get("servers")), {})
    url = re.sub(
        r"\{(.+?)\}", lambda m: str(server["variables"][m[1]]["default"]), server.get("url", "")
    )
    if "://" not in url:
        raise ValueError("the document names no server; give the source a `url`")
    return url
