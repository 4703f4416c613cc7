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
        description="Which of PyTorch's optimizers to use. muon is an ensemble's default: Muon between its hidden "
        "layers, and AdamW elsewhere.",
    )
    lr: PositiveFloat | None = Field(
        None,
        description="The learning rate. Unset, it is 0.05 for sgd, 1 for adadelta, 0.003 for muon and otherwise 0.001.",
    )
    weight_decay: NonNegativeFloat | None = Field(
        None, description="PyTorch's weight_decay. Unset, it is 0.01 for adamw, 0.1 for muon and otherwise 0."
    )
    momentum: Share = Field(0.0, description="The momentum of sgd and rmsprop.")
    betas: tuple[Share, Share] = Field((0.9, 0.999), description="The two decay rates of adam, adamw and muon.")
    rho: Share | None = Field(
        None, description="The decay of the mean square. Unset, it is 0.9 for adadelta and 0.99 for rmsprop."
    )
    eps: PositiveFloat | None = Field(
        None, description="Added to the divisor. Unset, it is 1e-6 for adadelta and otherwise 1e-8."
    )


class PartConfig(Section):
    """A part of the model that has its own optimizer."""

    parameters: Words = Field(
        min_length=1,
        description="Its layers or parameters, such as TASK.head or shared.trunk. A * stands for any text.",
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

    max_epochs: PositiveInt = Field(100, description="The most epochs. For an ensemble, the default is 30.")
    max_minutes: PositiveFloat | None = Field(
        None,
        description="Stop, with the best epoch so far, when one more epoch would take training past this time. "
        "A resumed run counts the time that it had used.",
    )
    patience: PositiveInt = Field(
        10, description="Stop after this many epochs without a better dev score. For an ensemble, the default is 5."
    )
    batch_size: PositiveInt | None = Field(
        None,
        description="The rows in one step of one replica. Unset, it is a power of two from 16 to 256 that "
        "grows with the training rows.",
    )
    total_batch_size: PositiveInt | None = Field(
        None, description="The rows in one step of all replicas together, in place of batch_size."
    )
    epoch_size: PositiveInt | None = Field(
        None,
        description="The steps in an epoch, which then continues through the data from where the last one stopped. "
        "Unset, an epoch is one pass, or up to 4 for an ensemble on a small table.",
    )
    temperature: float = Field(
        1.0,
        ge=1,
        le=100,
        description="Above 1, smaller tasks are repeated within an epoch: a task with a share s of the largest "
        "task's rows gets the share s^(1/temperature).",
    )
    monitor: str | None = Field(
        None,
        description="The dev metric that picks the best epoch, as METRIC or TASK.METRIC, or last to keep the last "
        "epoch. Unset, it is the mean of the tasks' scores, by weight.",
    )
    directions: dict[str, Literal["higher", "lower"]] = Field(
        {},
        description="For type torch, which way each of the module's metrics is better, as in {wer: lower}. A name "
        "with a word such as loss, error, accuracy or recall needs none.",
    )
    precision: Precision = Field(
        "float32",
        description="bf16 runs the forward pass of training in mixed precision. Weights, the loss and the optimizer "
        "stay float32, and so do evaluation and prediction.",
    )
    optimizer: OptimizerConfig = Field(OptimizerConfig(), description="The optimizer of each replica.")
    schedule: ScheduleConfig = Field(ScheduleConfig(), description="The learning-rate schedule.")
    parts: dict[str, PartConfig] = Field(
        {}, description="Parts of the model, by any name, that take another optimizer or rate than the rest."
    )
    clip_value: PositiveFloat | None = Field(None, description="Clamp each element of a step's gradient to ± this.")
    clip_norm: PositiveFloat | None = Field(
        None, description="Scale a step's gradient down if its L2 norm, over the whole model, is above this."
    )
    l1: NonNegativeFloat = Field(0.0, description="Adds this times a weight's sign to its gradient. Biases are spared.")
    l2: NonNegativeFloat = Field(0.0, description="Adds this times a weight to its gradient. Biases are spared.")
    max_norm: PositiveFloat | None = Field(
        None, description="After each step, scale a unit's incoming weights down if their L2 norm is above this."
    )

    def with_adam_rate(self, rate: float) -> Self:
        """The default for each adam and adamw."""

        def with_rate(owner: Any) -> Any:
            is_adam = owner.optimizer.name in ("adam", "adamw")
            return (
                owner.model_copy(update={"optimizer": owner.optimizer.with_defaults({"lr": rate})})
                if is_adam
                else owner
            )

        parts = {name: with_rate(part) for name, part in self.parts.items()}
        return with_rate(self).model_copy(update={"parts": parts})  # type: ignore[no-any-return]

    @model_validator(mode="before")
    @classmethod
    def _let_parts_inherit(cls, given: Any) -> Any:
        main, parts = (given.get(key) if isinstance(given, Mapping) else None for key in ("optimizer", "parts"))
        if not (isinstance(main, Mapping) and isinstance(parts, Mapping)):
            return given

        def inheriting(part: Any) -> Any:
            own = (part.get("optimizer") or {}) if isinstance(part, Mapping) else None
            name = main.get("name", "adam")
            is_same = isinstance(own, Mapping) and own.get("name", name) == name
            return {**part, "optimizer": {**main, **(own or {})}} if is_same else part

        return {**given, "parts": {name: inheriting(part) for name, part in parts.items()}}

    @model_validator(mode="after")
    def _take_one_batch_size(self) -> Self:
        if self.batch_size and self.total_batch_size:
            raise ValueError(
                f"batch_size is {self.batch_size} and total_batch_size is {self.total_batch_size}. Remove one of them"
            )
        return self


class UpdateConfig(TrainingConfig):
    """The training of an incremental night, which starts from the weights that serve. No config file gives one."""

    # Every learning rate starts at this multiple of its usual value, and falls to 0 at max_epochs.
    rate_factor: PositiveFloat
