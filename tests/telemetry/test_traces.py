"""Tests that each task has one trace, which says why a step failed but omits task content."""

import asyncio
import json
import logging
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack

import pytest
from aiohttp import web
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes, messaging_attributes

from handrail.dev.processes import free_port
from handrail.telemetry.export import traces_exported
from handrail.telemetry.logs import JsonFormatter
from support.collector import Collector
from support.rig import ACME
from support.waiting import until
from support.world import calls, says

TRACE, SENDER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACEPARENT = f"00-{TRACE}-{SENDER}-01"
TASK = {"task_id": "t", "agent": "agent", "input": "Go."}
ROOT = "invoke_agent agent"
CONTENT = {"OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "true"}
CRASHES = '''
import handrail

@handrail.tool(level="read")
def look(note: str):
    """Look."""
    return {}[note]
'''


@pytest.fixture
def collector(monkeypatch):
    with Collector() as running:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", running.url)
        monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
        yield running


@pytest.fixture
def trace(collector, monkeypatch):
    """Yields a function that turns tracing on for the replicas in this process."""
    with ExitStack() as exits:

        def start(**variables):
            for name, value in variables.items():
                monkeypatch.setenv(name, value)
            exits.enter_context(traces_exported("test"))

        yield start


async def test_one_trace_spans_processes_and_a_park_and_is_flushed_on_sigterm(
    rig, world, collector, monkeypatch
):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "600000")
    world.script(calls("pay"), says("Paid."))
    rig.configure(rig.tool("pay", "critical"))
    *entry_services, first = await asyncio.gather(
        *map(rig.spawn, ("intake", "intervention", "worker"))
    )
    await (await rig.amqp()).send("tasks", TASK, headers={"traceparent": TRACEPARENT})
    await until(lambda: rig.tasks("waiting"))
    await asyncio.to_thread(first.process.stop)
    await rig.client().approve("t")
    second = await rig.spawn("worker")
    assert (await rig.reaches("succeeded")).trace_id == TRACE
    await asyncio.gather(*(asyncio.to_thread(r.process.stop) for r in (*entry_services, second)))

    names = {span.id: span.name for span in collector.spans} | {SENDER: "sender"}
    assert Counter((names[span.parent], span.name) for span in collector.spans) == {
        ("sender", ROOT): 1,
        (ROOT, f"process {rig.namespace}.tasks"): 1,
        (ROOT, "wait"): 2,
        (ROOT, "turn agent"): 2,
        ("turn agent", "build prompt"): 2,
        ("turn agent", "chat default"): 2,
        ("turn agent", "parse reply"): 2,
        (ROOT, "wait for approval"): 1,
        (ROOT, "intervention confirm"): 1,
        (ROOT, "execute_tool pay"): 1,
    }
    assert {(span.trace, span.failure) for span in collector.spans} == {(TRACE, "")}
    assert len({span.resource["service.instance.id"] for span in collector.spans}) == 4
    (pay,) = collector.named("execute_tool pay")
    assert pay.resource["service.name"] == "handrail-worker"
    assert world.requests_to("pay")[0].http.headers["traceparent"] == f"00-{TRACE}-{pay.id}-01"
    used = {name for span in collector.spans for name in span.attributes}
    known = [*vars(gen_ai_attributes).values(), *vars(messaging_attributes).values()]
    assert [name for name in used if not name.startswith("handrail.") and name not in known] == []


