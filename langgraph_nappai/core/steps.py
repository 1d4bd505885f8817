"""Operations that are written once, for both blocking and async callers.

An operation is a generator, `Steps`, that yields each thing it must wait for. `run` and
`arun` do the waiting, and hand the result or the exception back in. An operation on RAM
never yields, so it costs its caller no trip through the event loop.
"""

from __future__ import annotations

import asyncio
import functools
import inspect
import re
import sys
import threading
import time
from collections import deque
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Generator,
    Iterable,
    Iterator,
)
from concurrent.futures import Future
from typing import Any, NamedTuple, ParamSpec, Self, TypeAlias, TypeVar

from langgraph_nappai.core.errors import OutdatedError

T = TypeVar("T")
P = ParamSpec("P")
_POLL = 0.002  # seconds


class Wait(NamedTuple):
    """Two ways to wait for one thing."""

    blocking: Callable[[], Any]
    awaiting: Callable[[], Awaitable[Any]]
    # For a pause, or a wait for another caller: whether it is over. A request ends by itself.
    is_over: Callable[[], bool] | None = None


Steps: TypeAlias = Generator[Wait, Any, T]


def run(steps: Steps[T]) -> T:
    try:
        wait = next(steps)
        while True:
            try:
                result = wait.blocking()
            except BaseException as error:
                wait = steps.throw(error)
            else:
                wait = steps.send(result)
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]


async def arun(steps: Steps[T]) -> T:
    try:
        wait = next(steps)
        while True:
            try:
                result = await wait.awaiting()
            except BaseException as error:
                wait = steps.throw(error)
            else:
                wait = steps.send(result)
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]


def twins(
    operation: Callable[P, Steps[T]],
) -> tuple[Callable[P, T], Callable[P, Coroutine[Any, Any, T]]]:
    """The blocking and the async form of an operation: `_name` gives `name` and `aname`."""

    def blocking(*args: P.args, **kwargs: P.kwargs) -> T:
        return run(operation(*args, **kwargs))

    async def awaiting(*args: P.args, **kwargs: P.kwargs) -> T:
        return await arun(operation(*args, **kwargs))

    _publish(blocking, operation, "")
    _publish(awaiting, operation, "a")
    operation.__qualname__ = blocking.__qualname__  # Python names it when arguments are wrong
    return blocking, awaiting


