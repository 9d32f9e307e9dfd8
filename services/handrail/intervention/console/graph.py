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
# A step, or the place in a row through which a longer edge passes.
Slot: TypeAlias = str | tuple[Edge, int]

HEIGHT, ROW, GAP, LETTER = 28, 56, 12, 7.3


@dataclass(frozen=True)
class Box:
    name: str
    label: str
    x: float
    y: float
    width: float
    is_end: bool
    visits: int
    is_present: bool


@dataclass(frozen=True)
class Drawing:
    width: float
    height: float
    boxes: list[Box]
    arrows: list[tuple[str, bool]]  # An SVG path, and whether the task took it.
    path: list[str]


def draw(flow: Flow, task: TaskState) -> Drawing:
    path = [visit.step for visit in (*task.past, task.visit)]
    visits, taken = Counter(path), set(pairwise(path))
    edges = [(a, b) for a in flow.steps for b in graph.edges(flow, a) if b in flow.steps]
    edges += sorted(taken.difference(edges))
    forward = _without_loops(flow.start, edges)
    depth = _depths(list(flow.steps), forward)
    # An edge that leads back is laid out as if it led forward, and is drawn the other way.
    chains = {(a, b): _chain(a, b, depth) for a, b in edges if a != b}
    labels = {
        name: shorten(name, 22) + (f" ×{visits[name]}" if visits[name] > 1 else "")
        for name in flow.steps
    }
    widths: dict[Slot, float] = {
        name: cell_len(text) * LETTER + 22 for name, text in labels.items()
    }
    x = _place(depth, list(chains.values()), widths)
    left = min(x[slot] - widths.get(slot, 0) / 2 for slot in x) - GAP
    x = {slot: round(middle - left, 1) for slot, middle in x.items()}

    def top(slot: Slot) -> int:
        return 4 + ROW * (depth[slot] if isinstance(slot, str) else slot[1])

    def arrow(a: str, b: str) -> str:
        if a == b:
            return f"M{x[a] + widths[a] / 2},{top(a) + 7} c14,-6 14,20 1,14"
        down = (a, b) in forward
        slots, leave = (chains[a, b], HEIGHT) if down else (chains[a, b][::-1], 0)
        aside = 0 if down else 10
        curves = []
        for one, other in pairwise(slots):
            x1, y1, x2, y2 = x[one] + aside, top(one) + leave, x[other] + aside, top(other)
            y2 += HEIGHT - leave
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
            is_present=name == task.visit.step,
        )
        for name, step in flow.steps.items()
    ]
    arrows = [(arrow(*edge), edge in taken) for edge in sorted(edges, key=taken.__contains__)]
    width = max(x[slot] + widths.get(slot, 0) / 2 for slot in x) + GAP
    return Drawing(round(width), max(map(top, x)) + HEIGHT + 4, boxes, arrows, path)


def _without_loops(start: str, edges: list[Edge]) -> set[Edge]:
    forward: set[Edge] = set()
    seen: set[str] = set()

    def walk(step: str, way: set[str]) -> None:
        seen.add(step)
        for target in (b for a, b in edges if a == step and b not in way):
            forward.add((step, target))
            if target not in seen:
                walk(target, way | {target})

    for step in (start, *(a for a, _ in edges)):
        if step not in seen:
            walk(step, {step})
    return forward


def _depths(steps: list[str], forward: set[Edge]) -> dict[str, int]:
    before = {step: [a for a, b in forward if b == step] for step in steps}
    depth = dict.fromkeys(steps, 0)
    for step in TopologicalSorter(before).static_order():
        depth[step] = max((depth[earlier] + 1 for earlier in before[step]), default=0)
    return depth


def _chain(a: str, b: str, depth: dict[str, int]) -> list[Slot]:
    upper, lower = sorted((a, b), key=depth.__getitem__)
    return [upper, *(((a, b), row) for row in range(depth[upper] + 1, depth[lower])), lower]


def _place(
    depth: dict[str, int], chains: list[list[Slot]], widths: dict[Slot, float]
) -> dict[Slot, float]:
    """Each slot goes under the slots that lead to it, as nearly as its row has room."""
    above: defaultdict[Slot, list[Slot]] = defaultdict(list)
    for upper, lower in (pair for chain in chains for pair in pairwise(chain)):
        above[lower].append(upper)
    rows: defaultdict[int, list[Slot]] = defaultdict(list)
    for slot in dict.fromkeys([*depth, *above]):
        rows[depth[slot] if isinstance(slot, str) else slot[1]].append(slot)
    x: dict[Slot, float] = {}
    for _, row in sorted(rows.items()):
        wish = {slot: fmean([x[upper] for upper in above[slot]] or [0]) for slot in row}
        edge = float("-inf")
        for slot in sorted(row, key=wish.__getitem__):
            half = widths.get(slot, 0) / 2
            x[slot] = max(wish[slot], edge + half)
            edge = x[slot] + half + GAP
        shift = fmean(x[slot] - wish[slot] for slot in row)
        x |= {slot: x[slot] - shift for slot in row}
    return x
