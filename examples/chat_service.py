"""A support chat over HTTP, whose workers share nothing but their storage.

    uvicorn examples.chat_service:app --workers 2

It uses the SQLite file that CHAT_DB names, or Cassandra when CASSANDRA_CONTACT_POINTS and
CASSANDRA_KEYSPACE are set. The model is scripted unless NAPPAI_MODEL names a real one.
docs/web-service.md explains each part.

There is NO AUTHENTICATION here. The service believes the headers X-User and X-Role, which anyone
can send. They stand in for a real login: replace `current_user` and `require_staff`.
"""

import asyncio
import json
import logging
import os
import re
import uuid
from contextlib import asynccontextmanager
from datetime import datetime, timedelta
from typing import Annotated, Literal

from fastapi import Body, Depends, FastAPI, Header, HTTPException, Path, Query
from fastapi.responses import JSONResponse, StreamingResponse
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.chat_models import BaseChatModel, init_chat_model
from langchain.tools import ToolRuntime
from langchain_core.language_models.chat_models import generate_from_stream
from langchain_core.messages import AIMessageChunk, HumanMessage
from langchain_core.outputs import ChatGenerationChunk
from langgraph.types import Command
from pydantic import BaseModel, Field

from langgraph_nappai import (
    CassandraChatMemory,
    CassandraCheckpointer,
    CassandraCredential,
    RecentMessagesMiddleware,
    ResumeError,
    SqliteChatMemory,
    SqliteCheckpointer,
    StorageError,
    ThreadBusyError,
)

logger = logging.getLogger("uvicorn.error")


class ScriptedModel(BaseChatModel):
    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **kwargs):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        return generate_from_stream(self._stream(messages))

    def _stream(self, messages, stop=None, run_manager=None, **kwargs):
        last = messages[-1]
        if last.type == "human" and (order := re.search(r"refund\D*(\d+)", last.text, re.I)):
            call = {"name": "refund", "args": {"order": int(order[1])}, "id": str(uuid.uuid4())}
            yield ChatGenerationChunk(message=AIMessageChunk("", tool_calls=[call]))
            return
        said = " / ".join(message.text for message in messages if message.type == "human")
        for word in re.findall(
            r"\S+\s*", last.text if last.type == "tool" else f"You said: {said}"
        ):
            yield ChatGenerationChunk(message=AIMessageChunk(word))


def pay(order, idempotency_key):
    logger.info("paying for order %s under the key %s", order, idempotency_key)


def refund(order: int, runtime: ToolRuntime) -> str:
    """Refund an order."""
    # A tool runs again if its worker dies in it. The call's id lets the bank see the repeat.
    pay(order, idempotency_key=runtime.tool_call_id)
    return f"Order {order} is refunded."


def open_storage():
    """Checkpoints go after a quiet week. Transcripts stay until their user is erased."""
    # A request that finds its thread busy is refused, as what it has checked would be stale.
    options = {"ttl": timedelta(days=7), "busy_timeout": 0}
    if os.environ.get("CASSANDRA_CONTACT_POINTS", "").strip():
        credential = CassandraCredential.from_env()
        memory = CassandraChatMemory(credential)
        return memory, CassandraCheckpointer(credential, history=memory, **options)
    path = os.environ.get("CHAT_DB", "").strip() or "chat.db"
    memory = SqliteChatMemory(path)
    return memory, SqliteCheckpointer(path, history=memory, **options)


@asynccontextmanager
async def lifespan(app):
    global memory, checkpointer, agent, runs
    memory, checkpointer = open_storage()
    model = os.environ.get("NAPPAI_MODEL", "").strip()
    agent = create_agent(
        init_chat_model(model) if model else ScriptedModel(),
        tools=[refund],
        middleware=[HumanInTheLoopMiddleware({"refund": True}), RecentMessagesMiddleware(10)],
        checkpointer=checkpointer,
    )
    # On the way out, runs end first, then the checkpointer flushes to the memory.
    async with memory, checkpointer, asyncio.TaskGroup() as runs:
        yield


app = FastAPI(title="Support chat", lifespan=lifespan)


def answer_with(status):
    return lambda request, error: JSONResponse({"detail": str(error)}, status)


app.add_exception_handler(ValueError, answer_with(400))  # such as a cursor that was tampered with
app.add_exception_handler(ThreadBusyError, answer_with(409))
app.add_exception_handler(ResumeError, answer_with(409))


@app.exception_handler(StorageError)
def storage_failed(request, error):
    logger.error("storage failed: %s", error)  # It may name hosts, so the client is not told.
    return JSONResponse({"detail": "storage is unavailable"}, 503)


NAME = r"^[\w.@-]{1,100}$"  # It has no colon, so that a thread id splits in one way only.
Name = Annotated[str, Path(pattern=NAME)]
Limit = Annotated[int, Query(ge=1, le=100)]


def current_user(x_user: Annotated[str, Header(pattern=NAME)]):
    """A stand-in for authentication."""
    return x_user


def require_staff(x_role: Annotated[str, Header()] = ""):
    """A stand-in for authorization."""
    if x_role != "staff":
        raise HTTPException(403, "this is for staff")


User = Annotated[str, Depends(current_user)]
STAFF = [Depends(require_staff)]


def thread_id_of(user, chat):
    """The user is part of the id, so no request can name the thread of another."""
    return f"{user}:{chat}"


def describe(thread):
    user, _, chat = thread.thread_id.partition(":")
    return {
        "user": user,
        "chat": chat,
        "title": thread.metadata.get("title"),
        "status": thread.status,
        "actions": [a for asked in thread.interrupts for a in asked.value["action_requests"]],
        "updated_at": thread.updated_at,
        "cursor": thread.cursor,
    }


