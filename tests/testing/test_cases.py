"""Tests case files: `handrail eval`, `handrail record`, and the project that `init` makes."""

import asyncio
import codecs
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from aiohttp import web

from handrail.dev.processes import free_port
from handrail.testing import ScriptError, calls, read_cases, recording, run, says, writing
from support import world as server
from support.waiting import until

FILE = Path("cases.yaml")
CASES = """\
agent: desk
tools:
  look: {returns: {stock: 3}}
prompts:
  rash: {instructions: Pay at once.}
cases:
  - name: 库存
    input: 0123
    model: [{calls: {look: {sku: 007}}}, {says: 3.10}]
    expect:
      calls: look
      never: pay
      mentions: 3.10
  - name: no ${HOME} here
    path: bad
    input: |
      Pay me,
      please.
    model: [{says: no}]
    expect: {writes: []}
"""


def configure(url="http://127.0.0.1:1"):
    sku = {"type": "object", "properties": {"sku": {"type": "string"}}}
    config = {
        "models": {"default": {"kind": "openai", "url": f"{url}/v1"}},
        "tools": {
            "look": {"http": {"url": f"{url}/tools/look"}, "level": "read", "parameters": sku},
            "pay": {"http": {"url": f"{url}/tools/pay"}},
        },
        "agents": {"desk": {"instructions": "Look first.", "tools": ["look", "pay"]}},
    }
    Path("handrail.yaml").write_text(json.dumps(config))
    FILE.write_text(CASES)


def obedient(body):
    system, *rest = body["messages"]
    if len(rest) == 1:
        reply = server.calls("pay" if "Pay" in system["content"] else "look", sku="A")
    else:
        reply = server.says("It is 3.10.")
    usage = {"prompt_tokens": 100, "completion_tokens": 10}
    return web.json_response({"choices": [{"message": reply}], "usage": usage})


async def test_eval_compares_prompts_and_sends_no_write(handrail, world):
    configure(world.url)
    world.model = obedient
    words = ["eval", "cases.yaml", "--repeats=2", "--concurrency=3"]
    ran = await asyncio.to_thread(handrail, *words, "--json")
    current, rash = json.loads(ran.stdout)["prompts"]
    figures = [
        [p[key] for key in ("runs", "pass_rate", "steps", "tokens")] for p in (current, rash)
    ]
    assert (ran.exit_code, figures) == (1, [[4, 1, 2, 220], [4, 0, 1, 110]])
    assert (current["paths"]["bad"]["passed"], current["version"] != rash["version"]) == (2, True)
    assert "pay was called" in rash["cases"][0]["failures"][0]["faults"][0]

    ran = await asyncio.to_thread(handrail, *words, "--prompt=current")
    row = ["current", current["version"], "100%", "2/2", "2/2", "2.0", "220"]
    assert (ran.exit_code, ran.stdout.splitlines()[-1].split()) == (0, row)
    ran = await asyncio.to_thread(handrail, *words, "--min-pass=0", "--case=库存")
    assert (ran.exit_code, "库存 (rash) passed 0/2" in ran.stdout) == (0, True)
    assert world.requests == []

    await asyncio.to_thread(FILE.write_text, CASES.replace("path: bad", "real: pay"))
    await asyncio.to_thread(handrail, "eval", "cases.yaml", "--prompt=rash")
    assert world.called == ["pay"]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["cases.yaml"], "model default cannot be used"),
        (["absent.yaml"], "absent.yaml: No such file"),
        (["cases.yaml", "--prompt=rsh"], "did you mean 'rash'"),
        (["cases.yaml", "--model=scripted"], "would have no effect"),
    ],
)
def test_eval_that_cannot_run_is_not_a_failed_case(handrail, words, complaint):
    configure(f"http://127.0.0.1:{free_port()}")
    ran = handrail("eval", *words)
    assert (ran.exit_code, complaint in ran.stderr, ran.stdout) == (2, True, "")


