"""A thread's status, interrupts and `==`, for each way in which a run stops, at any depth."""

import asyncio
import inspect
import itertools
import operator
import random
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from typing import Annotated, TypedDict

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.types import Command, RetryPolicy, Send, interrupt

from tests.support.graphs import thread

STATUSES = ["finished", "interrupted", "error", "paused", "pending"]
DURABILITIES = ["sync", "async", "exit"]
IS_OLDEST = version("langgraph") == "1.2.0"


class Log(TypedDict):
    log: Annotated[list, operator.add]


class Killed(BaseException):
    pass


def chain(*nodes, **options):
    """The nodes one after another. The options are the first one's."""
    builder, last = StateGraph(Log), START
    for index, node in enumerate(nodes):
        builder.add_node(f"n{index}", node, **({} if index else options))
        builder.add_edge(last, last := f"n{index}")
    return builder


def parallel(*nodes):
    builder = StateGraph(Log)
    for index, node in enumerate(nodes):
        builder.add_node(f"p{index}", node).add_edge(START, f"p{index}")
    return builder


def nest(builder, *nestings):
    for nesting in nestings:
        inner = builder.compile(checkpointer=True if "kept" in nesting else None)
        node = through_tasks(inner.ainvoke, nesting.count("task"))
        if "handler" in nesting:
            builder = chain(fail, error_handler=node)
        elif "task" in nesting:
            builder = chain(node)
        elif "send" in nesting:
            builder = StateGraph(Log).add_node("sent", inner)
            builder.add_conditional_edges(START, lambda state: [Send("sent", state)])
        else:
            builder = chain(inner)
    return builder


def through_tasks(invoke, count):
    @task
    async def call(state):
        return await invoke(state)

    async def node(state):
        return await (call if count else invoke)(state)

    return through_tasks(node, count - 1) if count > 1 else node


async def ask(_):
    return {"log": [interrupt("?")]}


async def work(_):
    return {"log": ["done"]}


async def fail(_):
    raise ValueError("bad")


class Worker:
    """Runs a graph until it stops, or hangs up on it once a node stalls."""

    def __init__(self, saver, durability="sync", has_handlers=False):
        self.saver, self.durability = saver, durability
        # While it streams messages, the oldest LangGraph raises an error that was handled.
        self.stream_mode = "values" if has_handlers and IS_OLDEST else "messages"
        self.stalled = asyncio.Event()

    async def stall(self, _):
        self.stalled.set()
        await asyncio.Event().wait()

    async def run(self, graph, given, name="t"):
        async def listen():
            options = {"stream_mode": self.stream_mode, "durability": self.durability}
            with suppress(Exception, Killed):
                async for _ in graph.astream(given, thread(name), **options):
                    pass

        others = asyncio.all_tasks()
        self.stalled.clear()
        tasks = [asyncio.create_task(listen()), asyncio.create_task(self.stalled.wait())]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for one in tasks:
            one.cancel()
        while left := asyncio.all_tasks() - others:
            _, idle = await asyncio.wait(left, timeout=2)
            for one in idle:
                one.cancel()
        found = self.saver.get_thread(name)
        for status in STATUSES:
            listed = [one.thread_id for one in self.saver.list_threads(status=status)]
            assert (name in listed) == (found is not None and status == found.status)
        return found


def answer(waiting):
    return Command(resume={waiting.interrupts[0].id: "yes"})


NESTINGS = [
    *zip(["node", "kept", "send", "kept send", "task", "task task", "kept task"]),
    *[("kept", "node"), ("node", "kept"), ("task", "node"), ("node", "task")],
    *[("task", "kept"), ("task", "send"), ("task", "task")],
    *[("handler",), ("kept handler",), ("kept task handler",), ("kept handler", "node")],
]


@pytest.mark.parametrize("nestings", NESTINGS, ids=str)
async def test_an_approval_that_was_acted_on_is_not_asked_for_again(saver, nestings):
    async def die(_):
        raise Killed

    worker = Worker(saver, has_handlers="handler" in nestings[0])
    graph = nest(chain(ask, work, die), *nestings).compile(saver)
    waiting = await worker.run(graph, {"log": []})
    assert (waiting.status, saver.get_thread("t")) == ("interrupted", waiting)
    kill_after(saver, lambda config, writes: "Killed" in repr(writes))
    now = await worker.run(graph, answer(waiting))
    assert (now.status, now.interrupts) == ("pending", [])
    assert now.updated_at > waiting.updated_at


