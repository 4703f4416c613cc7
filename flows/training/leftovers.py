"""Collecting what killed and failed processes left in a model's folder. Nothing that a log names is touched."""

from collections.abc import Collection
from contextlib import suppress

from shardfit.core.errors import InputError, LeaseError, StoreError
from shardfit.data.datasets.prepared import Prepared
from shardfit.data.rows.sweeping import delete_stale_rows
from shardfit.storage.fs.lease import LEASES, subject_of
from shardfit.storage.fs.store import PROBE, Store
from shardfit.storage.models.frozen import delete_unused_frozen
from shardfit.storage.runs.run_history import RunHistory

# No lease covers these, so only their age tells that nobody is at work on them.
_STALE_SECONDS = 24 * 3600


def collect_leftovers(home: Store, lease_seconds: float) -> list[str]:
    """Delete what dead runs left behind, and any drafts and unused data that are over a day old.

    Returns a sentence for each dead run that could not be swept, since that must not fail the caller's run.
    """
    heartbeats = (home / LEASES).names()
    failures = _sweep_dead_runs(home, heartbeats, lease_seconds)
    probes = [name for name in home.names() if name.startswith(PROBE)]
    loose = [*home.drafts(), *probes, *(f"{LEASES}/{name}" for name in heartbeats)]
    home.delete(name for name in loose if home.age(name) > _STALE_SECONDS)
    _delete_unfinished_data(home)
    delete_stale_rows(home, _STALE_SECONDS)
    delete_unused_frozen(home, _STALE_SECONDS)
    return failures


def _sweep_dead_runs(home: Store, heartbeats: Collection[str], lease_seconds: float) -> list[str]:
    """Delete the unneeded files of each run whose process died, and return a sentence for each that failed.

    Such a run has left a heartbeat file behind, and its lease is free.
    """
    failures = []
    for run_name in set(map(subject_of, heartbeats)) & set((home / "runs").folders()):
        try:
            run = RunHistory(home / "runs" / run_name)
            with suppress(LeaseError), run.lease.held(lease_seconds):
                run.sweep()
                (home / LEASES).delete(name for name in heartbeats if subject_of(name) == run_name)
        except (StoreError, InputError) as error:
            failures.append(f"The leftovers of run {run_name} were not collected. {error}")
    return failures


def _delete_unfinished_data(home: Store) -> None:
    """Delete prepared data that was never finished, once even its newest file is stale."""
    for fingerprint in (home / "prepared").folders():
        data = Prepared(home / "prepared" / fingerprint, fingerprint)
        if data.exists():
            continue
        ages = [data.folder.age(name) for name in data.folder.names()]
        if ages and min(ages) > _STALE_SECONDS:
            data.delete()
