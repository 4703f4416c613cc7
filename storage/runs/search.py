"""A search in the store: a log with an entry for each trial that has ended."""

import threading
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter

from shardfit.core.errors import LeaseError
from shardfit.storage.fs.json_records import digest
from shardfit.storage.fs.lease import Lease
from shardfit.storage.fs.numbered_log import Claim, Dated, NumberedLog
from shardfit.storage.fs.store import Store
from shardfit.storage.runs.results import Trial


class _TrialEnd(Dated):
    kind: Literal["trial"] = "trial"
    trial: Trial


_ENTRY: TypeAdapter[Any] = TypeAdapter(Annotated[_TrialEnd | Claim, Field(discriminator="kind")])


class Search:
    """One search's log of trials. A trial whose entry is damaged counts as not done, and is run again."""

    def __init__(self, home: Store, identity: object) -> None:
        """Open the search that `identity` names, in the model's folder `home`."""
        self.name = digest(identity)
        self.home = home
        self.folder = home / "searches" / self.name
        self._log: NumberedLog[_TrialEnd] = NumberedLog(self.folder / "log", _ENTRY, tolerates_damage=True)
        self.lease = Lease(self._log, home, f"search-{self.name}", f"search {self.name}")
        self._lock = threading.Lock()

    @property
    def trials(self) -> dict[int, Trial]:
        """The trials that have ended, sorted by number."""
        ended = {entry.trial.number: entry.trial for entry in self._log.entries if isinstance(entry, _TrialEnd)}
        return dict(sorted(ended.items()))

    def commit(self, trial: Trial) -> None:
        """Log a trial that has ended. Any thread may call it."""
        with self._lock:
            self.lease.check()
            if not self._log.append(_TrialEnd(trial=trial)):
                self.lease.confirm()
                raise LeaseError(f"Another process wrote to {self.folder / 'log'} without its lease. Run again.")