@pytest.mark.parametrize("nestings", NESTINGS, ids=str)
async def test_a_paused_subgraph_is_listed_copied_and_spared_by_a_prune(saver, nestings):
    ran = []

    async def once(_):
        ran.append(True)

    async def listed(one):
        found = [found.config["configurable"] async for found in one.alist(thread())]
        return sorted(at["checkpoint_ns"].count("|") for at in found)

    stock, builder = InMemorySaver(), nest(chain(once, ask), *nestings)
    await builder.compile(stock).ainvoke({"log": []}, thread())
    graph = builder.compile(saver)
    await graph.ainvoke({"log": []}, thread())
    assert await listed(saver) == await listed(stock)
    saver.prune(["t"])
    saver.copy_thread("t", "copy")
    assert {one.thread_id for one in saver.list_threads(status="interrupted")} == {"t", "copy"}
    ran.clear()
    assert await graph.ainvoke(Command(resume="yes"), thread("copy")) == {"log": ["yes"]}
    assert not ran


def kill_after(saver, is_fatal):
    """Lose the first write that `is_fatal` picks and all later ones, as a dead worker would."""
    dead = False

    def dying(store):
        async def call(config, what, *rest):
            nonlocal dead
            if dead := dead or is_fatal(config, what):
                raise Killed
            return await store(config, what, *rest)

        return call

    put, put_writes = dying(saver.aput), dying(saver.aput_writes)
    saver.aput = put
    saver.aput_writes = lambda config, writes, id, task_path="": put_writes(
        config, writes, id, task_path
    )


@pytest.mark.parametrize("durability", DURABILITIES)
@pytest.mark.parametrize("nestings", [(), ("node",)], ids=str)
async def test_hanging_up_leaves_pending(saver, nestings, durability):
    worker = Worker(saver, durability)
    graph = nest(chain(ask, worker.stall), *nestings).compile(saver)
    now = await worker.run(graph, answer(await worker.run(graph, {"log": []})))
    assert (now.status, now.interrupts, now.errors) == ("pending", [], [])


async def test_a_cancelled_node_keeps_the_answer_it_had(saver):
    async def node(_):
        await worker.stall(interrupt("?"))

    worker, graph = Worker(saver), chain(node).compile(saver)
    now = await worker.run(graph, answer(await worker.run(graph, {"log": []})))
    assert (now.status, now.interrupts) == ("pending", [])


@pytest.mark.skipif(
    "response_schema" not in inspect.signature(interrupt).parameters, reason="older LangGraph"
)
@pytest.mark.parametrize("nestings", [(), ("node",)], ids=str)
async def test_an_answer_that_does_not_fit_leaves_the_question_in_the_inbox(saver, nestings):
    @dataclass
    class Age:
        years: int

    async def node(_):
        interrupt("age?", response_schema=Age)

    worker, graph = Worker(saver), nest(chain(node), *nestings).compile(saver)
    waiting = await worker.run(graph, {"log": []})
    now = await worker.run(graph, answer(waiting))
    assert (now.status, now.interrupts) == ("interrupted", waiting.interrupts)


async def test_hanging_up_leaves_an_unanswered_question_in_the_inbox(saver):
    worker, steps = Worker(saver), [work]

    async def node(state):
        await (steps.pop() if steps else worker.stall)(state)
        interrupt("?")

    graph = chain(node).compile(saver)
    waiting = await worker.run(graph, {"log": []})
    now = await worker.run(graph, None)
    assert (now.status, now.interrupts) == ("interrupted", waiting.interrupts)


@pytest.mark.parametrize(("handler", "status"), [(ask, "interrupted"), (fail, "error")])
async def test_a_handled_error_gives_way_to_its_handler(saver, handler, status):
    graph = chain(fail, error_handler=handler).compile(saver)
    now = await Worker(saver, has_handlers=True).run(graph, {"log": []})
    assert (now.status, len(now.errors)) == (status, status == "error")


async def test_an_error_that_an_entrypoint_catches_is_none(saver):
    @entrypoint(checkpointer=saver)
    async def flow(_):
        with suppress(ValueError):
            await task(fail)(None)
        await task(ask)(None)
        await worker.stall(None)

    worker = Worker(saver)
    waiting = await worker.run(flow, 1)
    assert (waiting.status, len(waiting.interrupts), waiting.errors) == ("interrupted", 1, [])
    assert (await worker.run(flow, answer(waiting))).status == "pending"


@pytest.mark.parametrize("durability", DURABILITIES)
async def test_a_subgraph_that_runs_out_of_time_is_an_error(saver, durability):
    async def linger(_):
        await asyncio.Event().wait()

    graph = chain(parallel(work, linger).compile(), timeout=0.05).compile(saver)
    assert (await Worker(saver, durability).run(graph, {"log": []})).status == "error"


@pytest.mark.parametrize("nesting", ["node", "task", "task task", "kept task"])
async def test_a_retry_that_got_further_in_a_subgraph_is_no_error(saver, nesting):
    worker, steps = Worker(saver), [work, fail]

    async def flaky(state):
        return await steps.pop()(state)

    graph = nest(chain(flaky, worker.stall), nesting).compile(saver)
    assert (await worker.run(graph, {"log": []})).errors == ["ValueError('bad')"]
    kill_after(saver, lambda config, writes: "Cancelled" in repr(writes))
    assert (await worker.run(graph, None)).status == "pending"


