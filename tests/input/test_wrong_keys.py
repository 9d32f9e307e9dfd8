"""Tests that wrong keys are throttled and logged, without delaying a right key."""

import pytest

from handrail.service import wrong_keys
from handrail.service.wrong_keys import Throttled, WrongKeys
from support.rig import KEYS


@pytest.mark.parametrize(
    ("service", "path"), [("intake", "/v1/tasks"), ("intervention", "/v1/pauses")]
)
async def test_wrong_keys_are_throttled_and_lock_nobody_out(rig, caplog, service, path):
    rig.configure()
    replica = await rig.run(service)
    sample = 'handrail_wrong_keys_total{result="throttled"}'
    before = await rig.metric(replica, sample)

    def get(key):
        return rig.http.get(replica.url + path, headers={"Authorization": f"Bearer {key}"})

    answers = [await get(f"a-guess-at-the-key-{n}") for n in range(40)]
    assert [answer.status_code for answer in answers] == [401] * 20 + [429] * 20
    assert answers[-1].json()["reason"] == "too_many_wrong_keys"
    assert 1 <= int(answers[-1].headers["Retry-After"]) <= 60
    assert (await get(KEYS["alice"])).status_code == 200
    assert (await get("a-guess-after-a-right-key")).status_code == 429

    logged = [vars(record) for record in caplog.records if record.name == wrong_keys.__name__]
    assert [(line["event"], line["address"], line["route"]) for line in logged] == [
        ("unauthorized", "127.0.0.1", path),
        ("wrong_keys_throttled", "127.0.0.1", path),
    ]
    assert "a-guess" not in str(logged)
    assert await rig.metric(replica, sample) - before == 21


def retry_after(keys, address):
    try:
        keys.count(address, "/v1/tasks")
    except Throttled as refusal:
        return int(refusal.headers["Retry-After"])
    return None


def test_each_address_has_its_own_allowance_for_a_minute():
    now = 0.0
    keys = WrongKeys(lambda: now)
    assert [retry_after(keys, f"2001:db8::{n}") for n in range(21)] == [None] * 20 + [60]
    now = 59.5
    assert [retry_after(keys, other) for other in ("2001:db8:0:1::1", "192.0.2.1")] == [None] * 2
    assert retry_after(keys, "2001:db8::1") == 1
    now = 60
    assert retry_after(keys, "2001:db8::1") is None


def test_many_addresses_fill_neither_the_memory_nor_the_log(caplog, monkeypatch):
    monkeypatch.setattr(wrong_keys, "MAX_ADDRESSES", 100)
    keys = WrongKeys(lambda: 0)
    waits = [retry_after(keys, f"192.0.2.{n}") for n in range(250)]
    assert waits == [None] * 120 + [60] * 130
    assert (len(keys._counts), len(caplog.records)) == (101, wrong_keys.MAX_LOG_LINES)
