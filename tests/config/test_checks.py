"""Checks that an invalid workflow or tool is refused at load, before any task runs it."""

import sys
import uuid

import pytest

from handrail.config import ConfigError, load

PREAMBLE = """\
from handrail import *

class Job(State):
    order: str
    count: int = 0
    cheap: bool = False

@tool(level="read")
def look(order: str) -> int: ...

@tool
def pay(order: str) -> None: ...

def rule(s): ...
def two(order, cents): ...

flow = Workflow("flow", Job, {options})
step = flow.step
"""
MODEL = "models: {default: {kind: openai, url: 'http://127.0.0.1:8000/v1'}}"


@pytest.fixture
def define(tmp_path, monkeypatch):
    """Returns a function that loads a workflow of the given steps and an end called `done`."""
    monkeypatch.setattr(sys, "path", sys.path[:])

    def write_and_load(steps, options=""):
        name = f"flow_{uuid.uuid4().hex}"
        source = f"{PREAMBLE.format(options=options)}{steps}\nstep('done', End('done'))\n"
        (tmp_path / f"{name}.py").write_text(source)
        (tmp_path / "handrail.yaml").write_text(f"imports: [{name}]\n{MODEL}")
        return load(tmp_path / "handrail.yaml")

    return write_and_load


ERRORS = {
    "step('a', look, to='dne')": "workflows.flow: step a: there is no step 'dne'; did you mean",
    "step('a', look, if_empty='gone')": "there is no step 'gone'",
    "step('a', look.otherwise(Next('gone')))": "there is no step 'gone'",
    "step('a', pay, approval=Approval(on_reject='gone'))": "there is no step 'gone'",
    "step('a', look, to='done'); step('b', pay)": "step b: nothing leads to it",
    "step('a', look, to=[])": "step a: it leads nowhere",
    "step('a', End('a'), to='done')": "nothing can follow an End",
    "step('a', look); step('b', rule, to=['a', 'done'])": "the loop a -> b -> a needs max_visits",
    "step('a', look, if_empty='a')": "the loop a -> a needs max_visits",
    "step('a', look, max_visits=0)": "max_visits starts at 1",
    "step('a', Sleep('1s'), to=['b', 'done']); step('b', pay)": "only a rule or a single tool",
    "step('a', look.otherwise(Next()), to=['b', 'done']); step('b', pay)": "must name the next",
    "step('a', [look, pay])": "pay writes, so it cannot run in parallel",
    "step('a', 'lok')": "there is no tool 'lok'; did you mean 'look'",
    "step('a', tool(two))": "two needs 'cents', which the state lacks",
    "step('a', look, args={'id': 'order'})": "args names 'id', which is not an argument",
    "step('a', look, into='cuont')": "no field 'cuont'; did you mean 'count'",
    "step('a', look.otherwise(Next().set(count='x')))": "its fallback sets invalid state: count",
    "step('a', look.otherwise(End('x', output=['total'])))": "no field 'total'",
    "step('a', two)": "is @tool missing",
    "step('a', End)": "is not a tool, a rule, an agent, Ask, Sleep or End",
    "step('a', Sleep('soon'))": "step a: 'soon' is not a duration",
    "step('a', Ask('{ordre}?'))": "no field 'ordre'",
    "step('a', Ask('?').otherwise(look))": "is Next or End",
    "step('a', Agent('x'))": "needs `input`",
    "step('a', Agent('x', input='{why[b]}'))": "there is no step 'b'",
    "step('a', Agent('x', input='.', tools=[look], pin=['count']))": "no tool takes the pinned",
    "step('a', look, approval=Approval())": "approval is for writes",
    "step('a', rule, approval=Approval())": "for a step that calls a tool",
    "step('a', pay, approval=Approval(unless='count'))": "False by default",
    "step('a', pay, approval=Approval(card='{total}'))": "no field or argument 'total'",
    "step('a', pay, approval=Approval(aprovers=['x']))": "'aprovers'; did you mean 'approvers'",
    "step('a', look); step('a', pay)": ".py, line 19: workflow flow already has a step 'a'",
    "tool(two, timout='1s')": "line 19: unknown key 'timout'; did you mean 'timeout'",
    "tool(rule, undo=two)": "undo needs 'cents', which is not an argument",
    "tool(two, final=True, undo=two)": "a final tool cannot have an undo",
    "tool(two, cache=Cache(fresh='1m'))": "only a tool of level read can be cached",
    "other = tool(two, name='pay')": "two different tools are called 'pay'",
    "duplicate = Agent('flow')": "it is defined twice",
    "duplicate = Workflow('flow', Job); duplicate.step('x', End('x'))": "it is defined twice",
}


@pytest.mark.parametrize(("steps", "expected"), ERRORS.items(), ids=ERRORS)
def test_an_invalid_definition_is_named(define, steps, expected):
    with pytest.raises(ConfigError, match=r"handrail\.yaml: ") as error:
        define(steps)
    assert expected in str(error.value)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("modifiable=['ordre']", "modifiable 'ordre'; did you mean 'order'"),
        ("one_at_a_time='{count}'", "only input fields, not 'count'"),
        ("one_at_a_time='order'", "needs braces"),
        ("one_at_a_time='{order}', modifiable=['order']", "cannot be modifiable"),
        ("version=0", "starts at 1"),
    ],
)
def test_an_invalid_option_is_named(define, options, expected):
    with pytest.raises(ConfigError, match=expected):
        define("", options)


def test_all_problems_are_given_at_once(define):
    with pytest.raises(ConfigError) as error:
        define("step('a', look, into='x', to='done'); step('b', Ask('{y}'))")
    assert len(str(error.value).splitlines()) == 3


@pytest.mark.parametrize("edge", ["'bb'", "[]", "'done'"])
def test_one_bad_edge_is_one_problem(define, edge):
    with pytest.raises(ConfigError) as error:
        define(f"step('a', pay, to={edge}); step('b', pay); step('c', pay)")
    assert len(error.value.problems) == 1


@pytest.mark.parametrize(("into", "warnings"), [(None, 1), ("count", 0)])
def test_a_read_whose_result_goes_nowhere_is_warned_of(define, caplog, into, warnings):
    define(f"step('a', look, into={into!r})")
    assert caplog.text.count("step a: the result of look is not kept") == warnings


def test_a_bounded_loop_is_fine_and_new_tasks_get_the_highest_version(define):
    loop = "step('a', look, into='count', max_visits=2); step('b', rule, to=['a', 'done'])"
    project = define(f"{loop}\nold = Workflow('flow', Job); old.step('x', End('x'))", "version=2")
    assert set(project.versions) == {("flow", 1), ("flow", 2)}
    assert list(project.programs["flow"].flow.steps) == ["a", "b", "done"]
