"""A backtest in the store: a log with an entry for each night that has ended, and a store of its own."""

from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter

from shardfit.core.errors import LeaseError
from shardfit.storage.fs.json_records import digest
from shardfit.storage.fs.lease import Lease
from shardfit.storage.fs.numbered_log import Claim, Dated, NumberedLog
from shardfit.storage.fs.store import Store
from shardfit.storage.runs.replay_results import ReplayedNight

BACKTESTS = "backtests"


class NightEnd(Dated):
    """The entry for a night of a backtest.

    `first` and `challenger` name the copies of those models. `registry_nights` is how many nights its registry had.
    """

    kind: Literal["night"] = "night"
    night: ReplayedNight
    registry_nights: int
    first: str | None
    challenger: str | None
    # How long its retrain took on the clock.
    seconds: float = 0.0


_ENTRY: TypeAdapter[Any] = TypeAdapter(Annotated[NightEnd | Claim, Field(discriminator="kind")])


class Replay:
    """One backtest. Its folder lies within the model's, and so is as private."""

    def __init__(self, home: Store, identity: object) -> None:
        """Open the backtest that `identity` names, in the model's folder `home`."""
        self.name = digest(identity)
        self.folder = home / BACKTESTS / self.name
        self.store = self.folder / "store"
        self.files = self.folder / "files"
        # Copies of the first model and of the newest challenger, which retention would remove.
        self.models = self.folder / "models"
        self._log: NumberedLog[NightEnd] = NumberedLog(self.folder / "log", _ENTRY)
        self.lease = Lease(self._log, self.folder, f"backtest-{self.name}", f"backtest {self.name}")

    @property
    def ends(self) -> list[NightEnd]:
        """The log's entries for the nights that have ended, in order."""
        return [entry for entry in self._log.entries if isinstance(entry, NightEnd)]

    def commit(self, end: NightEnd) -> None:
        """Log a night, and delete the copies of models that no later night needs."""
        self.lease.check()
        if not self._log.append(end):
            self.lease.confirm()
            raise LeaseError(f"Another process wrote to {self.folder / 'log'} without its lease. Run again.")
        for name in set(self.models.folders()) - {end.first, end.challenger}:
            (self.models / name).delete_all()
