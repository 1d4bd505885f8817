"""Shapes that the benchmarks leave out. `MORE_SHAPES` has the form of `SHAPES`."""

import dataclasses
from typing import Annotated, TypedDict

from langchain_core.messages import AIMessage, AnyMessage, HumanMessage
from langgraph.func import entrypoint, task
from langgraph.graph import MessagesState, add_messages
from pydantic import BaseModel

from tests.support.shapes import NOTE, QUESTION, Model, numbered, question, single, text


class Report(BaseModel):
    sections: list[str] = []


class ModelState(BaseModel):
    messages: Annotated[list[AnyMessage], add_messages] = []
    report: Report = Report()


@dataclasses.dataclass
class DataclassState:
    messages: Annotated[list[AnyMessage], add_messages] = dataclasses.field(default_factory=list)
    report: Report = dataclasses.field(default_factory=Report)


class Draft(TypedDict, total=False):
    turn: int
    draft: str


def reply(state):
    return {"messages": [AIMessage(text(NOTE, state["messages"][-1].content))]}


def write_section(state):
    asked = state.messages[-1].content
    sections = [*state.report.sections, text(NOTE, "section", asked)]
    return {"messages": [AIMessage(text(NOTE, asked))], "report": Report(sections=sections)}


def pydantic_state(saver):
    return single(ModelState, write_section, saver), question


def dataclass_state(saver):
    return single(DataclassState, write_section, saver), question


def pydantic_subgraph(saver):
    return single(ModelState, single(ModelState, write_section, None), saver), question


def dataclass_subgraph(saver):
    return single(DataclassState, single(DataclassState, write_section, None), saver), question


def nested_subgraphs(saver):
    inner = single(MessagesState, single(MessagesState, reply, None), None)
    return single(MessagesState, inner, saver), question


def subgraph_with_memory(saver):
    return single(MessagesState, single(MessagesState, reply, True), saver), question


def as_a_task(graph):
    @task
    def call(state):
        return graph.invoke(state)

    return lambda state: call(state).result()


def in_a_task(inner, saver):
    return single(MessagesState, as_a_task(inner), saver)


def subgraph_in_a_task(saver):
    return in_a_task(single(MessagesState, reply, None), saver), question


def growing_string(saver):
    def extend(state):
        return {"draft": state.get("draft", "") + text(NOTE, state["turn"])}

    return single(Draft, extend, saver), numbered


def functional(saver):
    @task
    def answer(asked):
        return AIMessage(text(NOTE, asked))

    @entrypoint(checkpointer=saver)
    def chat(asked, *, previous=None):
        return [*(previous or ()), HumanMessage(asked), answer(asked).result()]

    return chat, lambda turn: text(QUESTION, turn)


def deep_agent_with_files(saver):
    from deepagents import create_deep_agent

    def file(word):
        return {"file_path": f"/{word}.md", "content": text(NOTE, word)}

    return create_deep_agent(Model(tool="write_file", arguments=file), checkpointer=saver), question


def whole_history(saver):
    """The client keeps the chat, and sends all of it as dicts with each question."""

    def said(number):
        role, size = ("assistant", NOTE) if number % 2 else ("user", QUESTION)
        return {"role": role, "content": text(size, number), "id": str(number)}

    def answer(state):
        return {"messages": [said(len(state["messages"]))]}

    def history(turn):
        return {"messages": [said(number) for number in range(2 * turn + 1)]}

    return single(MessagesState, answer, saver), history


MORE_SHAPES = {
    shape.__name__: shape
    for shape in (
        pydantic_state,
        dataclass_state,
        pydantic_subgraph,
        dataclass_subgraph,
        nested_subgraphs,
        subgraph_with_memory,
        subgraph_in_a_task,
        growing_string,
        functional,
        deep_agent_with_files,
        whole_history,
    )
}
