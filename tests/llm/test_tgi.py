"""Runs tasks against a stand-in for each version of TGI."""

import json

import httpx
import pytest

from handrail.core.model import events as ev
from support.agent_runner import PROTOCOLS, answer_in, call_in, object_schema
from support.tgi import ALTERNATE, VERSIONS, Failure, Tgi
from support.world import calls

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.content == 'Refuse.' %}{{ raise_exception('not so') }}{% endif %}"
    "[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
)
USER = {"role": "user", "content": "Hello."}


@pytest.fixture
def on_tgi(runner, tmp_path):
    config = {"chat_template": TEMPLATE, "bos_token": "<s>", "eos_token": {"content": "</s>"}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))

    async def start(version=VERSIONS[-1], parameters=None, context=4096, **model):
        tgi = await runner.serve(Tgi(version, context))
        find = runner.tool("find", "read", parameters=parameters or object_schema(query="string"))
        agent = {"limits": {"steps": 30}}
        runner.configure(find, agent=agent, model={"kind": "tgi", "url": tgi.url, **model})
        return tgi

    return start


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("watched", [False, True])
@pytest.mark.parametrize(
    ("protocol", "route"),
    [*((name, "chat") for name in PROTOCOLS), ("json", "generate"), ("actions", "generate")],
)
async def test_a_task_runs_with_no_request_refused(
    runner, world, on_tgi, version, watched, protocol, route
):
    old = route == "generate" and version == "2.0.3"
    template = {"chat_template": "tokenizer_config.json"} if old else {}
    tgi = await on_tgi(version, protocol=protocol, route=route, **template)
    asked = [call_in(protocol, "find", query=query) for query in ("reset router", "重置")]
    tgi.script(asked[0], "", asked[1], answer_in(protocol, "Hold the button."))
    shown = []

    ending = await runner.run(on_text=shown.append if watched else None)

    assert (ending.output, tgi.refusals) == ("Hold the button.", [])
    assert [seen.body for seen in world.requests] == [{"query": "reset router"}, {"query": "重置"}]
    assert ("Hold the" in shown) == (watched and protocol != "native")
    assert all("Hold the button.".startswith(text) for text in shown)
    assert not any(body.get("inputs", "").startswith("<s>") for body in tgi.generations)


@pytest.mark.parametrize(
    ("version", "model", "path"),
    [
        ("2.0.3", {"chat_template": "tokenizer_config.json"}, "/generate"),
        ("2.3.0", {}, "/v1/chat/completions"),
        ("3.3.6", {"route": "generate"}, "/generate"),
    ],
)
async def test_replies_are_held_to_a_grammar_by_default(runner, on_tgi, version, model, path):
    tgi = await on_tgi(version, **model)
    tgi.script(answer_in("json", "Hello."))
    assert (await runner.run()).output == "Hello."
    (body,) = tgi.generations
    grammar = body.get("response_format") or body["parameters"]["grammar"]
    assert (tgi.paths[-1], grammar["type"]) == (path, "json")


async def test_the_first_releases_get_no_temperature_of_zero(runner, on_tgi):
    await on_tgi("2.0.1", protocol="actions")
    assert (await runner.run()).output == "Done."


@pytest.mark.parametrize("version", VERSIONS)
async def test_a_long_task_stays_within_the_servers_limits(runner, world, on_tgi, version):
    tgi = await on_tgi(version, context=2000, protocol="actions")
    world.tools["find"] = lambda request: "word " * 300
    tgi.script(*(call_in("actions", "find", query=n) for n in range(12)), "Found.")
    assert ((await runner.run()).output, tgi.refusals) == ("Found.", [])
    assert runner.events(ev.Condensed)


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_a_call_that_meets_the_token_limit_never_runs(runner, world, on_tgi, protocol):
    tgi = await on_tgi(protocol=protocol, max_tokens=40)
    tgi.script(call_in(protocol, "find", query="word " * 60), answer_in(protocol, "Sorry."))
    assert ((await runner.run()).output, world.requests) == ("Sorry.", [])
    assert "cut off" in tgi.generations[1]["messages"][-1]["content"]


