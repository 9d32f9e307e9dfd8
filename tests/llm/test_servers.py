"""Tests context limits, load balancing, fallbacks and overload."""

import asyncio

import pytest
from aiohttp import web

from handrail.core.model import events as ev
from handrail.dev.processes import free_port
from handrail.llm.errors import ModelError
from handrail.llm.throttle import Throttle
from support.model_servers import LlamaCpp, Ollama, OpenAiCompatible, Vllm, refusal
from support.tgi import Tgi
from support.waiting import until
from support.world import both, calls, says


def unused_url():
    return f"http://127.0.0.1:{free_port()}"


@pytest.fixture
def long_task(runner, world):
    async def run(server, **model):
        world.tools["find"] = lambda request: "word " * 300
        server.script(*(calls("find", page=n) for n in range(12)), "Found.")
        model = {"url": server.url, "name": "m", **model}
        runner.configure(runner.tool("find", "read"), agent={"limits": {"steps": 20}}, model=model)
        assert (await runner.run()).output == "Found."
        assert (len(world.requests), runner.events(ev.ModelFailed)) == (12, [])

    return run


@pytest.mark.parametrize("kind", [Vllm, LlamaCpp, Ollama])
async def test_the_context_size_is_learned_and_used(runner, long_task, kind):
    await long_task(server := await runner.serve(kind(context=3000)))
    assert (server.refusals, server.paths.count("/v1/models")) == ([], 1)
    assert max(map(server.size, server.generations)) > 1200


async def test_a_server_that_reports_no_limit_gets_condensed_prompts(runner, long_task):
    await long_task(server := await runner.serve(OpenAiCompatible(context=3000)))
    assert 0 < len(server.refusals) == len(runner.events(ev.Condensed))


async def test_a_configured_limit_needs_no_refusal(runner, long_task):
    await long_task(
        server := await runner.serve(OpenAiCompatible(context=3000)), context_tokens=3000
    )
    assert server.refusals == []


async def test_ollama_is_asked_its_size_once_the_model_is_loaded(runner):
    server = await runner.serve(Ollama(context=32_000))
    runner.configure(model={"url": server.url, "name": "m"})
    assert (await runner.run("word " * 6000)).output == "Done."


@pytest.mark.parametrize("kind", [Vllm, LlamaCpp, Ollama, OpenAiCompatible])
async def test_input_that_can_never_fit_fails_and_is_not_cut(runner, kind):
    server = await runner.serve(kind(context=2000))
    runner.configure(model={"url": server.url, "name": "m"})
    assert "too long" in (await runner.run("word " * 3000)).error.detail
    assert server.generations == []


async def test_limits_are_learned_again_after_a_failure(runner):
    server = await runner.serve(Vllm(context=2000))
    runner.configure(model={"url": server.url, "name": "m"})
    server.script(refusal(502, "restarting"), "Back.")
    assert ((await runner.run()).output, server.paths.count("/v1/models")) == ("Back.", 2)


@pytest.mark.parametrize("route", ["/v1/models", "/props"])
async def test_a_gateway_that_forbids_other_routes_does_no_harm(runner, route):
    async def forbidden(_):
        raise web.HTTPForbidden

    class Gateway(OpenAiCompatible):
        def routes(self):
            return [web.get(route, forbidden), *(r for r in super().routes() if r.path != route)]

    runner.configure(model={"url": (await runner.serve(Gateway())).url})
    assert (await runner.run()).output == "Done."


async def test_streamed_parallel_calls_are_put_together(runner, world):
    server = await runner.serve(Vllm())
    server.script(both(calls("find", page=1), calls("find", page=2)), "Found.")
    runner.configure(runner.tool("find"), model={"url": server.url})
    assert (await runner.run(on_text=lambda text: None)).output == "Found."
    assert [request.body for request in world.requests] == [{"page": 1}, {"page": 2}]
    assert all(reply.prompt_tokens for reply in runner.events(ev.ModelReplied))


@pytest.mark.parametrize("version", ["3.0.1", "3.3.6"])
async def test_tgis_streamed_calls_are_read_even_when_it_is_taken_for_openai(
    runner, world, version
):
    tgi = await runner.serve(Tgi(version))
    tgi.script(calls("pay", cents=5))
    runner.configure(runner.tool("pay", "critical"), model={"url": tgi.url})
    request = await runner.run(on_text=lambda text: None)
    assert (request.tool, request.arguments) == ("pay", {"cents": 5})


async def test_tgis_own_reply_format_is_read_even_when_it_is_taken_for_openai(runner, world):
    reply = {"generated_text": "Hello."}
    world.model = lambda body: web.json_response(reply, headers={"x-prompt-tokens": "17"})
    runner.configure()
    event = await runner.ask_once()
    assert (event.text, event.prompt_tokens) == ("Hello.", 17)


