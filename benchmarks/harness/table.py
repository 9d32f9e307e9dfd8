"""Prints Markdown tables, a row at a time."""


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def header(*titles):
    print()
    row(*titles)
    print("|---" * len(titles) + "|")


def targets_header():
    header("Figure", "Measured", "Target", "Met")


def print_figure(figure, measured, target="", met=None):
    """Prints one figure, with its target and whether that was met."""
    row(figure, measured, target, {True: "yes", False: "**no**", None: ""}[met])
