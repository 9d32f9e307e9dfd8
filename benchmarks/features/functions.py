"""The Python tools and workflows that the fleet imports."""

from handrail import Ask, End, Next, State, Workflow, tool


def _receipt(n, size):
    return {"receipt": f"receipt-{n}", "text": "x" * size}


@tool(level="read")
async def awaited(n: int, size: int) -> dict:
    return _receipt(n, size)


@tool(level="read")
def blocking(n: int, size: int) -> dict:
    return _receipt(n, size)


@tool(level="read", isolated=True, timeout="1m")
def isolated(n: int, size: int) -> dict:
    return _receipt(n, size)


@tool()
async def add_one(total: int) -> int:
    return total + 1


class Count(State):
    up_to: int
    total: int = 0


def again(s: Count) -> Next:
    return Next("add" if s.total < s.up_to else "done")


counting = Workflow("counting", Count)
counting.step("add", add_one, into="total", max_visits=1000)
counting.step("again", again, to=["add", "done"])
counting.step("done", End("counted", output=["total"]))

asking = Workflow("asking", Count)
asking.step("ask", Ask("How many of {up_to}?"), into="total")
asking.step("done", End("told", output=["total"]))
