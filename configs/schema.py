"""Every setting, with its type, default and meaning."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from shardfit.configs.locations import anchored


def _anchor(value: Any, info: ValidationInfo) -> Any:
    if value == "":
        raise ValueError("Give a path or a URL")
    base = (info.context or {}).get("base", Path())
    return anchored(value, base) if isinstance(value, str | os.PathLike) else value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Location = Annotated[str, BeforeValidator(_anchor)]
Locations = Annotated[tuple[Location, ...], BeforeValidator(_as_list), Field(min_length=1)]
Words = Annotated[tuple[str, ...], BeforeValidator(_as_list)]
Share = Annotated[float, Field(ge=0, lt=1)]
TaskType = Literal["classification", "regression"]
TableFormat = Literal["csv", "tsv", "parquet", "jsonl"]
Device = Literal["auto", "cpu", "cuda", "mps"]


class Section(BaseModel):
    """A group of settings. It refuses keys that are unknown, or that would do nothing."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)

    # key -> (the key that it depends on, the values of that key under which it has an effect)
    applies_when: ClassVar[Mapping[str, tuple[str, tuple[object, ...]]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _accept_empty(cls, given: Any) -> Any:
        # YAML reads a heading whose keys are all commented out as null.
        return {} if given is None else given

    @model_validator(mode="after")
    def _refuse_idle_keys(self) -> Self:
        for key, (switch, values) in self.applies_when.items():
            value, choice = getattr(self, key), getattr(self, switch)
            if value != type(self).model_fields[key].default and choice not in values:
                wanted = " or ".join(map(str, values))
                raise ValueError(
                    f"{key} is {value!r}, but it does nothing while {switch} is {choice!r}. "
                    f"Remove it, or set {switch} to {wanted}"
                )
        return self


class ReadConfig(Section):
    """How a task's files are read."""

    format: TableFormat | None = Field(
        None, description="The format of files whose extension names none. Unset, they are read as CSV."
    )
    delimiter: str | None = Field(
        None,
        min_length=1,
        max_length=1,
        description="The character between fields. Unset, it is a tab for TSV, and for CSV the comma, "
        "semicolon, tab or bar that the first line uses.",
    )
    quotes: bool = Field(True, description="Whether double quotes enclose values in CSV and TSV files.")
    decimal: Literal[".", ","] = Field(".", description="The decimal mark of numbers that are written as text.")
    encoding: str = Field("utf-8", description="The encoding of text files.")
    columns: Words | None = Field(None, description="The column names, for CSV or TSV files with no header.")
    missing: Words = Field(
        (),
        description="Values that mean missing in any column. Empty cells always do, and so do NA, null, "
        "None, nan and ? in a column of numbers.",
    )

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str) -> str:
        try:
            "".encode(name)
        except LookupError as error:
            raise ValueError("Use an encoding's name, such as utf-8, cp1252 or utf-16") from error
        return name


class TaskConfig(Section):
    """One thing to learn."""

    applies_when = {"dev_fraction": ("dev", (None,))}

    type: TaskType = Field(description="Whether the target is a class or a number.")
    train: Locations = Field(description="The training data: a path or fsspec URL, a glob, or a list of them.")
    target: str = Field(description="The column to predict.")
    dev: Locations | None = Field(
        None, description="The data that picks the best epoch. Unset, a share of train is held out."
    )
    test: Locations | None = Field(None, description="Data that is scored once, with the delivered model.")
    dev_fraction: Share = Field(
        0.1,
        description="The share of train to hold out when there is no dev file. With 0, every row is "
        "trained on and the last epoch is delivered.",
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
    read: ReadConfig = Field(ReadConfig(), description="How the files are read.")

    @model_validator(mode="after")
    def _keep_target(self) -> Self:
        if self.target in self.ignore:
            raise ValueError(f"ignore lists the target {self.target!r}. Remove it from ignore")
        return self

    def files(self) -> dict[str, tuple[str, ...]]:
        """The locations of each split that is set."""
        splits = {"train": self.train, "dev": self.dev, "test": self.test}
        return {split: locations for split, locations in splits.items() if locations}


class ModelConfig(Section):
    """The network."""

    applies_when = {"bins": ("numeric", ("bins",))}

    hidden: Annotated[tuple[PositiveInt, ...], BeforeValidator(_as_list)] = Field(
        (256, 256), description="The width of each hidden layer. An empty list gives a linear model."
    )
    activation: Literal["relu", "gelu", "silu", "elu", "tanh"] = Field(
        "relu", description="The function after each hidden layer."
    )
    dropout: Share = Field(0.3, description="The share of each hidden layer that is dropped in training.")
    numeric: Literal["bins", "standard"] = Field(
        "bins",
        description="standard gives one scaled input per number. bins adds piecewise-linear quantile "
        "bins, which suit skewed columns, and a flag for missing values.",
    )
    bins: int | None = Field(
        None,
        ge=2,
        le=128,
        description="The most bins per column. Unset, it is 32, lowered to keep a table under 512 bins in all.",
    )
    embedding_size: PositiveInt = Field(8, description="The length of the learned vector of a category.")


class OptimizerConfig(Section):
    """The optimizer that each replica runs."""

    applies_when = {
        "momentum": ("name", ("sgd", "rmsprop")),
        "betas": ("name", ("adam", "adamw")),
        "rho": ("name", ("adadelta", "rmsprop")),
        "eps": ("name", ("adam", "adamw", "adadelta", "rmsprop")),
    }

    name: Literal["adam", "adamw", "sgd", "adadelta", "rmsprop"] = Field(
        "adam", description="Which of PyTorch's optimizers to use."
    )
    lr: PositiveFloat | None = Field(
        None, description="The learning rate. Unset, it is 0.05 for sgd, 1 for adadelta and otherwise 0.001."
    )
    weight_decay: NonNegativeFloat | None = Field(
        None, description="PyTorch's weight_decay. Unset, it is 0.01 for adamw and otherwise 0."
    )
    momentum: Share = Field(0.0, description="The momentum of sgd and rmsprop.")
    betas: tuple[Share, Share] = Field((0.9, 0.999), description="The two decay rates of adam and adamw.")
    rho: Share | None = Field(
        None, description="The decay of the mean square. Unset, it is 0.9 for adadelta and 0.99 for rmsprop."
    )
    eps: PositiveFloat | None = Field(
        None, description="Added to the divisor. Unset, it is 1e-6 for adadelta and otherwise 1e-8."
    )


class ScheduleConfig(Section):
    """How the learning rate moves."""

    applies_when = {
        "decay": ("name", ("exponential",)),
        "final_share": ("name", ("cosine", "linear")),
    }

    name: Literal["constant", "exponential", "cosine", "linear"] = Field(
        "constant",
        description="The shape. cosine and linear end at max_epochs, so changing max_epochs starts a new run.",
    )
    warmup_epochs: NonNegativeFloat = Field(
        0.0, description="Epochs over which the rate rises from zero. It may be a fraction."
    )
    decay: float = Field(0.95, gt=0, le=1, description="What exponential multiplies the rate by each epoch.")
    final_share: Share = Field(0.0, description="The share of the rate at which cosine and linear end.")

    @property
    def ends_at_max_epochs(self) -> bool:
        return self.name in ("cosine", "linear")


class TrainingConfig(Section):
    """How long and how fast to train."""

    max_epochs: PositiveInt = Field(100, description="The most passes over the training data.")
    patience: PositiveInt = Field(10, description="Stop after this many epochs without a better dev score.")
    batch_size: PositiveInt | None = Field(
        None,
        description="The rows in one step of one replica. Unset, it is a power of two from 16 to 256 that "
        "grows with the training rows.",
    )
    optimizer: OptimizerConfig = Field(OptimizerConfig(), description="The optimizer of each replica.")
    schedule: ScheduleConfig = Field(ScheduleConfig(), description="The learning-rate schedule.")


class ParallelConfig(Section):
    """How the work is cut and folded together. These settings are part of the maths."""

    applies_when = {"outer_lr": ("sync", ("diloco",)), "outer_momentum": ("sync", ("diloco",))}

    replicas: PositiveInt = Field(
        2, description="Copies of the model that train side by side, each with its own optimizer state."
    )
    shards_per_epoch: PositiveInt | None = Field(
        None,
        description="Slices of the data per epoch; a round trains one on each replica. Unset, it is the "
        "smallest multiple of replicas that keeps a shard within 500 steps.",
    )
    partitions: PositiveInt = Field(
        1, description="Slices of the weights, each with its own reduce task. It does not change the result."
    )
    sync: Literal["average", "diloco"] = Field(
        "average",
        description="average takes the mean of the replicas, weighted by examples. diloco treats the change "
        "in that mean as a gradient, and takes a Nesterov step.",
    )
    outer_lr: PositiveFloat = Field(0.7, description="The learning rate of diloco's step.")
    outer_momentum: Share = Field(0.9, description="The momentum of diloco's step.")

    @model_validator(mode="after")
    def _give_each_replica_a_shard(self) -> Self:
        if self.shards_per_epoch is not None and self.shards_per_epoch < self.replicas:
            raise ValueError(
                f"shards_per_epoch is {self.shards_per_epoch}, which leaves some of the {self.replicas} "
                "replicas idle. Raise it, or lower replicas"
            )
        return self


class ComputeConfig(Section):
    """Where the work runs. Changing these settings never starts a new run."""

    applies_when = {"address": ("engine", ("dask",)), "workers": ("address", (None,))}

    engine: Literal["dask", "inline"] = Field(
        "dask",
        description="dask uses worker processes. inline works in the flow's process, one job at a time.",
    )
    workers: PositiveInt | None = Field(
        None,
        description="Dask worker processes to start. Unset, there is one per replica, up to what the cores or "
        "GPUs allow.",
    )
    address: str | None = Field(
        None, description="The scheduler of a running Dask cluster, to use instead of starting workers."
    )
    threads: PositiveInt = Field(
        1, description="PyTorch threads per worker. Another value can change the last bits of the weights."
    )
    device: Device = Field("auto", description="What to train on. auto takes cuda, then mps, then cpu.")


class Config(Section):
    """A whole training job."""

    name: str = Field(description="The model's name, and its folder in the store.")
    store: Location = Field(
        "runs",
        validate_default=True,
        description="The folder or fsspec URL that holds prepared data, checkpoints and models.",
    )
    seed: int = Field(0, description="Fixes the starting weights, the order of the rows and dropout.")
    tasks: dict[str, TaskConfig] = Field(min_length=1, description="What to learn, by name.")
    model: ModelConfig = Field(ModelConfig(), description="The network.")
    training: TrainingConfig = Field(TrainingConfig(), description="How long and how fast to train.")
    parallel: ParallelConfig = Field(ParallelConfig(), description="How the work is cut and folded together.")
    compute: ComputeConfig = Field(ComputeConfig(), description="Where the work runs.")

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if not (name[:1].isalnum() and len(name) <= 80 and all(c.isalnum() or c in " ._-" for c in name)):
            raise ValueError(
                "Use up to 80 letters, digits, spaces, dots, dashes and underscores, with a letter or digit first"
            )
        return name

    @field_validator("tasks")
    @classmethod
    def _sort_tasks(cls, tasks: dict[str, TaskConfig]) -> dict[str, TaskConfig]:
        # The order in which tasks are written must not reach the weights.
        return dict(sorted(tasks.items()))
