"""Lays a workflow out from top to bottom, with the path that a task took through it."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from graphlib import TopologicalSorter
from itertools import pairwise
from statistics import fmean
from typing import TypeAlias

from rich.cells import cell_len

from handrail.core.model import graph
from handrail.core.model.flow import EndStep, Flow
from handrail.core.model.state import TaskState
from handrail.util.text import shorten

Edge: TypeAlias = tuple[str, str]
# A slot is a position in a row. It holds a step, or an edge that passes through that row.
Slot: TypeAlias = str | tuple[Edge, int]

# These sizes are in pixels.
BOX_HEIGHT = 28
ROW_HEIGHT = 56
GAP = 12
CHARACTER_WIDTH = 7.3


@dataclass(frozen=True)
class Box:
    """Places one step in the drawing. `x` is the box's centre, and `y` its top."""

    name: str
    label: str
    x: float
    y: float
    width: float
    is_end: bool
    visits: int
    is_current: bool


@dataclass(frozen=True)
class Drawing:
    """Holds what `graph.html` needs to draw a workflow."""

    width: float
    height: float
    boxes: list[Box]
    arrows: list[tuple[str, bool]]  # An SVG path, and whether the task took it.
    path: list[str]  # The steps that the task has visited, in order.


def draw(flow: Flow, task: TaskState) -> Drawing:
    path = [visit.step for visit in (*task.past, task.visit)]
    visits = Counter(path)
    taken = set(pairwise(path))
    edges = [(a, b) for a in flow.steps for b in graph.edges(flow, a) if b in flow.steps]
    edges += sorted(taken.difference(edges))
    forward = _forward_edges(flow.start, edges)
    depth = _depths(list(flow.steps), forward)
    # An edge that leads back is laid out as if it led forward, and is drawn the other way.
    chains = {(a, b): _chain(a, b, depth) for a, b in edges if a != b}
    labels = {
        name: shorten(name, 22) + (f" ×{visits[name]}" if visits[name] > 1 else "")
        for name in flow.steps
    }
    widths: dict[Slot, float] = {
        name: cell_len(text) * CHARACTER_WIDTH + 22 for name, text in labels.items()
    }
    x = _place(depth, list(chains.values()), widths)
    left = min(x[slot] - widths.get(slot, 0) / 2 for slot in x) - GAP
    x = {slot: round(middle - left, 1) for slot, middle in x.items()}

    def top(slot: Slot) -> int:
        return 4 + ROW_HEIGHT * (depth[slot] if isinstance(slot, str) else slot[1])

    def arrow(a: str, b: str) -> str:
        """Returns the SVG path of the edge from step `a` to step `b`."""
        if a == b:
            return f"M{x[a] + widths[a] / 2},{top(a) + 7} c14,-6 14,20 1,14"
        is_forward = (a, b) in forward
        slots = chains[a, b] if is_forward else chains[a, b][::-1]
        exit_y = BOX_HEIGHT if is_forward else 0  # A forward edge leaves a box at its bottom.
        offset_x = 0 if is_forward else 10  # An edge that leads back must not cover a forward one.
        curves = []
        for source, target in pairwise(slots):
            x1, y1 = x[source] + offset_x, top(source) + exit_y
            x2, y2 = x[target] + offset_x, top(target) + BOX_HEIGHT - exit_y
            middle = (y1 + y2) / 2
            curves.append(f"{x1},{y1} C{x1},{middle} {x2},{middle} {x2},{y2}")
        return "M" + " L".join(curves)

    boxes = [
        Box(
            name=name,
            label=labels[name],
            x=x[name],
            y=top(name),
            width=round(widths[name], 1),
            is_end=isinstance(step, EndStep),
            visits=visits[name],
            is_current=name == task.visit.step,
        )
        for name, step in flow.steps.items()
    ]
    # The edges that the task took come last, so that they are drawn on top.
    arrows = [(arrow(*edge), edge in taken) for edge in sorted(edges, key=taken.__contains__)]
    width = max(x[slot] + widths.get(slot, 0) / 2 for slot in x) + GAP
    return Drawing(round(width), max(map(top, x)) + BOX_HEIGHT + 4, boxes, arrows, path)


def _forward_edges(start: str, edges: list[Edge]) -> set[Edge]:
    """Returns the edges that do not close a loop, as found by a depth-first search."""
    forward: set[Edge] = set()
    seen: set[str] = set()

    def walk(step: str, ancestors: set[str]) -> None:
        seen.add(step)
        for target in (b for a, b in edges if a == step and b not in ancestors):
            forward.add((step, target))
            if target not in seen:
                walk(target, ancestors | {target})

    for step in (start, *(a for a, _ in edges)):
        if step not in seen:
            walk(step, {step})
    return forward


def _depths(steps: list[str], forward: set[Edge]) -> dict[str, int]:
    """Returns each step's row, which is the length of the longest path that leads to it."""
    before = {step: [a for a, b in forward if b == step] for step in steps}
    depth = dict.fromkeys(steps, 0)
    for step in TopologicalSorter(before).static_order():
        depth[step] = max((depth[earlier] + 1 for earlier in before[step]), default=0)
    return depth


def _chain(a: str, b: str, depth: dict[str, int]) -> list[Slot]:
    """Returns the slots that an edge passes through, from its upper step to its lower step."""
    upper, lower = sorted((a, b), key=depth.__getitem__)
    return [upper, *(((a, b), row) for row in range(depth[upper] + 1, depth[lower])), lower]


def _place(
    depth: dict[str, int], chains: list[list[Slot]], widths: dict[Slot, float]
) -> dict[Slot, float]:
    """Returns each slot's x, as nearly under the slots that lead to it as its row allows."""
    above: defaultdict[Slot, list[Slot]] = defaultdict(list)
    for upper, lower in (pair for chain in chains for pair in pairwise(chain)):
        above[lower].append(upper)
    rows: defaultdict[int, list[Slot]] = defaultdict(list)
    for slot in dict.fromkeys([*depth, *above]):
        rows[depth[slot] if isinstance(slot, str) else slot[1]].append(slot)
    x: dict[Slot, float] = {}
    for _, row in sorted(rows.items()):
        ideal_x = {slot: fmean([x[upper] for upper in above[slot]] or [0]) for slot in row}
        next_free_x = float("-inf")
        for slot in sorted(row, key=ideal_x.__getitem__):
            half = widths.get(slot, 0) / 2
            x[slot] = max(ideal_x[slot], next_free_x + half)
            next_free_x = x[slot] + half + GAP
        shift = fmean(x[slot] - ideal_x[slot] for slot in row)
        x |= {slot: x[slot] - shift for slot in row}
    return x
