"""Tests HTTP tools, OpenAPI operations, tenants' own values and isolated functions."""

import json
import logging
from pathlib import Path

import psutil
import pytest
from aiohttp import web

from handrail.config import ConfigError
from support.rig import ACME
from support.waiting import until
from support.world import World, calls, says

pytestmark = pytest.mark.usefixtures("no_leftovers")

SECRET = 'sk/9f"8e 7d+密6c'
WITH_SECRET = {"acme": ACME | {"secrets": {"key": SECRET}, "settings": {"region": "north"}}}

PYTHON = """
    import os, pathlib, subprocess, sys
    import handrail

    HERE = pathlib.Path(__file__).parent
    calls = []

    def act(ctx: handrail.Context, how: str):
        key = ctx.secrets["key"]
        calls.append(how)
        match how:
            case "return":
                return {key: [f"{ctx.settings['region']} {key}"]}
            case "refuse":
                raise handrail.ToolError("x" * 492 + key)
            case "raise":
                raise KeyError(key) from OSError(key.encode())
            case "print":
                print(key)
                return [os.getpid(), len(calls), ctx.now().year > 2000]
            case "object":
                return object()
            case "exit":
                os._exit(3)
            case "spin":
                child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
                (HERE / "pids").write_text(f"{os.getpid()} {child.pid}")
                sum(range(10**12))  # Never lets go of the interpreter.

    def find(how: str):
        return "It landed." if how == "exit" else None

    near = handrail.tool(act, name="near", level="read", needs=["secrets.key"])
    apart = handrail.tool(act, name="apart", level="read", isolated=True, retries=0)
    write = handrail.tool(act, name="write", isolated=True, timeout="1s")
    settled = handrail.tool(act, name="settled", isolated=True, timeout="1s", reconcile=find)
"""


def schema(*names):
    return {"properties": {name: {} for name in names}}


def told(world):
    return [m["content"] for m in world.prompts[-1]["messages"] if m["role"] == "tool"]


async def start_python(rig, **sections):
    agent = {"tools": ["near", "apart", "write", "settled"], "limits": {"errors": 10}}
    await rig.start(python=PYTHON, agent=agent, **{"tenants": WITH_SECRET} | sections)


async def everything_kept(rig, world, caplog):
    return json.dumps([await rig.events(), world.prompts]) + caplog.text


async def test_each_argument_is_escaped_for_its_place(rig, world):
    text = 'a&b="c"\r\nX-Extra: {secrets.key} 单'
    http = {
        "query": {"q": "{text}", "tag": "{tags}", "skipped": "{absent}", "v": "2"},
        "headers": {"X-Note": "<{text}>", "X-Skipped": "{absent}"},
        "body": {"note": {"text": "<{text}>", "tags": "{tags}", "skipped": "{absent}"}, "n": 1},
    }
    world.script(calls("send", text=text, tags=["a", 2]), says("Done."))
    tool = rig.tool("send", http=http, parameters=schema("text", "tags", "absent"))
    await rig.start(tool, tenants=WITH_SECRET)
    await rig.submit()

    (request,) = world.requests
    assert list(request.http.query.items()) == [("q", text), ("tag", "a"), ("tag", "2"), ("v", "2")]
    assert request.body == {"note": {"text": f"<{text}>", "tags": ["a", 2]}, "n": 1}
    declared = {name: value for name, value in request.http.headers.items() if name[:2] == "X-"}
    assert declared == {"X-Note": '<a&b="c"%0D%0AX-Extra: {secrets.key} %E5%8D%95>'}


async def test_a_reply_is_capped_and_an_undo_may_be_addressed_by_the_result(rig, world):
    tools = rig.tool("big", "read", http={"max_bytes": 5}) | rig.tool("pay", "critical")
    tools |= rig.tool("hold", undo="release/{result.id}")
    world.tools["hold"] = lambda _: {"id": "h/1"}
    world.script(calls("big"), calls("hold"), calls("pay"))
    await rig.start(tools)
    await rig.submit()
    await rig.client().abort("t")
    await rig.reaches("aborted")

    assert "over 5 bytes" in told(world)[0]
    assert world.requests_to("release")[0].http.raw_path == "/tools/release/h%2F1"


async def test_openapi_operations_are_called_as_described(rig):
    seen = []

    async def shop(request):
        headers = {name: value for name, value in request.headers.items() if name[:2] == "X-"}
        seen.append((request.method, request.raw_path, headers, await request.text()))
        return web.json_response({})

    rig.world.script(
        calls("getOrder", order_id="A/1", expand=["a", "b"], fields="c,d", X_Trace="7"),
        calls("refunds_create", cents=5, reason=None),
        calls("note", text="a&b"),
        says("Done."),
    )
    runner = web.ServerRunner(web.Server(shop))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    source = {
        "document": str(Path(__file__).parents[1] / "tools/shop.openapi.yaml"),
        "url": f"http://127.0.0.1:{runner.addresses[0][1]}/",
        "headers": (key := {"X-Api-Key": "shop-key"}),
        "tools": ["getOrder", "refunds.create", "note"],
    }
    await rig.start(
        openapi={"shop": source}, agent={"tools": ["getOrder", "refunds_create", "note"]}
    )
    await rig.submit()
    await runner.cleanup()

    assert seen == [
        ("GET", "/orders/A%2F1?expand=a&expand=b&fields=c,d", key | {"X-Trace": "7"}, ""),
        ("POST", "/refunds", key, '{"cents":5,"reason":null}'),
        ("POST", "/notes", key, "text=a%26b"),
    ]


