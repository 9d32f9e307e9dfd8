"""Tests mutual TLS to Redis and RabbitMQ, with a private certificate authority."""

import asyncio
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import trustme
from yarl import URL

from handrail.bus import Broker
from handrail.dev.processes import free_port
from handrail.dev.servers import RABBIT_USER, RabbitServer, RedisServer
from handrail.store import StoreUnavailable
from handrail.store.redis.connection import Connection
from support.rig import Rig
from support.sentinel import DURABLE, NAME, PASSWORD, Member, Sentinel, monitoring


class TlsRabbit(RabbitServer):
    def _write_configuration(self):
        super()._write_configuration()
        self._write("enabled_plugins", "[rabbitmq_auth_mechanism_ssl].\n")


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    directory, authority = tmp_path_factory.mktemp("pem"), trustme.CA()
    server = authority.issue_cert("127.0.0.1")
    client = authority.issue_cert("services.example", common_name=RABBIT_USER)
    blobs = {
        "ca": authority.cert_pem,
        "other_ca": trustme.CA().cert_pem,
        "server": server.private_key_and_cert_chain_pem,
        "cert": client.cert_chain_pems[0],
        "key": client.private_key_pem,
    }
    for name, blob in blobs.items():
        blob.write_to_path(directory / name)
    return SimpleNamespace(**{name: str(directory / name) for name in blobs})


def redis_tls(pem):
    return (
        f"tls-cert-file {pem.server}",
        f"tls-key-file {pem.server}",
        f"tls-ca-cert-file {pem.ca}",
    )


def redis_options(pem):
    return {"ssl_ca_certs": pem.ca, "ssl_certfile": pem.cert, "ssl_keyfile": pem.key}


@pytest.fixture(scope="module")
def servers(pem, tmp_path_factory):
    directory, amqps, rediss = tmp_path_factory.mktemp("tls"), free_port(), free_port()
    redis = RedisServer(directory / "redis", f"tls-port {rediss}", *redis_tls(pem))
    settings = {
        "listeners.ssl.default": f"127.0.0.1:{amqps}",
        "ssl_options.cacertfile": pem.ca,
        "ssl_options.certfile": pem.server,
        "ssl_options.keyfile": pem.server,
        "ssl_options.verify": "verify_peer",
        "ssl_options.fail_if_no_peer_cert": "true",
        "auth_mechanisms.1": "PLAIN",
        "auth_mechanisms.2": "EXTERNAL",
        "ssl_cert_login_from": "common_name",
    }
    rabbit = TlsRabbit(directory / "rabbit", settings)
    files = {"cafile": pem.ca, "certfile": pem.cert, "keyfile": pem.key}
    try:
        rabbit.start()
        redis.start()
        yield SimpleNamespace(
            amqp_url=str(URL(rabbit.url).with_scheme("amqps").with_port(amqps) % files),
            redis_url=str(
                URL(redis.url).with_scheme("rediss").with_port(rediss) % redis_options(pem)
            ),
        )
    finally:
        rabbit.kill()
        redis.kill()


async def reach(server, url):
    if server == "amqp":
        return await (await Broker(url, "test").connect("test")).close()
    connection = Connection(url, "test")
    try:
        await connection.open()
        return await connection.command("CONFIG", "GET", "tls-port")
    finally:
        await connection.close()


async def test_a_task_runs_over_tls(rig):
    await rig.start(workers=0)
    await rig.spawn("worker")
    caller = await rig.amqp()
    assert (await caller.ask("tasks", {"agent": "agent", "input": "Go."}))["status"] == "succeeded"


async def test_a_certificate_can_be_the_login_at_the_broker(servers, world, tmp_path):
    url = URL(servers.amqp_url).with_user(None) % {"auth": "external"}
    by_certificate = SimpleNamespace(amqp_url=str(url), redis_url=servers.redis_url)
    async with Rig(by_certificate, world, tmp_path) as rig:
        await rig.start()
        reply = await (await rig.amqp()).ask("tasks", {"agent": "agent", "input": "Go."})
        assert reply["status"] == "succeeded"


@pytest.mark.parametrize("server", ["amqp", "redis"])
@pytest.mark.parametrize(
    ("flaw", "cause"),
    [
        ("no authority", "certificate verify failed"),
        ("another authority", "certificate verify failed"),
        ("another name", "Hostname mismatch"),
        ("no certificate", ""),  # The server may send a TLS alert or just disconnect.
    ],
)
async def test_a_peer_without_a_trusted_certificate_is_refused(servers, pem, server, flaw, cause):
    url = URL(getattr(servers, f"{server}_url"))
    authority, certificate, key = url.query
    flawed = {
        "no authority": url.without_query_params(authority),
        "another authority": url % {authority: pem.other_ca},
        "another name": url.with_host("localhost"),
        "no certificate": url.without_query_params(certificate, key),
    }[flaw]
    (error,) = await asyncio.gather(reach(server, str(flawed)), return_exceptions=True)
    assert isinstance(error, OSError | StoreUnavailable)
    assert cause in str(error)


async def test_sentinels_are_asked_over_tls(pem, tmp_path):
    primary, watching = free_port(), free_port()
    tls = (*redis_tls(pem), "tls-replication yes")
    members = [
        Member(tmp_path / "primary", f"tls-port {primary}", *tls, *DURABLE),
        Sentinel(tmp_path / "sentinel", f"tls-port {watching}", *tls, *monitoring(primary, 1)),
    ]
    url = URL(f"rediss+sentinel://:{PASSWORD}@127.0.0.1:{watching}/{NAME}") % redis_options(pem)
    with ExitStack() as stack:
        for member in members:
            stack.callback(member.kill)
            member.start()
        assert int((await reach("redis", str(url)))[b"tls-port"]) == primary
        with pytest.raises(StoreUnavailable, match="certificate verify failed"):
            await reach("redis", str(url % {"ssl_ca_certs": pem.other_ca}))
