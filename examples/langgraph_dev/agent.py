"""A graph for `langgraph dev`. It asks before a refund, and remembers refunds across threads.

The server gives it the checkpointer and the store, so it is compiled with neither.
"""

from langchain_core.runnables import RunnableConfig
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.store.base import BaseStore
from langgraph.types import interrupt


async def support(state: MessagesState, config: RunnableConfig, store: BaseStore):
    text = state["messages"][-1].text
    namespace = ("refunds", config["configurable"].get("user_id") or "anonymous")
    if not text.lower().startswith("refund"):
        reply = f"Refunds so far: {len(await store.asearch(namespace, limit=100))}."
    elif interrupt(f"Approve this? {text}") == "yes":
        await store.aput(namespace, state["messages"][-1].id, {"request": text})
        reply = "Refunded."
    else:
        reply = "Not refunded."
    return {"messages": [("ai", reply)]}


graph = StateGraph(MessagesState).add_node(support).add_edge(START, "support").compile()
