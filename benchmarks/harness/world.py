"""A cheap scripted model server and tool server for the yardstick task.

usage: python -m harness.world PORT MODEL_LATENCY_SECONDS
"""

import asyncio
import sys

import orjson
import uvloop

from harness.workload import ANSWER

READS = ("search_knowledge_base", "check_printer_status")
# The tools that each model calls, in order.
PLANS = {"m": (*READS, "restart_printer"), "careful": (*READS, "replace_printer")}
LATENCY = float(sys.argv[2])


def frame(body):
    data = orjson.dumps(body)
    return b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%s" % (
        len(data),
        data,
    )


def completion(message, finish):
    return frame(
        {
            "id": "c",
            "object": "chat.completion",
            "created": 1,
            "model": "m",
            "choices": [
                {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": finish}
            ],
            "usage": {"prompt_tokens": 400, "completion_tokens": 20, "total_tokens": 420},
        }
    )


def tool_call(n, name):
    function = {"name": name, "arguments": '{"printer_id":"PRN-001"}'}
    return {
        "content": None,
        "tool_calls": [{"id": f"call0000{n}", "type": "function", "function": function}],
    }


TURNS = {
    model: [completion(tool_call(n, name), "tool_calls") for n, name in enumerate(plan)]
    + [completion({"content": ANSWER}, "stop")]
    for model, plan in PLANS.items()
}
TOOL_RESULT = frame(
    {"status": "offline", "detail": "Check the cable, the driver and the address. " * 8}
)
NOT_FOUND = b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n"


class Connection(asyncio.Protocol):
    tool_calls = 0

    def connection_made(self, transport):
        self.transport, self.buffer = transport, b""

    def data_received(self, data):
        self.buffer += data
        head, found, body = self.buffer.partition(b"\r\n\r\n")
        if not found:
            return
        _, _, rest = head.lower().partition(b"content-length:")
        length = int(rest.split(b"\r\n", 1)[0] or 0)
        if len(body) < length:
            return
        self.buffer = body[length:]
        if head.startswith(b"POST /v1/chat/completions"):
            asked = orjson.loads(body[:length])
            done = sum(message["role"] == "tool" for message in asked["messages"])
            self.reply(TURNS[asked["model"]][min(done, 3)], LATENCY)
        elif head.startswith(b"POST /tools/"):
            Connection.tool_calls += 1
            self.reply(TOOL_RESULT, 0)
        elif head.startswith(b"POST /count"):
            self.reply(frame(Connection.tool_calls), 0)
        else:
            self.reply(NOT_FOUND, 0)

    def reply(self, data, delay):
        if delay:
            asyncio.get_running_loop().call_later(delay, self.reply, data, 0)
        elif not self.transport.is_closing():
            self.transport.write(data)


async def main():
    server = await asyncio.get_running_loop().create_server(
        Connection, "127.0.0.1", int(sys.argv[1]), backlog=8192
    )
    await server.serve_forever()


uvloop.run(main())
