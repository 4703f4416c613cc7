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
# From a bit for others to the same bit for the group.
_GROUP_SHIFT = 3
_MOST_LINKS = 40


def restrict_like(folder: Path, files: Iterable[str]) -> None:
    """Take away the rights of the group or of other users to a folder, if they cannot read all of the `files`.

    The group and the others are judged apart. To read a file, they must also be able to enter each folder that leads to
    it.
    """
    status = folder.stat()
    above = set(folder.resolve().parents)
    resolved = cache(os.path.realpath)
    needed_rights: dict[str, int] = {}
    parents = set()
    for file in files:
        # Strings, and one look at each folder, since there may be thousands of files.
        parent, name = os.path.split(file)
        path = f"{resolved(parent).rstrip('/')}/{name}"
        if os.path.islink(file):  # noqa: PTH114
            path = os.path.realpath(file)
        needed_rights[path] = _READ
        parents.add(path.rpartition("/")[0] or "/")
    for inner in map(Path, parents):
        # A folder that is above both keeps people from both.
        needed_rights |= {str(step): _ENTER for step in (inner, *inner.parents) if step not in above}
    denied = 0
    for step, right in needed_rights.items():
        denied |= _denied_bits(step, right, status.st_gid)
    if status.st_mode & denied:
        folder.chmod(stat.S_IMODE(status.st_mode) & ~denied)


def _denied_bits(path: str, right: int, group: int) -> int:
    """Return the mode bits to clear elsewhere, so that nobody gets there who lacks a right to this path.

    `right` is the bit for others to read or to enter. `group` is the group of the folder whose mode is to be limited.
    """
    status = os.stat(path)  # noqa: PTH116
    others_may = status.st_mode & right
    group_may = status.st_mode & (right << _GROUP_SHIFT)
    if others_may and group_may:
        return 0
    # With an access list, the group's bits only bound what the list grants.
    is_granted = status.st_gid == group and group_may and not _has_access_list(path)
    return _OTHERS if is_granted else _GROUP | _OTHERS


def _has_access_list(path: str) -> bool:
    """Say whether a file has a POSIX access control list."""
    with suppress(AttributeError, OSError):  # Only Linux has them, and not on every disk.
        return "system.posix_acl_access" in os.listxattr(path)
    return False


def resolve_own_links(path: Path) -> Path:
    """Follow symbolic links, but refuse another user's, which could be aimed at any of our files."""
    for _ in range(_MOST_LINKS):
        if not path.is_symlink():
            return path
        if path.lstat().st_uid not in (0, os.geteuid()):
            raise PermissionError(f"{path} is another user's link")
        path = path.parent / path.readlink()
    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))


@contextmanager
def copying_permissions(old: Path, draft: Path) -> Iterator[None]:
    """Keep the draft private while it is written, and then give it the old file's owner and mode.

    Do nothing if there is no old file.
    """
    if not old.exists():
        yield
        return
    status = old.stat()
    draft.touch(0o600, exist_ok=False)
    yield
    # Only root gives a file away, and only a member gives it to a group.
    for owner, group in ((status.st_uid, -1), (-1, status.st_gid)):
        with suppress(OSError):
            os.chown(draft, owner, group)
    with suppress(FileNotFoundError, PermissionError):  # It stays private, or its disk has no modes.
        shutil.copystat(old, draft)
        os.utime(draft)
        # The old group could not be kept, and another group must not gain access to a file that is not public.
        if draft.stat().st_gid != status.st_gid and not status.st_mode & _READ:
            draft.chmod(stat.S_IMODE(status.st_mode) & ~_GROUP)
