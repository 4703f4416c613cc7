"""Take the run's lease, and recover from damaged blocks."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from shardfit.configs.compute import ComputeConfig
from shardfit.core.errors import DamageError, LeaseError
from shardfit.flows.runtime.progress import Notice, announce
from shardfit.flows.training.leftovers import collect_leftovers
from shardfit.kinds.run_spec import RunSpec
from shardfit.storage.fs.lease import Lease
from shardfit.storage.runs.run import Run

_MOST_REPAIRS_OF_ONE_FILE = 3


def holding(lease: Lease, compute: ComputeConfig) -> AbstractContextManager[None]:
    """Hold a lease for the block. If another process has it, wait or fail as compute.when_busy says."""

    def announce_wait(news: str) -> None:
        """Tell the user that another process has the lease."""
        announce(Notice(news))

    waits = compute.when_busy == "wait"
    return lease.held(compute.silence_seconds, announce_wait if waits else None)


@contextmanager
def owning(run: Run, compute: ComputeConfig) -> Iterator[None]:
    """Hold the run's lease for the block, and then delete the blocks that the run no longer needs.

    A run whose checkpoints were discarded starts over. One that went on under wider limits, and so deleted the epoch
    that today's would save, is refused. After a failure nothing is deleted, so finished shards stay for the next try.
    """
    with holding(run.lease, compute):
        run.restart_if_discarded()
        if run.outran_its_limits:
            raise LeaseError(f"Another process took run {run.name} past these limits. Run the same command again.")
        yield
        run.sweep()


@contextmanager
def writing(run: Run, compute: ComputeConfig) -> Iterator[None]:
    """Hold the run's lease for the block, as `owning` does, and then delete what the model's dead runs left behind."""
    with owning(run, compute):
        yield
    for failure in collect_leftovers(run.home, compute.silence_seconds):
        announce(Notice(failure))


def run_with_repairs(work: Callable[[], None], spec: RunSpec, run: Run, restore: Callable[[], None]) -> None:
    """Call `work`, and after each damaged file of the run or its data, repair that and call it again.

    `restore` writes again what the run is made from, if it is not there.
    """
    repaired = list[str]()
    damage = run.damage
    while True:
        if damage:
            repaired.append(damage.name)
            _repair(damage, spec, run, restore)
        try:
            return work()
        except DamageError as error:
            folders = [run.blocks, *(data.folder for data in spec.data.values())]
            if error.folder not in map(str, folders) or repaired.count(error.name) >= _MOST_REPAIRS_OF_ONE_FILE:
                raise
            damage = error


def _repair(damage: DamageError, spec: RunSpec, run: Run, restore: Callable[[], None]) -> None:
    """Prepare damaged data again, or rewind the run to its last checkpoint that is whole."""
    if damaged_data := [data for data in spec.data.values() if str(data.folder) == damage.folder]:
        announce(Notice(f"{damage.finding} The data is prepared again."))
        damaged_data[0].withdraw()
    else:
        run.rewind(damage)
        last = f"round {run.rounds_done}, the last good one" if run.rounds_done else "the start"
        announce(Notice(f"{damage.finding} Training goes on from {last}."))
    if damaged_data or not run.started:
        restore()
