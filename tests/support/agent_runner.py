"""Runs an agent with the real model and tool clients, but without Redis, RabbitMQ or services."""

import asyncio
import json
from contextlib import AsyncExitStack

import msgspec

from handrail.core.decide import advance
from handrail.core.fold import apply, replay
from handrail.core.model import events as ev
from handrail.core.model.commands import AskModel
from handrail.executor import ToolExecutor
from handrail.http_client import HttpClient
from handrail.llm import Models, replay_prompts
from support.rig import Rig
from support.world import calls

PROTOCOLS = ["native", "json", "tagged", "actions"]


def call_in(protocol, tool, **arguments):
    """Returns a tool call as a model would write it in this protocol."""
    call = json.dumps({"name": tool, "arguments": arguments})
    pairs = "".join(f" {name}={value}" for name, value in arguments.items())
    return {
        "native": calls(tool, **arguments),
        "json": call,
        "tagged": f"<tool_call>{call}</tool_call>",
        "actions": f"<|action_start|>{tool}{pairs}<|action_end|>",
    }[protocol]


def answer_in(protocol, text):
    """Returns a final answer as a model would write it in this protocol."""
    return json.dumps({"final_answer": text}) if protocol == "json" else text


def object_schema(**types):
    """Returns the JSON Schema of an object, as in `object_schema(cents="integer")`."""
    return {"type": "object", "properties": {name: {"type": t} for name, t in types.items()}}


class AgentRunner(AsyncExitStack):
    """Drives one task as a worker would. Its journal is a list, and its clock skips every wait.

    `await runner.serve(server)` starts a stand-in model server, and stops it at exit.
    """

    def __init__(self, world, directory):
        super().__init__()
        self._rig = Rig(None, world, directory)
        self.tool, self.serve = self._rig.tool, self.enter_async_context
        self._http_client, self.now = HttpClient(), 1
        self.push_async_callback(self._http_client.close)

    def configure(self, *args, **kwargs):
        """Takes the same arguments as `Rig.configure`."""
        self._rig.configure(*args, **kwargs)
        self.project = self._rig.project
        self.flow = self.project.programs["agent"].flow
        self.models = Models(self.project.models, self._http_client)

    async def run(self, input="Go.", on_text=None, **accepted):
        """Runs a new task. Returns its ending, or the request for which it needs a person."""
        self.journal = [self._accepted(input, **accepted)]
        return await self.resume(on_text=on_text)

    async def ask_once(self):
        """Returns the model's first reply to a new task. Leaves `journal` unchanged."""
        plan = advance(self.flow, replay([self._accepted("Go.")]), self.now)
        return await self.models.ask(self.flow, plan.task, *plan.work)

    async def resume(self, *events, on_text=None):
        """Appends `events` to the journal, and continues the task. Returns as `run` does."""
        self.journal += events
        task, executor = (
            replay(self.journal),
            ToolExecutor(self.project, self._http_client, lambda: 0),
        )

        def perform(work):
            if isinstance(work, AskModel):
                return self.models.ask(self.flow, task, work, on_text)
            return executor.invoke(self.flow, task, work.call)

        while True:
            plan = advance(self.flow, task, self.now)
            task, self.journal = plan.task, self.journal + plan.events
            if task.finished or task.request:
                return task.finished.ending if task.finished else task.request
            self.now = self.now if plan.work else plan.wait.until
            for outcome in await asyncio.gather(*map(perform, plan.work)):
                self.journal.append(ev.stamp(outcome, self.now))
                task = apply(task, self.journal[-1])

    def events(self, kind):
        return [event for event in self.journal if isinstance(event, kind)]

    def rebuilt_prompts(self):
        """Returns the prompts as rebuilt from the journal, after a round trip through JSON."""
        stored = msgspec.json.decode(msgspec.json.encode(self.journal), type=list[ev.AnyEvent])
        return list(replay_prompts(self.flow, stored))

    def _accepted(self, input, **fields):
        return ev.TaskAccepted(
            tenant="acme",
            task_id="t",
            agent="agent",
            run_id="run",
            flow=self.project.programs["agent"].flow_hash,
            step="agent",
            state={"input": input},
            **fields,
        )
