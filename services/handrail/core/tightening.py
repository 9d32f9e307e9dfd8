"""Combines the flow that a task pinned with today's configuration."""

from collections.abc import Mapping

from msgspec.structs import replace

from handrail.core.model.flow import AnyStep, Approval, AskStep, Flow, Tool, ToolStep

_STRICTNESS = ("read", "write", "critical")


def tighten(pinned: Flow, present: Flow | None, tools: Mapping[str, Tool]) -> Flow:
    """Approvers are read live, and of two safety settings the stricter holds."""
    steps = present.steps if present else {}
    return replace(
        pinned,
        tools={name: _tool(tool, tools.get(name, tool)) for name, tool in pinned.tools.items()},
        steps={name: _step(step, steps.get(name)) for name, step in pinned.steps.items()},
    )


def _tool(pinned: Tool, present: Tool) -> Tool:
    if pinned.builtin:
        return pinned
    return replace(
        pinned,
        level=max(pinned.level, present.level, key=_STRICTNESS.index),
        idempotent=pinned.idempotent and present.idempotent,
        repeatable=pinned.repeatable and present.repeatable,
        timeout=present.timeout,
        needs_requester=pinned.needs_requester or present.needs_requester,
        pin=pinned.pin | present.pin,
        also_allow={k: v for k, v in present.allow.items() if v != pinned.allow.get(k)},
        settles_within=present.settles_within,
        undo_takes_result=pinned.undo_takes_result or present.undo_takes_result,
        steers=pinned.steers or present.steers,
        untyped=pinned.untyped or present.untyped,
        notice=pinned.notice and present.notice,
        modifiable=_both(pinned.modifiable, present.modifiable),
        blocked_words=tuple({*pinned.blocked_words, *present.blocked_words}),
        final=pinned.final or present.final,
        has_guard=pinned.has_guard or present.has_guard,
        on_unknown=pinned.on_unknown if pinned.on_unknown == present.on_unknown else "ask",
        approval=_approval(pinned.approval, present.approval),
    )


def _both(
    pinned: tuple[str, ...] | None, present: tuple[str, ...] | None
) -> tuple[str, ...] | None:
    if pinned is None or present is None:
        return present if pinned is None else pinned
    return tuple(name for name in pinned if name in present)


def _step(pinned: AnyStep, present: AnyStep | None) -> AnyStep:
    if isinstance(pinned, ToolStep) and isinstance(present, ToolStep):
        return replace(pinned, approval=_approval(pinned.approval, present.approval))
    if isinstance(pinned, AskStep) and isinstance(present, AskStep):
        return replace(pinned, answerers=present.answerers or pinned.answerers)
    return pinned


def _approval(pinned: Approval | None, present: Approval | None) -> Approval | None:
    if present is None:
        return pinned
    # Edges and flags are part of the pinned graph, which today's may no longer match.
    return replace(
        present,
        required=max(present.required, pinned.required if pinned else 1),
        on_reject=pinned.on_reject if pinned else None,
        unless=pinned.unless if pinned and pinned.unless == present.unless else None,
    )