@pytest.mark.parametrize("kept", [None, True])
async def test_tasks_side_by_side_keep_their_own_questions(saver, kept):
    worker = Worker(saver)
    inner = chain(ask, ask, worker.stall).compile(checkpointer=kept)

    @task
    async def delegate():
        await inner.ainvoke({"log": []})

    @task
    async def confirm():
        interrupt("mine")

    @entrypoint(checkpointer=saver)
    async def flow(_):
        for outcome in await asyncio.gather(delegate(), confirm(), return_exceptions=True):
            if outcome:
                raise outcome

    now, seen = await worker.run(flow, 1), []
    while asked := [one for one in now.interrupts if one.value == "?"]:
        seen.append(sorted(one.value for one in now.interrupts))
        now = await worker.run(flow, Command(resume={asked[0].id: "yes"}))
        assert len(seen) <= 2
    assert seen == [["?", "mine"]] * 2
    assert (now.status, [one.value for one in now.interrupts]) == ("interrupted", ["mine"])


def random_graph(rng, worker, depth, top=True):
    def once(first):
        steps = [first]

        async def node(state):
            return await (steps.pop() if steps else work)(state)

        return node

    async def ask_twice(_):
        interrupt("one")
        interrupt("two")

    async def leave(_):
        interrupt("leave?")
        return Command(graph=Command.PARENT, update={"log": ["left"]})

    def node():
        if depth and rng.random() < 0.6:
            inner = random_graph(rng, worker, depth - 1, top=False)
            return inner.compile(checkpointer=rng.choice([None, None, True]))
        return rng.choice([ask, ask, ask_twice, work, once(fail), once(worker.stall)])

    retry = RetryPolicy(initial_interval=0, jitter=False, retry_on=ValueError)
    return rng.choice(
        [
            lambda: parallel(node(), node()),
            lambda: chain(node(), work if top else leave),
            lambda: chain(once(fail), node(), node(), retry_policy=retry),
            lambda: nest(chain(node(), node()), rng.choice(["send", "task", "kept task"])),
        ]
    )()


def questions(graph, config):
    """LangGraph's state, and the ids of the interrupts of its innermost unfinished tasks."""
    state = graph.get_state(config, subgraphs=True)

    def walk(state):
        for one in state.tasks:
            # The oldest LangGraph takes a task for finished once it has had any answer.
            is_due = IS_OLDEST or one.name in state.next
            if is_due and (not one.result if IS_OLDEST else one.result is None):
                yield from walk(one.state) if one.state and one.state.metadata else one.interrupts

    return state, {one.id for one in walk(state)}


def questions_in_tasks(saver, name):
    """`get_state` does not look into a subgraph that a `@task` calls."""
    heads = {}
    for found in saver.list(thread(name)):
        heads.setdefault(found.config["configurable"]["checkpoint_ns"], found.pending_writes)
    writes = [write for ns, some in heads.items() if "|call" in ns for write in some]
    return {one.id for _, channel, value in writes if channel == "__interrupt__" for one in value}


@pytest.mark.parametrize(
    "seeds", [range(12), pytest.param(range(12, 150), marks=pytest.mark.trial)], ids=["few", "many"]
)
async def test_the_status_agrees_with_langgraphs_own_state(saver, seeds):
    for seed in seeds:
        rng, name = random.Random(seed), f"t{seed}"
        worker = Worker(saver, DURABILITIES[seed % 3])
        graph = random_graph(rng, worker, depth=2).compile(saver)
        given, answered, history = {"log": []}, set(), None
        for _ in range(8):
            if killed := given != {"log": []} and rng.random() < 0.4:
                calls, fatal = itertools.count(), rng.randrange(6)
                kill_after(saver, lambda *_, calls=calls, fatal=fatal: next(calls) == fatal)
            now = await worker.run(graph, given, name)
            if killed:
                del saver.aput, saver.aput_writes
            if now is None:
                break
            state, held = questions(graph, thread(name))
            shown = {one.id for one in now.interrupts}
            # LangGraph goes on showing a question whose task has had its answer but not ended.
            assert held - answered <= shown, seed
            assert (now.status == "finished") == (not state.tasks), seed
            # A death can lose a task's error, which the end of its run then tells of.
            assert killed or set(now.errors) <= {one.error for one in state.tasks}, seed
            assert all(error == "ValueError('bad')" for error in now.errors), seed
            assert (now.status == "interrupted") == bool(shown and not now.errors), seed
            # A death can lose the checkpoint through which LangGraph finds a subgraph.
            if worker.durability == "sync" or not killed:
                assert shown <= held | questions_in_tasks(saver, name), seed
            if history and history[0] == now:
                assert history[1] == shown, seed
            if now.status == "finished":
                break
            history, given = (now, shown), answer(now) if shown else None
            answered |= set(given.resume) if given else set()
        saver.delete_thread(name)
