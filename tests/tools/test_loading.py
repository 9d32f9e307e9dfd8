"""What is made of tool sources at load, and which mistakes are found there."""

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
    assert (schema.fault(arguments) is None) == valid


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
        (http(url="http://{id}.shop/"), "cannot choose the host"),
        (http(url="{settings.shop}{id}"), "cannot choose the host"),
        (http(headers={"Host": "{id}"}), "cannot choose Host"),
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


def test_a_tenant_needs_no_values_for_what_it_may_not_use(loaded):
    tenants = {"a": {"tools": []}, "b": {"agents": []}}
    assert list(loaded(**used_by(tenants, url="{settings.shop}/a")).tenants) == ["a", "b"]
