"""Letting an operation finish although its caller was cancelled."""

from __future__ import annotations

from concurrent.futures import Future
from typing import Any, TypeVar

from langgraph_nappai.core.steps import Steps, Wait, in_thread, run

T = TypeVar("T")


def shielded(steps: Steps[T], unfinished: set[Future[Any]], wait: Wait | None = None) -> Steps[T]:
    """Run `steps`. If cancelled, they go on from their `wait` in a thread, in `unfinished`."""
    try:
        wait = wait or next(steps)
        while True:
            try:
                result = yield wait
            except Exception as error:
                wait = steps.throw(error)
            except BaseException:
                rest = shielded(steps, unfinished, wait)
                unfinished.add(future := in_thread(lambda: run(rest)))  # noqa: B023
                future.add_done_callback(unfinished.discard)
                raise
            else:
                wait = steps.send(result)
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
