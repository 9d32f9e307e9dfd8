"""Tests how tool sources are loaded, and which mistakes are found at load."""

import json
from pathlib import Path

import pytest

from handrail.config import ConfigError, load

DOCUMENT = str(Path(__file__).with_name("shop.openapi.yaml"))
URL = "http://127.0.0.1:9000"


@pytest.fixture
def loaded(tmp_path):
    def run(**sections):
        (path := tmp_path / "handrail.yaml").write_text(json.dumps(sections))
        return load(path)

    return run


def api(tools, **source):
    return {"openapi": {"shop": {"document": DOCUMENT, "tools": tools, **source}}}


def http(**endpoint):
    parameters = {"properties": {"id": {}}}
    return {"tools": {"find": {"parameters": parameters, "http": {"url": URL} | endpoint}}}


def mcp(**server):
    return {"mcp": {"desk": {"tools": ["find"], **server}}}


def used_by(tenants, **endpoint):
    return http(**endpoint) | {
        "models": {"default": {"kind": "openai", "url": URL}},
        "agents": {"clerk": {"instructions": "Help.", "tools": ["find"]}},
        "tenants": tenants,
    }


def test_only_a_get_is_a_read_unless_overridden(loaded):
    chosen = {
        "getOrder": None,
        "DELETE /orders/{order-id}": {"name": "cancel", "approval": None},
        "refunds.create": {"level": "critical", "http": {"not_executed": [503]}},
    }
    tools = loaded(**api(chosen)).tools

    levels = {name: tool.level for name, tool in tools.items()}
    assert levels == {"getOrder": "read", "cancel": "write", "refunds_create": "critical"}
    assert tools["getOrder"].description == "Find an order."
    assert tools["cancel"].approval
    assert tools["cancel"].http.url == f"{URL}/v1/orders/{{order_id}}"
    assert tools["refunds_create"].http.not_executed == [503]


@pytest.mark.parametrize(
    ("arguments", "valid"),
    [
        ({"cents": 1, "reason": None, "line": {"parts": [{"sku": "a"}]}}, True),
        ({}, False),
        ({"cents": 0}, False),
        ({"cents": 1, "id": "a"}, False),
        ({"cents": 1, "line": {"parts": [{"sku": 1}]}}, False),
    ],
)
def test_an_operations_schema_keeps_its_meaning(loaded, arguments, valid):
    schema = loaded(**api(["refunds.create"])).tool_data["refunds_create"].schema
    assert (schema.problem(arguments) is None) == valid


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        (
            api(["getOrdr"]),
            "shop.tools.getOrdr: there is no such operation; did you mean 'getOrder'",
        ),
        (api(["upload"]), "neither JSON nor a form"),
        (api(["remote"]), "must lead to a part of this document"),
        (api({"note": {"levl": "read"}}), "did you mean 'level'"),
        (api({"note": {"http": "x"}}), "http must be a mapping"),
        (api([]), "at least 1 item"),
        (api(["note"], document="absent.yaml"), "cannot read"),
        (api(["note"], document="handrail.yaml"), "not an OpenAPI 3 document"),
        (http(url="http://{id}.shop/"), "host cannot be filled"),
        (http(url="{settings.shop}{id}"), "host cannot be filled"),
        (http(headers={"Host": "{id}"}), "Host cannot be filled"),
        (http(headers={"X-A": "a\nb"}), "line break"),
        (http(query={"q": "{di}"}), "the query of the tool needs 'di'"),
        (http(body={"a": ["{secret.key}"]}), "the body of the tool needs 'secret'"),
        (http(method="GET", body={}), "a GET has no body"),
        (mcp(), "either `command` or `url`"),
        (mcp(url=URL + "/{id}"), "only {settings.name}"),
        (mcp(url=URL), "handrail.mcp.json does not describe this server; run `handrail mcp pull`"),
        (used_by({}, url="{settings.shop}/a"), "tenants.default: this tenant has no settings.shop"),
        (
            used_by({"a": {"secrets": {"key": "k"}}, "b": {}}, headers={"X-Key": "{secrets.key}"}),
            "tenants.b: this tenant has no secrets.key, which the tool find needs",
        ),
        (used_by({"a": {"settings": {"shop": "x"}}}, url="{settings.shop}/a"), "must be a URL"),
    ],
)
def test_a_mistake_is_named_at_load(loaded, sections, message):
    with pytest.raises(ConfigError) as raised:
        loaded(**sections)
    (line,) = str(raised.value).splitlines()
    assert message in line


