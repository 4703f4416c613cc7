"""What a kind of model must provide. The flows know no more of it than this."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol, Self

import numpy as np
import torch

from shardfit.configs.schema import Config
from shardfit.data.datasets.prepared import TaskData
from shardfit.data.rows.disk_array import DiskArray, is_among, mapped_rows
from shardfit.data.rows.keyed_rows import KeyedRows
from shardfit.data.rows.keying import EarlierRows, FoundRows
from shardfit.kinds.ancestors import Ancestor, Champion
from shardfit.kinds.run_spec import RunSpec
from shardfit.learning.metrics.evaluation import TaskEvaluation
from shardfit.learning.metrics.tallies import Tuning
from shardfit.learning.profiles.profiles import Profile
from shardfit.promotion.data_review import Finding
from shardfit.promotion.evidence import Comparison
from shardfit.storage.fs.sources import Source
from shardfit.storage.fs.store import Store
from shardfit.storage.registry.entries import NewRows


@dataclass(frozen=True)
class Refit:
    """The run that a refit follows, and what was chosen on its dev rows."""

    run: str
    tunings: Mapping[str, Tuning]


@dataclass(frozen=True)
class Night:
    """Tonight's rows of each task, and the champion unless there is none or it is ignored."""

    kind: "Kind"
    rows: Mapping[str, KeyedRows]
    champion: Champion | None
    # The rows of an earlier night that was held until later ones confirm a drift.
    held_rows: Mapping[str, KeyedRows] = field(default_factory=dict)

    def __str__(self) -> str:
        return ", ".join(self.rows)

    def later_marks(self, task: str) -> DiskArray | None:
        """Return the flags of a task's rows, set to 0 on all but those that arrived after a held night.

        A night is held when its decision waits for later rows to confirm a drift. Return None if there is no such
        night.
        """
        if task not in self.held_rows:
            return None
        rows = self.rows[task]
        was_there = is_among(rows.keys(), self.held_rows[task].keys())
        return mapped_rows(lambda marks, known: np.where(known, 0, marks).astype(marks.dtype), rows.marks(), was_there)


@dataclass(frozen=True)
class Review:
    """What the data checks found. A harmful finding stops the night, and an `obstacle` rules a warm start out."""

    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    obstacle: str | None = None
    # Whether today's code runs the champion as it was trained.
    can_run_champion: bool = True
    # Whether the data has changed the shape of the model, as a new label does.
    has_grown: bool = False
    on_new_rows: dict[str, NewRows] = field(default_factory=dict)
    # The tasks on whose new rows the champion's predictions are of next to no use.
    fails_on_new_rows: list[str] = field(default_factory=list)
    # By task, how the new rows are distributed.
    new_profiles: dict[str, Profile] = field(default_factory=dict)


@dataclass(frozen=True)
class Challenger:
    """The newly trained model. `picked` is that of the best epoch, and `final` the one that would serve.

    The two differ after a refit.
    """

    picked: Store
    final: Store
    data: Mapping[str, TaskData]
    on_dev: Mapping[str, TaskEvaluation]


class Kind(Protocol):
    """A config's tasks, with their files as they were when they were looked up. It travels to the workers."""

    # What has a skill of 0, and what one example is called.
    baseline: ClassVar[str]
    unit: ClassVar[str]

    @property
    def config(self) -> Config:
        """The config that these tasks come from."""

    @classmethod
    def find(cls, config: Config) -> Self:
        """Look the files up, and open none."""

    def under(self, config: Config) -> Self:
        """Return the same files under other settings."""

    def sources(self) -> list[Source]:
        """List the files of all tasks and splits."""

    def training_files(self) -> dict[str, str]:
        """Hash each training file, under the name that messages give it."""

    def without(self, names: Collection[str]) -> Self:
        """Return a copy without these training files."""

    def check_files(self) -> None:
        """Refuse what shows to be wrong without reading any row."""

    def partial_columns(self, champion: Champion) -> dict[str, list[str]]:
        """List, by task, the columns that are new to the champion and that only some training files have."""

    def describe_data(self) -> object:
        """Return a JSON value that changes whenever the data does."""

    def describe_model(self) -> dict[str, Any]:
        """Return a JSON value that changes with the model's settings, its code, or the files that it depends on."""

    def describe_rows(self, task: str) -> object:
        """Return a JSON value of all that decides a task's rows and which are held out, apart from earlier models."""

    def find_rows(self, task: str, champion: Ancestor | None) -> FoundRows:
        """On a worker, read a task's rows."""

    def earlier_rows(self, task: str, ancestor: Ancestor, found: FoundRows) -> EarlierRows | None:
        """On a worker, open an earlier model's rows, or return None if they cannot be set beside tonight's."""

    def locate(self, task: str, split: str | None) -> TaskData:
        """Locate a task's prepared data, whether or not it exists yet.

        `split` is a hash of what earlier nights decided about its rows, or None if they decided nothing.
        """

    def prepare(self, task: str, rows: KeyedRows, data: TaskData, device: torch.device) -> None:
        """On a worker, make the rows ready for training."""

    def notices(self, task: str) -> list[str]:
        """List what the user should know about a task's files."""

    def identify_model(self, data: Mapping[str, TaskData]) -> dict[str, Any]:
        """Return the JSON values that describe the model in the hash that names a run."""

    def spec(self, data: Mapping[str, TaskData], blocks: Store, refit: Refit | None) -> RunSpec:
        """Make the spec of a run on this prepared data, which writes its weights to `blocks`."""

    def review(self, night: Night, device: torch.device) -> Review:
        """On a worker, check the data against the champion's."""

    def compare(self, night: Night, review: Review, challenger: Challenger, device: torch.device) -> Comparison:
        """On a worker, score both models for the gate."""

    def keep_reference_rows(self, task: str, rows: KeyedRows) -> None:
        """On a worker, store the rows that no run trains on, to compare later challengers with this one."""
