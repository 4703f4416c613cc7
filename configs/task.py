"""The settings of one task."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    Field,
    JsonValue,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from shardfit.configs.own_module import TORCH
from shardfit.configs.reading import ReadConfig, SentenceFormat
from shardfit.configs.section import (
    Conditions,
    ImportName,
    Levels,
    MaybeLocations,
    OneOf,
    Section,
    Share,
    Word,
    Words,
    used_by,
)
from shardfit.configs.sql.query import FilesOrQuery, Query
from shardfit.configs.task_types import TABLE_WITH_LABEL_LISTS, TASK_TYPES, TaskType
from shardfit.configs.threshold import Threshold
from shardfit.core.locations import redacted_within
from shardfit.core.spans import Length, Unit

TaskTypeName = Annotated[str, OneOf(TASK_TYPES)]

AUTO = "auto"

_DEV_FRACTION = 0.1
# So many rows give the coverage of an 80% range a standard error of 2 points.
CALIBRATING_ROWS = 400
_MOST_FOR_CALIBRATING = 0.25


class TaskConfig(Section):
    """One thing to learn."""

    applies_when = {"dev_fraction": ("dev", (None,)), "refit": ("dev", (None,)), "holdout": ("dev", (None,))}

    type: TaskTypeName = Field(
        description="For tables, classification, regression or multilabel. text classifies a text, tagging (or basic) "
        "each token, and dual each token given its head. torch trains your module."
    )
    module: ImportName | None = Field(None, description="For type torch, your package.module:Class.")
    options: dict[str, JsonValue] = Field({}, description="The module's keyword arguments.")
    depends: MaybeLocations = Field((), description="Other files that the module reads. Editing one starts a new run.")
    stream_files: PositiveInt | None = Field(
        None,
        description="For type torch, stream the data, shuffling this many files together. It may then exceed a "
        "worker's disk, and dataset may return an iterable.",
    )
    train: FilesOrQuery = Field(
        description="The training data: a path, fsspec URL, glob, list, Delta table, or {sql: SELECT ..., url: "
        "postgresql://USER@HOST/DATABASE}. dev and test take the same."
    )
    target: str | None = Field(
        None,
        description="The column to predict. For CoNLL-U, a field such as upos. For CoNLL columns, an optional number "
        "from 1.",
    )
    text: str | tuple[str, ...] | None = Field(
        None, description="A text task's column, or a table's free-text columns. Unset, those are detected."
    )
    dev: FilesOrQuery | None = Field(None, description="Data that picks the best epoch. Unset, part of train.")
    test: FilesOrQuery | None = Field(None, description="Data that scores the saved model.")
    dev_fraction: Share = Field(
        _DEV_FRACTION,
        description="The share of train held out. With 0, the last epoch is saved. With quantiles, 0.1 rises as far "
        "as 0.25 to give 400 rows.",
    )
    holdout: Literal["random", "newest"] = Field(
        "random", description="For type torch, hold out random files, or the newest by their paths' dates or numbers."
    )
    group: Word | None = Field(
        None,
        description="A column whose equal values are held out together. It is no input unless categorical. Unset, a "
        "repeating id, which may stay an input.",
    )
    time: Word | None = Field(
        AUTO,
        description="A column of dates or numbers: the newest rows are held out, then refitted on. auto finds a date "
        "that orders the rows; null holds out at random.",
    )
    window: str | int | None = Field(
        None, description="How far back to train, by time or else arrival: 180d, a number of rows, or 50%."
    )
    half_life: str | int | None = Field(
        AUTO,
        description="The age at which a row counts half, written like window. auto lets retrain choose; null weighs "
        "all alike.",
    )
    key: Words = Field(
        (), description="The columns that identify a row across nights. Unset, a unique id, or else its values."
    )
    refit: bool | None = Field(
        None,
        description="Train again with the dev rows too. Unset, yes with time, a group that is an input, or an "
        "ensemble on up to 10,000 rows.",
    )
    ignore: Words = Field((), description="Columns to leave out.")
    categorical: Words = Field((), description="Columns to read as categories, such as numeric codes.")
    drop_unlabelled: bool = Field(False, description="Drop rows with no target, instead of refusing the file.")
    weight: PositiveFloat = Field(1.0, description="The task's weight in the loss and the dev score.")
    row_weight: Word | None = Field(
        None, description="A column of weights from 0 up, for the loss and metrics. It is no input."
    )
    threshold: Threshold | None = Field(
        None,
        description="The probability from which the positive class is predicted, or a goal on the dev rows: f1, "
        "{precision: 0.8} or {recall: 0.9}. Unset, the likelier class wins, unless training.monitor or "
        "retrain.metric is f1. Multilabel has one per label, for f1 by default.",
    )
    positive: Word | None = Field(
        None,
        description="Which of two classes precision, recall and threshold are about. Unset, the one that means yes, "
        "or else the rarer.",
    )
    quantiles: Levels = Field(
        (), description="Quantiles to predict too, such as [0.1, 0.9], calibrated on the dev rows."
    )
    inference: Literal["greedy", "viterbi"] = Field(
        "greedy", description="greedy labels each token alone; viterbi adds a CRF."
    )
    loss: ImportName | None = Field(
        None, description="Your package.module:function from outputs and targets to their mean loss."
    )
    read: ReadConfig = Field(ReadConfig(), description="How the files are read.")

    @property
    def kind(self) -> TaskType:
        """The task type that `type` names."""
        return TASK_TYPES[self.type]

    @classmethod
    def conditions(cls) -> Conditions:
        """Return the keys that have an effect only under some values of another, with those of each task type."""
        keys = {name: (*each.inputs.task_keys, *each.target_keys) for name, each in TASK_TYPES.items()}
        return {**cls.applies_when, **used_by("type", keys)}

    @field_validator("type", mode="before")
    @classmethod
    def _accept_basic(cls, name: Any) -> Any:
        """Read clulab's type `basic` as tagging."""
        return "tagging" if name == "basic" else name

    @field_validator("text", mode="before")
    @classmethod
    def _accept_column_names(cls, given: Any) -> Any:
        """Refuse a `text` that is neither a column's name nor a list of names."""
        names = given if isinstance(given, list | tuple) else [given]
        if given is not None and not all(isinstance(name, str | int) for name in names):
            raise ValueError("Give a column's name, or a list of them")
        return given

    @field_validator("window", "half_life", mode="before")
    @classmethod
    def _check_length(cls, given: Any, info: ValidationInfo) -> Any:
        """Check a window or half-life, and make a count of rows an int."""
        if given is None or (given == AUTO and info.field_name == "half_life"):
            return given
        length = Length.parse(given)
        is_partial_row = length is not None and length.unit is Unit.PLAIN and not length.amount.is_integer()
        if length is None or not length.amount or is_partial_row:
            raise ValueError("Give a time such as 36h, 180d or 26w, a whole number of rows, or a share such as 20%")
        if info.field_name == "window" and length.unit is Unit.PERCENT and length.amount > 100:
            raise ValueError("A share of the rows is at most 100%. To train on all rows, remove the key")
        return int(length.amount) if length.unit is Unit.PLAIN else given.strip()

    @model_validator(mode="after")
    def _check_dates(self) -> Self:
        """Refuse a window or half-life in units of time where the rows can have no dates."""
        may_have_dates = self.time_column or (self.time and self.kind.inputs.is_table)
        for key, given in {"window": self.window, "half_life": self.fixed_half_life}.items():
            if given and Length.of(given).unit is Unit.SECONDS and not may_have_dates:
                fix = "Name a column of dates in time, or give" if "time" in self.kind.inputs.task_keys else "Give"
                raise ValueError(f"{key} is {given!r}, but the task has no time. {fix} a number of rows")
        return self

    @model_validator(mode="after")
    def _check_text_columns(self) -> Self:
        """Refuse several text columns for a text task, and a text column that has another role too."""
        if not self.kind.inputs.is_table and isinstance(self.text, tuple):
            raise ValueError("a text task takes one column as text. Name one, or set type to classification")
        uses = {
            "target": [self.target],
            "ignore": self.ignore,
            "categorical": self.categorical,
            "group": [self.group],
            "row_weight": [self.row_weight],
        }
        for key, columns in uses.items():
            for column in self.text_columns or ():
                if column in columns:
                    raise ValueError(f"text lists {column!r}, which {key} names too. Name it in only one of them")
        return self

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        """Refuse a missing target or text, and keys that contradict each other."""
        if self.type == TORCH:
            return self._check_own_module()
        is_sentences = self.kind.inputs.is_sentence
        if self.target is None and not is_sentences:
            raise ValueError("target is missing. Add it, with the name of the column to predict")
        is_text_task = "text" in self.kind.inputs.task_keys and not self.kind.inputs.is_table
        if is_text_task and self.text in (None, self.target):
            raise ValueError("a text task needs text. Add it, with the name of the column that holds the texts")
        if self.loss and self.inference == "viterbi":
            raise ValueError("loss cannot replace the loss of a CRF. Remove it, or set inference to greedy")
        self._check_reading()
        for key, column in {"group": self.group, "time": self.time_column}.items():
            if column is not None and column == self.target:
                raise ValueError(f"{key} is the target {column!r}. Name another column")
            if column is not None and self.dev:
                raise ValueError(f"{key} chooses the rows to hold out, so it does nothing beside dev. Remove either")
        if self.target in self.key:
            raise ValueError(f"key lists the target {self.target!r}, which may be corrected. Name other columns")
        if self.target in self.ignore:
            raise ValueError(f"ignore lists the target {self.target!r}. Remove it from ignore")
        return self

    def _check_reading(self) -> None:
        """Refuse keys of `read` that do not fit the task's type."""
        is_sentences = self.kind.inputs.is_sentence
        is_sentence_format = self.read.format in get_args(SentenceFormat)
        if self.read.format and is_sentence_format != is_sentences:
            raise ValueError(f"read.format is {self.read.format!r}, which a {self.type} task cannot read. Remove it")
        if self.read.labels and self.kind.predicts_numbers:
            raise ValueError("read.labels does nothing for regression. Remove it")
        if "label_separator" in self.read.changed_keys() and self.kind.inputs is not TABLE_WITH_LABEL_LISTS:
            raise ValueError("read.label_separator does nothing unless type is multilabel. Remove it")
        if fault := self.read.idle_setting(is_sentences=is_sentences):
            raise ValueError(fault)

    def _check_own_module(self) -> Self:
        """Check the keys of a task of type torch."""
        if self.module is None:
            raise ValueError("module is missing. Add it, with your class as package.module:Class")
        if idle := {"target", "loss", "read", "weight"} & set(self.changed_keys()):
            raise ValueError(f"{min(idle)} does nothing for type torch, whose module decides that. Remove it")
        if self.holdout == "newest" and not self.dev_fraction:
            raise ValueError("holdout does nothing while dev_fraction is 0. Remove either")
        if redacted_within(self.options) != self.options:
            raise ValueError("options may hold a credential, and are stored with the model. Use the environment")
        return self

    @model_validator(mode="after")
    def _check_queries(self) -> Self:
        """Refuse a SQL query as the data of a task that can only read files."""
        queries = self.queries()
        needs_files = self.type == TORCH or self.kind.inputs.is_sentence
        if queries and needs_files:
            raise ValueError(
                f"{min(queries)} is a query, which gives a table, but type {self.type} reads files. Name those"
            )
        return self

    @model_validator(mode="after")
    def _check_row_weight(self) -> Self:
        """Refuse a column of weights that has another role too, or that a user's loss would ignore."""
        column = self.row_weight
        if column is None:
            return self
        uses = {
            "target": [self.target],
            "text": [self.sole_text],
            "ignore": self.ignore,
            "categorical": self.categorical,
        }
        for key, columns in uses.items():
            if column in columns:
                raise ValueError(f"row_weight is {column!r}, which {key} names too. Name it in only one of them")
        if self.loss:
            raise ValueError("loss returns a mean, in which rows cannot be weighted. Remove it, or row_weight")
        return self

    @model_validator(mode="after")
    def _check_threshold(self) -> Self:
        """Refuse a goal for the threshold, such as f1, if there are no dev rows to choose it on."""
        if isinstance(self.threshold, str | dict) and not (self.dev or self.dev_fraction):
            raise ValueError("threshold is chosen on the dev rows, but dev_fraction is 0. Raise that, or give a number")
        return self

    @model_validator(mode="after")
    def _check_quantiles(self) -> Self:
        """Refuse quantiles beside a loss of the user's, or without dev rows to calibrate them."""
        if self.quantiles and self.loss:
            raise ValueError("loss would leave the quantiles untrained. Remove it, or quantiles")
        if self.quantiles and not (self.dev or self.dev_fraction):
            raise ValueError("quantiles are calibrated on the dev rows, but dev_fraction is 0. Raise it, or set dev")
        return self

    @property
    def sole_text(self) -> str | None:
        """The column of a text task, which is its only input."""
        return self.text if isinstance(self.text, str) and not self.kind.inputs.is_table else None

    @property
    def text_columns(self) -> tuple[str, ...] | None:
        """The columns that a table's task names as free text, or None if they are to be detected."""
        if not self.kind.inputs.is_table:
            return None
        return (self.text,) if isinstance(self.text, str) else self.text

    @property
    def named_columns(self) -> dict[str, str]:
        """The single columns that a table's or text's task names, by the key that names each."""
        named = {
            "target": self.target,
            "text": self.sole_text,
            "group": self.group,
            "time": self.time_column,
            "row_weight": self.row_weight,
        }
        return {key: column for key, column in named.items() if column is not None}

    @property
    def time_column(self) -> str | None:
        """The column that `time` names, if it names one."""
        return None if self.time == AUTO else self.time

    @property
    def fixed_half_life(self) -> str | int | None:
        """The half-life that the config gives, or None for null and auto."""
        return None if self.half_life == AUTO else self.half_life

    @property
    def can_weigh_rows(self) -> bool:
        """Whether the task's loss takes a weight for each row."""
        return "row_weight" in self.kind.target_keys and not self.loss

    @property
    def holds_rows_out(self) -> bool:
        """Whether the dev rows are taken from the training data."""
        return bool(self.dev_fraction) and not self.dev

    def dev_share(self, rows: int) -> float:
        """Return the share of these rows to hold out.

        Quantiles raise the default, since their coverage is only as sure as the rows that calibrate it.
        """
        if self.quantiles and self.dev_fraction == _DEV_FRACTION:
            needed = CALIBRATING_ROWS / max(rows, 1)
            return min(max(needed, _DEV_FRACTION), _MOST_FOR_CALIBRATING)
        return self.dev_fraction

    def holdout_columns(self, split: str) -> list[str]:
        """List the group and time columns, by which dev rows are held out. Only the train split needs them."""
        if split != "train":
            return []
        return [column for column in (self.group, self.time_column) if column is not None]

    def files(self) -> dict[str, tuple[str, ...]]:
        """Return the locations of each split that names files."""
        return {split: given for split, given in self._splits().items() if isinstance(given, tuple)}

    def queries(self) -> dict[str, Query]:
        """Return the query of each split that comes from a database."""
        return {split: given for split, given in self._splits().items() if isinstance(given, Query)}

    def _splits(self) -> dict[str, tuple[str, ...] | Query]:
        """Return the files or the query of train, dev and test, for those that are given."""
        splits = {"train": self.train, "dev": self.dev, "test": self.test}
        return {split: given for split, given in splits.items() if given}
