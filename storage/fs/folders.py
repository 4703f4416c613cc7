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
    """Say whether a file or folder in the path is hidden, as .git or _SUCCESS is, and the pattern does not name it."""
    named = [part for part in pattern.split("/") if part.startswith(_HIDDEN)]

    def is_named(part: str) -> bool:
        """Say whether the pattern asks for this hidden file or folder explicitly."""
        return any(part == each or fnmatchcase(part, each) for each in named)

    *folders, name = path.split("/")
    # A folder such as _year=2024 is a partition.
    folders = [folder for folder in folders if not (folder.startswith("_") and _PAIR.fullmatch(folder))]
    return any(part.startswith(_HIDDEN) and not is_named(part) for part in [*folders, name])


def is_side_file(path: str) -> bool:
    """Say whether a file is one that lies beside data, such as a README or a backup."""
    return bool(_NOT_DATA.fullmatch(path.rpartition("/")[2]))


def partition_of(path: str) -> dict[str, str]:
    """Return the keys and values of the folders such as region=north that a file lies in."""
    partition = {}
    for folder in path.partition("?")[0].split("/")[:-1]:
        if pair := _PAIR.fullmatch(folder):
            key, value = pair.groups()
            partition[unquote(key).strip()] = "" if value == _NO_VALUE else unquote(value)
    return partition


def constant_keys(paths: Iterable[str]) -> Collection[str]:
    """Return the partition keys that have one value for all of these files, and so are no columns."""
    first, *others = map(partition_of, paths)
    return {key for key, value in first.items() if all(other.get(key) == value for other in others)}
