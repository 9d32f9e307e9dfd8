"""Puts a benchmark case to a model, either through a Handrail agent or as its model card says."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import httpx
from huggingface_hub import hf_hub_download
from jinja2.sandbox import SandboxedEnvironment

from bfcl import Call, Case
from handrail.config import Model
from handrail.core.decide import advance
from handrail.core.drivers.limits import CALLS_PER_TURN
from handrail.core.fold import apply, replay
from handrail.core.model import events as ev
from handrail.core.model import flow as data
from handrail.core.model.commands import AskModel, Invoke
from handrail.http_client import HttpClient
from handrail.llm import Models
from handrail.util.json_schema import Schema

MAX_CORRECTIONS = 2  # How many times the model may be told of a mistake and try again.


class ServerError(Exception):
    """Says that the model server gave no reply, so there is nothing to score."""


@dataclass(frozen=True)
class CaseResponse:
    """Holds the calls that a model made for one case, and the text of each of its replies."""

    calls: list[Call] | None  # Empty if the model answered in words; None if nothing was usable.
    replies: list[str]


class AgentCaller:
    """Runs the agent loop until it would invoke tools, or the task ends."""

    def __init__(self, model: Model, http_client: HttpClient) -> None:
        self._models = Models({"default": model}, http_client)

    async def attempt(self, case: Case) -> CaseResponse:
        flow = _flow(case)
        state = {"input": case.question}
        task = replay(
            [
                ev.TaskAccepted(
                    tenant="bfcl",
                    task_id=case.id,
                    agent="agent",
                    run_id="run",
                    flow=case.id,
                    step="agent",
                    state=state,
                )
            ]
        )
        replies = []
        while True:
            plan = advance(flow, task, now=0)
            match plan.work:
                case [AskModel() as work]:
                    event = await self._models.ask(flow, plan.task, work)
                case [Invoke(), *_] as running:
                    return CaseResponse([(w.call.tool, w.call.arguments) for w in running], replies)
                case _:
                    last = plan.task.loop.turns[-1]
                    return CaseResponse(None if last.calls or last.problem else [], replies)
            if isinstance(event, ev.ModelFailed):
                raise ServerError(event.error)
            if isinstance(event, ev.ModelReplied):
                replies.append(f"{event.text} {event.calls or ''} {event.problem or ''}".strip())
            task = apply(plan.task, event)


def _flow(case: Case) -> data.Flow:
    tools = {
        tool["name"]: data.Tool(tool["name"], tool["description"], tool["parameters"], "read")
        for tool in case.tools
    }
    agent = data.Agent(
        name="agent",
        model="default",
        instructions="",
        tools=tuple(tools),
        limits=data.Limits(errors=1 + MAX_CORRECTIONS),
        on_stop="fail",
        parallel_reads=CALLS_PER_TURN,
    )
    return data.Flow("agent", "agent", {"agent": data.AgentStep(agent)}, tools)


class ModelCardCaller:
    """Sends one plain request, with the system prompt from a model card in SmolLM2's format."""

    def __init__(self, model: Model, repository: str) -> None:
        card = Path(hf_hub_download(repository, "README.md")).read_text(encoding="utf-8")
        if not (found := re.search(r'system_prompt = Template\("""(.*?)"""\)', card, re.DOTALL)):
            raise ValueError(f"the model card of {repository} has no system_prompt template")
        self._model = model
        self._system = SandboxedEnvironment().from_string(found[1])

    async def attempt(self, case: Case) -> CaseResponse:
        model = self._model
        tools = [{"type": "function", "function": tool} for tool in case.tools]
        body = {
            "model": model.name,
            "messages": [
                {"role": "system", "content": self._system.render(tools=json.dumps(tools))},
                {"role": "user", "content": case.question},
            ],
            "temperature": model.temperature,
            "max_tokens": model.max_tokens,
        }
        try:
            async with httpx.AsyncClient(timeout=300, trust_env=False) as client:
                reply = await client.post(f"{model.url}/chat/completions", json=body)
            choice = reply.raise_for_status().json()["choices"][0]
        except httpx.HTTPError as error:
            raise ServerError(str(error)) from error
        text = choice["message"]["content"] or ""
        finished = text and choice["finish_reason"] != "length"
        return CaseResponse(_valid_calls(case, text) if finished else None, [text])


def _valid_calls(case: Case, text: str) -> list[Call] | None:
    """Returns the calls in the text, or None if any is malformed or does not fit its schema."""
    if "<tool_call>" not in text:
        return []
    schemas = {tool["name"]: Schema(tool["parameters"]) for tool in case.tools}
    try:
        written = json.loads(text.partition("<tool_call>")[2].partition("</tool_call>")[0])
        calls = [(call["name"], call["arguments"]) for call in written]
        return None if any(schemas[name].problem(given) for name, given in calls) else calls
    except (ValueError, LookupError, TypeError):
        return None
