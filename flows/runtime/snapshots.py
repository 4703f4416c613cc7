"""Where a flow's queries become files, so that nothing after it knows of databases."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from shardfit.configs.schema import Config
from shardfit.data.sql.delta import with_delta_queries
from shardfit.flows.runtime.checks import check_places
from shardfit.flows.runtime.progress import Notice, Status, announce


@dataclass(frozen=True)
class Snapshotted:
    """A config whose queries have been replaced by files."""

    config: Config
    # Whether its rows were read by an earlier run, which has not ended.
    is_resumed: bool = False


@contextmanager
def snapshotted(config: Config, flow: str) -> Iterator[Snapshotted]:
    """Store the rows of the config's queries as files, and yield the config that reads those.

    Wrap all of a flow's work in it, within `store_credentials`. If that is cut short, the next run of `flow` gets the
    same rows.
    """
    config = with_delta_queries(config)
    if not config.queries():
        yield Snapshotted(config)
        return
    # Importing SQLAlchemy takes time that a config of files should not spend.
    from shardfit.data.sql.snapshots import Snapshots

    check_places(config)
    snapshots = Snapshots(config, flow, lambda news: announce(Status(news)), lambda news: announce(Notice(news)))
    with snapshots.held() as with_files:
        yield Snapshotted(with_files, snapshots.is_resumed)
