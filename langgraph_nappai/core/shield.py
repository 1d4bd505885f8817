"""Letting an operation finish although its caller was cancelled."""

from __future__ import annotations

from concurrent.futures import Future
from typing import Any, TypeVar

from langgraph_nappai.core.steps import Steps, Wait, in_thread, run

T = TypeVar("T")


def shielded(steps: Steps[T], unfinished: set[Future[Any]]) -> Steps[T]:
    """Run `steps`. If cancelled, they go on in the background, listed in `unfinished`."""
    try:
        wait = next(steps)
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
    return (yield from _resume(steps, wait, unfinished))


def _resume(steps: Steps[T], wait: Wait, unfinished: set[Future[Any]]) -> Steps[T]:
    try:
        while True:
            try:
                result = yield wait
            except Exception as error:
                wait = steps.throw(error)
            except BaseException:
                rest = _resume(steps, wait, unfinished)
                unfinished.add(future := in_thread(lambda: run(rest)))  # noqa: B023
                future.add_done_callback(unfinished.discard)
                raise
            else:
                wait = steps.send(result)
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
