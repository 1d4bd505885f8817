"""Answering, retrying and abandoning from the page, and saying how that went."""

from __future__ import annotations

import dataclasses
import hashlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import wait
from datetime import datetime
from typing import NamedTuple
from urllib.parse import quote

from cachetools import LRUCache
from starlette.exceptions import HTTPException
from starlette.responses import RedirectResponse, Response

from langgraph_nappai.checkpoint.status import ThreadInfo, parse_status
from langgraph_nappai.checkpointer import Checkpointer
from langgraph_nappai.core.errors import ResumeError, ThreadBusyError, reason_of
from langgraph_nappai.operating.answers import UnfitError
from langgraph_nappai.ui.forms import Typed
from langgraph_nappai.ui.jobs import Job, Jobs
from langgraph_nappai.ui.rendering import Visit
from langgraph_nappai.ui.views import forms_of

Act = Callable[[Visit, Typed], Response]
NAME_COOKIE = "nappai_name"
_PATIENCE = 0.7  # seconds, after which a run is shown as working
_BUSY = "Someone else is working on this thread right now, so nothing was sent."


class Notice(NamedTuple):
    text: str
    is_good: bool
    thread_id: str


class Actions:
    def __init__(self, saver: Checkpointer, jobs: Jobs | None) -> None:
        self._saver = saver
        self._given_jobs = jobs
        self._started: LRUCache[bytes, Response] = LRUCache(1000)
        self._guard = threading.Lock()

    @property
    def _jobs(self) -> Jobs:
        if self._given_jobs is None:
            raise HTTPException(403, "This page only reads. Start it with a graph to answer.")
        return self._given_jobs

    def once(self, act: Act, visit: Visit, typed: Typed) -> Response:
        """A browser shows the reply to the last click, which must be that of the first."""
        key = hashlib.sha256(ascii([str(visit.request.url), typed]).encode()).digest()
        with self._guard:
            response = self._started.get(key) or act(visit, typed)
            if isinstance(response, RedirectResponse):
                self._started[key] = response
        return response

    def answer(self, visit: Visit, typed: Typed) -> Response:
        jobs, seen = self._jobs, self._seen(visit)
        forms, by = forms_of(seen, visit), _name(typed)
        shown = visit.get("asked").split()
        if not (shown and set(shown) <= {form.name for form in forms}):
            raise HTTPException(409, self._why_too_late(seen.thread_id))
        forms = [form for form in forms if form.name in shown]
        try:
            chosen = [form for form in forms if form.is_filled(typed)] or forms
            answers = {form.question.id: form.answer(typed) for form in chosen}
            problem = _BUSY if seen.locked else None
        except ValueError as error:
            problem = f"Nothing was sent: {error}."
        if problem:
            context = {"thread": seen, "forms": forms, "typed": typed, "problem": problem}
            return visit.page("question", None, 409 if seen.locked else 422, **context)
        return _follow(visit, jobs.answer(seen, answers, by), by)

    def resume(self, visit: Visit, typed: Typed) -> Response:
        return _follow(visit, self._jobs.resume(self._seen(visit)))

    def abandon(self, visit: Visit, typed: Typed) -> Response:
        return _follow(visit, self._jobs.abandon(self._seen(visit), _name(typed)), _name(typed))

    def job(self, visit: Visit) -> Response:
        job = self._jobs.get(visit.get("job"))
        if job is None:
            raise HTTPException(404, "The page no longer knows of this run.")
        if not wait([job.outcome], _PATIENCE).done:
            response = visit.page("working", job=job, seconds=int(time.time() - job.began))
            response.headers["refresh"] = "1"
            return response
        if visit.get("back") == "inbox":
            filters = {name: visit.get(name) for name in ("user", "older_than")}
            return visit.redirect("/inbox", job=job.id, **filters)
        return visit.redirect("/thread", id=job.thread_id, job=job.id)

    def notice(self, visit: Visit) -> Notice | None:
        job = self._given_jobs.get(visit.get("job")) if self._given_jobs else None
        if not (job and job.outcome.done()):
            return None
        error = job.outcome.exception()
        if error is None:
            text = job.done
        elif isinstance(error, ThreadBusyError):
            text = _BUSY
        elif isinstance(error, ResumeError) and "this graph" not in str(error):
            text = self._why_too_late(job.thread_id)
        elif isinstance(error, ResumeError | UnfitError):
            text = f"Nothing was done: {visit.shower.line(str(error), size=500)}."
        else:
            text = f"The run failed: {visit.shower.line(reason_of(error), size=500)}"
        return Notice(text, error is None, job.thread_id)

    def _seen(self, visit: Visit) -> ThreadInfo:
        """The thread, dated as the form's reader saw it."""
        thread = self._saver.get_thread(visit.query.get("id", ""))
        if thread is None:
            raise HTTPException(409, "This thread was deleted, so nothing was done.")
        status, moment = parse_status(visit.get("status")), datetime.fromisoformat(visit.get("at"))
        return dataclasses.replace(thread, status=status, updated_at=moment)

    def _why_too_late(self, thread_id: str) -> str:
        thread = self._saver.get_thread(thread_id)
        name = thread and thread.metadata.get("answered_by")
        last = f" The last to answer here was {name}." if name else ""
        return f"Nothing was done: this was answered already, or the thread has moved on.{last}"


def _name(typed: Typed) -> str:
    return typed.get("by", "").strip()[:200]


def _follow(visit: Visit, job: Job, by: str | None = None) -> Response:
    kept = {name: visit.get(name) for name in ("back", "user", "older_than")}
    response = visit.redirect("/job", job=job.id, **kept)
    if by is not None:
        response.set_cookie(NAME_COOKIE, quote(by), httponly=True, samesite="strict")
    return response
