"""Tests who can sign in to the console, and what they can see."""

import pytest

from handrail.dev.processes import free_port
from support.rig import ACME, KEYS
from support.waiting import until
from support.world import calls, says

PAGES = ["/", "/tasks", "/task?task=t", "/event?task=t", "/request?task=t&id=x", "/fleet", "/tools"]
BANK = {"operators": {"alice": {"api_key": "bank-key-0123456789"}}}


@pytest.fixture
async def asked(rig, world):
    world.script(calls("pay_acme", to="Acme's payee"), says("Paid."))
    await rig.start(rig.tool("pay_acme", "critical"), tenants={"acme": ACME, "bank": BANK})
    return await rig.submit()


async def is_signed_in(visitor):
    return 'action="sign-in"' not in await visitor.text("/")


async def test_only_an_operators_key_opens_anything(rig, asked, visit):
    stranger = await visit(None)
    assert [(await stranger.sign_in(key)).status_code for key in ("", "错", "app")] == [403] * 3
    for path in PAGES:
        page = await stranger.get(path)
        assert ('action="sign-in"' in page.text, "pay_acme" in page.text) == (True, False), path
        policy = page.headers["Content-Security-Policy"]
        assert ("default-src 'none'" in policy, "unsafe" in policy) == (True, False)
    assert (await stranger.decide(asked, "approve")).status_code == 401
    ticket = await stranger.http.post(
        "/ticket", headers={"Authorization": "Bearer alice-key-0123456789"}
    )
    assert ticket.status_code == 401
    assert await rig.events("intervened") == []


async def test_a_form_needs_the_token_of_its_own_session(rig, asked, visit):
    alice, bob, stranger = await visit(), await visit("bob"), await visit(None)
    for alice.csrf in ("", bob.csrf):
        assert (await alice.decide(asked, "approve")).status_code == 403
        assert (await alice.post("/sign-out")).status_code == 403
    assert (await stranger.post("/sign-in", key=KEYS["bob"])).status_code == 403
    assert (await is_signed_in(alice), await is_signed_in(stranger)) == (True, False)
    assert await rig.events("intervened") == []


async def test_a_session_holds_on_every_replica_until_it_is_ended(rig, asked, visit):
    alice, bob, copy = await visit(), await visit("bob"), await visit(None)
    copy.http.cookies = dict(alice.http.cookies)
    rig.ports["intervention"] = free_port()
    bob.http.base_url = copy.http.base_url = (await rig.run("intervention")).url
    assert (await is_signed_in(copy), await is_signed_in(bob)) == (True, True)
    stored = [k + await rig.redis.get(k) for k in await rig.redis.keys(rig.key("session:*"))]
    secrets = [*alice.http.cookies.values(), KEYS["alice"]]
    assert (len(stored), [s for s in secrets if s.encode() in b"".join(stored)]) == (2, [])

    await alice.post("/sign-out")
    assert (await is_signed_in(copy), await is_signed_in(bob)) == (False, True)
    without_bob = ACME | {"operators": ACME["operators"] | {"bob": {}}}
    await rig.reconfigure(rig.tool("pay_acme", "critical"), tenants={"acme": without_bob})
    assert (await bob.decide(asked, "approve")).status_code == 401


@pytest.mark.parametrize("removed", ["by a reload", "by a restart"])
async def test_a_session_does_not_return_with_its_key(rig, visit, removed):
    rig.configure()
    replica = await rig.run("intervention")
    alice, bob = await visit(), await visit("bob")
    without_bob = {"acme": ACME | {"operators": ACME["operators"] | {"bob": {}}}}
    if removed == "by a reload":
        await rig.reconfigure(tenants=without_bob)
    else:
        await replica.stop()
        rig.apps.clear()
        rig.configure(tenants=without_bob)
        await rig.run("intervention")

    async def one_key_has_sessions():
        return await rig.redis.hlen(rig.key("generations")) == 1

    await until(one_key_has_sessions)  # Bob opens no page while his key is gone.
    await rig.reconfigure()
    again = await visit("bob")
    assert [await is_signed_in(visitor) for visitor in (alice, bob, again)] == [True, False, True]


async def test_wrong_sign_ins_are_throttled_and_lock_nobody_out(rig, visit, caplog):
    rig.configure()
    await rig.run("intervention")
    stranger = await visit(None)
    answers = [await stranger.sign_in(f"a-guess-at-the-key-{n}") for n in range(22)]
    assert [answer.status_code for answer in answers] == [403] * 20 + [429] * 2
    assert 1 <= int(answers[-1].headers["Retry-After"]) <= 60
    logged = [(r.event, r.route) for r in caplog.records if hasattr(r, "route")]
    assert logged == [("unauthorized", "/sign-in"), ("wrong_keys_throttled", "/sign-in")]
    assert "a-guess" not in caplog.text
    assert await is_signed_in(await visit())


@pytest.mark.parametrize(("origin", "is_secure"), [("https://a.test", True), ("http://a", False)])
async def test_the_cookie_is_kept_from_scripts_and_plain_http(rig, visit, origin, is_secure):
    rig.configure()
    await rig.run("intervention")
    visitor = await visit(None)
    visitor.http.headers["Origin"] = origin
    flags = set((await visitor.sign_in("alice")).headers["Set-Cookie"].split("; ")[1:])
    assert flags == {"HttpOnly", "SameSite=Lax", *["Secure"] * is_secure}


async def test_another_tenants_operator_sees_and_settles_nothing(rig, world, asked, visit):
    assert await rig.client().approve("t")
    await rig.at_rest()
    waiting, ours, theirs = (
        await rig.submit(task_id="u"),
        await visit(),
        await visit("bank-key-0123456789"),
    )

    async def is_shown(visitor, path):
        return "pay_acme" in (await visitor.get(path)).text

    for path in ("/fleet", "/", "/tasks", "/task?task=t", "/event?task=t&n=1", "/request?task=u"):
        ours.http.follow_redirects = theirs.http.follow_redirects = True
        await until(lambda path=path: is_shown(ours, path))
        assert not await is_shown(theirs, path), path
    assert (await theirs.decide(waiting, "approve")).status_code == 404
    assert (await theirs.post("/task", {"task": "u"})).status_code == 404
    assert await rig.events("intervened", task_id="u") == []