@pytest.mark.parametrize(
    "reply",
    [
        {"text": "<html>Sign in</html>"},
        {"text": '{"choices": []}'},
        {"text": '{"choices": [{"message": {"tool_calls": 3}}]}'},
        {"text": 'data: {"choices": [{"delta": {"content": "Hal"}}]}\n\n'},
    ],
)
async def test_a_broken_reply_is_retried_and_then_fails(runner, world, reply):
    kind = "text/event-stream" if reply["text"].startswith("data:") else "application/json"
    world.model = lambda body: web.Response(**reply, content_type=kind)
    runner.configure(agent={"retries": 2})
    ending = await runner.run(on_text=lambda text: None)
    assert (ending.error.reason, len(world.prompts)) == ("model_failed", 3)


async def test_the_key_is_kept_out_of_errors(runner, world):
    world.model = lambda body: web.Response(status=401, text="Wrong key sk-secret")
    runner.configure(model={"api_key": "sk-secret"})
    assert (await runner.run()).error.detail == "model default: HTTP 401 Wrong key ***"


async def test_a_burst_is_spread_over_the_endpoints_that_are_up(runner):
    servers, release = [await runner.serve(Vllm()) for _ in range(2)], asyncio.Event()

    async def blocked_model(body):
        await release.wait()
        return "Done."

    for server in servers:
        server.model = blocked_model
    runner.configure(model={"url": [unused_url(), *(server.url for server in servers)]})
    tasks = asyncio.gather(*(runner.ask_once() for _ in range(12)))
    await until(lambda: sum(len(server.generations) for server in servers) == 12)
    release.set()
    assert [reply.text for reply in await tasks] == ["Done."] * 12
    assert [len(server.generations) for server in servers] == [6, 6]


@pytest.mark.parametrize("status", [401, 429, 500])
async def test_the_fallback_answers_in_its_own_protocol(runner, world, status):
    tgi = await runner.serve(Tgi())
    tgi.script("<|action_start|>find<|action_end|>", "Found.")
    world.model = lambda body: web.Response(status=status, headers={"Retry-After": "1"})
    first = {"kind": "openai", "url": world.url, "fallback": "spare"}
    spare = {"kind": "tgi", "url": tgi.url, "protocol": "actions"}
    runner.configure(runner.tool("find"), models={"default": first, "spare": spare})
    assert (await runner.run()).output == "Found."
    assert [(p["model"], p["exact"]) for p in runner.rebuilt_prompts()] == [("spare", True)] * 2


@pytest.mark.parametrize("another_is_down", [False, True])
async def test_overload_costs_no_retry_and_its_retry_after_is_kept(runner, world, another_is_down):
    def model(body):
        busy = web.Response(status=429, headers={"Retry-After": "100"})
        return busy if len(world.prompts) <= 5 else says("At last.")

    world.model = model
    urls = [world.url, *[unused_url()] * another_is_down]
    runner.configure(agent={"retries": 0}, model={"url": urls})
    assert (await runner.run()).output == "At last."
    assert (len(world.prompts), runner.now) == (6, 1 + 5 * 100_000)


async def test_max_concurrency_is_kept_and_cancelled_requests_free_their_slots(runner):
    tgi = await runner.serve(Tgi())
    runner.configure(model={"kind": "tgi", "url": tgi.url, "max_concurrency": 3})
    release = asyncio.Event()

    async def blocked_model(body):
        await release.wait()
        return "Done."

    tgi.model = blocked_model
    tasks = [asyncio.create_task(runner.ask_once()) for _ in range(12)]
    await until(lambda: tgi.in_flight == 3)
    for cancelled in tasks[2:6]:
        cancelled.cancel()
    release.set()
    assert [reply.text for reply in await asyncio.gather(*tasks[:2], *tasks[6:])] == ["Done."] * 8
    assert max(tgi.occupancy[:3] + tgi.occupancy[-3:]) == 3


async def test_a_burst_keeps_to_the_number_that_tgi_says_it_takes(runner):
    tgi = await runner.serve(Tgi(concurrency=2))
    tgi.model = lambda body: asyncio.sleep(0.005, "Done.")
    runner.configure(model={"kind": "tgi", "url": tgi.url})
    await asyncio.gather(*(runner.ask_once() for _ in range(20)))
    assert (len(tgi.generations), tgi.refusals) == (20, [])


async def test_the_limit_recovers_from_an_outage():
    throttle, served = Throttle(None), 0
    with pytest.raises(ModelError):
        async with throttle.slot():
            raise ModelError("Loading model", "wait")
    assert throttle.limit == 1

    async def request():
        nonlocal served
        async with throttle.slot():
            await asyncio.sleep(0)
            served += throttle.limit < 100

    await asyncio.gather(*(request() for _ in range(2000)))
    assert served < 1000


@pytest.mark.parametrize(("takes_tools", "problems"), [(True, 0), (False, 1)])
async def test_a_server_that_drops_tools_is_found_out(runner, takes_tools, problems):
    server = await runner.serve(LlamaCpp())
    server.takes_tools = takes_tools
    runner.configure(model={"url": server.url})
    assert len(await runner.models.tool_problems("default")) == problems
