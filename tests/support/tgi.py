"""Fakes Text Generation Inference (TGI), and refuses the requests that a given version refuses.

The fake follows TGI's source and Mistral's strict chat template. No real TGI was run to check it.
"""

import json
from contextlib import contextmanager

from aiohttp import web
from jsonschema import Draft202012Validator

from support.model_servers import StandIn, event_stream, refusal, tokens_of

VERSIONS = ["2.0.3", "2.3.0", "3.0.1", "3.3.6-dev0"]
ALTERNATE = (
    "After the optional system message, conversation roles must alternate "
    "user/assistant/user/assistant/..."
)


class Failure(Exception):
    """A TGI error. In a stream it is sent as an event, and the HTTP status is 200."""

    def __init__(self, status, kind, text):
        self.status, self.body = status, {"error": text, "error_type": kind}


def require(condition, text):
    """Raises TGI's validation error unless the condition holds."""
    if not condition:
        raise Failure(422, "validation", f"Input validation error: {text}")


def require_shape(condition, field):
    """Raises TGI's error for a body that it cannot deserialize, unless the condition holds."""
    if not condition:
        raise refusal(422, f"Failed to deserialize the JSON body into the target type: {field}")


class Tgi(StandIn):
    """A fake TGI server of one version, which serves up to `concurrency` requests at once."""

    def __init__(self, version=VERSIONS[-1], context=4096, concurrency=128):
        super().__init__(context)
        self.version, self.concurrency = version, concurrency
        self.max_input = context * 3 // 4 - 1
        self.in_flight = 0
        self.occupancy = []  # The value of `in_flight` just after each request was admitted.

    def since(self, *version):
        """Returns True if this server's version is at least the given one."""
        return tuple(map(int, self.version.partition("-")[0].split("."))) >= version

    def routes(self):
        return [
            web.get("/info", self.info),
            web.post("/tokenize", self.tokenize),
            web.post("/generate", self.generate),
            web.post("/generate_stream", self.generate),
            web.post("/v1/chat/completions", self.chat),
            *[web.post("/chat_tokenize", self.chat_tokenize)] * self.since(2, 3),
        ]

    async def info(self, _):
        return {
            "version": self.version,
            "max_input_tokens" if self.since(2, 1) else "max_input_length": self.max_input,
            "max_total_tokens": self.context,
            "max_concurrent_requests": self.concurrency,
        }

    async def tokenize(self, request):
        return [{"text": text} for text in tokens_of((await request.json())["inputs"])]

    async def chat_tokenize(self, request):
        text = self._template(await request.json())
        return {"tokenize_response": [{"text": t} for t in tokens_of(text)], "templated_text": text}

    async def generate(self, request):
        body = await request.json()
        given = body["parameters"]
        for field in ("stop", "details", "do_sample"):
            require_shape(given.get(field, ()) is not None, field)
        self._require_grammar_shape(given.get("grammar"))

        async def reply():
            text, finish = await self._run(body, body["inputs"], given)
            details = {"finish_reason": finish, "generated_tokens": len(tokens_of(text))}
            return {"generated_text": text} | ({"details": details} if given["details"] else {})

        async def events():
            whole = await reply()
            for text in tokens_of(whole["generated_text"]):
                yield {"token": {"text": text, "special": False}, "generated_text": None}
            yield {"token": {"text": "</s>", "special": True}, **whole}

        return await self._serve(request, reply, request.path != "/generate" and events)

    async def chat(self, request):
        body = await request.json()
        require_shape(body.get("model") or self.since(2, 2), "model")
        require_shape(body.get("stream", False) is not None, "stream")
        require_shape(body.get("stream_options", {}) is not None or not self.since(3, 2), "options")
        require_shape(isinstance(body.get("stop") or [], list), "stop")
        grammar = body.get("response_format") if self.since(2, 1) else None
        self._require_grammar_shape(grammar)
        if grammar and "tools" in body:
            text = "Tool error: Grammar and tools are mutually exclusive"
            raise refusal(422, {"error": text, "error_type": "tool_error"})
        inputs = self._template(body)
        given = body | {"max_new_tokens": body.get("max_tokens"), "grammar": grammar}
        if self.since(2, 0, 2):
            given["temperature"] = body.get("temperature") or None

        async def reply():
            said, finish = await self._run(body, inputs, given)
            finish = "stop" if finish == "eos_token" and self.since(2, 3) else finish
            message = {"content": said} if isinstance(said, str) else self._tool_call(said)
            usage = {"prompt_tokens": len(tokens_of(inputs)), "completion_tokens": 10}
            return {"choices": [{"message": message, "finish_reason": finish}], "usage": usage}

        async def events():
            (choice,) = (await reply())["choices"]
            for delta in self._deltas(choice["message"]):
                yield {"choices": [{"delta": delta, "finish_reason": None}]}
            if "content" in choice["message"] or not self.since(3, 2):
                yield {"choices": [{"delta": {}, "finish_reason": choice["finish_reason"]}]}

        return await self._serve(request, reply, body.get("stream") and events)

    async def _serve(self, request, reply, events):
        """Answers with `reply()`, or with a stream of `events()` if `events` is given."""
        chat = request.path.startswith("/v1")
        try:
            if not events:
                return await reply()
        except Failure as failure:
            raise refusal(failure.status, failure.body) from None
        async with event_stream(request) as send:
            try:
                async for event in events():
                    await send(event)
            except Failure as failure:
                self.refusals.append(text := failure.body["error"])
                if not (chat and self.since(2, 4)):
                    return await send(failure.body)
                if self.since(2, 4, 1):
                    await send({"error": {"message": text, "http_status_code": 422}})
            if chat and self.since(2, 2):
                await send("[DONE]")
        return None

    async def _run(self, body, inputs, given):
        """Validates a request, and returns the model's output and TGI's finish reason."""
        with self._slot():
            self._validate(len(tokens_of(inputs)), given)
            reply = await self.reply_to(body)
        limit = given.get("max_new_tokens") or 100
        if not isinstance(reply, str):
            if len(tokens_of(json.dumps(reply["tool_calls"][0]["function"]))) > limit:
                raise Failure(422, "tool_error", "Tool error: Failed to parse generated text: EOF")
            return reply, "eos_token"
        text = ""
        for count, token in enumerate(tokens_of(reply), 1):
            text += token
            if text.endswith(tuple(given.get("stop") or ())):
                return text, "stop_sequence"
            if count == limit:
                return text, "length"
        return text, "eos_token"

    @contextmanager
    def _slot(self):
        if self.in_flight >= self.concurrency:
            raise Failure(429, "overloaded", "Model is overloaded")
        self.in_flight += 1
        self.occupancy.append(self.in_flight)
        try:
            yield
        finally:
            self.in_flight -= 1

    def _validate(self, size, given):
        new, stop = given.get("max_new_tokens"), given.get("stop") or ()
        require(given.get("temperature") != 0, "`temperature` must be strictly positive")
        require(0 < given.get("top_p", 0.5) < 1, "`top_p` must be > 0.0 and < 1.0")
        require(new != 0, "`max_new_tokens` must be strictly positive")
        require(len(stop) <= 4, f"`stop` supports up to 4 stop sequences. Given: {len(stop)}")
        require(size, "`inputs` cannot be empty")
        new = min(new or 100, 1024) if self.since(3, 1, 1) else new or 100
        require(
            size + new <= self.context,
            f"`inputs` tokens + `max_new_tokens` must be <= {self.context}. "
            f"Given: {size} `inputs` tokens and {new} `max_new_tokens`",
        )
        too_long = f"`inputs` must have less than {self.max_input} tokens. Given: {size}"
        require(size <= self.max_input, too_long)
        if grammar := given.get("grammar"):
            Draft202012Validator.check_schema(schema := grammar["value"])
            missing = "grammar is not valid: Grammar must have a 'properties' field"
            require("properties" in schema, missing)

    def _require_grammar_shape(self, grammar):
        if grammar:
            known = grammar["type"] in ("json", "json_object", "regex")
            require_shape(known and "value" in grammar, "response_format")

    def _template(self, body):
        """Renders the messages with Mistral's chat template, and raises the errors that it does."""

        def fail(text):
            raise refusal(422, {"error": f"Template error: {text}", "error_type": "template_error"})

        messages = body["messages"]
        for message in messages:
            require_shape(isinstance(message.get("content"), str) or self.since(3, 1, 1), "content")
        system = [messages[0]["content"]] if messages[0]["role"] == "system" else []
        text = "<s>"
        for index, message in enumerate(turns := messages[len(system) :]):
            if message["role"] == "tool":  # TGI drops the call id that the template demands.
                fail("Tool call IDs should be alphanumeric strings with length 9!")
            if message["role"] != ("user", "assistant")[index % 2]:
                fail(ALTERNATE)
            said = "\n\n".join([*system * (index + 1 == len(turns)), message.get("content") or ""])
            text += f" {said}</s>" if index % 2 else f"[INST] {said}[/INST]"
        for tool in body.get("tools", ()):
            require_shape("parameters" in tool["function"], "tools")
            if '"$ref"' in (described := json.dumps(tool)):
                error = "Input validation error: cannot compile regex from schema: $defs is missing"
                raise refusal(422, {"error": error, "error_type": "validation"})
            text += described
        return text

    def _tool_call(self, reply):
        function = reply["tool_calls"][0]["function"]
        if not self.since(3, 2):
            function = function | {"arguments": json.loads(function["arguments"])}
        return {"tool_calls": [{"id": "0" if self.since(2, 0, 4) else 0, "function": function}]}

    def _deltas(self, message):
        if "content" in message:
            yield from ({"content": token} for token in tokens_of(message["content"]))
            return
        function = message["tool_calls"][0]["function"]
        if self.since(3, 2):
            for number, token in enumerate(tokens_of(function["arguments"])):
                part = {"name": None if number else function["name"], "arguments": token}
                yield {"tool_calls": [{"id": "0", "index": 0, "function": part}]}
            return
        wrapped = json.dumps({"function": {"_name": function["name"], **function["arguments"]}})
        for token in [*tokens_of(wrapped), "<|eot_id|>"]:
            part = {"name": None, "arguments": token}
            yield {"tool_calls": {"id": "", "index": 0, "function": part}}
