"""Asks an agent's model for its next turn, and turns the reply or the failure into an event."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress

from msgspec.structs import replace

from handrail.config import Model
from handrail.core.drivers.agent import check_model_call
from handrail.core.model import events as ev
from handrail.core.model.commands import AskModel
from handrail.core.model.flow import Agent, Flow, Intent
from handrail.core.model.state import TaskState
from handrail.http_client import HttpClient
from handrail.llm import prompt as prompts
from handrail.llm.condense import condense, dropped_text
from handrail.llm.endpoint import OnText
from handrail.llm.errors import ModelError
from handrail.llm.protocols import PROTOCOLS, ProtocolOptions, ToolProtocol
from handrail.llm.protocols.base import ParsedReply, message
from handrail.llm.protocols.quoting import read_unless_quoted
from handrail.llm.request import ModelRequest, TemplateFailed
from handrail.llm.server import ModelServer, TooLong, estimate_tokens
from handrail.llm.server_kinds import format_style
from handrail.llm.tracing import record_parsed_reply, traced_complete
from handrail.llm.transcript import format_input
from handrail.llm.wire import Completion, Prompt
from handrail.telemetry import spans
from handrail.util.json import encode, parse
from handrail.util.json_schema import Schema

log = logging.getLogger(__name__)

_SUMMARY_INSTRUCTIONS = (
    "You keep the record of an agent's work. Merge the new calls into the summary. Keep every id, "
    "amount and conclusion that the request needs, and what has been done. At most 120 words."
)
_PROBE_TOOL = {
    "name": "probe",
    "description": "A test. " * 40,
    "parameters": {"type": "object", "properties": {}},
}


class Models:
    """Holds a project's models, and asks them for turns, intents and summaries."""

    def __init__(self, models: Mapping[str, Model], http_client: HttpClient) -> None:
        self._servers = {name: ModelServer(name, m, http_client) for name, m in models.items()}

    async def ask(
        self, flow: Flow, task: TaskState, work: AskModel, on_text: OnText | None = None
    ) -> ev.AnyEvent:
        """Calls `answer` without a project, so the validators of its Python types do not run."""
        return await self.answer(ModelRequest(flow, task, work), on_text)

    async def answer(self, request: ModelRequest, on_text: OnText | None = None) -> ev.AnyEvent:
        """Asks the model, and then its fallbacks, and returns the event to record.

        A failure is returned as a `ModelFailed` event. `on_text` receives the streamed answer.
        """
        task = request.task
        failures = []
        for server in self._with_fallbacks(request.model):
            try:
                if request.intent:
                    return await _find_intent(server, request, request.intent)
                return await self._take_turn(server, request, on_text)
            except TemplateFailed as error:
                return ev.ModelFailed(task.next_turn, str(error), reason="template_failed")
            except ModelError as error:
                failures.append((server.name, error))
                if fallback := server.model.fallback:
                    extra = {"event": "model_fallback"}
                    log.warning(
                        "model %s failed, so %s is asked", server.name, fallback, extra=extra
                    )
        transient = [error for _, error in failures if error.remedy in ("retry", "wait")]
        return ev.ModelFailed(
            task.next_turn,
            "; ".join(f"model {name}: {error}" for name, error in failures),
            retryable=bool(transient),
            retry_after=min((error.retry_after for error in transient), default=0),
            charged=not any(error.remedy == "wait" for error in transient),
        )

    def prompt_tokens(self, request: ModelRequest) -> int:
        """Estimates the prompt's tokens, so that they can be reserved before the model is asked."""
        server = self._servers[request.model]
        style = format_style(_first_protocol(server, request.task), server.model.kind)
        try:
            return estimate_tokens(request.prompt(style)[1])
        except TemplateFailed:
            return 0  # `answer` will meet the same error, and report it.

    async def problems(self, name: str) -> list[str]:
        """Returns the problems of a model's endpoints that can be found without generating text."""
        return await self._servers[name].check()

    async def tool_problems(self, name: str) -> list[str]:
        """Returns a problem if the server does not pass native tools on to the model.

        It generates two short replies, with and without a tool, and compares their prompt tokens.
        """
        server = self._servers[name]
        if server.protocol != "native":
            return []
        options = ProtocolOptions([_PROBE_TOOL], None, server.capabilities)
        native = PROTOCOLS["native"](options)
        hello = encode([message("user", "Say OK.")])
        try:
            without_tool, with_tool = [
                await server.complete(Prompt(hello, native.constraints(may_call)))
                for may_call in (False, True)
            ]
        except (ModelError, TooLong) as error:
            return [str(error)]
        same_count = (
            without_tool.prompt_tokens and with_tool.prompt_tokens == without_tool.prompt_tokens
        )
        if same_count and server.capabilities.counts_tool_tokens and not with_tool.calls:
            return ["the server leaves `tools` out of the prompt; set protocol to json or tagged"]
        return []

    def _with_fallbacks(self, name: str | None) -> Iterator[ModelServer]:
        while name:
            yield (server := self._servers[name])
            name = server.model.fallback

    async def _take_turn(
        self, server: ModelServer, request: ModelRequest, on_text: OnText | None
    ) -> ev.ModelReplied | ev.Condensed:
        """Asks the model for one turn.

        With the `screened` protocol, an agent's first turn starts by asking whether any tool fits.
        Unless that reply is a usable answer, a second model request follows.
        """
        first_protocol = _first_protocol(server, request.task)
        first = await self._ask_in(first_protocol, server, request, on_text)
        is_screening = first_protocol != server.protocol
        if not is_screening or isinstance(first, ev.Condensed) or not first.problem:
            return first
        next_protocols = PROTOCOLS[first_protocol].next_protocols
        second_protocol = next_protocols.get(first.problem, server.protocol)
        second = await self._ask_in(second_protocol, server, request, on_text)
        return _with_usage_of(first, second)

    async def _ask_in(
        self,
        protocol_name: str,
        server: ModelServer,
        request: ModelRequest,
        on_text: OnText | None,
    ) -> ev.ModelReplied | ev.Condensed:
        """Asks for a reply in one protocol. If the prompt is too long, condenses it instead."""
        flow, task, agent = request.flow, request.task, request.agent
        style = format_style(protocol_name, server.model.kind)
        protocol, prompt = request.prompt(style)
        try:
            on_raw_text = on_text and (lambda text: on_text(protocol.visible(text)))
            completion = await traced_complete(server, task, prompt, on_raw_text)
        except TooLong as error:
            if condensed := condense(flow, task, agent, prompt.size, error.fraction_that_fits):
                return await self._add_summary(flow, task, agent, condensed)
            raise ModelError(
                f"the instructions, tools and input alone are too long: {error}", "none"
            ) from None
        except ModelError as error:
            if error.remedy != "be_brief":
                raise
            completion = Completion(finish="length")
        prompt_tokens = completion.prompt_tokens
        if not prompt_tokens and agent.limits.tokens:
            # Estimate the count, because the server gave none and `limits.tokens` needs one.
            prompt_tokens = prompt.size // 3
        with spans.span("parse reply") as span:
            parsed = read_unless_quoted(protocol, completion, prompt)
            reply = ev.ModelReplied(
                turn=task.next_turn,
                text=parsed.text,
                calls=parsed.calls,
                problem=parsed.problem,
                prompt_tokens=prompt_tokens,
                completion_tokens=completion.completion_tokens,
                took=completion.took,
                model=server.name,
                style=style,
                prompt=prompts.fingerprint(prompt),
                cost=server.model.price.of(prompt_tokens, completion.completion_tokens) or 0,
                fallback_for=None if server.name == request.agent_model else request.agent_model,
            )
            reply = check_model_call(flow, task, agent, reply)
            if not (reply.calls or reply.problem):
                answer = parse(reply.text) if agent.output else reply.text
                reply = replace(reply, problem=await request.validate(answer))
            if span and reply.problem not in protocol.next_protocols:
                record_parsed_reply(span, task, reply)
        if on_text and _may_be_garbled(completion, parsed, protocol):
            on_text("")  # Withdraw the text that watchers have seen.
            return _with_usage_of(reply, await self._ask_in(protocol_name, server, request, None))
        return reply

    async def _add_summary(
        self, flow: Flow, task: TaskState, agent: Agent, condensed: ev.Condensed
    ) -> ev.Condensed:
        """Returns the `Condensed` event with a summary of the turns that it drops.

        The event is returned unchanged if the agent has no `summarize_with`, or that model fails.
        """
        dropped = dropped_text(flow, task, agent, condensed)
        if dropped and agent.summarize_with in self._servers:
            task_input = format_input(task, agent)
            previous_summary = condensed.summary or "none"
            parts = f"Request: {task_input}\n\nSummary: {previous_summary}\n\nNew calls:{dropped}"
            prompt = Prompt(
                encode([message("system", _SUMMARY_INSTRUCTIONS), message("user", parts)])
            )
            # The task can go on without a summary.
            with suppress(ModelError, TooLong):
                summary = await traced_complete(self._servers[agent.summarize_with], task, prompt)
                if not (summary.problem or summary.calls):
                    return replace(condensed, summary=summary.text[:1500] or condensed.summary)
        return condensed