TEXT = {"type": "string"}
TAGS = {"type": "object", "additionalProperties": TEXT}
LIST = {"type": "array", "items": TEXT}


@pytest.fixture
def operation(loaded, tmp_path):
    def load_one(method="post", **described):
        paths = {"/orders": {method: {"operationId": "order", **described}}}
        (tmp_path / "api.json").write_text(json.dumps({"openapi": "3.1.0", "paths": paths}))
        return loaded(**api(["order"], document="api.json", url=URL)).tool_data["order"]

    return load_one


def in_query(required=True, **parameter):
    return {"parameters": [{"name": "x", "in": "query", "required": required, **parameter}]}


def in_form(schema, required=True, **encoding):
    form = {"properties": {"x": schema}, "required": ["x"] * required}
    media = {"schema": form, "encoding": {"x": encoding}}
    return {"requestBody": {"content": {"application/x-www-form-urlencoded": media}}}


@pytest.mark.parametrize(
    ("place", "described"),
    [
        (in_form, {"schema": TAGS, "style": "deepObject", "explode": True}),
        (in_form, {"schema": LIST, "style": "deepObject"}),
        (in_form, {"schema": TAGS, "explode": True}),
        (in_form, {"schema": TAGS, "contentType": "application/xml"}),
        (in_form, {"schema": LIST, "contentType": "application/json"}),
        (in_form, {"schema": TEXT, "contentType": "application/json"}),
        (in_query, {"schema": {"properties": {"a": TEXT}}}),
        (in_query, {"schema": {"allOf": [TAGS]}}),
        (in_query, {"schema": {"type": ["object", "null"]}}),
        (in_query, {"schema": {"type": "array", "items": TAGS}}),
        (in_query, {"schema": LIST, "style": "tabDelimited"}),
        (in_query, {"content": {"application/json": {"schema": LIST}}}),
    ],
)
def test_what_cannot_be_sent_as_described_is_refused_or_left_out(operation, place, described):
    with pytest.raises(ConfigError, match=r"its (field|parameter) x cannot be sent"):
        operation(**place(**described))
    assert operation(**place(required=False, **described)).parameters["properties"] == {}


@pytest.mark.parametrize(
    ("described", "fits", "does_not"),
    [
        (in_form(LIST, explode=False), "a,b", ["a", "b"]),
        (in_form(LIST, style="pipeDelimited"), "a|b", ["a", "b"]),
        (in_form(LIST), ["a", "b"], "a,b"),
        (in_form(TAGS, contentType="application/json"), {"a": "b"}, "a"),
        (in_query(schema={"anyOf": [LIST, {"type": "null"}]}, explode=False), "a,b", ["a", "b"]),
        (in_query(schema={}), ["a", 1], {"a": "b"}),
        (in_query(schema={"type": "array"}), ["a", 1], [{"a": "b"}]),
        (in_query(content={"application/json": {"schema": TAGS}}), {"a": "b"}, "a"),
    ],
)
def test_an_argument_takes_only_what_is_sent_as_described(operation, described, fits, does_not):
    schema = operation(**described).schema
    assert (schema.problem({"x": fits}), bool(schema.problem({"x": does_not}))) == (None, True)


@pytest.mark.parametrize(
    ("method", "content", "message"),
    [
        ("get", {"application/json": {}}, "cannot be sent with a GET"),
        ("post", {"*/*": {"schema": TEXT | {"format": "binary"}}}, "cannot be sent"),
        ("post", {"application/json-seq": {}}, "neither JSON nor a form"),
    ],
)
def test_a_body_that_cannot_be_sent_is_refused(operation, method, content, message):
    with pytest.raises(ConfigError, match=message):
        operation(method, requestBody={"required": True, "content": content})


def test_a_tenant_needs_no_values_for_what_it_may_not_use(loaded):
    tenants = {"a": {"tools": []}, "b": {"agents": []}}
    assert list(loaded(**used_by(tenants, url="{settings.shop}/a")).tenants) == ["a", "b"]
