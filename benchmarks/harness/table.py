"""Markdown tables, printed a row at a time."""


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def header(*titles):
    print()
    row(*titles)
    print("|---" * len(titles) + "|")


def targets_header():
    header("Figure", "Measured", "Target", "Met")


def judged(figure, measured, target="", met=None):
    row(figure, measured, target, {True: "yes", False: "**no**", None: ""}[met])
