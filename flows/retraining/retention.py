"""Removing old versions, and the runs and prepared data that retrain made. What `train` made is left alone."""

from contextlib import suppress

from shardfit.core.errors import LeaseError
from shardfit.data.datasets.prepared import Prepared
from shardfit.storage.registry.registry import Attempt, Decision, Registry
from shardfit.storage.registry.versions import delete_version
from shardfit.storage.runs.run_history import RunHistory, is_kept, runs_in


def exceeds_retention(registry: Registry, keep: int) -> bool:
    old = _old_runs(registry, keep)
    return bool(
        _spare_versions(registry, keep, set(registry.folders.folders()))
        or old & set((registry.home / "runs").folders())
        or _spare_data(registry, old)
    )


def apply_retention(registry: Registry, keep: int, lease_seconds: float) -> list[int]:
    """Returns the versions that it removed. Each step may be cut short by a crash, and the next call finishes it.

    The caller holds the registry's lease, which is confirmed between each listing and its deletions.
    """
    folders, runs = set(registry.folders.folders()), registry.home / "runs"
    registry.lease.confirm()
    while True:
        spare = _spare_versions(registry, keep, folders)
        numbers = [number for number, decision in registry.promotions.items() if decision.folder in spare]
        if registry.give_up(set(numbers)):
            break
    for name in spare:
        delete_version(registry.folders / name)
    old = _old_runs(registry, keep)
    for name in old & set(runs.folders()):
        # One that `train` is working on stays.
        with suppress(LeaseError), (run := RunHistory(runs / name)).lease.held(lease_seconds):
            registry.lease.confirm()
            run.delete()
    for fingerprint in _spare_data(registry, old):
        registry.lease.confirm()
        Prepared(registry.home / "prepared" / fingerprint, fingerprint).delete()
    return numbers


def _spare_versions(registry: Registry, keep: int, folders: set[str]) -> set[str]:
    """Those of promotions that were killed too."""
    ours = {name for name in folders if name.partition("-")[0].isdigit()}
    return ours - {decision.folder for decision in _kept(registry, keep)}


def _kept(registry: Registry, keep: int) -> list[Decision]:
    promotions, champion = registry.promotions, registry.champion_number
    # The champion's parent stays too, so that one rollback is always possible.
    wanted = {*list(promotions)[-keep:], champion, champion and promotions[champion].against}
    return [decision for number, decision in promotions.items() if number in wanted - registry.removed]


def _old_runs(registry: Registry, keep: int) -> set[str]:
    """A refit goes with the run that it follows."""
    attempts = [attempt for attempt in registry.attempts if not attempt.refit_of]
    newest: list[Attempt | Decision] = [*attempts[-keep:], *registry.decisions[-1:], *_kept(registry, keep)]
    runs, old = registry.home / "runs", {attempt.run for attempt in attempts} - {each.run for each in newest}
    old -= {name for name in old & set(runs.folders()) if is_kept(runs / name)}
    return old | {attempt.run for attempt in registry.attempts if attempt.refit_of in old}


def _spare_data(registry: Registry, old: set[str]) -> set[str]:
    made = {each for attempt in registry.attempts if attempt.run in old for each in attempt.prepared}
    made -= {each for attempt in registry.attempts if attempt.run not in old for each in attempt.prepared}
    spare = made & set((registry.home / "prepared").folders())
    return spare and spare - {each for run in runs_in(registry.home) for each in run.prepared.values()}
