"""Passwords and tokens that a text gives away by its form."""

from __future__ import annotations

import re
from urllib.parse import unquote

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
_SIGNS = ("://", "=", "bearer", "private key")
_PASSWORDS = (
    re.compile(r"://[^:/]*:(.+)@", re.DOTALL),
    re.compile(r"password\s*=\s*('(?:\\.|[^'])*'|[^\s&]+)", re.IGNORECASE),
    re.compile(r"password\s*=\s*[^'\s]+\s+([^\s=]+)(?!\S|\s*=)", re.IGNORECASE),  # it lacks quotes
)


def has_secret(text: str) -> bool:
    return _SECRET.search(text) is not None


def masked(text: str) -> str:
    def mask(found: re.Match[str]) -> str:
        start, end = found.span(found.lastgroup or 0)
        return text[found.start() : start] + MASK + text[end : found.end()]

    lowered = text.lower()  # to look for these is a hundred times quicker
    return _SECRET.sub(mask, text) if any(sign in lowered for sign in _SIGNS) else text


def without_passwords(text: str, arguments: list[str]) -> str:
    """A parser that stumbles over a password quotes a part of it, so the parts are hidden too."""
    found = [one for pattern in _PASSWORDS for given in arguments for one in pattern.findall(given)]
    whole = {form for one in found for form in (one, unquote(one), repr(one)[1:-1])}
    parts = {part for one in whole for part in re.split(r"[\s@:/?#&=,'\[\]]+", one) if part}
    for secret in sorted(whole | parts, key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", MASK, text)
    return text
