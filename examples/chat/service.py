"""A streaming support chat: FastAPI, LangGraph with a PostgreSQL checkpointer, a pool, Redis and a prompt file.

All that it does for Backtrail is the one decorator on `turn`. A refund waits for a person's approval.

    DATABASE_URL=... REDIS_URL=... OPENAI_API_KEY=... uvicorn service:app
    backtrail replay latest --agent service:turn
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import date
from pathlib import Path
from typing import Any

from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from langchain_core.messages import AIMessageChunk
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, interrupt
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool
from pydantic import BaseModel
from redis.asyncio import Redis

import backtrail

pool = AsyncConnectionPool(os.environ["DATABASE_URL"], open=False, kwargs={"autocommit": True, "row_factory": dict_row})
cache = Redis.from_url(os.environ["REDIS_URL"], decode_responses=True)


async def fetch_one(sql: str, *values: object) -> Any:
    async with pool.connection() as connection:
        return await (await connection.execute(sql, values)).fetchone()


@tool
async def get_order(order_id: str) -> str:
    """Look up an order."""
    return str(await fetch_one("SELECT item, cents FROM orders WHERE id = %s", order_id))


@tool
async def refund(order_id: str, cents: int) -> str:
    """Refund an order, once a person has approved."""
    if not interrupt(f"Refund {cents} cents for {order_id}?"):
        return "declined"
    await fetch_one("INSERT INTO refunds VALUES (%s, %s) RETURNING id", order_id, cents)
    return "refunded"


model = ChatOpenAI(model="gpt-4o").bind_tools([get_order, refund])


class State(MessagesState):
    instructions: str


async def answer(state: State) -> dict[str, Any]:
    return {"messages": [await model.ainvoke([("system", state["instructions"]), *state["messages"]])]}


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with pool:
        checkpointer = AsyncPostgresSaver(pool)
        await checkpointer.setup()
        graph = StateGraph(State).add_node(answer).add_node("tools", ToolNode([get_order, refund]))
        graph.add_edge(START, "answer").add_edge("tools", "answer").add_conditional_edges("answer", tools_condition)
        app.state.graph = graph.compile(checkpointer)
        yield
    await cache.aclose()


app = FastAPI(lifespan=lifespan)


class Turn(BaseModel):
    customer: str
    text: str = ""
    approved: bool | None = None  # the answer to a pause


@app.post("/chats/{chat_id}")
@backtrail.agent
async def turn(chat_id: str, given: Turn) -> StreamingResponse:
    number = await cache.incr(f"turns:{chat_id}")
    customer = await fetch_one("SELECT name, plan FROM customers WHERE email = %s", given.customer)
    prompt = Path(__file__).with_name("prompt.txt").read_text()
    instructions = (
        f"{prompt}Today is {date.today()}. This is turn {number} with {customer['name']} ({customer['plan']})."
    )
    update = {"messages": [("user", given.text)], "instructions": instructions}
    start = update if given.approved is None else Command(resume=given.approved)

    async def words() -> AsyncIterator[str]:
        config = {"configurable": {"thread_id": chat_id}}
        async for message, _ in app.state.graph.astream(start, config, stream_mode="messages"):
            if isinstance(message, AIMessageChunk) and message.text:
                yield message.text
        for pause in (await app.state.graph.aget_state(config)).interrupts:
            yield f"[waiting for approval: {pause.value}]"

    return StreamingResponse(words(), media_type="text/plain")
