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
# They give an 80% range a standard error of 2 points.
CALIBRATING_ROWS = 400
_MOST_FOR_CALIBRATING = 0.25


class TaskConfig(Section):
    """One thing to learn."""

    applies_when = {"dev_fraction": ("dev", (None,)), "refit": ("dev", (None,)), "holdout": ("dev", (None,))}

    type: TaskTypeName = Field(
        description="What is predicted: a class, a number or several labels for a row of a table, a class for a text, "
        "a label for each token (tagging, also called basic), or a label for each token given its head (dual). "
        "With torch, your own module decides."
    )
    module: ImportName | None = Field(
        None, description="For type torch, your torch.nn.Module class, as package.module:Class."
    )
    options: dict[str, JsonValue] = Field({}, description="The keyword arguments of module.")
    depends: MaybeLocations = Field(
        (), description="Other files that module reads, such as a vocabulary. An edit to one starts a new run."
    )
    stream_files: PositiveInt | None = Field(
        None,
        description="For type torch, stream the data: read it a file at a time, and shuffle this many files together. "
        "It may then be larger than a worker's disk, and dataset may return an iterable.",
    )
    train: FilesOrQuery = Field(
        description="The training data: a path or fsspec URL, a glob, a list of them, or a Delta table. Or a query on "
        "a database, as {sql: SELECT ..., url: postgresql://USER@HOST/DATABASE}, which dev and test take too."
    )
    target: str | None = Field(
        None,
        description="The column to predict. For CoNLL-U it is a field, such as upos or deprel. For CoNLL columns "
        "it is a number, counted from 1, and may be left out.",
    )
    text: str | tuple[str, ...] | None = Field(
        None,
        description="The column that holds the text of a text task. In a table, the columns to read as free text; "
        "unset, they are those whose values are phrases that rarely repeat.",
    )
    dev: FilesOrQuery | None = Field(
        None, description="The data that picks the best epoch. Unset, a share of train is held out."
    )
    test: FilesOrQuery | None = Field(None, description="Data that is scored once, with the saved model.")
    dev_fraction: Share = Field(
        _DEV_FRACTION,
        description="The share of train to hold out when there is no dev file. With 0, every row is "
        "trained on and the last epoch is saved. With quantiles, 0.1 rises as far as 0.25 to give 400 dev rows.",
    )
    holdout: Literal["random", "newest"] = Field(
        "random",
        description="For type torch, which files are held out. With newest, they are those with the latest date or "
        "the highest number in their paths.",
    )
    group: Word | None = Field(
        None,
        description="A column, such as a customer's id, whose rows are all trained on or all held out. It is no input, "
        "unless categorical lists it. Unset, it is an id column whose values repeat, which may stay an input.",
    )
    time: Word | None = Field(
        AUTO,
        description="A column of dates or numbers. The newest rows are held out, and once they have picked the best "
        "epoch, the model is refitted on all rows. With auto, it is a date column that the rows or files follow in "
        "order, if there is one. With null, rows are held out at random.",
    )
    window: str | int | None = Field(
        None,
        description="How far back training looks: a time such as 180d, a number of rows, or a share of them such as "
        "50%. Older rows are left out. Age goes by time, or else by the order of arrival.",
    )
    half_life: str | int | None = Field(
        AUTO,
        description="The age at which a row counts half, written like window. With auto, retrain tries shorter ones "
        "and lets the newest held-out rows choose. With null, all rows count alike.",
    )
    key: Words = Field(
        (),
        description="The column or columns that tell which row is which from night to night. Unset, it is an id column "
        "that no two rows share, or else the rows' values.",
    )
    refit: bool | None = Field(
        None,
        description="Whether to train again on all rows, once the held-out ones have picked the best epoch. Unset, "
        "that is done with time, with a group that is an input, and for an ensemble on up to 10,000 rows.",
    )
    ignore: Words = Field((), description="Columns that the model must not see.")
    categorical: Words = Field(
        (), description="Columns to treat as categories whatever they hold, such as numeric codes."
    )
    drop_unlabelled: bool = Field(
        False, description="Drop and count rows with no target, instead of refusing the file."
    )
    weight: PositiveFloat = Field(
        1.0, description="Multiplies this task's loss, and its share of the score that picks the best epoch."
    )
    row_weight: Word | None = Field(
        None,
        description="A column of numbers from 0 up: how much each row counts in the loss and in the metrics. It is "
        "no input.",
    )
    threshold: Threshold | None = Field(
        None,
        description="The probability from which the positive class is predicted, or a goal for which that is chosen on "
        "the dev rows: f1, {precision: 0.8} or {recall: 0.9}. Unset, the likelier class is predicted, unless "
        "training.monitor or retrain.metric is f1, which is then the goal. For multilabel, each label has its own, "
        "and the default is f1.",
    )
    positive: Word | None = Field(
        None,
        description="Of two classes, the one that precision, recall, average_precision and threshold are about. Unset, "
        "it is the one that means yes, such as true or 1, or else the rare one.",
    )
    quantiles: Levels = Field(
        (),
        description="Quantiles to predict beside the mean, such as [0.1, 0.9] for a range that holds 80% of the "
        "targets. Each adds a column, and is calibrated on the dev rows.",
    )
    inference: Literal["greedy", "viterbi"] = Field(
        "greedy", description="greedy labels each token on its own. viterbi adds a CRF, and takes its best path."
    )
    loss: ImportName | None = Field(
        None,
        description="Your own training loss, as package.module:function. It takes outputs and targets, and "
        "returns their mean loss.",
    )
    read: ReadConfig = Field(ReadConfig(), description="How the files are read.")

    @property
    def kind(self) -> TaskType:
        return TASK_TYPES[self.type]

    @classmethod
    def conditions(cls) -> Conditions:
        keys = {name: (*each.inputs.task_keys, *each.target_keys) for name, each in TASK_TYPES.items()}
        return {**cls.applies_when, **used_by("type", keys)}

    @field_validator("type", mode="before")
    @classmethod
    def _accept_basic(cls, name: Any) -> Any:
        return "tagging" if name == "basic" else name

    @field_validator("text", mode="before")
    @classmethod
    def _accept_column_names(cls, given: Any) -> Any:
        names = given if isinstance(given, list | tuple) else [given]
        if given is not None and not all(isinstance(name, str | int) for name in names):
            raise ValueError("Give a column's name, or a list of them")
        return given

    @field_validator("window", "half_life", mode="before")
    @classmethod
    def _check_length(cls, given: Any, info: ValidationInfo) -> Any:
        if given is None or (given == AUTO and info.field_name == "half_life"):
            return given
        length = Length.parse(given)
        if length is None or not length.amount or (length.unit is Unit.PLAIN and not length.amount.is_integer()):
            raise ValueError("Give a time such as 36h, 180d or 26w, a whole number of rows, or a share such as 20%")
        if info.field_name == "window" and length.unit is Unit.PERCENT and length.amount > 100:
            raise ValueError("A share of the rows is at most 100%. To train on all rows, remove the key")
        return int(length.amount) if length.unit is Unit.PLAIN else given.strip()

    @model_validator(mode="after")
    def _check_dates(self) -> Self:
        may_have_dates = self.time_column or (self.time and self.kind.inputs.is_table)
        for key, given in {"window": self.window, "half_life": self.fixed_half_life}.items():
            if given and Length.of(given).unit is Unit.SECONDS and not may_have_dates:
                fix = "Name a column of dates in time, or give" if "time" in self.kind.inputs.task_keys else "Give"
                raise ValueError(f"{key} is {given!r}, but the task has no time. {fix} a number of rows")
        return self

    @model_validator(mode="after")
    def _check_text_columns(self) -> Self:
        if not self.kind.inputs.is_table and isinstance(self.text, tuple):
            raise ValueError("a text task takes one column as text. Name one, or set type to classification")
        uses = {"target": [self.target], "ignore": self.ignore, "categorical": self.categorical}
        for key, columns in (uses | {"group": [self.group], "row_weight": [self.row_weight]}).items():
            for column in (column for column in self.text_columns or () if column in columns):
                raise ValueError(f"text lists {column!r}, which {key} names too. Name it in only one of them")
        return self

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        if self.type == TORCH:
            return self._check_own_module()
        is_sentences = self.kind.inputs.is_sentence
        if self.target is None and not is_sentences:
            raise ValueError("target is missing. Add it, with the name of the column to predict")
        if "text" in self.kind.inputs.task_keys and not self.kind.inputs.is_table and self.text in (None, self.target):
            raise ValueError("a text task needs text. Add it, with the name of the column that holds the texts")
        if self.loss and self.inference == "viterbi":
            raise ValueError("loss cannot replace the loss of a CRF. Remove it, or set inference to greedy")
        if self.read.format and is_sentences != (self.read.format in get_args(SentenceFormat)):
            raise ValueError(f"read.format is {self.read.format!r}, which a {self.type} task cannot read. Remove it")
        if self.read.labels and self.kind.predicts_numbers:
            raise ValueError("read.labels does nothing for regression. Remove it")
        if "label_separator" in self.read.changed_keys() and self.kind.inputs is not TABLE_WITH_LABEL_LISTS:
            raise ValueError("read.label_separator does nothing unless type is multilabel. Remove it")
        if fault := self.read.idle_setting(is_sentences=is_sentences):
            raise ValueError(fault)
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

    def _check_own_module(self) -> Self:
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
        if (queries := self.queries()) and (self.type == TORCH or self.kind.inputs.is_sentence):
            raise ValueError(
                f"{min(queries)} is a query, which gives a table, but type {self.type} reads files. Name those"
            )
        return self

    @model_validator(mode="after")
    def _check_row_weight(self) -> Self:
        if (column := self.row_weight) is None:
            return self
        uses = {
            "target": [self.target],
            "text": [self.sole_text],
            "ignore": self.ignore,
            "categorical": self.categorical,
        }
        for key in (key for key, columns in uses.items() if column in columns):
            raise ValueError(f"row_weight is {column!r}, which {key} names too. Name it in only one of them")
        if self.loss:
            raise ValueError("loss returns a mean, in which rows cannot be weighted. Remove it, or row_weight")
        return self

    @model_validator(mode="after")
    def _check_threshold(self) -> Self:
        if isinstance(self.threshold, str | dict) and not (self.dev or self.dev_fraction):
            raise ValueError("threshold is chosen on the dev rows, but dev_fraction is 0. Raise that, or give a number")
        return self

    @model_validator(mode="after")
    def _check_quantiles(self) -> Self:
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
        """Those that a table's task names, if it does."""
        if not self.kind.inputs.is_table:
            return None
        return (self.text,) if isinstance(self.text, str) else self.text

    @property
    def named_columns(self) -> dict[str, str]:
        """By key, for tables and texts."""
        named = {"target": self.target, "text": self.sole_text, "group": self.group, "time": self.time_column}
        named["row_weight"] = self.row_weight
        return {key: column for key, column in named.items() if column is not None}

    @property
    def time_column(self) -> str | None:
        """The column that `time` names, if it names one."""
        return None if self.time == AUTO else self.time

    @property
    def fixed_half_life(self) -> str | int | None:
        return None if self.half_life == AUTO else self.half_life

    @property
    def can_weigh_rows(self) -> bool:
        return "row_weight" in self.kind.target_keys and not self.loss

    @property
    def holds_rows_out(self) -> bool:
        return bool(self.dev_fraction) and not self.dev

    def dev_share(self, rows: int) -> float:
        """The coverage of a range is only as sure as the rows that calibrate it."""
        if self.quantiles and self.dev_fraction == _DEV_FRACTION:
            return min(max(CALIBRATING_ROWS / max(rows, 1), _DEV_FRACTION), _MOST_FOR_CALIBRATING)
        return self.dev_fraction

    def holdout_columns(self, split: str) -> list[str]:
        """The columns by which that split's rows are held out."""
        return [column for column in (self.group, self.time_column) if column is not None and split == "train"]

    def files(self) -> dict[str, tuple[str, ...]]:
        """The locations of each split that names files."""
        return {split: given for split, given in self._splits().items() if isinstance(given, tuple)}

    def queries(self) -> dict[str, Query]:
        return {split: given for split, given in self._splits().items() if isinstance(given, Query)}

    def _splits(self) -> dict[str, tuple[str, ...] | Query]:
        splits = {"train": self.train, "dev": self.dev, "test": self.test}
        return {split: given for split, given in splits.items() if given}
