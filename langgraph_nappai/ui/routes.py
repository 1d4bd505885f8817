"""Which address does what, and what the visitor sees when that fails."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from urllib.parse import parse_qsl, unquote

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from langgraph_nappai.checkpointer import Checkpointer
from langgraph_nappai.core.errors import NappaiError, reason_of
from langgraph_nappai.operating.showing import Shower
from langgraph_nappai.ui.actions import NAME_COOKIE, Act, Actions
from langgraph_nappai.ui.jobs import Jobs
from langgraph_nappai.ui.rendering import Visit
from langgraph_nappai.ui.views import Views

logger = logging.getLogger("langgraph_nappai")

_LARGEST_FORM = 2_000_000  # bytes


def make_app(saver: Checkpointer, jobs: Jobs | None) -> Starlette:
    views, actions = Views(saver), Actions(saver, jobs)
    shower = Shower(saver.metadata_rules.is_secret)

    def respond(request: Request, view: Callable[[Visit], Response]) -> Response:
        name = unquote(request.cookies.get(NAME_COOKIE, ""))
        visit = Visit(
            request,
            shower,
            {
                "graph": jobs and jobs.graph,
                "can_act": jobs is not None,
                "name": name,
                "notice": None,
            },
        )
        try:
            visit.context["notice"] = actions.notice(visit)
            return view(visit)
        except HTTPException as error:
            code, text = error.status_code, error.detail
        except ValueError as error:
            code, text = 400, str(error)
        except Exception as error:
            code, text = 503 if isinstance(error, NappaiError) else 500, reason_of(error)
            logger.debug("the page failed", exc_info=True)
        return visit.page("problem", None, code, status=code, text=shower.line(text, size=1000))

    def reading(path: str, view: Callable[[Visit], Response]) -> Route:
        return Route(path, lambda request: respond(request, view))

    def acting(path: str, act: Act) -> Route:
        async def endpoint(request: Request) -> Response:
            if int(request.headers.get("content-length", _LARGEST_FORM + 1)) > _LARGEST_FORM:
                return Response("An answer may take 2 MB at most.", 413, media_type="text/plain")
            body = (await request.body()).decode(errors="replace")
            typed = dict(parse_qsl(body, keep_blank_values=True))
            view = partial(actions.once, act, typed=typed)
            return await run_in_threadpool(respond, request, view)

        return Route(path, endpoint, methods=["POST"])

    return Starlette(
        routes=[
            reading("/", views.threads),
            reading("/inbox", views.inbox),
            reading("/thread", views.thread),
            reading("/step", views.step),
            reading("/states", views.states),
            reading("/job", actions.job),
            Mount("/static", StaticFiles(packages=[("langgraph_nappai.ui", "static")])),
            acting("/answer", actions.answer),
            acting("/resume", actions.resume),
            acting("/abandon", actions.abandon),
            reading("/{other:path}", _not_found),
        ]
    )


def _not_found(visit: Visit) -> Response:
    raise HTTPException(404, "There is no such page.")
