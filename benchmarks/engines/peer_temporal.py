"""Measures Temporal with local activities, which is its fastest form."""

import os
import uuid
from datetime import timedelta

import uvloop
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from engines.meter import measure
from harness import workload


@activity.defn
async def model(messages: list) -> dict:
    return await workload.call_model(messages)


@activity.defn
async def tool(call: dict) -> dict:
    return await workload.call_tool(call)


@workflow.defn
class Agent:
    @workflow.run
    async def run(self, n: int) -> str:
        execute = workflow.execute_local_activity
        limit = timedelta(seconds=60)
        return await workload.agent_loop(
            n,
            lambda messages: execute(model, messages, start_to_close_timeout=limit),
            lambda call: execute(tool, call, start_to_close_timeout=limit),
        )


async def main():
    client = await Client.connect(os.environ["TEMPORAL_ADDRESS"])
    async with Worker(
        client,
        task_queue="q",
        workflows=[Agent],
        activities=[model, tool],
        workflow_runner=UnsandboxedWorkflowRunner(),
        max_cached_workflows=5000,
        max_concurrent_activities=5000,
        max_concurrent_local_activities=5000,
        max_concurrent_workflow_tasks=1000,
    ):
        await measure(
            lambda n: client.execute_workflow(Agent.run, n, id=uuid.uuid4().hex, task_queue="q"),
        )


uvloop.run(main())