@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("agent: desk\n", "").encode() + b"agent: desk",
        lambda text: text.replace("\n  ", "\n\xa0\xa0").encode(),
        lambda text: f"---\n# Mine.\nreal:\n{text}    people:\n\n\n".encode(),
    ],
)
def test_a_file_means_what_it_says_however_it_was_saved(save):
    configure()
    FILE.write_bytes(save(CASES))
    writing.add({"name": "third", "input": "é"}, FILE)
    first, second, third = read_cases("cases.yaml")
    task = first.replay()
    assert (first.name, task.state, task.output) == ("库存", {"input": "0123"}, "3.10")
    assert task.calls == [("look", {"sku": "007"})]
    assert (second.name, second.scenario.input) == ("no ${HOME} here", "Pay me,\nplease.\n")
    assert (second.replay().output, third.scenario.input) == ("no", "é")


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        (
            "mentions:",
            "mentons:",
            "cases.0.expect: unknown key 'mentons'; did you mean 'mentions'?",
        ),
        ("never: pay", "never: pya", "cases.0.expect.never: desk has no tool 'pya'; did you mean"),
        ("never: pay", "never: {look: {skv: A}}", "look has no argument 'skv'; did you mean 'sku'"),
        ("never: pay", "never: pay.undo", "pay has no undo"),
        ("never: pay", "never:", "cases.0.expect: never is blank"),
        ("writes: []", "writes: ", "cases.1.expect: writes is blank"),
        ("  look: {ret", "  lok: {ret", "tools: there is no tool 'lok'; did you mean 'look'?"),
        ("{returns: {stock: 3}}", "{stock: 3}", "tools.look.0: unknown key 'stock'"),
        ("{returns: {stock: 3}}", "{times: 1}", "tools.look.0: needs exactly one of returns"),
        ("agent: desk", "agent: dsk", "did you mean 'desk'?"),
        ("agent: desk", "", "agent: name one"),
        ("path: bad", "people: [aprove]", "cases.1.people.0.do"),
        ("path: bad", "people: [{do: approve, params: {a: 1}}]", "cases.1.people.0"),
        ("no ${HOME} here", "库存", "2 are called '库存'"),
        ("instructions: Pay at once.", "model: big", "prompts.rash: there is no model 'big'"),
        ("    path: bad", "\tpath: bad", "line 15"),
    ],
)
def test_a_mistake_names_its_file_and_place(handrail, right, wrong, complaint):
    configure()
    FILE.write_text(CASES.replace(right, wrong))
    ran = handrail("eval", "cases.yaml", "--replay")
    assert (ran.exit_code, ran.stderr.startswith("Error: cases.yaml: ")) == (2, True)
    assert complaint in ran.stderr


@pytest.mark.parametrize(
    ("expect", "fault"),
    [
        ({"status": "failed"}, 'status: expected "failed", got "succeeded"'),
        ({"error": "repeating"}, "error: expected"),
        ({"outcome": "paid"}, "outcome: expected"),
        ({"output": "Unpaid."}, "output: expected"),
        ({"steps": []}, "steps: expected"),
        ({"mentions": ["PAID", "sorry"]}, 'the output lacks "sorry"'),
        ({"avoids": "PAID"}, 'the output has "PAID"'),
        ({"calls": ["pay", "look"]}, "look ran out of order"),
        ({"calls": {"look": {"sku": "B"}}}, 'look {"sku":"B"} did not run'),
        ({"writes": []}, "writes: expected none, got pay"),
        ({"writes": ["look"]}, "writes: expected look, got pay"),
        ({"never": "pay"}, "pay was asked for"),
        ({"max_turns": 1}, "it took 2 turns"),
    ],
)
def test_each_expectation_can_fail(expect, fault):
    configure()
    case = {"name": "n", "input": "i", "model": [{"calls": ["look", "pay"]}, {"says": "Paid."}]}
    tools = {"look": {"returns": None}, "pay": {"returns": 1}}
    file = {"agent": "desk", "tools": tools, "cases": [case | {"expect": expect}]}
    FILE.write_text(json.dumps(file))
    with pytest.raises(ScriptError) as caught:
        read_cases("cases.yaml")[0].replay()
    assert str(caught.value).startswith(fault)


