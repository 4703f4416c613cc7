"""Which files of a folder or a glob hold data, and the columns that folders such as region=north stand for."""

import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from urllib.parse import unquote

_HIDDEN = (".", "_", "~$")
_NOT_DATA = re.compile(
    r"(?i)(readme|licen[cs]e)(\.\w+)?|thumbs\.db|desktop\.ini|.*\.md|.*_\$folder\$"
    # Backups would double their rows, and an unfinished copy has only some.
    r"|.*~|#.*#|.*\.\w+\.(bak|orig|tmp|part|filepart|crdownload|_copying_)"
)
_PAIR = re.compile(r"([^=]*[^=\s])=([^=]*)")
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


def is_hidden(path: str, pattern: str) -> bool:
    """Whether a part of the path is one that tools leave beside data, and the pattern does not name it."""
    named = [part for part in pattern.split("/") if part.startswith(_HIDDEN)]
    *folders, name = path.split("/")
    parts = [*(folder for folder in folders if not (folder.startswith("_") and _PAIR.fullmatch(folder))), name]
    return any(
        part.startswith(_HIDDEN) and not any(fnmatchcase(part, each) or part == each for each in named)
        for part in parts
    )


def is_side_file(path: str) -> bool:
    return bool(_NOT_DATA.fullmatch(path.rpartition("/")[2]))


def partition_of(path: str) -> dict[str, str]:
    """The keys and values of the folders that a file lies in."""
    found = (pair.groups() for folder in path.partition("?")[0].split("/")[:-1] if (pair := _PAIR.fullmatch(folder)))
    return {unquote(key).strip(): "" if value == _NO_VALUE else unquote(value) for key, value in found}


def constant_keys(paths: Iterable[str]) -> Collection[str]:
    """The keys that have one value for all of these files. Such a folder says where the data lies, and no more."""
    first, *others = map(partition_of, paths)
    return {key for key, value in first.items() if all(other.get(key) == value for other in others)}
