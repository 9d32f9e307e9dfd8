"""Runs Schemathesis on every operation of contracts/openapi.json, against a real fleet."""

import asyncio
import json
from pathlib import Path

import schemathesis
from hypothesis import given
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from support.fuzz import cases
from support.rig import ACME
from support.world import calls, says

CONTRACT = Path(__file__).parent.parent.parent / "contracts" / "openapi.json"
# No check requires that a request outside the schema is refused, because Handrail accepts more
# forms of a message than the schema lists.
CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_headers_conformance,
    checks.response_schema_conformance,
]


async def test_any_request_gets_an_answer_that_the_contract_describes(rig, world):
    world.model = lambda body: says("Done.") if len(body["messages"]) > 2 else calls("pay")
    operators = {"alice": {"api_key": "alice-key-0123456789", "admin": True}}
    await rig.start(rig.tool("pay", "critical"), tenants={"acme": ACME | {"operators": operators}})
    contract = json.loads(CONTRACT.read_text())
    del contract["servers"]
    urls = {}
    for path, item in contract["paths"].items():
        elsewhere = [
            holder.pop("servers", 0)
            for holder in (item, *item.values())
            if isinstance(holder, dict)
        ]
        urls[path] = rig.urls["intervention" if any(elsewhere) else "intake"]
    api, seen = schemathesis.openapi.from_dict(contract), set()
    api.location = CONTRACT.as_uri()  # Its references point to the files beside it.

    def fuzz(operation, task_id):
        modes = [operation.as_strategy(generation_mode=mode) for mode in GenerationMode]

        @cases(8)
        @given(st.one_of(modes), st.booleans())
        def check(case, aimed):
            if aimed:  # Made-up names would never get past the first look-up.
                aim(case, task_id)
            if "wait" in (case.query or {}):
                case.query["wait"] = f"{case.query['wait']}e-9"
            key = {"Authorization": "Bearer alice-key-0123456789"}
            response = case.call_and_validate(urls[operation.path], headers=key, checks=CHECKS)
            seen.add(response.status_code)

        check()

    for number, operation in enumerate(result.ok() for result in api.get_all_operations()):
        await rig.enqueue([f"t{number}"])
        await asyncio.to_thread(fuzz, operation, f"t{number}")
    assert seen >= {200, 404, 422}


async def test_an_impossible_id_names_no_task(rig):
    await rig.start(workers=0)
    response = await rig.request("POST", "/v1/tasks/a%07/answers", json={"answer": 1})
    assert (response.status_code, response.json()["reason"]) == (404, "unknown_task")


async def test_a_malformed_header_stays_out_of_the_log(rig, caplog):
    await rig.start(workers=0)
    reader, writer = await asyncio.open_connection("127.0.0.1", rig.ports["intake"])
    writer.write(b"GET /v1/tasks HTTP/1.1\r\nAuthorization: Bearer app-key-0123456789\0\r\n\r\n")
    assert b" 400 " in await reader.readline()
    writer.close()
    assert "was not HTTP" in caplog.text and "app-key-0123456789" not in caplog.text


def aim(case, task_id):
    if "task_id" in (case.path_parameters or {}):
        case.path_parameters["task_id"] = task_id
    if isinstance(case.body, dict):
        real = {"agent": "agent", "tenant": "acme", "task_ids": [task_id], "expires_at": None}
        real |= {"task_id": task_id if case.path_parameters else None, "webhook": None}
        case.body |= {name: real[name] for name in real.keys() & case.body.keys()}
