"""Removing old versions, and the runs, prepared data and rows that retrain made. What `train` made is left alone."""

from contextlib import suppress
from itertools import takewhile

from shardfit.core.errors import DamageError, LeaseError
from shardfit.data.datasets.prepared import Prepared
from shardfit.data.rows.keyed_rows import NIGHTLY, KeyedRows, night_of, stored_rows
from shardfit.data.rows.reference import ReferenceRows
from shardfit.data.rows.sweeping import delete_rows, erase_from_reference_rows
from shardfit.storage.registry.entries import Acceptance, Attempt, Decision, Undecided
from shardfit.storage.registry.file_lists import FileLists
from shardfit.storage.registry.registry import Registry
from shardfit.storage.registry.versions import delete_version
from shardfit.storage.runs.run_history import RunHistory, is_kept, runs_in


def exceeds_retention(registry: Registry, keep: int) -> bool:
    """Whether `apply_retention` would remove anything."""
    old = _old_runs(registry, keep)
    return bool(
        _spare_versions(registry, keep, set(registry.folders.folders()))
        or old & set((registry.home / "runs").folders())
        or _spare_data(registry, old)
        or _spare_chunks(registry)
        or _spare_rows(registry, keep)
        or _unchecked_reference_rows(registry, keep)
    )


def apply_retention(registry: Registry, keep: int, lease_seconds: float) -> list[int]:
    """Remove what the newest `keep` versions and runs do not need, and return the removed versions' numbers.

    That is old versions, runs, prepared data, stored rows and file lists. Rows that the user has erased also go from
    the kept versions' copies. The caller holds the registry's lease, which is confirmed between each listing and its
    deletions. Each step may be cut short by a crash, and the next call finishes it.
    """
    folders = set(registry.folders.folders())
    runs = registry.home / "runs"
    registry.lease.confirm()
    while True:
        spare = _spare_versions(registry, keep, folders)
        numbers = [number for number, decision in registry.promotions.items() if decision.folder in spare]
        if registry.log_removal(set(numbers)):
            break
    for name in spare:
        delete_version(registry.folders / name)
    old = _old_runs(registry, keep)
    for name in old & set(runs.folders()):
        run = RunHistory(runs / name)
        # One that `train` is working on stays.
        with suppress(LeaseError), run.lease.held(lease_seconds):
            registry.lease.confirm()
            run.delete()
    for fingerprint in _spare_data(registry, old):
        registry.lease.confirm()
        Prepared(registry.home / "prepared" / fingerprint, fingerprint).delete()
    for data in _spare_chunks(registry):
        registry.lease.confirm()
        data.folder.delete(data.training_chunk_names())
    if spare_rows := _spare_rows(registry, keep):
        registry.lease.confirm()
        delete_rows(registry.home, spare_rows)
    for version, source in _unchecked_reference_rows(registry, keep):
        erase_from_reference_rows(version, source)
    decisions = [*_kept_promotions(registry, keep), *registry.decisions[-1:]]
    FileLists(registry.home).keep_only({decision.fingerprints.data for decision in decisions})
    return numbers


def _spare_versions(registry: Registry, keep: int, folders: set[str]) -> set[str]:
    """Pick the folders that belong to no kept version, such as those of promotions that were killed."""
    version_folders = {name for name in folders if name.partition("-")[0].isdigit()}
    return version_folders - {decision.folder for decision in _kept_promotions(registry, keep)}


def _kept_promotions(registry: Registry, keep: int) -> list[Decision]:
    """List the promotions of the newest versions, of the champion and of its parent."""
    promotions = registry.promotions
    champion = registry.champion_number
    wanted: set[int | None] = set(list(promotions)[-keep:])
    if champion:
        # Its parent stays too, so that one rollback is always possible.
        wanted |= {champion, promotions[champion].against}
    return [decision for number, decision in promotions.items() if number in wanted - registry.removed]


def _old_runs(registry: Registry, keep: int) -> set[str]:
    """Name the runs of retrain that are no longer needed.

    The last `keep` runs stay, as do those of the last decision and of the kept versions, and any that is marked to be
    left alone. A refit goes with the run that it follows.
    """
    attempts = [attempt for attempt in registry.attempts if not attempt.refit_of]
    newest: list[Attempt | Decision] = [*attempts[-keep:], *registry.decisions[-1:], *_kept_promotions(registry, keep)]
    runs = registry.home / "runs"
    old = {attempt.run for attempt in attempts} - {each.run for each in newest}
    old -= {name for name in old & set(runs.folders()) if is_kept(runs / name)}
    return old | {attempt.run for attempt in registry.attempts if attempt.refit_of in old}


