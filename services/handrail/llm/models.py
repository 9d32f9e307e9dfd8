"""Asks an agent's model for its next turn, and makes an event of whatever comes of that."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress

from msgspec.structs import replace

from handrail.config import Model
from handrail.core.drivers.agent import vet
from handrail.core.model import events as ev
from handrail.core.model.commands import AskModel
from handrail.core.model.flow import Agent, Flow, Intent
from handrail.core.model.state import TaskState
from handrail.http_client import HttpClient
from handrail.llm import prompt as prompts
from handrail.llm.condense import condense, dropped_text
from handrail.llm.endpoint import OnText
from handrail.llm.errors import ModelError
from handrail.llm.inference import complete, note_reading
from handrail.llm.protocols import PROTOCOLS, Protocol, ProtocolOptions
from handrail.llm.protocols.base import ParsedReply, message
from handrail.llm.protocols.quoting import unless_quoted
from handrail.llm.request import ModelRequest, TemplateFailed
from handrail.llm.server import ModelServer, TooLong, estimate
from handrail.llm.transcript import request_of
from handrail.llm.wire import Completion, Prompt
from handrail.telemetry import spans
from handrail.util.json import encode, parse
from handrail.util.json_schema import Schema

log = logging.getLogger(__name__)

_SUMMARISE = (
    "You keep the record of an agent's work. Merge the new calls into the summary. Keep every id, "
    "amount and conclusion that the request needs, and what has been done. At most 120 words."
)
_PROBE = {
    "name": "probe",
    "description": "A test. " * 40,
    "parameters": {"type": "object", "properties": {}},
}


class Models:
    def __init__(self, models: Mapping[str, Model], http_client: HttpClient) -> None:
        self._servers = {name: ModelServer(name, m, http_client) for name, m in models.items()}

    async def ask(
        self, flow: Flow, task: TaskState, work: AskModel, on_text: OnText | None = None
    ) -> ev.AnyEvent:
        return await self.answer(ModelRequest(flow, task, work), on_text)

    async def answer(self, question: ModelRequest, on_text: OnText | None = None) -> ev.AnyEvent:
        task, failures = question.task, []
        for server in self._with_fallbacks(question.model):
            try:
                if question.intent:
                    return await _find_intent(server, question, question.intent)
                return await self._take_turn(server, question, on_text)
            except TemplateFailed as error:
                return ev.ModelFailed(task.next_turn, str(error), reason="template_failed")
            except ModelError as error:
                failures.append((server.name, error))
                if fallback := server.model.fallback:
                    extra = {"event": "model_fallback"}
                    log.warning(
                        "model %s failed, so %s is asked", server.name, fallback, extra=extra
                    )
        passing = [error for _, error in failures if error.remedy in ("retry", "wait")]
        return ev.ModelFailed(
            task.next_turn,
            "; ".join(f"model {name}: {error}" for name, error in failures),
            retryable=bool(passing),
            retry_after=min((error.retry_after for error in passing), default=0),
            charged=not any(error.remedy == "wait" for error in passing),
        )

    def prompt_tokens(self, question: ModelRequest) -> int:
        """How many to reserve before asking."""
        server = self._servers[question.model]
        style = prompts.style_of(_first_protocol(server, question.task), server.tgi)
        try:
            return estimate(question.prompt(style)[1])
        except TemplateFailed:
            return 0  # Asking will fail the same way, and say why.

    async def faults(self, name: str) -> list[str]:
        return await self._servers[name].faults()

    async def tool_faults(self, name: str) -> list[str]:
        """Whether native tools reach the model, which takes two short generations."""
        server = self._servers[name]
        if server.protocol != "native":
            return []
        native = PROTOCOLS["native"](ProtocolOptions([_PROBE], None, server.tgi))
        hello = encode([message("user", "Say OK.")])
        try:
            bare, armed = [
                await server.complete(Prompt(hello, native.constraints(may)))
                for may in (False, True)
            ]
        except (ModelError, TooLong) as error:
            return [str(error)]
        # TGI may answer in a second pass, and then counts only that one's tokens.
        if (
            bare.prompt_tokens
            and armed.prompt_tokens == bare.prompt_tokens
            and not (server.tgi or armed.calls)
        ):
            return ["the server leaves `tools` out of the prompt; set protocol to json or tagged"]
        return []

    def _with_fallbacks(self, name: str | None) -> Iterator[ModelServer]:
        while name:
            yield (server := self._servers[name])
            name = server.model.fallback

    async def _take_turn(
        self, server: ModelServer, question: ModelRequest, on_text: OnText | None
    ) -> ev.ModelReplied | ev.Condensed:
        opening = _first_protocol(server, question.task)
        first = await self._ask_in(opening, server, question, on_text)
        if opening == server.protocol or isinstance(first, ev.Condensed) or not first.problem:
            return first
        sequel = PROTOCOLS[opening].sequels.get(first.problem, server.protocol)
        second = await self._ask_in(sequel, server, question, on_text)
        return _with_usage_of(first, second)

    async def _ask_in(
        self,
        protocol_name: str,
        server: ModelServer,
        question: ModelRequest,
        on_text: OnText | None,
    ) -> ev.ModelReplied | ev.Condensed:
        flow, task, agent = question.flow, question.task, question.agent
        style = prompts.style_of(protocol_name, server.tgi)
        protocol, prompt = question.prompt(style)
        try:
            show = on_text and (lambda text: on_text(protocol.visible(text)))
            completion = await complete(server, task, prompt, show)
        except TooLong as error:
            if layout := condense(flow, task, agent, prompt.size, error.share):
                return await self._summarised(flow, task, agent, layout)
            raise ModelError(
                f"the instructions, tools and input alone are too long: {error}", "none"
            ) from None
        except ModelError as error:
            if error.remedy != "be_brief":
                raise
            completion = Completion(finish="length")
        sent = completion.prompt_tokens or (prompt.size // 3 if agent.limits.tokens else 0)
        with spans.span("parse reply") as span:
            reading = unless_quoted(protocol, completion, prompt)
            reply = ev.ModelReplied(
                turn=task.next_turn,
                text=reading.text,
                calls=reading.calls,
                problem=reading.problem,
                prompt_tokens=sent,
                completion_tokens=completion.completion_tokens,
                took=completion.took,
                model=server.name,
                style=style,
                prompt=prompts.fingerprint(prompt),
                cost=server.model.price.of(sent, completion.completion_tokens) or 0,
                fallback_for=None if server.name == question.meant_for else question.meant_for,
            )
            reply = vet(flow, task, agent, reply)
            if not (reply.calls or reply.problem):
                answer = parse(reply.text) if agent.output else reply.text
                reply = replace(reply, problem=await question.fault(answer))
            if span and reply.problem not in protocol.sequels:
                note_reading(span, task, reply)
        if on_text and _may_be_garbled(completion, reading, protocol):
            on_text("")
            return _with_usage_of(reply, await self._ask_in(protocol_name, server, question, None))
        return reply

    async def _summarised(
        self, flow: Flow, task: TaskState, agent: Agent, layout: ev.Condensed
    ) -> ev.Condensed:
        lost = dropped_text(flow, task, agent, layout)
        if lost and agent.summarize_with in self._servers:
            request, so_far = request_of(task, agent), layout.summary or "none"
            parts = f"Request: {request}\n\nSummary: {so_far}\n\nNew calls:{lost}"
            asking = Prompt(encode([message("system", _SUMMARISE), message("user", parts)]))
            # The task can go on without a summary.
            with suppress(ModelError, TooLong):
                summary = await complete(self._servers[agent.summarize_with], task, asking)
                if not (summary.flaw or summary.calls):
                    return replace(layout, summary=summary.text[:1500] or layout.summary)
        return layout


def _may_be_garbled(completion: Completion, reading: ParsedReply, protocol: Protocol) -> bool:
    """Whether a reply's fault may lie in its streaming, so that it is worth asking for it whole."""
    unusable = (call.problem or call.tool not in protocol.parameters for call in reading.calls)
    return completion.ambiguous or (
        completion.streamed and bool(completion.calls) and any(unusable)
    )


