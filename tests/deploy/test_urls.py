"""Tests how Redis and AMQP URLs are parsed, and how bad ones are refused."""

import click
import pytest

from handrail.cli.commands.options import read_settings
from handrail.store.redis.address import RedisAddress


def test_a_sentinel_url():
    address = RedisAddress.parse("redis+sentinel://app:p%40ss@a:1,b,[::1]:3/tasks/2")
    assert address.primary == {"username": "app", "password": "p@ss", "db": 2}
    assert [(s["host"], s["port"], s["password"]) for s in address.sentinels] == [
        ("a", 1, "p@ss"),
        ("b", 26379, "p@ss"),
        ("::1", 3, "p@ss"),
    ]
    assert (address.name, address.replicas, address.trusted) == ("tasks", 1, False)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("redis://cache", {"host": "cache", "port": 6379, "db": 0}),
        ("REDIS://:a+b@c=@cache:1/3", {"password": "a+b@c=", "port": 1, "db": 3}),
        ("unix://:secret@/run/redis.sock?db=1", {"unix_socket_path": "/run/redis.sock", "db": 1}),
    ],
)
def test_a_plain_url(url, expected):
    assert expected.items() <= RedisAddress.parse(url).primary.items()


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("redis:6379", "must start with redis://"),
        ("redis://:hunter2@a,b", "several hosts only as in redis+sentinel://"),
        ("redis+sentinel://:hunter2@a,b", "must name the primary"),
        ("redis://:hunter2/x@a", "percent-encoded"),
        ("redis://:x?hunter2@a", "percent-encoded"),
        ("redis://:hunter2", "HOST or HOST:PORT"),
        ("redis://a/tasks", "the database must be a whole number"),
        ("redis://a?replicas=-1", "replicas must be a whole number"),
        ("redis://a?replica=1", "no option 'replica'"),
        ("redis://a?durability=no", "must be `trusted`"),
        ("redis://a?ssl_ca_certs=ca.pem", "redis:// has no option 'ssl_ca_certs'"),
        ("rediss://a?ssl_cert_reqs=none", "no option 'ssl_cert_reqs'"),
        ("rediss://a?ssl_ca_certs=absent.pem", "cannot read absent.pem"),
        (f"rediss://a?ssl_ca_certs={__file__}", "ssl_ca_certs must be PEM"),
        ("amqp://u:hunter2/x@a", "percent-encoded"),
        ("amqp://a,b/", "one host"),
        ("amqp://a/?heartbeat=10.5", "whole number of seconds"),
        ("amqp://a/?cafile=ca.pem", "amqp:// has no option 'cafile'"),
        ("amqps://a/?no_verify_ssl=1", "no option 'no_verify_ssl'"),
        (f"amqps://a/?keyfile={__file__}", "keyfile needs certfile"),
        (f"amqps://a/?certfile={__file__}", "certificate and its unencrypted key"),
    ],
)
def test_a_bad_url_is_refused_without_showing_its_password(url, cause):
    urls = (url, "redis://a") if url.startswith("amqp") else ("amqp://a", url)
    with pytest.raises(click.BadParameter) as refusal:
        read_settings(*urls, "handrail", "10s", None)
    assert cause in refusal.value.message
    assert "hunter2" not in refusal.value.message


def test_a_secret_may_end_in_a_newline():
    settings = read_settings(
        "amqp://a/v\r\n", "redis+sentinel://a/tasks\n", "handrail", "10s", None
    )
    assert (settings.amqp_url, RedisAddress.parse(settings.redis_url).name) == (
        "amqp://a/v",
        "tasks",
    )