async def test_each_tenant_reaches_its_own_server_with_its_own_secret(rig, world):
    http = {
        "method": "GET",
        "url": "{settings.shop}/tools/find?account={secrets.key}",
        "headers": {"Authorization": "Bearer {secrets.key}"},
    }
    world.script(calls("find", account="another"), says("Done."))
    async with World() as other:
        shops = {"a": world, "b": other}
        tenants = {
            name: {
                "api_keys": [name],
                "settings": {"shop": f"{shop.url}/"},
                "secrets": {"key": f"{name}&key"},
            }
            for name, shop in shops.items()
        }
        await rig.start(rig.tool("find", "read", http=http), tenants=tenants)
        for name, shop in shops.items():
            await rig.client(name).submit("agent", "Go.", wait=30)
            (request,) = shop.requests
            assert list(request.http.query.items()) == [("account", f"{name}&key")]
            assert request.http.headers["Authorization"] == f"Bearer {name}&key"


@pytest.mark.parametrize("status", [200, 400, 500])
async def test_a_secret_that_a_service_echoes_is_hidden(rig, world, status):
    def echo(request):
        headers = request.http.headers
        sent = [headers[name] for name in ("Accept", "X-Own", "X-Shop")]
        token = headers["Authorization"].split()[1]
        return web.json_response([*sent, token, request.http.raw_path, SECRET], status=status)

    headers = {"Authorization": "Bearer tok-9f", "X-Shop": "shop-9f-8e", "X-Own": "{secrets.key}"}
    http = {"headers": headers | {"Accept": "text/plain"}, "query": {"k": "{secrets.key}"}}
    world.tools["echo"] = echo
    world.script(calls("echo"), says("Done."))
    await rig.start(rig.tool("echo", http=http, timeout="200ms"), tenants=WITH_SECRET)
    await rig.client().submit("agent", "Go.", task_id="t")
    (event,) = await until(lambda: rig.events("call_succeeded", "call_failed", "call_unknown"))

    hidden = ["text/plain", *["[secret]"] * 3, "/tools/echo?k=[secret]", "[secret]"]
    assert (event.get("result") or json.loads(event["error"].split(" ", 2)[2])) == hidden


@pytest.mark.parametrize("tool", ["near", "apart"])
async def test_a_secret_that_a_function_leaks_is_stored_nowhere(rig, world, caplog, tool):
    caplog.set_level(logging.INFO)
    ways = ["return", "refuse", "raise", "object", *["print"] * (tool == "apart")]
    world.script(*(calls(tool, how=how) for how in ways), says("Done."))
    await start_python(rig)
    assert (await rig.submit()).status == "succeeded"

    assert (await rig.events("call_succeeded"))[0]["result"] == {"[secret]": ["north [secret]"]}
    assert "cannot be recorded" in told(world)[3]
    assert "KeyError: '[secret]'" in caplog.text
    assert ("printed: [secret]" in caplog.text) == (tool == "apart")
    assert "sk/" not in await everything_kept(rig, world, caplog)


async def test_what_a_function_needs_of_a_tenant_is_checked_at_load(rig):
    with pytest.raises(ConfigError, match=r"no secrets\.key, which the tool near needs"):
        await start_python(rig, tenants={"acme": ACME})


async def test_an_isolated_call_has_a_fresh_process_even_after_its_parent_died(rig, world):
    world.script(calls("apart", how="print"), says("Done."))
    await start_python(rig)
    results = []
    for task_id in "abc":
        await rig.submit(task_id=task_id)
        results += [e["result"] for e in await rig.events("call_succeeded", task_id=task_id)]
        if task_id == "b":
            (forkserver,) = (
                p for p in psutil.Process().children() if str(rig.config) in p.cmdline()
            )
            forkserver.kill()
            await until(lambda: not forkserver.is_running())  # noqa: B023

    assert len({pid for pid, *_ in results}) == 3
    assert [rest for _, *rest in results] == [[1, True]] * 3
    assert rig.module.calls == []


def all_dead(pids):
    alive = psutil.process_iter(["status"])
    return not any(p.pid in pids and p.info["status"] != psutil.STATUS_ZOMBIE for p in alive)


@pytest.mark.parametrize("frozen", [False, True])
async def test_an_isolated_write_is_killed_at_its_timeout_and_is_unknown(rig, world, frozen):
    world.script(calls("write", how="spin"))
    await start_python(rig, workers=int(not frozen))
    worker = psutil.Process((await rig.spawn("worker")).process.pid) if frozen else None
    await rig.client().submit("agent", "Go.", task_id="t")
    path = rig.directory / "pids"
    pids = [int(pid) for pid in await until(lambda: path.exists() and path.read_text().split())]
    if frozen:
        worker.suspend()
    await until(lambda: all_dead(pids))
    if frozen:
        worker.resume()

    (event,) = await until(lambda: rig.events("call_unknown"))
    assert event["error"] == "no result within 1 s, so its process was killed"
    assert not event.get("may_land_later")


async def test_a_write_whose_process_died_is_reconciled(rig, world):
    world.script(calls("settled", how="exit"), says("Done."))
    await start_python(rig)
    await rig.submit()

    assert (await rig.events("call_unknown"))[0]["error"] == "its process died (exit code 3)"
    assert "It landed." in told(world)[0]
