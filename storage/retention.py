"""Removing old versions, and the runs and prepared data that retrain made. What `train` made is left alone."""

from datetime import UTC, datetime, timedelta

from shardfit.storage.prepared import Prepared
from shardfit.storage.registry import Attempt, Decision, Registry
from shardfit.storage.run_history import RunHistory, runs_in
from shardfit.storage.versions import delete_version

# An unfinished run that has committed nothing for this long is taken for dead.
_ABANDONED_AFTER = timedelta(days=3)


def apply_retention(registry: Registry, keep: int) -> list[int]:
    """Returns the versions that it removed. Each step may be cut short by a crash, and the next call finishes it."""
    promotions, champion = registry.promotions, registry.champion_number
    # The champion's parent stays too, so that one rollback is always possible.
    wanted = {*list(promotions)[-keep:], champion, champion and promotions[champion].against}
    kept = [decision for number, decision in promotions.items() if number in wanted]
    spare = set(registry.folders.folders()) - {decision.folder for decision in kept}
    for name in spare:
        # A folder with a later number is a promotion that another process has under way.
        if name.partition("-")[0].isdigit() and int(name.partition("-")[0]) < registry.next_number:
            delete_version(registry.folders / name)
    newest: list[Attempt | Decision] = [*registry.attempts[-keep:], *registry.decisions[-1:], *kept]
    _remove_runs(registry, {attempt.run for attempt in registry.attempts} - {each.run for each in newest})
    return [number for number, decision in promotions.items() if decision.folder in spare]


def _remove_runs(registry: Registry, old: set[str]) -> None:
    runs, prepared = registry.home / "runs", registry.home / "prepared"
    for name in old & set(runs.folders()):
        if not _is_in_progress(history := RunHistory(runs / name)):
            history.delete()
    made = {each for attempt in registry.attempts if attempt.run in old for each in attempt.prepared}
    made -= {each for attempt in registry.attempts if attempt.run not in old for each in attempt.prepared}
    if spare := made & set(prepared.folders()):
        for fingerprint in spare - {each for run in runs_in(registry.home) for each in run.prepared.values()}:
            Prepared(prepared / fingerprint, fingerprint).delete()


def _is_in_progress(run: RunHistory) -> bool:
    return run.started and not run.is_delivered and datetime.now(UTC) - run.last_commit < _ABANDONED_AFTER