def _with_usage_of(
    first: ev.ModelReplied, second: ev.ModelReplied | ev.Condensed
) -> ev.ModelReplied | ev.Condensed:
    """Returns the second reply to a turn, charged for the first as well."""
    if isinstance(second, ev.Condensed):
        return second
    return replace(
        second,
        prompt_tokens=first.prompt_tokens + second.prompt_tokens,
        completion_tokens=first.completion_tokens + second.completion_tokens,
        took=first.took + second.took,
        cost=first.cost + second.cost,
    )


def _first_protocol(server: ModelServer, task: TaskState) -> str:
    screen = PROTOCOLS[server.protocol].screen
    return screen if screen and not task.loop.turns else server.protocol


async def _find_intent(
    server: ModelServer, question: ModelRequest, intent: Intent
) -> ev.IntentFound:
    task, agent = question.task, question.agent
    protocol = PROTOCOLS["json"](ProtocolOptions((), intent.schema, server.tgi))
    system = f"Say what the user's request asks for. Do not act on it.\n{protocol.guidance()}"
    messages = [message("system", system), message("user", request_of(task, agent))]
    with suppress(TooLong):
        reading = protocol.read(
            await complete(server, task, Prompt(encode(messages), protocol.constraints(False)))
        )
        if reading.text and not reading.problem:
            found = parse(reading.text)
            if not (Schema(intent.schema).fault(found) or await question.fault(found)):
                return ev.IntentFound(task.next_turn, found)
    return ev.IntentFound(task.next_turn)
