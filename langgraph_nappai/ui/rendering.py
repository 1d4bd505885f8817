"""Templates, the words for times and statuses, and the links that carry the token."""

from __future__ import annotations

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlencode
from uuid import uuid4

import jinja2
from markupsafe import Markup
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from langgraph_nappai.operating.showing import ABSENT, Shower, duration, visible
from langgraph_nappai.ui.forms import in_words

STATUS_NAMES = {
    "interrupted": "Waiting",
    "error": "Failed",
    "paused": "Paused",
    "pending": "Under way",
    "finished": "Finished",
}
_UNITS = [(86400, "day"), (3600, "hour"), (60, "minute")]


def ago(moment: datetime) -> str:
    seconds = (datetime.now(UTC) - moment).total_seconds()
    for size, unit in _UNITS:
        if (count := int(seconds // size)) > 0:
            return f"{count:,} {unit}{'s' if count > 1 else ''} ago"
    return "just now"


def _visible(value: Any) -> Any:
    return visible(value) if isinstance(value, str) and not isinstance(value, Markup) else value


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("langgraph_nappai.ui"),
    autoescape=True,
    finalize=_visible,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update(ago=ago, duration=duration, in_words=in_words)
_TEMPLATES.globals.update(STATUS_NAMES=STATUS_NAMES, ABSENT=ABSENT)


class Visit:
    """One request, and the ways to answer it."""

    def __init__(self, request: Request, shower: Shower, context: Mapping[str, Any]) -> None:
        self.id = uuid4().hex  # tells one person's second click from another person's first
        self.request = request
        self.query = dict(request.query_params)
        self.shower = shower
        self.context = dict(context)

    def get(self, name: str) -> str:
        return self.query.get(name, "").strip()

    def link(self, path: str, /, **query: Any) -> str:
        given = {name: value for name, value in query.items() if value not in (None, "")}
        given["token"] = self.get("token")
        return f"{path}?{urlencode(given, errors='backslashreplace')}"

    def here(self, /, **changed: Any) -> str:
        return self.link(self.request.url.path, **{**self.query, "job": None, **changed})

    def redirect(self, path: str, **query: Any) -> Response:
        return RedirectResponse(self.link(path, **query), 303)

    def page(self, name: str, data: Any = None, code: int = 200, **context: Any) -> Response:
        """`data` is all that the page shows in part, for whoever asks for the rest."""
        if data is not None and self.get("download"):
            text = json.dumps(self.shower.whole(data), ensure_ascii=False, indent=1)
            headers = {"content-disposition": f'attachment; filename="{name}.json"'}
            body = text.encode(errors="backslashreplace")
            return Response(body, headers=headers, media_type="application/json")
        template = _TEMPLATES.get_template(f"{name}.html")
        given = {"visit": self, "link": self.link, "show": self.shower, **self.context, **context}
        return Response(template.render(given), code, media_type="text/html")
