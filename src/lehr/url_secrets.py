"""Keeping the secrets in URLs out of all that lehr stores or prints.

A secret is a URL's query, since no list of names could tell `?sig=` from `?page=`, or what stands before the `@` of its
host. Its mask is `***` and the start of its hash, as in https://host/a.jsonl?***1f0c9a2b7d3e. So URLs that differ stay
different, and whoever knows the secret can put it back.
"""

import hashlib
import re
from collections.abc import Callable, Mapping
from typing import Any

MASK = re.compile(r"\*\*\*[0-9a-f]{12}")
_SECRETS = (
    # A query comes first, as it may hold another URL.
    re.compile(r"(https?://[^?]*\?)(.+)", re.IGNORECASE),
    re.compile(r"(://[^?]*\?)(.*=.*)"),  # With other protocols, a `?` that no `=` follows is a wildcard.
    re.compile(r"(https?://)([^/?]+)(?=@)", re.IGNORECASE),
    # With other protocols, a name without a password is a user's or a container's, and `@` may start a revision.
    re.compile(r"(://)([^/?:]*:[^/?]*)(?=@)"),
)
_STARTS_AS_URL = re.compile(r"\s*[A-Za-z][\w+.-]*(://|::)")
_URL_IN_TEXT = re.compile(r"""[A-Za-z][\w+.-]{0,30}://\S*[^\s.,:;'"`)]""")  # Without the punctuation after it.


def masked_url(url: str, found: dict[str, str] | None = None) -> str:
    """Mask the secrets of a URL, or of a name that ends with one. They are added to `found`, by their masks."""

    def mask(match: re.Match[str]) -> str:
        before, secret = match.groups()
        if MASK.match(secret):
            return match[0]
        replacement = "***" + hashlib.sha256(secret.encode(errors="replace")).hexdigest()[:12]
        if found is not None:
            found[replacement] = secret
        return before + replacement

    for pattern in _SECRETS:
        url = pattern.sub(mask, url)
    return url


def masked_text(text: str) -> str:
    """Mask the secrets of every URL in a message."""
    return _URL_IN_TEXT.sub(lambda match: masked_url(match[0]), text)


def masked(value: Any, found: dict[str, str] | None = None) -> Any:
    """Return a copy of some settings with every URL masked. A text that only mentions a URL stays as it is."""
    return _with_urls_changed(value, lambda url: masked_url(url, found))


def masks_in(value: Any) -> set[str]:
    """Return the masks in the URLs of some settings."""
    urls: list[str] = []
    _with_urls_changed(value, urls.append)
    return {mask for url in urls for mask in MASK.findall(url)}


def unmasked(value: Any, secrets: Mapping[str, str]) -> Any:
    """Undo `masked`, given the secret for each of the masks."""
    return _with_urls_changed(value, lambda url: MASK.sub(lambda match: secrets[match[0]], url))


def _with_urls_changed(value: Any, change: Callable[[str], Any]) -> Any:
    if isinstance(value, dict):
        return {key: _with_urls_changed(inner, change) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_with_urls_changed(inner, change) for inner in value]
    if isinstance(value, str) and _STARTS_AS_URL.match(value):
        return change(value)
    return value