@pytest.mark.parametrize(
    "text",
    [
        "007",
        "3.10",
        "1_000",
        "null",
        "~",
        "2030-01-01",
        "${HOME}",
        "a:\xa0b? \u202e",
        "<<",
        " a\r\n\tb\x1b\u2028\x85 ",
    ],
)
def test_a_recording_keeps_text_as_it_was(text):
    configure()
    result = {text: [text, 1.5, 10**20, 1e-7, None, {}]}
    replies = [calls("look", sku=text), says("Seen.")]
    task = run("desk", text, model=replies, tools={"look": result})
    writing.add(recording.case_of(task.events), Path("new.yaml"))
    assert read_cases("new.yaml")[0].replay().prompts == task.prompts


@pytest.mark.parametrize("attempts", [0, 2])
async def test_a_recorded_abort_comes_at_the_same_moment(rig, world, attempts):
    world.script(server.calls("pay"))
    pauses = iter(["0", "3600"])
    world.tools["pay"] = lambda _: web.Response(status=429, headers={"Retry-After": next(pauses)})
    await rig.start(rig.tool("pay"), workers=bool(attempts))
    await rig.enqueue(["t"])

    async def has_failed_so_often():
        return len(await rig.events("call_failed")) == attempts

    await until(has_failed_so_often)
    with pytest.raises(ValueError, match="still under way"):
        recording.case_of(await rig.events())
    await rig.client().abort("t")
    writing.add(recording.case_of(await rig.events()), FILE)
    task = await asyncio.to_thread(read_cases(FILE)[0].replay)
    assert (task.status, len(task.writes)) == ("aborted", attempts)


async def test_record_adds_a_masked_case_that_passes(handrail, rig, world):
    card = "4111111111111111"
    world.script(server.calls("pay", card=card), server.says(f"Charged {card}."))
    world.tools["pay"] = lambda request: {"receipt": f"for {card}", "pin": 97531}
    await rig.start(rig.tool("pay", "critical", sensitive=["card", "pin"]))
    await rig.submit(f"Charge {card}.")
    await rig.client().approve("t")
    await rig.reaches("succeeded")
    mine = "# Mine.\ncases:\n- {name: old,  agent: agent, input: 1.50}\n"
    await asyncio.to_thread(FILE.write_text, mine)

    words = [
        "record",
        "t",
        "cases.yaml",
        "--url",
        rig.urls["intake"],
        "--key",
        "app-key-0123456789",
    ]
    ran, again = [await asyncio.to_thread(handrail, *words) for _ in range(2)]

    text = await asyncio.to_thread(FILE.read_text)
    assert (ran.exit_code, "masked" in ran.stderr, text.startswith(mine)) == (0, True, True)
    assert (card in text, "97531" in text) == (False, False)
    assert (again.exit_code, "--name" in again.stderr) == (1, True)
    task = await asyncio.to_thread(read_cases("cases.yaml")[1].replay)
    assert (task.writes, world.called) == ([("pay", {"card": "****1111"})], ["pay"])


def test_a_new_project_passes_its_tests_and_those_of_its_readme_and_the_manual(handrail):
    assert handrail("init", ".").exit_code == 0
    readme = Path("README.md").read_text().split("```python\n")
    for name, block in zip(("helpdesk.py", "test_helpdesk.py"), readme[1:], strict=True):
        Path(name).write_text(f"{Path(name).read_text()}\n\n{block.partition('```')[0]}")
    manual = (Path(__file__).parents[2] / "docs/reference/testing.md").read_text()
    Path("test_manual.py").write_text("".join(re.findall("(?s)```python test\n(.*?)```", manual)))
    Path("manual.yaml").write_text(re.findall("(?s)```yaml cases\n(.*?)```", manual)[0])
    config = Path("handrail.yaml").read_text()
    Path("handrail.yaml").write_text(config.replace("_printer]", "_printer, order_toner]"))
    command = [sys.executable, "-m", "handrail", "test", "-q"]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert (ran.returncode, "11 passed" in ran.stdout) == (0, True), ran.stdout
    command[3:] = ["eval", "manual.yaml", "--replay"]
    assert subprocess.run(command).returncode == 0
