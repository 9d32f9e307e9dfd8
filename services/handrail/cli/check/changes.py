"""Finds the tool changes made in the console that would not work with a configuration.

Such a change either no longer applies, and so would be skipped, or names an unknown approver.
"""

from collections.abc import Iterator

from handrail.cli.check.finding import Finding
from handrail.config.changes import active_changes
from handrail.config.layers import Layer, Layers


def examine(layers: Layers) -> list[Finding]:
    count = sum(len(active_changes(layer.history)) for layer in layers)
    problems = [
        Finding(False, "tool changes", problem) for layer in layers for problem in _problems(layer)
    ]
    if problems or not count:
        return problems
    return [Finding(True, "tool changes", f"{count} found, and none would be set aside")]


def _problems(layer: Layer) -> Iterator[str]:
    owner = f"tenant {layer.tenant}" if layer.tenant else "all tenants"
    for name, change in active_changes(layer.history).items():
        subject = f"the {'addition' if change.agents else 'change'} of {name} for {owner}"
        if name in layer.problems:
            yield f"{subject} would be set aside: {layer.problems[name]}"
        elif "approval" in (change.settings or ()):
            for who in layer.declared.unknown_approvers(layer.tenant, layer.tools[name]):
                yield f"{subject} names the approver {who!r}, who is no operator or group"