@pytest.mark.parametrize(
    ("field", "header", "parent"),
    [(TRACEPARENT, None, SENDER), (None, TRACEPARENT, SENDER), (None, "00-junk", "")],
)
async def test_the_senders_trace_goes_on_to_the_model(rig, collector, trace, field, header, parent):
    heard = []

    async def model(request):
        heard.append(request.headers["traceparent"])
        return web.json_response({"choices": [{"message": {"content": "Done."}}]})

    trace()
    runner = web.ServerRunner(web.Server(model))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port := free_port()).start()
    await rig.start(model={"url": f"http://127.0.0.1:{port}", "context_tokens": 4000})
    headers = {"traceparent": header} if header else {}
    await rig.request("POST", "/v1/tasks", headers=headers, json=TASK | {"traceparent": field})
    root, chat = await collector.first(ROOT), await collector.first("chat default")
    await runner.cleanup()
    assert (root.parent, root.trace == TRACE) == (parent, bool(parent))
    assert (await rig.at_rest()).trace_id == root.trace
    assert heard == [f"00-{root.trace}-{chat.id}-01"]


def refuses(status):
    return lambda _: web.Response(status=status, text="no such customer: PRIVATE")


@pytest.mark.parametrize(
    ("problem", "name", "error_type", "message"),
    [
        ("refusal", "execute_tool look", "404", "HTTP 404"),
        ("timeout", "execute_tool look", "timeout", "no reply within 0.5 s"),
        ("crash", "execute_tool look", "KeyError", ".py, line 7"),
        ("declines", "execute_tool look", "ToolError", ".py, line 7"),
        ("schema", "execute_tool look", "invalid_arguments", "do not fit its schema"),
        ("invented", "parse reply", "bad_answer", "there is no tool"),
        ("model", "chat default", "400", "HTTP 400"),
        ("model", ROOT, "model_failed", "model_failed in step agent"),
    ],
)
async def test_a_span_says_why_it_failed_and_no_more(
    rig, world, collector, trace, problem, name, error_type, message
):
    trace()
    world.script(calls("PRIVATE" if problem == "invented" else "look", note="PRIVATE"), says("OK."))
    world.tools["look"] = refuses(404)
    schema = {"properties": {"note": {"type": "integer" if problem == "schema" else "string"}}}
    timeout = 0.5 if problem == "timeout" else 30
    setup = {"tools": rig.tool("look", "read", parameters=schema, retries=0, timeout=timeout)}
    if problem == "timeout":
        world.hold("look")
    elif problem == "model":
        world.model = refuses(400)
    elif problem == "crash":
        setup = {"python": CRASHES, "agent": {"tools": ["look"]}}
    elif problem == "declines":
        code = CRASHES.replace("return {}[note]", "raise handrail.ToolError(note)")
        setup = {"python": code, "agent": {"tools": ["look"]}}
    await rig.start(**setup)
    await rig.submit("PRIVATE")
    await collector.first(ROOT)
    span = await collector.first(name)
    assert (span.attributes["error.type"], message in span.failure) == (error_type, True), span
    assert b"PRIVATE" not in collector.bytes


@pytest.mark.parametrize("sensitive", [[], ["card"]])
async def test_content_that_is_asked_for_has_no_secret_or_sensitive_value(
    rig, world, collector, trace, sensitive
):
    trace(**CONTENT)
    card, http = "4111111111111111", {"headers": {"Authorization": "{secrets.key}"}}
    world.script(calls("look", card=card, size=7), says(f"Found {card}."))
    world.tools["look"] = lambda request: {"seen": f"{card} with hunter22"}
    tenants = {"acme": ACME | {"secrets": {"key": "hunter22"}}}
    await rig.start(rig.tool("look", "read", sensitive=sensitive, http=http), tenants=tenants)
    await rig.submit(f"Look up {card}.")
    await collector.first(ROOT)
    expected, tool = "****1111" if sensitive else card, collector.named("execute_tool look")[0]
    assert json.loads(tool.attributes["gen_ai.tool.call.arguments"]) == {
        "card": expected,
        "size": 7,
    }
    assert tool.attributes["gen_ai.tool.call.result"] == f'{{"seen":"{expected} with [secret]"}}'
    assert b"hunter22" not in collector.bytes
    if sensitive:
        assert card.encode() not in collector.bytes
    else:
        sent = json.loads(collector.named("chat default")[1].attributes["gen_ai.input.messages"])
        kinds = [message["parts"][0]["type"] for message in sent]
        assert kinds == ["text", "text", "tool_call", "tool_call_response"]


