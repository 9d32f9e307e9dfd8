"""Sorts the keys of events and views by what they hold, which decides how they are masked."""

from typing import get_args

from handrail.core.model.events import AnyEvent

# The values of an event's `type`. This is a list and not a set, because the `type` key of users'
# data is looked up in it too, and that value may be unhashable.
EVENT_TYPES = [event.__struct_config__.tag for event in get_args(AnyEvent)]

# Everything under these keys is users' data.
PAYLOAD_KEYS = {
    *("arguments", "result", "state", "updates", "params", "new_params"),
    *("data", "intent", "input", "output", "labels", "metadata", "shown"),
}

# These keys hold Handrail's own names and ids. They are never masked, because they can equal a
# sensitive value only by chance.
STRUCTURAL_KEYS = {
    *("type", "kind", "status", "role", "cause", "then", "decision", "decisions"),
    *("id", "task_id", "request_id", "call", "of", "turn", "key", "undo", "intervention_type"),
    *("tenant", "agent", "tool", "step", "to", "inputs", "sources", "sensitive", "into"),
    *("parent", "forked_from", "flow", "run_id", "style", "model", "prompt", "fingerprint"),
    *("by", "approvers", "approved_by", "submitted_by", "channel", "via", "result_schema"),
    *("standing", "groups", "approval_step", "seconded_by", "target", "next_step", "process"),
    *("read", "still_skipped"),
}

# These keys hold a prompt, which was rebuilt from a journal that is masked already. It is searched
# for sensitive values but not for the names of sensitive fields, because such a name there is just
# a parameter in a tool's schema.
PROMPT_KEYS = {"messages", "tools", "schema"}

# Tools write the text under these keys, so the value of a sensitive field in it is *trusted* to be
# real. Other text is not trusted, because a caller or a model could write `ssn: <payee>` to hide
# the payee from an approver.
TOOL_OUTPUT_KEYS = {"result", "cleaned", "error"}
