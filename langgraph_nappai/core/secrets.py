"""Passwords and tokens that a text gives away by its form."""

from __future__ import annotations

import re
from urllib.parse import unquote

MASK = "***"
_SECRET = re.compile(
    r"""
      (?<=://) [^\s:/]* : (?P<in_url> [^\s/]+ | (?!\d+[/?\#]) [^\s:@\]]+ ) @
    | (?<=://) (?P<as_user> [\w.~%-]{20,} ) @
    | (?<![\w.-]) [\w.-]+ : (?P<in_dsn> [^\s:@]+ ) @ (?: tcp | unix ) \(
    | (?: password | passwd | \bpwd | token | secret | signature | (?<=[?&]) (?: sig | key )
        | (?: api | access | account | private | secret ) [_-]? key )
        = (?P<in_pair> '(?:\\.|[^'\\])*' | [^\s&;]+ )
    | (?: password | secret | token | (?: api | access | private ) _? key )
        " \s* : \s* " (?P<in_json> (?:\\.|[^"\\])+ )
    | \b bearer \s+ (?P<bearer> [\w.~+/=-]{16,} )
    | ^ basic \ (?P<basic> (?-i: (?= [^\s]+ [A-Z0-9=] ) ) (?: [a-z0-9+/=]{4} ){3,} ) $
    | (?<![\w-]) (?P<by_prefix> (?-i:
        (?: sk- | [rs]k_live_ | gh[opsu]_ | github_pat_ | xox[abp]- | lsv2_ | AIza | AstraCS: )
        [\w:-]{20,} | eyJ [\w-]+ \. eyJ [\w-]+ \. [\w-]+ ) )
    | PRIVATE\ KEY----- (?P<private_key> [^-]+ )
    """,
    re.IGNORECASE | re.VERBOSE,
)
# A text that `_SECRET` matches has one of these, in lower case.
_SIGNS = (
    *("@", "=", '"', "bearer", "basic ", "private key", "sk-", "k_live_", "github_pat_"),
    *("gho_", "ghp_", "ghs_", "ghu_", "xox", "lsv2_", "aiza", "astracs:", "eyj"),
)
_PASSWORDS = (
    re.compile(r"://[^:/]*:(.+)@", re.DOTALL),
    re.compile(r"password\s*=\s*('(?:\\.|[^'])*'|[^\s&]+)", re.IGNORECASE),
    re.compile(r"password\s*=\s*[^'\s]+\s+([^\s=]+)(?!\S|\s*=)", re.IGNORECASE),  # it lacks quotes
)


def has_secret(text: str) -> bool:
    return masked(text) != text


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
