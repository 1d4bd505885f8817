"""Nappai's story: a step saves its work, the flow fails, and a retry node picks the work up.

Two users run the same flow with the same key. Each gets back their own state, because inside
a run a key belongs to that run's thread.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import TypedDict

from langgraph.graph import END, START, StateGraph

from langgraph_nappai import InMemoryCheckpointer

checkpointer = InMemoryCheckpointer()


class Job(TypedDict, total=False):
    values: list[int]
    failure: str
    total: int


def prepare(job: Job) -> None:
    work = {"step": 2, "status": "processing", "values": [10 * n for n in job["values"]]}
    checkpointer.save(work, key="proc_data_step1", metadata={"cycle": 3}).raise_for_status()


def upload(job: Job) -> Job:
    return {"failure": "the network timed out"}


def retry(job: Job) -> Job:
    work = checkpointer.load("proc_data_step1").state
    checkpointer.clear("proc_data_step1")
    return {"total": sum(work["values"])}


builder = StateGraph(Job).add_sequence([prepare, upload]).add_node(retry)
builder.add_edge(START, "prepare")
builder.add_conditional_edges("upload", lambda job: "retry" if job.get("failure") else END)
flow = builder.compile(checkpointer=checkpointer)


def process(user: str, values: list[int]) -> str:
    job = flow.invoke({"values": values}, {"configurable": {"thread_id": user}})
    return f"{user}: {job['failure']}; retried from the saved step, total {job['total']}"


with ThreadPoolExecutor() as pool:
    print(*pool.map(process, ["ana", "luis"], [[1, 2], [3, 4]]), sep="\n")
