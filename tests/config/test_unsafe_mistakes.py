"""Checks that mistakes which would silently disable a safeguard are refused at load."""

import hashlib
import json

import pytest

from handrail.api.messages import Refusal
from handrail.config import ConfigError, load
from handrail.engine.auth import Access

CARD = {"type": "object", "properties": {"card": {"type": "string"}}}
HTTP = {"url": "http://127.0.0.1:1/pay"}
SLACK = {"kind": "slack", "bot_token": "x", "signing_secret": "$SLACK_SECRET"}
HOOKS = {"secret": "whsec_" + "A" * 32, "allow": ["http://127.0.0.1:1/hooks/*"]}


def loaded(directory, tool=None, agent=None, tenant=None, channels=None):
    config = {
        "models": {"default": {"kind": "openai", "url": "http://127.0.0.1:1/v1"}},
        "tools": {"pay": {"http": HTTP, "parameters": CARD, **(tool or {})}},
        "agents": {"agent": {"tools": ["pay"], **(agent or {})}},
        "tenants": {"acme": tenant or {}},
        "channels": channels or {},
    }
    (directory / "handrail.yaml").write_text(json.dumps(config))
    return load(directory / "handrail.yaml")


@pytest.mark.parametrize(
    ("mistake", "expected"),
    [
        ({"tool": {"sensitive": ["crad"]}}, "did you mean 'card'"),
        ({"tool": {"sensitive": "card"}}, "must be a list"),
        ({"tool": {"parameters": CARD | {"required": ["cards"]}}}, "did you mean 'card'"),
        ({"tool": {"parameters": CARD["properties"]}}, "not a JSON Schema"),
        ({"tool": {"pin": {"card": "user"}}}, "must be tenant, requester"),
        ({"tool": {"http": HTTP | {"headers": {"X": "{{ secrets.key }}"}}}}, "single braces"),
        ({"agent": {"output": {"urgent": "boolean"}}}, "not a JSON Schema"),
        ({"agent": {"output": True}}, "must be a JSON Schema"),
        ({"channels": {"chat": SLACK}}, "signing_secret: this looks like an environment variable"),
        ({"tenant": {"secrets": {"key": "$SHOP_KEY"}}}, "environment variable"),
        ({"tenant": {"budgets": [{"cost": 5, "per": "day"}]}}, "no model has a price"),
        ({"tenant": {"budgets": [{"tokens": 5, "per": "month"}]}}, "such as 30d"),
        ({"tenant": {"webhooks": HOOKS}}, "paths below it"),
        ({"tenant": {"api_keys": ["sha-256:" + "a" * 64]}}, "sha256: must be followed"),
    ],
)
def test_a_mistake_is_named(tmp_path, mistake, expected):
    with pytest.raises(ConfigError, match=expected):
        loaded(tmp_path, **mistake)


@pytest.mark.parametrize("rule", [{"pin": {"card": "requester"}}, {"allow": {"card": ["4*"]}}])
def test_a_rule_on_an_argument_is_not_escaped_under_another_name(tmp_path, rule):
    schema = loaded(tmp_path, tool=rule).programs["agent"].flow.tools["pay"].schema
    assert schema.problem({"card": "41"}) is None
    assert "'Card' was unexpected" in schema.problem({"card": "41", "Card": "55"})


def test_a_short_key_is_refused_even_if_it_is_given_as_its_hash(tmp_path):
    with pytest.raises(ConfigError, match="at least 16 characters"):
        loaded(tmp_path, tenant={"api_keys": ["k" * 15]})
    written = f"sha256:{hashlib.sha256(b'key').hexdigest()}"
    with pytest.raises(Refusal, match="unauthorized"):
        Access(loaded(tmp_path, tenant={"api_keys": [written]}).tenants, None).by_key("Bearer key")


def test_a_hash_in_capitals_is_still_a_hash(tmp_path):
    written = f"sha256:{hashlib.sha256(b'key' * 6).hexdigest()}".upper()
    access = Access(loaded(tmp_path, tenant={"api_keys": [written]}).tenants, None)
    assert access.by_key("Bearer " + "key" * 6).tenant == "acme"
    with pytest.raises(Refusal, match="unauthorized"):
        access.by_key(f"Bearer {written}")
