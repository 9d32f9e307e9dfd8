"""Defines a workflow that packs a parcel, labels it, waits for the courier and hands it over.

If the task was submitted with the order's id as its id, this message changes the address:

    {"agent_id": "ord_12345", "intervention_type": "modify", "target_step": "update_shipping",
     "new_params": {"address": "北京市朝阳区XX路1号"}}

What happens depends on how far the task has come:

- Before `update_shipping`, the change is kept until the task reaches that step.
- During `update_shipping`, the dispatcher is asked again, about the new address.
- After `update_shipping`, the old label is voided and the step runs again.
- Once the courier has the parcel, the change is refused.
"""

from typing import Annotated

from pydantic import Field

from handrail import Approval, End, Sleep, State, Workflow, tool
from handrail_examples.delivery import carrier


class Delivery(State):
    order_id: str
    address: Annotated[str, Field(min_length=1, max_length=200)]


label = tool(carrier.print_label, idempotent=True, undo=carrier.void_label)
hand_over = tool(carrier.hand_over, idempotent=True, final=True)
dispatcher = Approval(
    approvers=["dispatchers"], card="Ship {order_id} to {address}?", expires_in="4h"
)

delivery = Workflow("delivery", Delivery, modifiable=["address"], one_at_a_time="{order_id}")
delivery.step("pack", Sleep("1m"))
delivery.step("update_shipping", label, approval=dispatcher)
delivery.step("await_courier", Sleep("5m"))
delivery.step("hand_over", hand_over)
delivery.step("done", End("shipped", output=["order_id", "address"]))
