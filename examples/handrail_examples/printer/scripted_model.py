"""Serves a fake model over OpenAI's protocol. It follows fixed rules and reads each tool result.

It keeps no state: for each HTTP request, it replays the tool results so far through a script.
"""

import json
from collections.abc import Generator
from contextlib import suppress
from typing import Any, TypeAlias

import click
from aiohttp import web

from handrail_examples.printer.tickets import printers_in

Object: TypeAlias = dict[str, Any]
Call: TypeAlias = tuple[str, Object]
# A script yields tool calls, is sent their results, and returns the final answer.
Script: TypeAlias = Generator[Call, Object, str]

MAX_PRINTERS = 4  # More printers would exceed the agent's limit of steps.


def helpdesk(ticket: str, tools: list[str]) -> Script:
    advice = None
    if "search_knowledge_base" in tools:
        advice = (yield "search_knowledge_base", {"query": ticket[:200]}).get("advice")
    printers = printers_in(ticket)
    sentences = []
    for printer in printers[:MAX_PRINTERS]:
        sentences.append((yield from _handle_printer(printer, advice)))
    if rest := printers[MAX_PRINTERS:]:
        sentences.append(f"Please open another ticket for {', '.join(rest)}.")
    question = "Which printer is it? Its id is on its label, as in PRN-001."
    return " ".join(sentences or filter(None, [advice, question]))


def _handle_printer(printer: str, advice: str | None) -> Script:
    status = (yield "check_printer_status", {"printer_id": printer}).get("status")
    if status == "online":
        tip = f" {advice}" if advice and "restart" not in advice else ""
        return f"{printer} is online, so it needs no restart.{tip}"
    if status != "offline":
        return f"I could not find a printer {printer}. Please check the id on its label."
    restart = yield "restart_printer", {"printer_id": printer}
    if restart.get("status") != "online":
        return f"{printer} is offline, and it was not restarted ({restart.get('text', restart)})."
    if (restarted := restart.get("printer_id", printer)) != printer:
        return f"{printer} is offline. A person had {restarted} restarted instead."
    return f"{printer} was offline. I restarted it, and it is online again."


def refund_adviser() -> Script:
    count = (yield "refund_history", {}).get("earlier_refunds")
    if count is None:
        return "The refund history is not available: please look closely."
    return f"Earlier refunds: {count}. " + ("Please look closely." if count else "I would approve.")


def reply_to(request: str, results: list[Object], tools: list[str]) -> Call | str:
    """Returns the next tool call or the final answer. The offered tools select the script."""
    if {"check_printer_status", "restart_printer"} <= set(tools):
        script = helpdesk(request, tools)
    elif "refund_history" in tools:
        script = refund_adviser()
    else:
        return (
            "I am a scripted model and know only Handrail's examples. Use --model for a real one."
        )
    try:
        call = next(script)
        for result in results:
            call = script.send(result)
    except StopIteration as end:
        return str(end.value)
    return call


def _request_and_results(messages: list[Object]) -> tuple[str, list[Object]]:
    """Returns the user's input and the tool results so far.

    Everything up to the last final answer is skipped, because it belongs to the worked examples.
    """
    texts: list[str] = []
    for message in messages:
        if message["role"] in ("user", "tool"):
            texts.append(message["content"])
        elif not message.get("tool_calls") and "name" not in _parse_object(message["content"]):
            texts = []
    return texts[0], [_parse_object(result.removeprefix("Tool result: ")) for result in texts[1:]]


def _parse_object(text: str) -> Object:
    line = text.partition("\n")[0]  # Any later lines are Handrail's notes to the model.
    with suppress(ValueError):
        if isinstance(value := json.loads(line), dict):
            return value
    return {"text": line.removeprefix("Error: ").rstrip(".")}


def _complete(body: Object) -> Object:
    """Returns the reply, as JSON text if the request has a schema, or else with native calls."""
    schema = body.get("response_format", {}).get("json_schema", {}).get("schema", {})
    choices = [choice["properties"] for choice in schema.get("anyOf", ())]
    tools = [choice["name"]["const"] for choice in choices if "name" in choice]
    tools += [tool["function"]["name"] for tool in body.get("tools", ())]
    reply = reply_to(*_request_and_results(body["messages"]), tools)
    if isinstance(reply, str):
        return {"content": json.dumps({"final_answer": reply}) if schema else reply}
    name, arguments = reply
    if schema:
        return {"content": json.dumps({"name": name, "arguments": arguments})}
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"content": None, "tool_calls": [{"id": "0", "type": "function", "function": function}]}


async def _chat(request: web.Request) -> web.Response:
    try:
        message = {"role": "assistant", **_complete(await request.json())}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise web.HTTPBadRequest(text=f"not a chat request that I can follow: {error!r}") from None
    finish = "tool_calls" if "tool_calls" in message else "stop"
    return web.json_response({"choices": [{"message": message, "finish_reason": finish}]})


@click.command()
@click.argument("port", type=click.IntRange(1, 65535))
def main(port: int) -> None:
    """Serve the scripted model on loopback, under /v1."""
    app = web.Application(client_max_size=1 << 24)
    app.add_routes([web.post("/v1/chat/completions", _chat)])
    try:
        web.run_app(app, host="127.0.0.1", port=port)
    except OSError as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
