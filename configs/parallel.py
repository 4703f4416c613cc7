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
    """How the work is split among replicas, and how their results are combined. These settings change the weights."""

    applies_when = {
        "min_share": ("drop_stragglers", (True,)),
        "straggler_factor": ("drop_stragglers", (True,)),
        "shards_per_epoch": ("sync_fraction", (None,)),
        "communication_share": ("sync_fraction", ("auto",)),
        "replay": ("sync_fraction", ("auto",)),
        "error_feedback": ("compression", ("bf16", "fp16", "int8")),
        "topk_share": ("compression", ("topk",)),
    }

    replicas: PositiveInt = Field(2, description="Model copies that train side by side, each with its own optimizer.")
    replicate: bool = Field(False, description="Let every replica see all rows in each epoch.")
    work_load: tuple[PositiveFloat, ...] | None = Field(
        None, description="Each replica's relative share of the rows and batches."
    )
    sub_models: PositiveInt = Field(1, description="Parts of a batch whose gradients add up to one step.")
    shards_per_epoch: PositiveInt | None = Field(
        None,
        description="Slices of an epoch; a round trains one per replica. Unset, each has at most 500 steps (async: "
        "50). diloco adds rounds: one per 4 replicas, down to 16 steps.",
    )
    sync_fraction: Fraction | Literal["auto"] | None = Field(
        None, description="A round's share of an epoch, instead of shards_per_epoch. auto tunes it."
    )
    communication_share: float = Field(
        0.05, gt=0, lt=1, description="The share of time outside training steps that auto aims for."
    )
    replay: str | None = Field(None, description="An earlier run, by name or folder, whose round lengths auto repeats.")
    partitions: PositiveInt = Field(
        1, description="Slices of the weights, reduced in parallel. The result is the same."
    )
    sync: Sync = Field(
        "average",
        description="average takes the replicas' mean; diloco adds outer momentum; elastic draws replicas to a "
        "consensus; allreduce combines every step's gradients; async applies shards on arrival. The "
        "default is diloco from 4 replicas, and allreduce for type torch.",
    )
    outer_lr: PositiveFloat = Field(0.7, description="diloco's learning rate.")
    outer_momentum: Share = Field(0.9, description="diloco's Nesterov momentum.")
    moving_rate: Fraction = Field(0.9, description="How far elastic's consensus moves to the replicas' mean.")
    elastic_pull: NonNegativeFloat = Field(0.001, description="How strongly elastic pulls replicas to the consensus.")
    average_optimizer_state: bool = Field(False, description="Average the optimizer states after each round.")
    max_staleness: NonNegativeInt | None = Field(
        None, description="The most async updates while one shard trains. Unset, 4 per replica."
    )
    compression: Compression = Field(
        "none", description="How gradients are sent. topk sends the largest changes first, and implies sync average."
    )
    topk_share: float = Field(0.125, ge=0.004, le=0.5, description="The share of values sent. Twice as many come back.")
    error_feedback: bool | None = Field(
        None, description="Add compression's rounding error to the next gradient. Unset, only allreduce does."
    )
    drop_stragglers: bool = Field(False, description="End a round without its late shards.")
    min_share: float = Field(0.5, gt=0, lt=1, description="The share of a round's shards that must arrive.")
    straggler_factor: float = Field(
        2.0, gt=1, description="A shard is late at this multiple of the time that min_share last took."
    )

    @property
    def mode(self) -> SyncMode:
        """The sync mode that `sync` names."""
        return SYNC_MODES[self.sync]

    @classmethod
    def conditions(cls) -> Conditions:
        """Return the keys that have an effect only under some values of another, with those of each sync mode."""
        return {**used_by("sync", {name: mode.keys for name, mode in SYNC_MODES.items()}), **cls.applies_when}

    @model_validator(mode="before")
    @classmethod
    def _choose_sync(cls, given: Any) -> Any:
        """Make diloco the default for many replicas."""
        if not isinstance(given, Mapping):
            return given
        replicas = str(given.get("replicas"))
        is_many = replicas.isdecimal() and int(replicas) >= _FEWEST_REPLICAS_FOR_DILOCO
        if is_many and given.get("compression") != "topk":
            return {"sync": "diloco", **given}
        return given

    @field_validator("sync_fraction", mode="wrap")
    @classmethod
    def _explain_fraction(cls, value: Any, check: Any) -> Any:
        """Give one error for a bad sync_fraction, in place of one for each of its two types."""
        try:
            return check(value)
        except ValueError:
            raise ValueError("Use a share above 0 and up to 1, or auto") from None

    @field_validator("replay")
    @classmethod
    def _find_folder(cls, run: str | None, info: ValidationInfo) -> str | None:
        """Make `replay` absolute if it is a folder, and leave a run's name as it is."""
        return anchored(run, base_of(info)) if run and "/" in run else run

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        """Refuse keys that are each valid, but cannot work together."""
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
        needs_full_rounds = self.replicate or self.work_load or self.mode.dispatch is Dispatch.EACH_STEP
        if needs_full_rounds and shards % replicas != 0:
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
        """The most updates of the global weights that may happen while one shard trains.

        It is 0 unless the mode applies each shard's result as it arrives, as async does.
        """
        if self.mode.dispatch is not Dispatch.ON_ARRIVAL:
            return 0
        return _STALENESS_PER_REPLICA * self.replicas if self.max_staleness is None else self.max_staleness

    @property
    def is_sparse(self) -> bool:
        """Whether only the largest changes are sent."""
        return self.compression == "topk"

    @property
    def feeds_errors_back(self) -> bool:
        """Whether what compression drops is added to the replica's next gradient."""
        if self.is_sparse:
            return True
        if self.compression == "none":
            return False
        return self.mode.feeds_errors_back if self.error_feedback is None else self.error_feedback

    @property
    def depends_on_timing(self) -> tuple[str, ...]:
        """The settings under which the weights depend on timing, and so do not repeat."""
        reasons = {
            "sync: async": self.staleness > 0,
            "sync_fraction: auto": self.sync_fraction == "auto" and not self.replay,
            "drop_stragglers": self.drop_stragglers,
        }
        return tuple(reason for reason, holds in reasons.items() if holds)
