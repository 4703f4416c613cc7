"""Paths and URLs as a config gives them."""

import os
import re
from pathlib import Path
from typing import Any

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+._-]*(://|::)")
_USER_INFO = re.compile(r"(?<=://)([^/\s]*|[^/\s]*:\S*)@")
_SHORTEST_SECRET = 4
_QUERY = re.compile(r"\?[^\s'\"]*=[^\s'\"]*")


def anchored(location: str | os.PathLike[str], base: Path) -> str:
    """A URL as it is, and a path made absolute, so that every process finds the same file."""
    text = os.fspath(location)
    if _URL.match(text):
        return text
    return os.path.normpath(base.absolute() / Path(text).expanduser())


def is_local(location: str) -> bool:
    return not _URL.match(location) or location.startswith(("file://", "local://"))


def redacted(text: str, url: str = "") -> str:
    """The text without the parts of a URL that can hold credentials, nor any piece of those of `url`.

    A library's error may quote such a piece, as the name of a bucket or a host.
    """
    passwords = (user_info.rpartition(":")[2] for user_info in _USER_INFO.findall(url))
    values = (value for query in _QUERY.findall(url) for value in re.findall(r"=([^&]*)", query))
    pieces = {piece for secret in (*passwords, *values) for piece in re.split(r"[/@]", secret)}
    for piece in sorted((each for each in pieces if len(each) >= _SHORTEST_SECRET), key=len, reverse=True):
        text = text.replace(piece, "***")
    if "://" not in text:
        return text
    return _QUERY.sub("?***", _USER_INFO.sub("***@", text))


def is_redacted(location: str) -> bool:
    return "://" in location and (location.endswith("?***") or "://***@" in location)


def redacted_within(value: Any) -> Any:
    """A JSON value with every text in it redacted."""
    if isinstance(value, dict):
        return {key: redacted_within(member) for key, member in value.items()}
    if isinstance(value, list):
        return [redacted_within(member) for member in value]
    return redacted(value) if isinstance(value, str) else value
