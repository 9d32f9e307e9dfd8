"""Checks signatures and encryption against test vectors, which are not in this repository.

HANDRAIL_CHAT_DATA names a folder with a file `<vendor>.json` for each of wecom, feishu, dingtalk,
slack and standard-webhooks. Each file is `{"vectors": [{"name": ..., ...}]}`, with the names and
fields that the tests below use.

Most vectors are examples from the vendors' callback documentation and SDKs. The card clicks and
`full_32_byte_pad` were computed from the documented formulas, and are not captured traffic.
"""

import json
import os
from datetime import UTC, datetime
from pathlib import Path

import aiohttp
import pytest
from yarl import URL

from handrail.channels import feishu
from handrail.channels.signed import headers_for
from handrail.channels.wecom.crypto import CallbackCipher

FOLDER = os.environ.get("HANDRAIL_CHAT_DATA")
pytestmark = pytest.mark.skipif(
    not FOLDER,
    reason="needs test vectors for chat signatures and encryption, which come from the "
    "documentation and SDKs of WeCom, Feishu, DingTalk, Slack and Standard Webhooks; set "
    "HANDRAIL_CHAT_DATA to a folder that has them as tests/channels/test_vectors.py describes",
)


def vector(vendor, name):
    vectors = json.loads(Path(FOLDER, f"{vendor}.json").read_text())["vectors"]
    return next(entry for entry in vectors if entry["name"] == name)


async def replay(harness, v, method, query="", **options):
    harness.host.skew += int(v["timestamp"]) * 1000 - harness.host.now()
    url = URL(f"{harness.chat.callback_url}?{query}", encoded=True)
    async with aiohttp.request(method, url, **options) as response:
        return response.status, await response.text()


@pytest.mark.parametrize(
    "vendor, name",
    [
        ("wecom", "url_verification"),
        ("wecom", "xml_text_message"),
        ("wecom", "encrypt_multibyte"),
        ("wecom", "app_card_click"),
        ("wecom", "robot_card_click_empty_receive_id"),
        ("wecom", "full_32_byte_pad"),
        ("dingtalk", "event_subscription_crypto_not_used_for_cards"),
    ],
)
def test_wecom_cipher(vendor, name):
    v = vector(vendor, name)
    cipher = CallbackCipher(v.get("token", ""), v["encoding_aes_key"], v["receive_id"])
    plain = v["plaintext"]
    assert cipher.encrypt(plain.encode(), bytes.fromhex(v["random_prefix_hex"])) == v["ciphertext"]
    if "msg_signature" in v:
        assert cipher.decrypt(v, v["ciphertext"]).decode() == plain


async def wecom_for(start, v, agent_id):
    keys = {"token": v["token"], "encoding_aes_key": v["encoding_aes_key"]}
    return await start("wecom_app", corp_id=v["receive_id"], agent_id=agent_id, **keys)


async def test_wecom_url_verification(start):
    v = vector("wecom", "url_verification")
    harness = await wecom_for(start, v, 218)
    assert await replay(harness, v, "GET", v["query_string"]) == (200, v["plaintext"])


@pytest.mark.parametrize(
    "name, agent_id, is_click",
    [("xml_text_message", 218, False), ("app_card_click", 1000002, True)],
)
async def test_wecom_callback(start, caplog, name, agent_id, is_click):
    harness = await wecom_for(start, v := vector("wecom", name), agent_id)
    query = "&".join(f"{key}={v[key]}" for key in ("msg_signature", "timestamp", "nonce"))
    body = f"<xml><Encrypt>{v['ciphertext']}</Encrypt></xml>"
    assert await replay(harness, v, "POST", query, data=body) == (200, "")
    assert ("'alice' was not applied: unknown_card" in caplog.text) is is_click


def test_feishu_cipher():
    v = vector("feishu", "decrypt")
    assert feishu.decrypt(v["encrypt_key"], v["ciphertext"]).decode() == v["plaintext"]


async def test_feishu_callback(start):
    v = vector("feishu", "signed_card_click")
    harness = await start(
        "feishu", **{key: v[key] for key in ("encrypt_key", "verification_token")}
    )
    headers = {
        "X-Lark-Request-Timestamp": v["timestamp"],
        "X-Lark-Request-Nonce": v["nonce"],
        "X-Lark-Signature": v["signature"],
    }
    assert await replay(harness, v, "POST", data=v["body"], headers=headers) == (200, "{}")


async def test_slack_callback(start):
    v = vector("slack", "request_signature")
    harness = await start("slack", signing_secret=v["signing_secret"])
    headers = {"X-Slack-Request-Timestamp": v["timestamp"], "X-Slack-Signature": v["signature"]}
    assert await replay(harness, v, "POST", data=v["body"], headers=headers) == (200, "")


def test_standard_webhooks_signature():
    v = vector("standard-webhooks", "v1_signature")
    now = datetime.fromtimestamp(int(v["timestamp"]), UTC)
    assert headers_for(v["secret"], v["id"], v["body"].encode(), now) == {
        f"webhook-{key}": v[key] for key in ("id", "timestamp", "signature")
    }