def _spare_data(registry: Registry, old: set[str]) -> set[str]:
    """Name the prepared data that only the `old` runs, or earlier nights without a decision, have used."""
    used_earlier: set[str] = set()
    still_needed: set[str] = set()
    for attempt in registry.attempts:
        if attempt.run in old:
            used_earlier.update(attempt.prepared)
        else:
            still_needed.update(attempt.prepared)
    nights = registry.nights
    for night in nights[:-1]:
        if isinstance(night, Undecided):
            used_earlier.update(night.prepared)
    if nights and isinstance(nights[-1], Undecided):
        still_needed.update(nights[-1].prepared)
    spare = (used_earlier - still_needed) & set((registry.home / "prepared").folders())
    if not spare:
        return spare
    return spare - {each for run in runs_in(registry.home) for each in run.prepared.values()}


def _spare_chunks(registry: Registry) -> list[Prepared]:
    """List the prepared data whose training chunks can be deleted, since the stored rows can make them again.

    Those of the last night stay until it is decided, so that it can resume. So do those that `train` has used.
    """
    made = {each for attempt in registry.attempts for each in attempt.prepared}
    undecided = list(takewhile(lambda entry: not isinstance(entry, Decision), reversed(registry.entries)))
    for attempt in (entry for entry in undecided if isinstance(entry, Attempt)):
        made -= set(attempt.prepared)
        if not attempt.refit_of:
            break
    folders = registry.home / "prepared"
    found = [Prepared(folders / each, each) for each in sorted(made.intersection(folders.folders()))]
    found = [data for data in found if data.training_chunk_names() and _is_keyed(data)]
    if not found:
        return []
    own = {attempt.run for attempt in registry.attempts}
    others = (run for run in runs_in(registry.home) if run.name not in own or is_kept(run.folder))
    used = {each for run in others for each in run.prepared.values()}
    return [data for data in found if data.fingerprint not in used]


def _is_keyed(data: Prepared) -> bool:
    """Whether the data was prepared from keyed rows, and so can be made again. Damaged data counts as not."""
    with suppress(DamageError):
        return data.is_from_keyed_rows
    return False


def _spare_rows(registry: Registry, keep: int) -> list[KeyedRows]:
    """List the stored rows that retrain read and that can be deleted.

    Those of the kept versions, of a held challenger, of the last night and of the runs that `train` used must stay.
    """
    held = filter(None, [registry.waiting(), registry.held_for_drift()])
    needed = [decision.rows for decision in (*_kept_promotions(registry, keep), *held)]
    needed += [_last_read_rows(registry), _last_trusted_rows(registry)]
    needed_nights = {night_of(name) for rows in needed for name in rows.values()}
    nightly = [rows for rows in stored_rows(registry.home) if rows.name.startswith(NIGHTLY)]
    spare = [rows for rows in nightly if night_of(rows.name) not in needed_nights]
    if not spare:
        return []
    runs = registry.home / "runs"
    runs_of_train = (RunHistory(runs / name) for name in runs.folders() if is_kept(runs / name))
    nights_of_train = {night_of(name) for run in runs_of_train for name in run.row_names().values()}
    return [rows for rows in spare if night_of(rows.name) not in nights_of_train]


def _last_read_rows(registry: Registry) -> dict[str, str]:
    """Name each task's stored rows, as of the last night that got as far as reading any."""
    for entry in reversed(registry.entries):
        if isinstance(entry, Attempt | Decision | Undecided) and entry.rows:
            return entry.rows
    return {}


def _last_trusted_rows(registry: Registry) -> dict[str, str]:
    """Name each task's stored rows, as of the last promotion or the last acceptance of data.

    A row that these lack was erased on purpose, and not lost by a faulty export.
    """
    for entry in reversed(registry.entries):
        if isinstance(entry, Acceptance) or (isinstance(entry, Decision) and entry.version):
            return entry.rows
    return {}


def _unchecked_reference_rows(registry: Registry, keep: int) -> list[tuple[KeyedRows, KeyedRows]]:
    """Pair each kept version's rows with the last trusted rows, unless the two were compared already.

    A version keeps copies of some of its rows, its reference rows. A row that the user has since erased from the data
    must be erased from those too.
    """
    trusted = _last_trusted_rows(registry)
    pairs = []
    for decision in _kept_promotions(registry, keep):
        for task, name in decision.rows.items():
            source = trusted.get(task)
            if len(trusted) == len(decision.rows) == 1:
                # A lone task may have been renamed.
                (source,) = trusted.values()
            if source:
                pairs.append((KeyedRows(registry.home, name), KeyedRows(registry.home, source)))
    return [
        (version_rows, trusted_rows)
        for version_rows, trusted_rows in pairs
        if trusted_rows.exists() and not ReferenceRows(version_rows).is_checked_against(trusted_rows)
    ]
