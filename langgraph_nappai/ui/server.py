"""Serving the page on loopback, from an OS thread of its own."""

from __future__ import annotations

import asyncio
import secrets
import socket
import threading
from typing import Any, Self

import uvicorn

from langgraph_nappai.checkpointer import Checkpointer
from langgraph_nappai.core.errors import NappaiError
from langgraph_nappai.operating.agents import Graph
from langgraph_nappai.ui.guard import Guard
from langgraph_nappai.ui.jobs import Jobs
from langgraph_nappai.ui.routes import make_app


class Page:
    """A running web page. `close()` stops it, and so does the end of a `with` block.

    Under `async with`, the runs that it starts use the caller's event loop.

    Attributes:
        url: Where to open it. It holds the token, so it is a secret.
    """

    def __init__(
        self, saver: Checkpointer, graph: Graph | None, port: int, options: dict[str, Any]
    ) -> None:
        try:
            listener = socket.create_server(("127.0.0.1", port))
        except (OSError, OverflowError) as error:
            raise NappaiError(f"cannot listen on port {port}: {error}") from None
        token = secrets.token_urlsafe(24)
        self._address = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        self.url = f"{self._address}?token={token}"
        self._jobs = None if graph is None else Jobs(saver, graph, options)
        config = uvicorn.Config(
            Guard(make_app(saver, self._jobs), token),
            loop="asyncio",
            ws="none",
            lifespan="off",
            log_config=None,  # the application's logging stays as it is
            timeout_graceful_shutdown=2,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(
            target=self._server.run, args=([listener],), name="nappai-ui", daemon=True
        )
        self._thread.start()

    def __repr__(self) -> str:
        return f"<Page at {self._address}; open its .url>"

    def close(self) -> None:
        """Stop listening, and wait for the runs that the page has started."""
        self._server.should_exit = True
        self._thread.join()
        if self._jobs:
            self._jobs.close()

    async def aclose(self) -> None:
        """The async form of `close`."""
        await asyncio.to_thread(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        if self._jobs:
            self._jobs.loop = asyncio.get_running_loop()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
