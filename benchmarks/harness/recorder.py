"""Serves a model, tools and webhooks inside the benchmark, so that it can record and hold calls."""

import asyncio
import re
import time
import uuid
from dataclasses import dataclass, field

import orjson
from aiohttp import web

from handrail.dev.processes import LOOPBACK, free_port
from harness.programs import url

PARAMETERS = {
    "type": "object",
    "properties": {"n": {"type": "integer"}, "size": {"type": "integer"}},
    "required": ["n", "size"],
}
_SCRIPT = re.compile(r"Call (\w+) (\d+) times for (\d+) bytes(?:, then (\w+))?\.")


def scripted_task(tool, times, size=400, then=None):
    """Returns a task whose input tells the model which calls to make before its final answer."""
    text = f"Call {tool} {times} times for {size} bytes{f', then {then}' if then else ''}."
    return {"task_id": uuid.uuid4().hex, "agent": "agent", "input": text}


def final_answer(calls):
    return f"All {calls} calls went well." + " And so on." * 30


def result(n, size):
    return {"receipt": f"receipt-{n}", "text": ("Lorem ipsum. " * (size // 13 + 1))[:size]}


def next_turn(messages):
    """Returns the model's next message.

    Progress is read from the last call's argument, because earlier calls may have been condensed.
    """
    scripts = (_SCRIPT.search(m["content"]) for m in messages[::-1] if m["role"] == "user")
    tool, times, size, then = next(filter(None, scripts)).groups()
    done = 0
    if messages[-1]["role"] == "tool":
        done = orjson.loads(messages[-2]["tool_calls"][0]["function"]["arguments"])["n"]
        if f"receipt-{done}" not in messages[-1]["content"]:
            return {"content": f"I was told: {messages[-1]['content']}"}
    if not (name := tool if done < int(times) else done == int(times) and then):
        return {"content": final_answer(done)}
    function = {"name": name, "arguments": f'{{"n":{done + 1},"size":{size}}}'}
    call = {"index": 0, "id": f"call{done:05}", "type": "function", "function": function}
    return {"tool_calls": [call]}


@dataclass
class Call:
    name: str
    body: dict
    tenant: str | None
    task_id: str | None
    at: float = field(default_factory=time.perf_counter)
    answer: asyncio.Event = field(default_factory=asyncio.Event)


def release(calls):
    for call in calls:
        call.answer.set()


class Recorder:
    def __init__(self):
        self.port = free_port()
        self.url, self.exported = url(self.port), asyncio.Event()
        self.watch(lambda _: False)

    def watch(self, predicate, holds=False):
        """Puts each matching call into `calls`. With `holds`, its reply waits for `release`."""
        self._predicate, self._holds, self.calls = predicate, holds, asyncio.Queue()

    async def take(self, count):
        async with asyncio.timeout(240):
            return [await self.calls.get() for _ in range(count)]

    def tool(self, name, level="read", **settings):
        http = {"url": f"{self.url}/tools/{name}"}
        return {name: {"parameters": PARAMETERS, "http": http, "level": level, **settings}}

    def model(self, **settings):
        return {"kind": "openai", "url": f"{self.url}/v1", "name": "m", **settings}

    async def __aenter__(self):
        app = web.Application(client_max_size=2**26)
        app.router.add_post("/v1/chat/completions", self._complete)
        app.router.add_post("/tools/{name}", self._call)
        app.router.add_post("/v1/traces", self._export)
        self._runner = web.AppRunner(app, shutdown_timeout=0.1, access_log=None)
        await self._runner.setup()
        await web.TCPSite(self._runner, LOOPBACK, self.port, backlog=2048).start()
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    async def _call(self, request):
        body, header = orjson.loads(await request.read()), request.headers.get
        call = Call(
            request.match_info["name"], body, header("Handrail-Tenant"), header("Handrail-Task-Id")
        )
        if self._predicate(call):
            self.calls.put_nowait(call)
            if self._holds:
                await call.answer.wait()
        return web.json_response(body=orjson.dumps(result(body.get("n"), body.get("size", 0))))

    async def _export(self, request):
        await request.read()
        self.exported.set()
        return web.Response()

    async def _complete(self, request):
        asked = orjson.loads(await request.read())
        turn = {"role": "assistant"} | next_turn(asked["messages"])
        ending = {"finish_reason": "tool_calls" if "tool_calls" in turn else "stop"}
        usage = {"prompt_tokens": request.content_length // 4, "completion_tokens": 20}
        if not asked.get("stream"):
            completion = {"choices": [{"message": turn} | ending], "usage": usage}
            return web.json_response(body=orjson.dumps(completion))
        words = [{"content": word} for word in re.findall(r"\s*\S+", turn.get("content", ""))]
        chunks = [{"choices": [{"delta": delta}]} for delta in words or [turn]]
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for chunk in [*chunks, {"choices": [{"delta": {}} | ending], "usage": usage}]:
            await response.write(b"data: %s\n\n" % orjson.dumps(chunk))
            await asyncio.sleep(0.005)  # This is the pace of a fast model.
        await response.write(b"data: [DONE]\n\n")
        return response
