"""The settings of a replica's steps."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from shardfit.configs.section import Section, Share, Words

LAST_EPOCH = "last"
Precision = Literal["float32", "bf16"]


class OptimizerConfig(Section):
    """The optimizer that each replica runs."""

    applies_when = {
        "momentum": ("name", ("sgd", "rmsprop")),
        "betas": ("name", ("adam", "adamw", "muon")),
        "rho": ("name", ("adadelta", "rmsprop")),
        "eps": ("name", ("adam", "adamw", "adadelta", "rmsprop", "muon")),
    }

    name: Literal["adam", "adamw", "sgd", "adadelta", "rmsprop", "muon"] = Field(
        "adam",
        description="adam, adamw, sgd, adadelta, rmsprop or muon. Ensembles default to muon, with AdamW outside their "
        "hidden layers.",
    )
    lr: PositiveFloat | None = Field(
        None, description="The learning rate. Unset, 0.001; sgd 0.05, adadelta 1, muon 0.003."
    )
    weight_decay: NonNegativeFloat | None = Field(None, description="The weight decay. Unset, 0; adamw 0.01, muon 0.1.")
    momentum: Share = Field(0.0, description="The momentum of sgd and rmsprop.")
    betas: tuple[Share, Share] = Field((0.9, 0.999), description="The decay rates of adam, adamw and muon.")
    rho: Share | None = Field(None, description="The mean square's decay. Unset, adadelta 0.9, rmsprop 0.99.")
    eps: PositiveFloat | None = Field(None, description="Added to the divisor. Unset, 1e-8; adadelta 1e-6.")


class PartConfig(Section):
    """A part of the model that has its own optimizer."""

    parameters: Words = Field(
        min_length=1, description="Its layers or parameters, such as TASK.head or shared.trunk. * matches anything."
    )
    optimizer: OptimizerConfig = Field(
        OptimizerConfig(),
        description="Its optimizer. Keys left out are those of training.optimizer, if the name is the same.",
    )


class ScheduleConfig(Section):
    """How the learning rate moves."""

    applies_when = {
        "decay": ("name", ("exponential",)),
        "final_share": ("name", ("cosine", "linear")),
    }

    name: Literal["constant", "exponential", "cosine", "linear"] = Field(
        "constant",
        description="constant, exponential, cosine or linear. The last two end at max_epochs, so changing that starts "
        "a new run.",
    )
    warmup_epochs: NonNegativeFloat = Field(
        0.0, description="Epochs, whole or not, over which the rate rises from zero."
    )
    decay: float = Field(0.95, gt=0, le=1, description="exponential's factor per epoch.")
    final_share: Share = Field(0.0, description="The rate's share at which cosine and linear end.")

    @property
    def ends_at_max_epochs(self) -> bool:
        """Whether the schedule depends on max_epochs, so that a run cannot be extended."""
        return self.name in ("cosine", "linear")


class TrainingConfig(Section):
    """How long and how fast to train."""

    max_epochs: PositiveInt = Field(100, description="The most epochs. For an ensemble, 30.")
    max_minutes: PositiveFloat | None = Field(
        None, description="Stop before an epoch that would pass this time, counted across resumes."
    )
    patience: PositiveInt = Field(
        10, description="Stop after this many epochs without improvement. For an ensemble, 5."
    )
    batch_size: PositiveInt | None = Field(
        None, description="Rows per step and replica. Unset, 16 to 256, growing with the data."
    )
    total_batch_size: PositiveInt | None = Field(
        None, description="Rows per step over all replicas, instead of batch_size."
    )
    epoch_size: PositiveInt | None = Field(
        None,
        description="Steps per epoch, continuing through the data. Unset, one pass; up to 4 for an ensemble on a "
        "small table.",
    )
    temperature: float = Field(
        1.0,
        ge=1,
        le=100,
        description="Repeats small tasks: a share s of the largest task's rows becomes s^(1/temperature).",
    )
    monitor: str | None = Field(
        None,
        description="What picks the best epoch: METRIC, TASK.METRIC or last. Unset, the tasks' weighted mean score.",
    )
    directions: dict[str, Literal["higher", "lower"]] = Field(
        {}, description="For type torch, which way a metric is better, unless its name tells: {wer: lower}."
    )
    precision: Precision = Field(
        "float32", description="bf16 mixes precision in training's forward pass. All else stays float32."
    )
    optimizer: OptimizerConfig = Field(OptimizerConfig(), description="The optimizer of each replica.")
    schedule: ScheduleConfig = Field(ScheduleConfig(), description="The learning-rate schedule.")
    parts: dict[str, PartConfig] = Field({}, description="Named parts of the model with their own optimizer.")
    clip_value: PositiveFloat | None = Field(None, description="Clamp each gradient element to ± this.")
    clip_norm: PositiveFloat | None = Field(None, description="The largest L2 norm of the whole gradient.")
    l1: NonNegativeFloat = Field(0.0, description="The L1 penalty on weights, not biases.")
    l2: NonNegativeFloat = Field(0.0, description="The L2 penalty on weights, not biases.")
    max_norm: PositiveFloat | None = Field(None, description="The largest L2 norm of a unit's incoming weights.")

    def with_adam_rate(self, rate: float) -> Self:
        """Make `rate` the default learning rate of every adam and adamw, also in the parts."""

        def with_rate(optimizer: OptimizerConfig) -> OptimizerConfig:
            if optimizer.name in ("adam", "adamw"):
                return optimizer.with_defaults({"lr": rate})
            return optimizer

        parts = {}
        for name, part in self.parts.items():
            parts[name] = part.model_copy(update={"optimizer": with_rate(part.optimizer)})
        return self.model_copy(update={"optimizer": with_rate(self.optimizer), "parts": parts})

    @model_validator(mode="before")
    @classmethod
    def _let_parts_inherit(cls, given: Any) -> Any:
        """Give each part the keys of the main optimizer, unless it names another."""
        if not isinstance(given, Mapping):
            return given
        main = given.get("optimizer")
        parts = given.get("parts")
        if not (isinstance(main, Mapping) and isinstance(parts, Mapping)):
            return given

        def inheriting(part: Any) -> Any:
            if not isinstance(part, Mapping):
                return part
            own = part.get("optimizer") or {}
            name = main.get("name", "adam")
            if isinstance(own, Mapping) and own.get("name", name) == name:
                return {**part, "optimizer": {**main, **own}}
            return part

        return {**given, "parts": {name: inheriting(part) for name, part in parts.items()}}

    @model_validator(mode="after")
    def _refuse_two_batch_sizes(self) -> Self:
        if self.batch_size and self.total_batch_size:
            raise ValueError(
                f"batch_size is {self.batch_size} and total_batch_size is {self.total_batch_size}. Remove one of them"
            )
        return self


class UpdateConfig(TrainingConfig):
    """The training of an incremental night, which starts from the weights that serve. No config file gives one."""

    # Every learning rate starts at this multiple of its usual value, and falls to 0 at max_epochs.
    rate_factor: PositiveFloat
