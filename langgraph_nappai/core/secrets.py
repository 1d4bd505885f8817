"""Passwords and tokens that a text gives away by its form."""

from __future__ import annotations

import re

MASK = "***"
_SECRET = re.compile(
    r"""
      (?<=://) [^\s:/@]* : (?P<in_url> [^\s/]+ ) @
    | \b (?: password | passwd | pwd | api_?key | (?:access_)?token | secret | accountkey )
        = (?P<in_pair> '(?:\\.|[^'])*' | [^\s&;]+ )
    | \b bearer \s+ (?P<bearer> [\w.~+/=-]{16,} )
    | PRIVATE\ KEY----- (?P<private_key> [^-]+ )
    """,
    re.IGNORECASE | re.VERBOSE,
)


def has_secret(text: str) -> bool:
    return _SECRET.search(text) is not None


def masked(text: str) -> str:
    def mask(found: re.Match[str]) -> str:
        start, end = found.span(found.lastgroup or 0)
        return text[found.start() : start] + MASK + text[end : found.end()]

    return _SECRET.sub(mask, text)
