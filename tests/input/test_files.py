"""Tests that any file either loads or is refused with a reason."""

import json
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from handrail.config import ConfigError, load
from handrail.config.documents import MAX_FILE_BYTES, parse_yaml
from handrail.config.tenants import read_rate
from handrail.core.drivers.interpolation import fill
from handrail.core.fold import replay
from handrail.core.model import events as ev
from handrail.sdk.fields import millis
from handrail.sdk.placeholders import Filler
from handrail.util.jinja import render, require_template
from handrail.util.json_schema import Schema, require_schema
from support.fuzz import capped, cases, damaged, made_of, values

SHOP = (Path(__file__).parent.parent / "tools" / "shop.openapi.yaml").read_text()
IMPORT = {"document": "shop.yaml", "tools": ["getOrder", "refunds.create", "note"]}
PARAMETERS = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "properties": {
        "id": {"$ref": "#/$defs/id"},
        "n": {
            "multipleOf": 0.5,
            "enum": [1],
            "items": {"anyOf": [{"$ref": "#"}]},
            "uniqueItems": True,
        },
    },
    "patternProperties": {"^x": {"format": "date"}},
    "additionalProperties": False,
    "required": ["id"],
    "$defs": {"id": {"type": "string", "pattern": "^a$"}},
}
CONFIG = {
    "models": {"default": {"kind": "tgi", "url": ["http://127.0.0.1:1"], "price": {"input": 1}}},
    "tools": {
        "pay": {
            "http": {"url": "http://127.0.0.1:1/{id}", "headers": {"K": "{secrets.k}"}, "body": {}},
            "parameters": {"properties": {"id": {}}},
            "approval": {"approvers": ["desk"], "card": "{id}", "via": "bot", "expires_in": "5m"},
            "undo": {"http": {"url": "http://127.0.0.1:1"}},
            "allow": {"id": ["a*"]},
        }
    },
    "mcp": {
        "desk": {
            "command": ["x"],
            "tools": {"look": {"parameters": {}, "undo": {"mcp": {"tool": "a"}}}},
        }
    },
    "agents": {
        "a": {"instructions": "{{ input }}", "tools": ["pay"], "output": {"type": "object"}}
    },
    "tenants": {
        "acme": {
            "api_keys": [{"key": "k" * 16, "role": "r"}],
            "roles": {"r": {"tools": ["pay"]}},
            "operators": {"alice": {"accounts": {"bot": "a"}}},
            "groups": {"desk": ["alice"]},
            "quotas": {"pay": "5/s"},
            "budgets": [{"per": "day", "cost": 1}],
            "secrets": {"k": "v"},
        }
    },
    "channels": {"bot": {"kind": "wecom_webhook", "keys": {"acme": "k"}, "timezone": "UTC"}},
}


@pytest.fixture
def read(tmp_path):
    def write_and_load(config, **files):
        (tmp_path / "handrail.yaml").write_text(
            config if isinstance(config, str) else json.dumps(config)
        )
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        return load(tmp_path / "handrail.yaml")

    return write_and_load


def test_the_undamaged_configuration_is_valid(read):
    assert list(read(CONFIG).programs) == ["a"]


@cases(60)
@given(damaged(CONFIG))
def test_a_damaged_configuration_raises_only_its_own_error(read, config):
    with suppress(ConfigError):
        assert all(program.flow_hash for program in read(config).programs.values())


@cases(60)
@given(damaged(parse_yaml(SHOP.encode())), values)
def test_a_damaged_openapi_document_gives_usable_tools_or_an_error(read, document, arguments):
    config = {"openapi": {"shop": IMPORT | {"document": "shop.json"}}}
    with suppress(ConfigError):
        for tool in read(config, **{"shop.json": json.dumps(document)}).tools.values():
            assert Schema(tool.parameters).problem({"line": arguments, "unknown": 1})


def test_an_openapi_document_from_a_web_page_is_the_same(read):
    clean, pasted = (
        read({"openapi": {"shop": IMPORT}}, **{"shop.yaml": text}).tools
        for text in (SHOP, SHOP.replace("  ", "\xa0\xa0").replace(": ", ":\xa0"))
    )
    assert pasted == clean


