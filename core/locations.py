"""Paths and URLs as a config gives them."""

import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+._-]*(://|::)")
# A password may hold any sign, so each of these takes as much as any parser could.
_USER_INFO = re.compile(r"(?<=://)([^/]*:.*|[^/]*)@", re.DOTALL)
_QUERY = re.compile(r"\?.*=.*", re.DOTALL)
# Where a parser may cut a secret that it takes for something else.
_SEPARATORS = re.compile(r"[/@:?#&=\s]")
_SHORTEST_SECRET = 4
_WORD = re.compile(r"""(?P<quote>['"]?)(?P<word>[^\s'"]\S*)(?P=quote)""")
# A URL by itself, or as the value of --set.
_WHOLE_URL = re.compile(r"""([\w.-]+=['"]?)?[\w+.:-]+://""")
# A cluster's options may hold a token, or a script that sets one, under any name.
_SETS_CLUSTER_OPTIONS = re.compile(r"(compute\.cluster\.options[^=]*|compute(\.cluster)?(?==.*options))=.*", re.DOTALL)


def anchored(location: str | os.PathLike[str], base: Path) -> str:
    """Make a path absolute from `base`, so that every process finds the same file. A URL stays as it is."""
    text = os.fspath(location)
    if _URL.match(text):
        return text
    return os.path.normpath(base.absolute() / Path(text).expanduser())


def is_local(location: str) -> bool:
    """Whether a location is on this machine's filesystem."""
    return not _URL.match(location) or location.startswith(("file://", "local://"))


def redacted(text: str, url: str = "") -> str:
    """Replace the user, the password and the query of each URL in `text` by ***.

    If `url` is given, its password and query values are also hidden wherever they stand alone, whole or in pieces. A
    library's error may quote such a piece, as the name of a bucket or a host.
    """
    # Only of `url` is it known where it ends, even if it has spaces.
    parts = text.split(url) if "://" in url else [text]
    for piece in sorted(_secret_pieces(url), key=len, reverse=True):
        parts = [re.sub(re.escape(piece), "***", part, flags=re.IGNORECASE) for part in parts]
    text = _without_secrets(url).join(parts)
    if "://" not in text:
        return text
    return _WORD.sub(lambda found: found["quote"] + _without_secrets(found["word"]) + found["quote"], text)


def _without_secrets(url: str) -> str:
    """Hide the user, the password and the query of one URL."""
    query = _QUERY.search(url)
    if query is None:
        return _USER_INFO.sub("***@", url)
    address = url[: query.start()]
    for user_info in _USER_INFO.finditer(url):
        # Either the password has a ? or the query has an @, so what looks like the host may be secret too.
        if user_info.start() <= query.start() < user_info.end():
            address = url[: user_info.start()] + "@"
    return _USER_INFO.sub("***@", address) + "?***"


def _secret_pieces(url: str) -> set[str]:
    """List the password and the query's values, whole and in pieces, as they are written and decoded."""
    if "://" not in url:
        return set()
    secrets = [user_info.partition(":")[2] for user_info in _USER_INFO.findall(url)]
    for query in _QUERY.findall(url):
        secrets += re.findall(r"=([^&]*)", query)
    secrets += [unquote(secret) for secret in secrets]
    pieces = {piece for secret in secrets for piece in (secret, *_SEPARATORS.split(secret))}
    return {piece for piece in pieces if len(piece) >= _SHORTEST_SECRET}


def is_redacted(location: str) -> bool:
    """Whether a URL has had its credentials replaced by ***."""
    return "://" in location and (location.endswith("?***") or "://***@" in location)


def redacted_within(value: Any) -> Any:
    """Redact every text in a JSON value, and hide the values of a cluster's options."""
    if isinstance(value, dict):
        if "class" in value and isinstance(value.get("options"), dict):
            value = value | {"options": dict.fromkeys(value["options"], "***")}
        return {key: redacted_within(member) for key, member in value.items()}
    if isinstance(value, list):
        return [redacted_within(member) for member in value]
    if not isinstance(value, str):
        return value
    if setting := _SETS_CLUSTER_OPTIONS.match(value):
        return f"{setting[1]}=***"
    return _without_secrets(value) if _WHOLE_URL.match(value) else redacted(value)
