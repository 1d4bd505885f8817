"""Random graph operations, through our checkpointer and through LangGraph's."""

import contextlib
import itertools
from datetime import date
from typing import Annotated, TypedDict

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

from tests.support.graphs import CHANNELS, message_channel, story, thread

contents = st.builds(lambda text, times: text * times, st.text(max_size=5), st.integers(1, 200))
extras = st.sampled_from([{}, {"pair": [1, 2]}, {"day": date(2024, 5, 20)}, {1: b"x"}, {"n": 1.0}])
positions = st.integers(0, 1000)
durabilities = st.sampled_from(["sync", "async", "exit"])


def build(saver, kind):
    class State(TypedDict):
        messages: Annotated[list, message_channel(kind)]
        facts: Annotated[dict, lambda old, new: {**old, **new}]
        order: str

    def act(state):
        last = state["messages"][-1]
        text = interrupt("?") if state["order"] == "ask" else last.content
        if state["order"] == "fail":
            raise RuntimeError("failed")
        reply = [AIMessage(text, id=f"re-{last.id}")]
        if state["order"] == "mutate":
            changed = state["messages"][len(text) % len(state["messages"])]
            changed.additional_kwargs["touched"] = text
            reply.append(changed)
        return {"messages": reply, "facts": {last.id: text}}

    return StateGraph(State).add_node(act).add_edge(START, "act").compile(checkpointer=saver)


@pytest.mark.parametrize("kind", CHANNELS)
def test_every_checkpoint_matches_the_stock_saver(make_saver, kind):
    saver = make_saver()
    threads = itertools.count()

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.graphs = [build(saver, kind), build(InMemorySaver(), kind)]
            self.config = thread(str(next(threads)))
            self.ids = map(str, itertools.count())

        def both(self, action):
            for graph in self.graphs:
                with contextlib.suppress(RuntimeError):
                    action(graph)

        def messages(self):
            return self.graphs[1].get_state(self.config).values.get("messages", [])

        def send(self, locate, text, extra, order, durability):
            id = next(self.ids)
            self.both(
                lambda graph: graph.invoke(
                    {
                        "messages": [HumanMessage(text, id=id, additional_kwargs=dict(extra))],
                        "order": order,
                    },
                    locate(graph),
                    durability=durability,
                )
            )

        @rule(
            text=contents,
            extra=extras,
            order=st.sampled_from(["echo", "echo", "ask", "fail"]),
            durability=durabilities,
        )
        def turn(self, text, extra, order, durability):
            self.send(lambda _: self.config, text, extra, order, durability)

        @rule(text=contents)
        def change_in_place(self, text):
            # With a save in the background, either saver may catch the change a step early.
            self.send(lambda _: self.config, text, {}, "mutate", "sync")

        @precondition(lambda self: self.graphs[1].get_state(self.config).interrupts)
        @rule(text=contents, durability=durabilities)
        def resume(self, text, durability):
            answer = Command(resume=text or "yes")
            self.both(lambda graph: graph.invoke(answer, self.config, durability=durability))

        @precondition(messages)
        @rule(position=positions, text=st.none() | contents)
        def edit_or_remove(self, position, text):
            messages = self.messages()
            id = messages[position % len(messages)].id
            change = RemoveMessage(id) if text is None else HumanMessage(text, id=id)
            self.both(lambda graph: graph.update_state(self.config, {"messages": [change]}, "act"))

        @precondition(messages)
        @rule(position=positions, text=contents, copy=st.booleans())
        def fork(self, position, text, copy):
            def past(graph):
                states = list(graph.get_state_history(self.config))
                return states[position % len(states)].config

            if copy:
                self.both(lambda graph: graph.update_state(past(graph), None, "__copy__"))
            else:
                self.send(past, text, {}, "echo", "sync")

        @invariant()
        def same_story(self):
            assert story(self.graphs[0], self.config) == story(self.graphs[1], self.config)

    examples = settings().max_examples // 3
    run_state_machine_as_test(
        Machine, settings=settings(max_examples=examples, stateful_step_count=12)
    )