@cases(300)
@given(
    made_of(
        *"\n -:[]{},#|>?\"'\t\xa0=",
        *("a: ", "&a ", "*a", "<<: ", "!!int ", "!!bool ", "!!set ", "!!map ", "!!float ", "!x "),
        *(
            "0x_",
            "1e999",
            ".nan",
            "2027-13-01",
            '"\\ud83d"',
            '"\\U99999999"',
            "%YAML 1.1\n",
            "---\n",
        ),
    )
)
def test_any_text_is_json_data_or_a_value_error(text):
    try:
        data = parse_yaml(text.encode())
    except ValueError:
        return
    assert json.loads(json.dumps(data, allow_nan=False, ensure_ascii=False).encode()) == data


def laughs(line):
    return "a0: &a0 {k: v}\n" + "".join(
        line.format(n=n + 1, items=f"*a{n}, " * 9) for n in range(30)
    )


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (laughs("a{n}: &a{n} [{items}]\n"), "aliases may add at most"),
        (laughs("a{n}: &a{n} {{<<: [{items}]}}\n"), "aliases may add at most"),
        ("models: &a {m: *a}", "an anchor that holds itself"),
        ("- " * 100_000, "100 levels"),
        ("retention: " + "9" * 100_000, "ten years"),
        ("retention: " + "9" * 100_000 + "x", "not a duration"),
    ],
    ids=["aliases", "merges", "circle", "depth", "digits", "no unit"],
)
def test_a_file_past_a_limit_is_refused_within_a_cap(read, text, complaint):
    with capped(), pytest.raises(ConfigError, match=complaint):
        read(text)


def test_a_huge_file_is_not_read_to_its_end(tmp_path):
    with (path := tmp_path / "sparse.yaml").open("wb") as file:
        file.truncate(64 * MAX_FILE_BYTES)
    with capped(), pytest.raises(ConfigError, match="at most 32 MiB"):
        load(path)


@cases(200)
@given(damaged(PARAMETERS), damaged({"id": "a", "n": [{"id": "a"}, 1], "x": "2027-01-02"}))
def test_a_schema_that_loads_can_validate_any_value(schema, value):
    try:
        require_schema(schema if isinstance(schema, dict) else {})
    except ValueError:
        return
    assert Schema(schema if isinstance(schema, dict) else {}).problem(value) != ""


@cases(200)
@given(made_of(*"0159. /-e,", "ms", "s", "m", "h", "d", "w", "minute", "٣", "9" * 400, longest=6))
def test_any_duration_or_rate_is_in_range_or_a_value_error(text):
    with suppress(ValueError):
        assert 1 <= millis(text) <= millis("3650d")
    with suppress(ValueError):
        assert min(read_rate(text)) >= 1


@cases(50)
@given(st.integers(1, 999), st.integers(0, 59), st.integers(0, 999), st.sampled_from(["", " "]))
def test_the_parts_of_a_duration_add_up(hours, minutes, rest, gap):
    text = f"{hours}h{gap}{minutes}{gap}m{gap}{rest / 1000:.3f}s"
    assert read_rate(f"7{gap}/{gap}{text}") == (7, (hours * 60 + minutes) * 60_000 + rest)


templates = made_of(
    *"{}[]()|.'/ ",
    *("{{ ", " }}", "{% ", " %}", "{#", "input", "{a}", "{why[s]}", "{secrets.k}", "__class__"),
    *("if ", "endif", "for a in ", "endfor", "include ", "1/0", "|nothing", "break", "9" * 5000),
)


@cases(200)
@given(templates, values)
def test_any_template_renders_or_is_a_value_error(source, value):
    with suppress(ValueError):
        assert "<class" not in render(require_template(source, ("input",)), {"input": value})


@cases(100)
@given(templates)
def test_inserted_text_is_never_filled_in_again(text):
    task = replay(
        [
            ev.TaskAccepted(
                tenant="acme",
                task_id="t",
                agent="a",
                run_id="run",
                flow="flow",
                step="s",
                state={"a": text},
            )
        ]
    )
    assert fill("<{a}>", task) == f"<{text}>"
    assert Filler({"a": text}, {}, {"k": "secret"}).json(["{a}", "<{a}>"]) == [text, f"<{text}>"]
