"""The order in which runs were last worked on. It is counted, since a clock can be wrong."""

from shardfit.storage.fs.store import DRAFT, Store

_ORDER = "order"


def put_last(home: Store, run: str) -> None:
    """Note that this run was worked on last, and forget the runs that are gone."""
    folder = home / _ORDER
    names = _names(folder)
    if names and _run_in(names[-1]) == run:
        return
    number = int(names[-1].partition("-")[0]) + 1 if names else 0
    folder.write(f"{number:08d}-{run}", b"\n")
    present = set((home / "runs").folders()) - {run}
    folder.delete(name for name in names if _run_in(name) not in present)


def places_of_runs(home: Store) -> dict[str, int]:
    """Number the runs by when they were last worked on, with 0 for the longest ago.

    A run that `put_last` never noted is left out.
    """
    return {_run_in(name): place for place, name in enumerate(_names(home / _ORDER))}


def _names(folder: Store) -> list[str]:
    """List the folder's marker files, each named NUMBER-RUN, without half-written ones."""
    return [name for name in folder.names() if not name.endswith(DRAFT)]


def _run_in(name: str) -> str:
    """Take the run's name from that of a marker file, NUMBER-RUN."""
    return name.partition("-")[2]