class Message(BaseModel):
    id: str = Field(pattern=NAME, description="The client makes it, and keeps it for a retry.")
    text: str = Field(min_length=1, max_length=10_000)


async def turn(user, chat, message, replaces=None):
    """The events of one turn. Whatever refuses the turn is raised before the first of them."""
    thread_id = thread_id_of(user, chat)
    config = {"configurable": {"thread_id": thread_id, "user_id": user}}
    thread = await checkpointer.aget_thread(thread_id)
    state = await agent.aget_state(config)
    types = {known.id: known.type for known in state.values.get("messages", [])}
    if message.id in types:
        raise HTTPException(409, "this message was already received")
    if replaces:
        before = await checkpointer.aconfig_before(thread_id, replaces)
        if before is None or types.get(replaces) != "human":
            raise HTTPException(404, "there is no such message to edit")
        config["configurable"] |= before["configurable"]
    elif thread and thread.status != "finished":
        raise HTTPException(409, f"the last turn is {thread.status}")

    question = {"messages": [HumanMessage(message.text, id=message.id)]}
    run = agent.astream(question, config, stream_mode=["values", "messages"], durability="sync")
    await anext(run)  # The first state comes once the run has the thread.
    yield {"accepted": message.id}
    async for mode, data in run:
        if mode == "messages" and isinstance(data[0], AIMessageChunk) and data[0].text:
            yield {"token": data[0].text}
    yield {"status": (await checkpointer.aget_thread(thread_id)).status}


async def stream(events):
    """Send events as JSON Lines. They are made in a task that outlives a client who leaves."""
    queue = asyncio.Queue()

    async def produce():
        is_accepted = False
        try:
            async for event in events:
                is_accepted = True
                queue.put_nowait(event)
        except Exception as error:
            if is_accepted:
                logger.exception("a turn failed")
            queue.put_nowait({"status": "error"} if is_accepted else error)
        queue.put_nowait(None)

    async def lines(event):
        while event:
            yield json.dumps(event) + "\n"
            event = await queue.get()

    runs.create_task(produce())
    first = await queue.get()
    if isinstance(first, Exception):
        raise first
    return StreamingResponse(lines(first), media_type="application/x-ndjson")


@app.post("/chats/{chat}/messages")
async def send(user: User, chat: Name, message: Message):
    return await stream(turn(user, chat, message))


@app.put("/chats/{chat}/messages/{message_id}")
async def edit_and_regenerate(user: User, chat: Name, message_id: Name, message: Message):
    return await stream(turn(user, chat, message, replaces=message_id))


@app.get("/chats/{chat}/messages")
async def messages(user: User, chat: Name, limit: Limit = 50, before: str | None = None):
    page = await memory(thread_id_of(user, chat)).apage(limit=limit, before=before)
    return [{"id": message.id, "type": message.type, "text": message.text} for message in page]


@app.get("/chats")
async def chats(user: User, limit: Limit = 20, before: str | None = None):
    page = await checkpointer.alist_threads(
        filter={"user_id": user}, include_expired=True, limit=limit, before=before
    )
    return [describe(thread) for thread in page]


@app.patch("/chats/{chat}", status_code=204)
async def rename(user: User, chat: Name, title: Annotated[str, Body(embed=True, max_length=200)]):
    await checkpointer.aupdate_thread(thread_id_of(user, chat), metadata={"title": title})


@app.get("/approvals", dependencies=STAFF)
async def inbox(limit: Limit = 20, before: str | None = None):
    page = await checkpointer.alist_threads(status="interrupted", limit=limit, before=before)
    return [describe(thread) for thread in page]


class Decision(BaseModel):
    type: Literal["approve", "reject"]
    updated_at: datetime = Field(description="As the inbox gave it.")


@app.post("/approvals/{user}/{chat}", dependencies=STAFF)
async def decide(user: Name, chat: Name, decision: Decision):
    thread = await checkpointer.aget_thread(thread_id_of(user, chat))
    if not thread or (thread.status, thread.updated_at) != ("interrupted", decision.updated_at):
        raise HTTPException(409, "this request no longer waits for a decision")
    [asked] = thread.interrupts
    answer = {"decisions": [{"type": decision.type} for _ in asked.value["action_requests"]]}
    state = await agent.ainvoke(
        Command(resume={asked.id: answer}), thread.config, durability="sync"
    )
    return {"reply": state["messages"][-1].text}


@app.post("/take-over", dependencies=STAFF)
async def take_over(status: Literal["pending", "error"] = "pending"):
    """Finish the runs whose worker died, or retry those that failed."""
    report = {"resumed": [], "failed": []}
    for seen in await checkpointer.alist_threads(status=status, locked=False):
        try:
            await agent.ainvoke(None, seen.config, durability="sync")
            report["resumed"].append(seen.thread_id)
        except (ThreadBusyError, ResumeError):
            continue  # Another worker was quicker.
        except Exception:
            logger.exception("cannot resume %s", seen.thread_id)
            report["failed"].append(seen.thread_id)
    return report


@app.delete("/users/{user}", dependencies=STAFF)
async def erase(user: Name):
    return {"erased": await checkpointer.adelete_threads(filter={"user_id": user})}


@app.get("/health")
async def health():
    found = await checkpointer.ahealth()
    if not found.ok:
        logger.error("storage failed: %s", found.error)
    return JSONResponse({"ok": found.ok, "backlog": found.backlog}, 200 if found.ok else 503)
