"""Tests the remedy that is chosen for each error. The texts come from the servers' source code."""

import json

import pytest

from handrail.llm import errors

TOTAL = (
    "`inputs` tokens + `max_new_tokens` must be <= 4096. "
    "Given: 4000 `inputs` tokens and 200 `max_new_tokens`"
)
VALIDATION = {
    TOTAL: "shrink",
    "`inputs` must have less than 1024 tokens. Given: 2000": "shrink",
    "`inputs` cannot be empty": "none",
    "`temperature` must be strictly positive": "none",
    "`top_p` must be > 0.0 and < 1.0": "none",
    "`max_new_tokens` must be strictly positive": "none",
    "`stop` supports up to 4 stop sequences. Given: 5": "none",
    "`truncate` must be strictly positive and less than 1024. Given: 0": "none",
    "grammar is not supported": "none",
    "grammar is not valid: Grammar must have a 'properties' field": "none",
    "cannot compile regex from schema: unknown value overloaded": "none",
}
TGI = [
    *((422, f"Input validation error: {text}", remedy) for text, remedy in VALIDATION.items()),
    (422, "Template error: Tool call IDs should be alphanumeric strings with length 9!", "none"),
    (422, "Tool error: Grammar and tools are mutually exclusive", "none"),
    (422, "Tool error: Tool with name X not found", "none"),
    (422, "Tool error: Failed to parse generated text: EOF while parsing", "be_brief"),
    (424, "Request failed during generation: Server error: CUDA out of memory", "retry"),
    (429, "Model is overloaded", "wait"),
    (500, "Incomplete generation", "retry"),
]
OTHERS = [
    (400, "This model's maximum context length is 8 tokens. However, your prompt has", "shrink"),
    (400, "Input length (9) exceeds model's maximum context length (8).", "shrink"),
    (400, "The decoder prompt (length 9) is longer than the maximum model length of 8.", "shrink"),
    (400, "request (9 tokens) exceeds the available context size (8 tokens)", "shrink"),
    (400, "exceed_context_size_error", "shrink"),
    (400, "the prompt is longer than the context length currently available", "shrink"),
    (400, "invalid tool call arguments", "none"),
    (400, "bad message: 'Loading model, my server says'", "none"),
    (404, "The model `m` does not exist.", "none"),
    (429, "Rate limit reached", "wait"),
    (429, "insufficient_quota", "none"),
    (500, "EngineCore encountered an issue.", "retry"),
    (503, "Loading model", "wait"),
    (503, "server busy, please try again.  maximum pending requests exceeded", "wait"),
    (503, "The engine is currently busy and cannot accept new requests.", "wait"),
    (503, "The engine has reached its prefill token backlog limit.", "wait"),
]


@pytest.mark.parametrize(("status", "text", "remedy"), TGI)
def test_tgi_errors_mean_the_same_in_a_reply_and_in_either_kind_of_stream(status, text, remedy):
    found = [
        errors.from_response(status, json.dumps({"error": text, "error_type": "any"})),
        errors.from_event(text),
        errors.from_event({"message": text, "http_status_code": 422}),
    ]
    assert [(error.remedy, text in str(error)) for error in found] == [(remedy, True)] * 3


@pytest.mark.parametrize(("status", "text", "remedy"), OTHERS)
def test_other_servers_errors(status, text, remedy):
    error = {"message": text, "code": status}
    found = [
        errors.from_response(status, json.dumps({"error": error})),
        errors.from_response(status, json.dumps({"object": "error", **error})),
        errors.from_event(error),
    ]
    assert [error.remedy for error in found] == [remedy] * 3


@pytest.mark.parametrize(
    ("status", "body", "remedy"),
    [
        (400, "Failed to parse the request body as JSON", "none"),
        (401, "", "none"),
        (413, "Failed to buffer the request body: length limit exceeded", "shrink"),
        (415, "Expected request with `Content-Type: application/json`", "none"),
        (422, "Failed to deserialize the JSON body into the target type: stop", "none"),
        (502, "<html>Bad Gateway</html>", "retry"),
        (503, '{"error":"unhealthy","error_type":"healthcheck"}', "retry"),
    ],
)
def test_errors_from_in_front_of_the_model(status, body, remedy):
    assert errors.from_response(status, body).remedy == remedy


@pytest.mark.parametrize(
    "text", ["m does not support tools", '"auto" tool choice requires --enable-auto-tool-choice']
)
def test_a_server_without_tools_is_met_with_advice(text):
    error = errors.from_response(400, text)
    assert (error.remedy, "set the model's protocol" in str(error)) == ("none", True)
