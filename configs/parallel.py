"""The settings of how replicas are combined."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from shardfit.configs.section import Conditions, OneOf, Section, Share, base_of, used_by
from shardfit.configs.sync_modes import SYNC_MODES, Dispatch, SyncMode
from shardfit.core.locations import anchored

Sync = Annotated[str, OneOf(SYNC_MODES)]
Compression = Literal["none", "bf16", "fp16", "int8", "topk"]
Fraction = Annotated[float, Field(gt=0, le=1)]

_STALENESS_PER_REPLICA = 4
# The mean of many replicas moves too little in a round, which diloco's momentum makes up for.
_FEWEST_REPLICAS_FOR_DILOCO = 4


class ParallelConfig(Section):
    """How the work is cut and folded together. These settings are part of the maths."""

    applies_when = {
        "min_share": ("drop_stragglers", (True,)),
        "straggler_factor": ("drop_stragglers", (True,)),
        "shards_per_epoch": ("sync_fraction", (None,)),
        "communication_share": ("sync_fraction", ("auto",)),
        "replay": ("sync_fraction", ("auto",)),
        "error_feedback": ("compression", ("bf16", "fp16", "int8")),
        "topk_share": ("compression", ("topk",)),
    }

    replicas: PositiveInt = Field(
        2, description="Copies of the model that train side by side, each with its own optimizer state."
    )
    replicate: bool = Field(
        False, description="Let each replica pass over all training rows in an epoch, in an order of its own."
    )
    work_load: tuple[PositiveFloat, ...] | None = Field(
        None, description="A number for each replica, in proportion to which they share the rows and each batch."
    )
    sub_models: PositiveInt = Field(
        1, description="Parts that a replica cuts each batch into. Their gradients add up to one step."
    )
    shards_per_epoch: PositiveInt | None = Field(
        None,
        description="Slices of the data per epoch; a round trains one on each replica. Unset, it is the "
        "smallest multiple of replicas that keeps a shard within 500 steps, or 50 with async. "
        "diloco takes a round for every 4 replicas at least, while a shard keeps 16 steps.",
    )
    sync_fraction: Fraction | Literal["auto"] | None = Field(
        None,
        description="The share of an epoch that a round covers, in place of shards_per_epoch. auto tunes it to "
        "communication_share.",
    )
    communication_share: float = Field(
        0.05, gt=0, lt=1, description="The share of a round's time that auto aims to spend outside training steps."
    )
    replay: str | None = Field(
        None, description="The name or folder of an earlier run, whose round lengths auto repeats instead of tuning."
    )
    partitions: PositiveInt = Field(
        1, description="Slices of the weights, each with its own reduce task. It does not change the result."
    )
    sync: Sync = Field(
        "average",
        description="average takes the mean of the replicas, weighted by examples. diloco treats the change "
        "in that mean as a gradient, and takes a Nesterov step. elastic lets each replica keep its own model, drawn "
        "to a consensus. allreduce combines gradients at every step. async applies each shard as it arrives. "
        "From 4 replicas on, the default is diloco. For type torch, it is allreduce.",
    )
    outer_lr: PositiveFloat = Field(0.7, description="The learning rate of diloco's step.")
    outer_momentum: Share = Field(0.9, description="The momentum of diloco's step.")
    moving_rate: Fraction = Field(0.9, description="How far elastic moves the consensus to the replicas' mean.")
    elastic_pull: NonNegativeFloat = Field(
        0.001, description="elastic's regularisation: a gradient gains this times the distance from the consensus."
    )
    average_optimizer_state: bool = Field(False, description="Average the replicas' optimizer states after each round.")
    max_staleness: NonNegativeInt | None = Field(
        None,
        description="The most updates that async applies while one shard is trained. Unset, it is 4 per replica.",
    )
    compression: Compression = Field(
        "none",
        description="The number format in which replicas send their gradients. topk sends only the largest changes, "
        "of the weights too, and keeps the rest for later rounds. It needs sync average, which is then the default.",
    )
    topk_share: float = Field(
        0.125, ge=0.004, le=0.5, description="The share of its values that a replica sends. Twice as many come back."
    )
    error_feedback: bool | None = Field(
        None,
        description="Add what compression rounded away to the replica's next gradient. Unset, only allreduce does.",
    )
    drop_stragglers: bool = Field(False, description="Let a round end without the shards that run late.")
    min_share: float = Field(0.5, gt=0, lt=1, description="The least share of a round's shards that must arrive.")
    straggler_factor: float = Field(
        2.0, gt=1, description="A shard is late at this many times the pace at which min_share last arrived."
    )

    @property
    def mode(self) -> SyncMode:
        return SYNC_MODES[self.sync]

    @classmethod
    def conditions(cls) -> Conditions:
        return {**used_by("sync", {name: mode.keys for name, mode in SYNC_MODES.items()}), **cls.applies_when}

    @model_validator(mode="before")
    @classmethod
    def _choose_sync(cls, given: Any) -> Any:
        replicas = str(given.get("replicas")) if isinstance(given, Mapping) else ""
        is_many = replicas.isdecimal() and int(replicas) >= _FEWEST_REPLICAS_FOR_DILOCO
        return {"sync": "diloco", **given} if is_many and given.get("compression") != "topk" else given

    @field_validator("sync_fraction", mode="wrap")
    @classmethod
    def _explain_fraction(cls, value: Any, check: Any) -> Any:
        try:
            return check(value)
        except ValueError:
            raise ValueError("Use a share above 0 and up to 1, or auto") from None

    @field_validator("replay")
    @classmethod
    def _find_folder(cls, run: str | None, info: ValidationInfo) -> str | None:
        return anchored(run, base_of(info)) if run and "/" in run else run

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        shards = self.shards_per_epoch or self.replicas
        replicas = self.replicas
        if shards < replicas:
            raise ValueError(
                f"shards_per_epoch is {shards}, which leaves some of the {replicas} replicas idle. "
                "Raise it, or lower replicas"
            )
        if self.work_load is not None and len(self.work_load) != replicas:
            raise ValueError(
                f"work_load is {list(self.work_load)}, but replicas is {replicas}. Give one number for each replica"
            )
        if shards % replicas and (self.replicate or self.work_load or self.mode.dispatch is Dispatch.EACH_STEP):
            raise ValueError(
                f"shards_per_epoch is {shards}, but replicate, work_load and allreduce need every replica in every "
                f"round. Make it a multiple of replicas, which is {replicas}"
            )
        if self.mode.dispatch is Dispatch.ON_ARRIVAL and self.sync_fraction == "auto":
            raise ValueError("sync_fraction is auto, but async has no rounds to time. Give a share, or another sync")
        if self.mode.keeps_own_weights and self.error_feedback:
            raise ValueError("error_feedback does nothing with elastic, whose replicas keep exact weights. Remove it")
        if self.is_sparse and self.sync != "average":
            raise ValueError(
                f"compression is topk, but sync is {self.sync}, which learns badly from updates that come late. Set "
                "sync to average, or compression to int8"
            )
        if self.drop_stragglers and self.min_share * replicas > replicas - 1:
            raise ValueError(
                f"drop_stragglers can drop none of {replicas} replicas while min_share is {self.min_share}. "
                "Lower min_share, or raise replicas"
            )
        return self

    @property
    def staleness(self) -> int:
        """The most commits that may come between a shard's start and its arrival."""
        if self.mode.dispatch is not Dispatch.ON_ARRIVAL:
            return 0
        return _STALENESS_PER_REPLICA * self.replicas if self.max_staleness is None else self.max_staleness

    @property
    def is_sparse(self) -> bool:
        return self.compression == "topk"

    @property
    def feeds_errors_back(self) -> bool:
        wanted = self.mode.feeds_errors_back if self.error_feedback is None else self.error_feedback
        return self.is_sparse or (wanted and self.compression != "none")

    @property
    def depends_on_timing(self) -> tuple[str, ...]:
        """The settings under which the weights depend on timing, and so do not repeat."""
        reasons = {
            "sync: async": self.staleness > 0,
            "sync_fraction: auto": self.sync_fraction == "auto" and not self.replay,
            "drop_stragglers": self.drop_stragglers,
        }
        return tuple(reason for reason, holds in reasons.items() if holds)