async def test_the_next_worker_traces_a_call_whose_worker_was_killed(rig, world, collector, trace):
    trace()
    world.script(calls("look"), says("Done."))
    release, rig.lease = world.hold("look"), "1s"
    await rig.start(rig.tool("look", "read", timeout="1m"), workers=0)
    doomed = await rig.spawn("worker")
    await rig.enqueue(["t"])
    await until(lambda: world.requests)
    await asyncio.to_thread(doomed.process.kill)
    release.set()
    await rig.run("worker")
    root, attempts = await collector.first(ROOT), collector.named("execute_tool look")
    assert {span.parent for span in attempts} == {root.id}
    assert (attempts[0].failure, attempts[-1].failure) == ("its worker was lost", "")


async def test_a_trace_is_sampled_whole_or_not_at_all(rig, world, collector, trace):
    trace(OTEL_TRACES_SAMPLER="parentbased_traceidratio", OTEL_TRACES_SAMPLER_ARG="0.5")
    world.script(calls("pay"), says("Paid."))
    await rig.start(rig.tool("pay"))
    await rig.enqueue(range(30))
    await rig.all_succeed(30)
    passed_on = [request.http.headers["traceparent"].split("-") for request in world.requests]
    sampled = {trace for _, trace, _, flags in passed_on if flags == "01"}
    await until(lambda: len(collector.named(ROOT)) == len(sampled))
    assert 0 < len(sampled) < 30
    assert Counter(span.trace for span in collector.spans) == dict.fromkeys(sampled, 12)


async def test_without_tracing_the_senders_context_still_reaches_tools_and_logs(rig, world, caplog):
    caplog.handler.setFormatter(JsonFormatter())
    world.script(calls("pay"), calls("look", note="x"), says("Done."))
    await rig.start(rig.tool("pay"), python=CRASHES, agent={"tools": ["pay", "look"]})
    await rig.request("POST", "/v1/tasks?wait=30", json=TASK | {"traceparent": TRACEPARENT})
    assert world.requests[0].http.headers["traceparent"] == TRACEPARENT
    (line,) = (json.loads(line) for line in caplog.text.splitlines() if "tool_raised" in line)
    assert (line["tenant"], line["task_id"], line["trace_id"]) == ("acme", "t", TRACE)


async def test_a_dead_collector_harms_no_task_and_no_shutdown(rig, monkeypatch):
    await rig.start(workers=0)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "600")
    worker = await rig.spawn("worker")
    assert (await rig.submit()).status == "succeeded"
    assert await asyncio.to_thread(worker.process.stop) == 0


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc"),
        ("OTEL_TRACES_EXPORTER", "zipkin"),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "collector:4318"),
    ],
)
def test_a_setting_that_cannot_work_is_named(trace, caplog, variable, value):
    trace(**{variable: value})
    assert f"no traces are sent: {variable} must be" in caplog.text


@pytest.mark.parametrize(
    "env", [{}, {"OTEL_TRACES_EXPORTER": "otlp", "OTEL_SDK_DISABLED": "true"}], ids=["unset", "off"]
)
def test_the_tracing_sdk_is_not_imported_unless_it_is_wanted(env):
    code = """
import sys, handrail.worker
from handrail.telemetry.export import traces_exported
with traces_exported("worker"):
    sys.exit("opentelemetry.sdk.trace" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code], env=env).returncode == 0


@pytest.mark.parametrize("text", ["half \ud83d", "\\\udc80", "退款\n\x1b[2J"])
def test_any_text_survives_a_log_line(text):
    record = logging.makeLogRecord({"msg": text, "levelname": "INFO", "detail": {"a": text}})
    line = JsonFormatter().format(record).encode()
    assert (json.loads(line)["message"], json.loads(line)["detail"]) == (text, {"a": text})
    assert line.decode().isprintable()
