"""The entries of a registry's log."""

from typing import Literal
from uuid import UUID

from pydantic import Field

from shardfit.core.records import Record
from shardfit.learning.metrics.differences import Difference
from shardfit.learning.metrics.evaluation import TaskEvaluation
from shardfit.learning.metrics.tallies import Metrics
from shardfit.storage.fs.numbered_log import Dated
from shardfit.storage.registry.versions import Version
from shardfit.storage.runs.row_changes import RowChanges

# A file, or None for the data as a whole, and a column in which the checks found a fault.
Flaw = tuple[str | None, str]


class Fingerprints(Record):
    """Hashes of what a retrain is given. The gate's settings are apart, since they change no weights."""

    data: str
    settings: str
    gate: str


class Attempt(Dated):
    """A run that retrain began, and may therefore remove."""

    kind: Literal["attempt"] = "attempt"
    run: str
    prepared: tuple[str, ...]
    refit_of: str | None = None
    # Here and below, the name of each task's keyed rows.
    rows: dict[str, str] = Field(default_factory=dict)


class Acceptance(Dated):
    """The user's consent to data that failed the checks, which holds until the champion changes.

    It covers the data of this fingerprint, and these `findings` in any data.
    """

    kind: Literal["acceptance"] = "acceptance"
    data: str | None
    rows: dict[str, str] = Field(default_factory=dict)
    findings: tuple[Flaw, ...] = ()


class NewRows(Record):
    """How a champion did on the rows that came after it, and the dev scores that it was promoted with."""

    rows: int
    metrics: Metrics
    promised: Metrics
    # The standard error of the difference between the two, as far as it is known.
    errors: Metrics = Field(default_factory=dict)


class Decision(Dated):
    """The gate's decision on a challenger, `against` a version. A promoted one has a `version` and its `folder`.

    One that came to a `halt` can still be approved, and then becomes the version that is `pending`.
    """

    kind: Literal["decision"] = "decision"
    fingerprints: Fingerprints
    run: str
    epoch: int
    weights_sha256: str
    against: int | None
    reason: str
    challenger: dict[str, TaskEvaluation]
    champion: dict[str, TaskEvaluation]
    champion_on_new_rows: dict[str, NewRows] = Field(default_factory=dict)
    waived: Literal["data checks", "champion"] | None = None
    version: int | None = None
    folder: str | None = None
    rows: dict[str, str] = Field(default_factory=dict)
    row_changes: dict[str, RowChanges] = Field(default_factory=dict)
    # The id of the event that tells Prefect of it, unless its server was a temporary one.
    event: UUID | None = None
    halt: Literal["held", "stopped"] | None = None
    pending: Version | None = None
    # By task: against the champion on its old rows and on the new ones, and the loss against the best of its line.
    on_old_rows: dict[str, Difference] = Field(default_factory=dict)
    on_new_rows: dict[str, Difference] = Field(default_factory=dict)
    losses: dict[str, float] = Field(default_factory=dict)
    # Here and below, the hashes of the files that stopped the night, by name.
    blamed: dict[str, str] = Field(default_factory=dict)
    left_out: tuple[str, ...] = ()
    # Over all epochs of all the night's runs.
    trained_rows: int = 0
    # If it was held until later rows confirm a drift: the hashes of the files that brought that, as far as known.
    drifting: dict[str, str] | None = None
    # Whether later rows have shown that the drift of such a night was a fault.
    refutes_drift: bool = False

    @property
    def outcome(self) -> Literal["promoted", "rejected", "held", "stopped"]:
        """What became of the challenger: promoted if it got a version, else held or stopped, else rejected."""
        if self.version:
            return "promoted"
        return self.halt or "rejected"


class Undecided(Dated):
    """A night that ended without a decision, while version `against` was the champion."""

    kind: Literal["undecided"] = "undecided"
    outcome: Literal["stopped", "failed", "skipped"]
    reason: str
    against: int | None
    run: str | None = None
    rows: dict[str, str] = Field(default_factory=dict)
    prepared: tuple[str, ...] = ()
    row_changes: dict[str, RowChanges] = Field(default_factory=dict)
    # The data's fingerprint, and what the checks found in it.
    data: str | None = None
    findings: tuple[Flaw, ...] = ()
    blamed: dict[str, str] = Field(default_factory=dict)


class Announcement(Dated):
    """A note that a decision's event has been sent."""

    kind: Literal["announcement"] = "announcement"
    event: UUID


class Rollback(Dated):
    """A return to an earlier `version`, from the champion that it `replaced`."""

    kind: Literal["rollback"] = "rollback"
    version: int
    replaced: int


class Removal(Dated):
    """A note that versions are being deleted. It comes first, so that no rollback can land on one of them."""

    kind: Literal["removal"] = "removal"
    versions: tuple[int, ...]


RegistryEntry = Attempt | Acceptance | Decision | Undecided | Announcement | Rollback | Removal