@pytest.mark.parametrize("protocol", ["native", "json"])
async def test_schemas_with_references_reach_the_grammar(runner, world, on_tgi, protocol):
    node = {"type": "object", "properties": {"child": {"$ref": "#/$defs/node"}}}
    tree = {"properties": {"root": {"$ref": "#/$defs/node"}}, "$defs": {"node": node}}
    tgi = await on_tgi(parameters=tree, protocol=protocol)
    tgi.script(call_in(protocol, "find", root={"child": {}}), answer_in(protocol, "Yes."))
    assert ((await runner.run()).output, world.called) == ("Yes.", ["find"])
    assert '"child"' in json.dumps(tgi.generations[0].get("tools") or tgi.generations[0])


async def test_a_call_of_tgis_own_notify_error_tool_is_an_answer(runner, on_tgi):
    tgi = await on_tgi("2.0.3", protocol="native")
    tgi.script(calls("notify_error", error="No tool fits."))
    assert (await runner.run()).output == "No tool fits."


async def test_an_agents_own_tool_may_be_called_notify_error(runner, world):
    tgi = await runner.serve(Tgi("2.0.3"))
    tgi.script(calls("notify_error", error="Disk full."), "Reported.")
    model = {"kind": "tgi", "url": tgi.url, "protocol": "native"}
    runner.configure(
        runner.tool("notify_error", parameters=object_schema(error="string")), model=model
    )
    assert ((await runner.run()).output, world.called) == ("Reported.", ["notify_error"])


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_prompts_are_rebuilt_from_the_stored_style(runner, on_tgi, protocol):
    tgi = await on_tgi(protocol=protocol)
    tgi.script(call_in(protocol, "find", query="a"), answer_in(protocol, "Found."))
    await runner.run()
    assert {reply.style for reply in runner.events(ev.ModelReplied)} == {f"{protocol}/tgi"}
    rebuilt = [(turn["messages"], turn["exact"]) for turn in runner.rebuilt_prompts()]
    assert rebuilt == [(body["messages"], True) for body in tgi.generations]


@pytest.mark.parametrize("version", ["2.3.0", "2.4.0", "3.3.6"])
@pytest.mark.parametrize("route", ["chat", "generate"])
async def test_a_failure_under_http_200_is_no_answer(runner, on_tgi, version, route):
    tgi = await on_tgi(version, protocol="actions", route=route)
    tgi.script(Failure(424, "generation", "Request failed during generation: OOM"), "Second.")
    assert (await runner.run(on_text=lambda text: None)).output == "Second."
    # The chat route of 2.4.0 swallows the error, so the turn is asked for again without streaming.
    is_silent = (version, route) == ("2.4.0", "chat")
    assert [failure.retryable for failure in runner.events(ev.ModelFailed)] == [True] * (
        not is_silent
    )


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ({"extra_body": {"top_p": 1.0}}, "`top_p` must be > 0.0 and < 1.0"),
        ({"route": "generate"}, "needs chat_template"),
        ({"route": "generate", "chat_template": "tokenizer_config.json"}, "not so"),
    ],
)
async def test_what_cannot_work_fails_at_once_with_its_cause(runner, on_tgi, model, cause):
    await on_tgi("2.0.3", **model)
    ending = await runner.run("Refuse.")
    assert (ending.error.reason, len(runner.events(ev.ModelFailed))) == ("model_failed", 1)
    assert cause in ending.error.detail


@pytest.mark.parametrize(("version", "problems"), [("2.0.3", 1), ("2.3.0", 0)])
async def test_a_missing_chat_template_is_found_before_any_task(runner, on_tgi, version, problems):
    await on_tgi(version, route="generate")
    assert len(await runner.models.problems("default")) == problems


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"stream": None}, "deserialize"),
        ({"response_format": {"type": "json_schema", "json_schema": {}}}, "deserialize"),
        ({"response_format": {"type": "json", "value": {"anyOf": [{}]}}}, "'properties'"),
        ({"response_format": {"type": "regex", "value": "a"}, "tools": []}, "exclusive"),
        ({"stop": list("abcde")}, "up to 4 stop"),
        ({"max_tokens": 1000}, "must be <= 1000"),
        ({"messages": [USER | {"content": "a " * 800}]}, "less than 749"),
        ({"messages": [USER, USER]}, ALTERNATE),
        ({"messages": [USER, {"role": "tool", "content": ""}]}, "length 9"),
    ],
)
async def test_the_stand_in_refuses_what_tgi_refuses(change, complaint):
    async with Tgi(context=1000) as tgi, httpx.AsyncClient(verify=False) as http:
        body = {"messages": [USER]} | change
        reply = await http.post(f"{tgi.url}/v1/chat/completions", json=body)
    assert (reply.status_code, complaint in reply.text) == (422, True)