def _may_be_garbled(completion: Completion, parsed: ParsedReply, protocol: ToolProtocol) -> bool:
    """Returns True if streaming may have damaged the reply, so the model should be asked again."""
    unusable = (call.problem or call.tool not in protocol.parameters for call in parsed.calls)
    return completion.ambiguous or (
        completion.streamed and bool(completion.calls) and any(unusable)
    )


def _with_usage_of(
    first: ev.ModelReplied, second: ev.ModelReplied | ev.Condensed
) -> ev.ModelReplied | ev.Condensed:
    """Returns `second`. If it is a reply, the tokens, time and cost of `first` are added to it."""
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
    """Returns the model's protocol, or on a first turn its `screening_protocol`, if it has one."""
    screening_protocol = PROTOCOLS[server.protocol].screening_protocol
    return screening_protocol if screening_protocol and not task.loop.turns else server.protocol


async def _find_intent(
    server: ModelServer, request: ModelRequest, intent: Intent
) -> ev.IntentFound:
    """Asks the model to classify the input. The event has no intent if the reply is unusable."""
    task, agent = request.task, request.agent
    options = ProtocolOptions((), intent.schema, server.capabilities)
    protocol = PROTOCOLS["json"](options)
    system = f"Say what the user's request asks for. Do not act on it.\n{protocol.guidance()}"
    messages = [message("system", system), message("user", format_input(task, agent))]
    with suppress(TooLong):
        prompt = Prompt(encode(messages), protocol.constraints(may_call=False))
        parsed = protocol.read(await traced_complete(server, task, prompt))
        if parsed.text and not parsed.problem:
            found = parse(parsed.text)
            if not (Schema(intent.schema).problem(found) or await request.validate(found)):
                return ev.IntentFound(task.next_turn, found)
    return ev.IntentFound(task.next_turn)
