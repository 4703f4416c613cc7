"""Collecting what killed and failed processes left in a model's folder. Nothing that a log names is touched."""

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
    """Returns what went wrong with dead runs, which must not fail the run that tidies up after them."""
    heartbeats = home / LEASES
    failures = []
    names = heartbeats.names()
    for subject in set(map(subject_of, names)) & set((home / "runs").folders()):
        try:
            run = RunHistory(home / "runs" / subject)
            with suppress(LeaseError), run.lease.held(lease_seconds):
                run.sweep()
                heartbeats.delete(name for name in names if subject_of(name) == subject)
        except (StoreError, InputError) as error:
            failures.append(f"The leftovers of run {subject} were not collected. {error}")
    probes = (name for name in home.names() if name.startswith(PROBE))
    loose = [*home.drafts(), *probes, *(f"{LEASES}/{name}" for name in names)]
    home.delete(name for name in loose if home.age(name) > _STALE_SECONDS)
    for fingerprint in (home / "prepared").folders():
        data = Prepared(home / "prepared" / fingerprint, fingerprint)
        if not data.exists() and min(map(data.folder.age, data.folder.names()), default=0) > _STALE_SECONDS:
            data.delete()
    delete_stale_rows(home, _STALE_SECONDS)
    delete_unused_frozen(home, _STALE_SECONDS)
    return failures
