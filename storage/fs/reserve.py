"""A little disk space that retrain keeps for itself, so that it can still free more on a full disk."""

import os

from shardfit.storage.fs.store import Store

_RESERVE = "reserve"
# Enough for a lease, a few entries of the log and their folders, on a disk with large blocks.
_RESERVED_BYTES = 128 << 10


def keep_reserve(home: Store) -> None:
    """Write the reserve file into a local store, unless it is there.

    It sets a little disk space aside. On a full disk, deleting it lets retrain write the log entries that it needs to
    free more.
    """
    if home.is_local and not home.exists(_RESERVE):
        # Random, since a disk that compresses would set no room aside for zeros.
        home.write(_RESERVE, os.urandom(_RESERVED_BYTES), durable=False)


def release_reserve(home: Store) -> bool:
    """Delete the reserve file, and return whether there was one."""
    if not (home.is_local and home.exists(_RESERVE)):
        return False
    home.delete([_RESERVE])
    return True