def paged_twins(
    pages: Callable[P, Iterator[Steps[list[T]]]],
) -> tuple[Callable[P, Iterator[T]], Callable[P, AsyncIterator[T]]]:
    """`twins` for a lazy listing, which is given as one operation for each page."""

    def blocking(*args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        for page in pages(*args, **kwargs):
            yield from run(page)

    async def awaiting(*args: P.args, **kwargs: P.kwargs) -> AsyncIterator[T]:
        for page in pages(*args, **kwargs):
            for item in await arun(page):
                yield item

    _publish(blocking, pages, "", Iterator)
    _publish(awaiting, pages, "a", AsyncIterator)
    return blocking, awaiting


def _publish(form: Any, operation: Any, prefix: str, iterator: Any = None) -> None:
    """Give one form of an operation the name, docstring and signature that its caller sees."""
    functools.update_wrapper(form, operation)
    form.__name__ = prefix + operation.__name__.lstrip("_")
    form.__qualname__ = operation.__qualname__.removesuffix(operation.__name__) + form.__name__
    signature = inspect.signature(operation)
    around = r"Iterator\[Steps\[[\w.]+\[(.*)\]\]\]" if iterator else r"Steps\[(.*)\]"
    if match := re.fullmatch(around, str(signature.return_annotation)):  # annotations are text
        result = match[1].replace("builtins.", "")
        form.__annotations__ = operation.__annotations__ | {
            "return": iterator[result] if iterator else result
        }
        shown = f"{iterator.__name__}[{result}]" if iterator else result
        signature = signature.replace(return_annotation=shown)
    # Stored, because LangGraph inspects `put_writes` at the start of every run.
    form.__signature__ = signature


def ready(result: T) -> Steps[T]:
    """An operation that has nothing to wait for."""
    return result
    yield


# A finished generator returns None to everyone, so this is `ready(None)` made only once.
DONE = ready(None)
run(DONE)


def sleep(seconds: float) -> Steps[None]:
    if seconds > 0:
        left = _countdown(seconds)
        yield Wait(lambda: time.sleep(left()), lambda: asyncio.sleep(left()), lambda: not left())


def _countdown(seconds: float) -> Callable[[], float]:
    until = time.monotonic() + seconds
    return lambda: max(until - time.monotonic(), 0)


def is_blocking() -> Steps[bool]:
    """Whether `run` drives the operation, and not `arun`."""
    answer: bool = yield Wait(lambda: True, lambda: asyncio.sleep(0, False))
    return answer


def retrying(attempt: Callable[[], Steps[T]]) -> Steps[T]:
    """Repeat an operation that another worker's delete or prune got in the way of."""
    for pause in (0, 0, 0, 0.002, 0.005, 0.02, 0.1):
        try:
            return (yield from attempt())
        except OutdatedError:
            yield from sleep(pause)
    return (yield from attempt())


def promise() -> Future[Any]:
    """A future that a cancelled waiter cannot cancel under whoever will complete it."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


def outcome(future: Future[T], timeout: float | None = None) -> Steps[T]:
    """Wait for a future, and return its result."""
    if future.done():
        return future.result()
    result: T = yield Wait(
        lambda: future.result(timeout),
        lambda: asyncio.wait_for(asyncio.wrap_future(future), timeout),
    )
    return result


def signal(future: Future[None], timeout: float | None) -> Steps[None]:
    """Wait for a future that another caller completes, who may itself be waiting for this one."""
    left = (lambda: None) if timeout is None else _countdown(timeout)
    yield Wait(
        lambda: future.result(left()),
        lambda: arun(outcome(future, left())),
        lambda: future.done() or left() == 0,
    )


def in_thread(call: Callable[[], T]) -> Future[T]:
    """Start a call that can only block, so that an event loop need not make it."""
    future = promise()

    def work() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    try:
        threading.Thread(target=work, name="nappai-call", daemon=True).start()
    except RuntimeError:  # from Python 3.12 on, none starts in `atexit`
        work()
    return future


def followed_by(operation: Callable[[], Steps[None]], cleanup: Steps[None]) -> Steps[None]:
    """As `try` and `finally`, except that a cancelled caller skips `cleanup`: it cannot wait."""
    try:
        yield from operation()
    except Exception:
        yield from cleanup
        raise
    yield from cleanup


def together(operations: Iterable[Steps[Any]], width: int = 16) -> Steps[list[Any]]:
    """Run operations side by side, `width` at a time, and return their results in order.

    One that waits for another caller holds none of the rest up, as they may have what it waits for.
    """
    results: list[Any] = []
    waiting: deque[tuple[int, Steps[Any], Wait]] = deque()

    def advance(index: int, steps: Steps[Any], resume: Callable[[Any], Wait], given: Any) -> None:
        try:
            waiting.append((index, steps, resume(given)))
        except StopIteration as done:
            results[index] = done.value

    def serve_oldest() -> Steps[None]:
        for _ in range(len(waiting)):
            is_over = waiting[0][2].is_over
            if is_over is None or is_over():
                break
            waiting.rotate(-1)
        else:
            return (yield from sleep(_POLL))
        index, steps, wait = waiting.popleft()
        try:
            result = yield wait
        except BaseException as error:
            advance(index, steps, steps.throw, error)
        else:
            advance(index, steps, steps.send, result)

    try:
        for index, steps in enumerate(operations):
            results.append(None)
            advance(index, steps, steps.send, None)
            while len(waiting) >= width:
                yield from serve_oldest()
        while waiting:
            yield from serve_oldest()
    finally:
        for _, steps, _ in waiting:
            steps.close()
    return results


class Closing:
    """`close`, `aclose` and both kinds of `with`, from one operation."""

    def _close(self) -> Steps[None]:
        raise NotImplementedError

    def close(self) -> None:
        """Finish what is still to be written, and release connections. `with` calls this."""
        if not sys.is_finalizing():  # by then no other OS thread runs, and a wait would never end
            run(self._close())

    async def aclose(self) -> None:
        await arun(self._close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()
