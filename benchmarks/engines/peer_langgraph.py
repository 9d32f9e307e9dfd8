"""Measures LangGraph on PostgreSQL, called in process, with a checkpoint after each step."""

import operator
import os
import uuid
from typing import Annotated, TypedDict

import uvloop
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.graph import END, START, StateGraph

from engines.meter import measure
from harness import workload

URL = os.environ["POSTGRES_URL"] + "postgres"


class State(TypedDict):
    messages: Annotated[list, operator.add]


async def model(state):
    return {"messages": [await workload.call_model(state["messages"])]}


async def tools(state):
    return {
        "messages": [await workload.call_tool(call) for call in state["messages"][-1]["tool_calls"]]
    }


async def route(state):
    return "tools" if state["messages"][-1].get("tool_calls") else END


async def main():
    builder = StateGraph(State).add_node(model).add_node(tools)
    builder.add_edge(START, "model").add_edge("tools", "model").add_conditional_edges(
        "model", route
    )
    async with AsyncPostgresSaver.from_conn_string(URL) as saver:
        await saver.setup()
        graph = builder.compile(checkpointer=saver)

        async def run(n):
            config = {"configurable": {"thread_id": uuid.uuid4().hex}}
            state = await graph.ainvoke(
                {"messages": workload.opening(n)}, config, durability="sync"
            )
            return state["messages"][-1]["content"]

        await measure(run)


uvloop.run(main())
