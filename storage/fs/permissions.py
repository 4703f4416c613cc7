"""Keeping what is written on a local disk no more open than what it was made from, or what it replaces."""

import errno
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

_GROUP = stat.S_IRWXG
_OTHERS = stat.S_IRWXO
_READ = stat.S_IROTH
_ENTER = stat.S_IXOTH
_MOST_LINKS = 40


def restrict_like(folder: Path, files: Iterable[str]) -> None:
    """Close a folder to its group, and to all others, unless they can read every one of the files."""
    facts = folder.stat()
    above = set(folder.resolve().parents)
    resolved = cache(os.path.realpath)
    gates: dict[str, int] = {}
    parents = set()
    for file in files:
        # Strings, and one look at each folder, since there may be thousands of files.
        parent, name = os.path.split(file)
        path = os.path.realpath(file) if os.path.islink(file) else f"{resolved(parent).rstrip('/')}/{name}"  # noqa: PTH114
        gates[path] = _READ
        parents.add(path.rpartition("/")[0] or "/")
    for inner in map(Path, parents):
        # A folder that is above both keeps people from both.
        gates |= {str(gate): _ENTER for gate in (inner, *inner.parents) if gate not in above}
    shut = 0
    for gate, right in gates.items():
        shut |= _shut_out(gate, right, facts.st_gid)
    if facts.st_mode & shut:
        folder.chmod(stat.S_IMODE(facts.st_mode) & ~shut)


def _shut_out(path: str, right: int, group: int) -> int:
    """The bits of those who may lack a right to the path: the members of `group`, and the others."""
    facts = os.stat(path)  # noqa: PTH116
    if facts.st_mode & right and facts.st_mode & right << 3:
        return 0
    # With an access list, the group's bits only bound what the list grants.
    is_granted = facts.st_gid == group and facts.st_mode & right << 3 and not _has_access_list(path)
    return _OTHERS if is_granted else _GROUP | _OTHERS


def _has_access_list(path: str) -> bool:
    with suppress(AttributeError, OSError):  # Only Linux has them, and not on every disk.
        return "system.posix_acl_access" in os.listxattr(path)
    return False


def resolve_own_links(path: Path) -> Path:
    """The file that a link names. Whoever else can write to its folder could aim one at any of our files."""
    for _ in range(_MOST_LINKS):
        if not path.is_symlink():
            return path
        if path.lstat().st_uid not in (0, os.geteuid()):
            raise PermissionError(f"{path} is another user's link")
        path = path.parent / path.readlink()
    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))


@contextmanager
def copying_permissions(old: Path, draft: Path) -> Iterator[None]:
    """If there is an old file, the draft is private while it is written, and then gets that file's owner and mode."""
    if not old.exists():
        yield
        return
    facts = old.stat()
    draft.touch(0o600, exist_ok=False)
    yield
    # Only root gives a file away, and only a member gives it to a group.
    for owner, group in ((facts.st_uid, -1), (-1, facts.st_gid)):
        with suppress(OSError):
            os.chown(draft, owner, group)
    with suppress(FileNotFoundError, PermissionError):  # It stays private, or its disk has no modes.
        shutil.copystat(old, draft)
        os.utime(draft)
        if draft.stat().st_gid != facts.st_gid and not facts.st_mode & _READ:
            draft.chmod(stat.S_IMODE(facts.st_mode) & ~_GROUP)
