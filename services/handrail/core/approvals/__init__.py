"""Decides which calls need approval, and from whom.

The simple case is a call whose tool or step declares an approval. `policy` finds that approval,
`approval_steps` finds its approvers, and `rights` says whether a person is one of them.

The hard case is a write that declares no approval but relies on one. If the CFO approves
`authorize(cents=500)`, the `pay(cents)` that follows runs without asking anyone. An intern who
sets `cents` to 90000 between the two steps would bypass the approval. Taint tracking prevents
that. It runs separately for each approval step, in these terms:

- *Others* are the people who could not give the approval alone.
- The *approved fields* are the state fields that the approval step reads or that its card shows.
  The *covered fields* are the approved fields, the fields that those were computed from, and
  every field that is computed from either group.
- A *source* of taint is a change by others: a `modify`, a skip, a typed result or an answer. A
  change by anyone, even an approver, also makes the fields computed from the old value *stale*.
- Taint *propagates* from the fields that a step reads to the fields that it sets (data flow), and
  to the route if the step chooses between several next steps (control flow).
- The *sanitizer* is a decision by the approvers. It clears the taint that they were shown.
- A *sink* is any write that is not a `notice`. If any rule in `bypass_rules` matches the write,
  the same approvers must approve it too.

`taint` holds the taint of each field, `tracker` propagates it through a task's visits, and `bypass`
applies the rules to a write. `changes` describes the changes to the approvers, and `amounts`
guesses which values are money. No taint is stored: it is all computed from the `TaskState`.
"""
