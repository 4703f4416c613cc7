"""Deleting stored rows, and the parsed copies and blocks that only they use."""

from collections.abc import Collection, Iterable
from contextlib import suppress

from shardfit.core.errors import DamageError
from shardfit.data.rows.keyed_rows import ROWS, KeyedRows, RowBlocks, stored_rows
from shardfit.data.rows.reference import ReferenceRows
from shardfit.storage.fs.store import Store

PARSED = "parsed"


def delete_rows(home: Store, spare: Collection[KeyedRows]) -> None:
    """Delete the `spare` sets of stored rows, with the parsed copies of files and the blocks that only they use.

    Their indexes go last, so the next call can finish after a crash.
    """
    segments, blocks = _used_by(spare)
    _delete_unused(home, segments, blocks, spare)
    for rows in spare:
        ReferenceRows(rows).delete()
        rows.withdraw()


def erase_from_reference_rows(version: KeyedRows, source: KeyedRows) -> None:
    """Take the rows that `source` lacks out of a version's reference rows. If those are damaged, they all go."""
    reference = ReferenceRows(version)
    before: set[str] = set()
    try:
        before = reference.block_names()
        reference.erase_what_is_gone(source)
    except DamageError:
        reference.delete()
    if dropped := before - reference.block_names():
        _delete_unused(version.home, set(), dropped, ())


def delete_stale_rows(home: Store, least_seconds: float) -> None:
    """Delete the parsed copies and blocks that no index names. A younger one may belong to a reading under way."""
    parsed = home / ROWS / PARSED
    folder = RowBlocks.of(home).folder
    segments, blocks = _used_by(stored_rows(home))
    parsed.delete(name for name in parsed.names() if name not in segments and parsed.age(name) > least_seconds)
    folder.delete(name for name in folder.names() if name not in blocks and folder.age(name) > least_seconds)


def _delete_unused(home: Store, segments: set[str], blocks: set[str], leaving: Collection[KeyedRows]) -> None:
    """Delete those of these parsed copies and blocks that no rows use, apart from the rows that are `leaving`."""
    used_segments, used_blocks = _used_by([rows for rows in stored_rows(home) if rows not in leaving])
    (home / ROWS / PARSED).delete(segments - used_segments)
    RowBlocks.of(home).folder.delete(blocks - used_blocks)


def _used_by(all_rows: Iterable[KeyedRows]) -> tuple[set[str], set[str]]:
    """Return the names of the files that these rows need: their parsed copies of input files, and their blocks."""
    segments: set[str] = set()
    blocks: set[str] = set()
    for rows in all_rows:
        # What cannot be read holds on to nothing.
        with suppress(DamageError):
            index = rows.index()
            segments.update(index.source.segments)
            blocks.update(index.block_names)
            blocks.update(ReferenceRows(rows).block_names())
    return segments, blocks
