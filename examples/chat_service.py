"""A support chat over HTTP, whose workers share only their storage. See docs/web-service.md.

    uvicorn examples.chat_service:app --workers 2

There is NO AUTHENTICATION here. The service believes the headers X-User and X-Role, which anyone
can send. They stand in for a real login: replace `User` and `require_staff`.
"""

import asyncio
import json
import logging
import os
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import Annotated, Any

from fastapi import Body, Depends, FastAPI, Header, HTTPException, Path, Query
from fastapi.responses import JSONResponse, StreamingResponse
from langchain_core.messages import AIMessageChunk, HumanMessage
from pydantic import BaseModel, Field

import langgraph_nappai as nappai
from examples.chat_agent import make_agent

logger = logging.getLogger("uvicorn.error")


@asynccontextmanager
async def lifespan(app):
    global memory, checkpointer, agent, runs
    place = os.environ.get("CHAT_DB", "").strip() or "chat.db"
    is_url = "://" in place
    memory = (nappai.PostgresChatMemory if is_url else nappai.SqliteChatMemory)(place)
    # Checkpoints go after a quiet week. A busy thread is refused, as the checks would be stale.
    checkpointer = (nappai.PostgresCheckpointer if is_url else nappai.SqliteCheckpointer)(
        place, history=memory, ttl=timedelta(days=7), busy_timeout=0
    )
    agent = make_agent(checkpointer)
    async with memory, checkpointer, asyncio.TaskGroup() as runs:
        yield


app = FastAPI(title="Support chat", lifespan=lifespan)


@app.exception_handler(ValueError)  # such as a malformed decision, or a cursor that was changed
@app.exception_handler(nappai.ThreadBusyError)
@app.exception_handler(nappai.ResumeError)
def refused(request, error):
    return JSONResponse({"detail": str(error)}, 400 if isinstance(error, ValueError) else 409)


@app.exception_handler(nappai.StorageError)
def storage_failed(request, error):
    logger.error("storage failed: %s", error)  # It may name hosts, so the client is not told.
    return JSONResponse({"detail": "storage is unavailable"}, 503)


def require_staff(x_role: Annotated[str, Header()] = ""):
    if x_role != "staff":
        raise HTTPException(403, "this is for staff")


# A thread's id is "user:chat", so no request can name another's. A name has no colon.
NAME = r"^[\w.@-]{1,100}$"
Name = Annotated[str, Path(pattern=NAME)]
User = Annotated[str, Header(alias="X-User", pattern=NAME)]
Limit = Annotated[int, Query(ge=1, le=100)]
STAFF = [Depends(require_staff)]


class Message(BaseModel):
    id: str = Field(pattern=NAME, description="The client makes it, and keeps it for a retry.")
    text: str = Field(min_length=1, max_length=10_000)


def describe(thread):
    user, _, chat = thread.thread_id.partition(":")
    facts = {name: getattr(thread, name) for name in ("status", "updated_at", "cursor")}
    facts["questions"] = {one.id: one.value["action_requests"] for one in thread.interrupts}
    return {"user": user, "chat": chat, "title": thread.metadata.get("title"), **facts}


async def turn(user, chat, message, replaces=None):
    """The events of one turn. Whatever refuses the turn is raised before the first of them."""
    thread_id = f"{user}:{chat}"
    config = {"configurable": {"thread_id": thread_id, "user_id": user}}
    state = await agent.aget_state(config)
    types = {known.id: known.type for known in state.values.get("messages", [])}
    if message.id in types:
        raise HTTPException(409, "this message was already received")
    if replaces:
        before = await checkpointer.aconfig_before(thread_id, replaces)
        if before is None or types.get(replaces) != "human":
            raise HTTPException(404, "there is no such message to edit")
        config["configurable"] |= before["configurable"]
    elif state.interrupts:
        raise HTTPException(409, "the last turn waits for an approval")

    question = {"messages": [HumanMessage(message.text, id=message.id)]}
    run = agent.astream(question, config, stream_mode=["values", "messages"], durability="sync")
    await anext(run)  # The first state comes once the run has the thread.
    yield {"accepted": message.id}
    try:
        async for mode, data in run:
            if mode == "messages" and isinstance(data[0], AIMessageChunk) and data[0].text:
                yield {"token": data[0].text}
        yield {"status": (await checkpointer.aget_thread(thread_id)).status}
    except Exception:
        logger.exception("a turn failed")
        yield {"status": "error"}


async def stream(events):
    """Send events as JSON Lines. They are made in a task that outlives a client who leaves."""
    queue, first = asyncio.Queue(), await anext(events)

    async def produce():
        async for event in events:
            queue.put_nowait(event)
        queue.put_nowait(None)

    async def lines(event):
        while event:
            yield json.dumps(event) + "\n"
            event = await queue.get()

    runs.create_task(produce())
    return StreamingResponse(lines(first), media_type="application/x-ndjson")


@app.post("/chats/{chat}/messages")
async def send(user: User, chat: Name, message: Message):
    return await stream(turn(user, chat, message))


@app.put("/chats/{chat}/messages/{message_id}")
async def edit_and_regenerate(user: User, chat: Name, message_id: Name, message: Message):
    return await stream(turn(user, chat, message, replaces=message_id))


@app.delete("/chats/{chat}/turn")
async def abandon(user: User, chat: Name):
    return {"abandoned": await checkpointer.aabandon(agent, f"{user}:{chat}", by=user)}


@app.get("/chats/{chat}/messages")
async def messages(user: User, chat: Name, limit: Limit = 50, before: str | None = None):
    page = await memory(f"{user}:{chat}").apage(limit=limit, before=before)
    return [{"id": message.id, "type": message.type, "text": message.text} for message in page]


@app.get("/chats")
async def chats(user: User, limit: Limit = 20, before: str | None = None):
    page = await checkpointer.alist_threads(
        filter={"user_id": user}, include_expired=True, limit=limit, before=before
    )
    return [describe(thread) for thread in page]


@app.patch("/chats/{chat}", status_code=204)
async def rename(user: User, chat: Name, title: Annotated[str, Body(embed=True, max_length=200)]):
    await checkpointer.aupdate_thread(f"{user}:{chat}", metadata={"title": title})


@app.get("/approvals", dependencies=STAFF)
async def inbox(limit: Limit = 20, before: str | None = None):
    page = await checkpointer.alist_threads(status="interrupted", limit=limit, before=before)
    return [describe(thread) for thread in page]


@app.post("/approvals/{user}/{chat}", dependencies=STAFF)
async def decide(staff: User, user: Name, chat: Name, answers: dict[str, Any]):
    state = await checkpointer.aanswer(agent, f"{user}:{chat}", answers, by=staff)
    return {"reply": state["messages"][-1].text}


@app.post("/take-over", dependencies=STAFF)
async def take_over():
    return await checkpointer.atake_over(agent)


@app.delete("/users/{user}", dependencies=STAFF)
async def erase(user: Name):
    return {"erased": await checkpointer.adelete_threads(filter={"user_id": user})}


@app.get("/health")
async def health():
    found = await checkpointer.ahealth()
    if not found.ok:
        raise nappai.StorageError(found.error)
    return {"ok": True, "backlog": found.backlog}
