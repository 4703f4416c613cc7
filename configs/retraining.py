"""The settings of scheduled retraining, and of where a run is shown."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, PositiveInt, ValidationInfo, field_validator, model_validator

from shardfit.configs.section import Location, Section, Share, Words, base_of
from shardfit.core.locations import anchored
from shardfit.core.spans import Length, Unit

# The forms of an MLflow URI that hold a relative path. `databricks` is no folder.
_MLFLOW_PATH = re.compile(r"(sqlite(?:\+\w+)?:///|file:|(?!databricks(?:-uc)?$))([^/:][^:]*)")
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)\}")
_BLOCK = re.compile(r"([a-z0-9-]+/)?[a-z0-9-]+")


def variable_in(notify: str) -> str | None:
    """Name the environment variable that `notify` stands for, unless it names a Prefect block."""
    found = _VARIABLE.fullmatch(notify)
    return found[1] or found[2] if found else None


def _check_recipient(notify: str) -> str:
    if not (variable_in(notify) or _BLOCK.fullmatch(notify)):
        raise ValueError(
            "give the name of a Prefect notification block, such as ml-team, or the variable that holds an Apprise "
            "URL, such as $ALERT_URL. The URL itself is a secret, and a config is stored"
        )
    return notify


Recipient = Annotated[str, AfterValidator(_check_recipient)]


class RetrainConfig(Section):
    """How `retrain` decides. `predict` uses the limits of the data checks too, and `train` reads none of it."""

    warm_start: bool = Field(False, description="Start from the champion's weights instead of from scratch.")
    incremental: bool = Field(
        False,
        description="Update the champion with the new rows and a sample of old ones. A night trains from scratch, and "
        "says why, if history, columns or settings have changed, or the updates have fallen behind.",
    )
    metric: str | None = Field(
        None,
        description="What challenger and champion are compared on, such as accuracy, or TASK.accuracy for one task. "
        "Unset, it is the skill, which is 0 for a constant prediction and 1 for a perfect one.",
    )
    margin: float | None = Field(
        None,
        description="How much better than the champion a challenger must be on the dev rows. Below 0, it may be that "
        "much worse. Unset, it must only not be clearly worse.",
    )
    approval: Literal["automatic", "manual"] = Field(
        "automatic", description="With manual, a challenger that passes the gate waits for `shardfit approve`."
    )
    floors: dict[str, dict[str, float]] = Field(
        {},
        description="The worst that each task may score, as in {TASK: {accuracy: 0.8}}. For loss, rmse, mae and "
        "pinball that is the most.",
    )
    segments: Words = Field(
        (),
        description="Columns, such as region, whose values are each scored on their own. A challenger that is clearly "
        "worse in one is rejected.",
    )
    min_skill: Share = Field(0.01, description="The least skill that counts as better than a constant prediction.")
    min_kept_rows: Share = Field(0.5, description="The data must have at least this share of the champion's rows.")
    max_scale_change: float = Field(
        1.8, gt=1, description="The factor by which a column or the target may grow or shrink, if it was steady so far."
    )
    max_seasonal_change: float = Field(
        8.0,
        gt=1,
        description="The same for a column that follows a season or a trend. A value counts as extreme if it is this "
        "many times the largest so far.",
    )
    max_seasonal_target_change: float = Field(
        4.0, gt=1, description="The factor by which a seasonal target may differ from the champion's predictions."
    )
    max_missing_rise: float = Field(0.4, gt=0, le=1, description="How far a column's share of missing values may rise.")
    max_unseen_share: float = Field(
        0.8, gt=0, le=1, description="The share of a file's categories or words that may be unlike the champion's."
    )
    unchecked: Words = Field((), description="Columns that the data checks skip.")
    keep: PositiveInt = Field(
        5, description="How many of the newest versions, and of retrain's runs, stay in the store."
    )
    stale_after: str | None = Field(
        None, description="The age, such as 14d, from which the report and notify call the champion stale."
    )

    @field_validator("stale_after", mode="before")
    @classmethod
    def _check_age(cls, age: object) -> object:
        length = Length.parse(age)
        if age is not None and not (length and length.unit is Unit.SECONDS):
            raise ValueError("Give a time with its unit, such as 36h, 14d or 2w")
        return age

    @model_validator(mode="after")
    def _take_one_start(self) -> Self:
        if self.warm_start and self.incremental:
            raise ValueError("warm_start trains on all rows, and incremental on the new ones. Set only one of them")
        return self


class TrackingConfig(Section):
    """Where a run is shown. Changing these settings never starts a new run."""

    report: bool = Field(True, description="Write report.html into the run's folder at the end of training.")
    artifacts: bool = Field(True, description="Show progress, metrics and decisions as Prefect artifacts.")
    mlflow: str | None = Field(
        None,
        min_length=1,
        description="The tracking URI of an MLflow server, database or folder, to log runs and register versions in.",
    )
    tensorboard: Location | None = Field(None, description="A folder to write TensorBoard's event files to.")

    @field_validator("mlflow")
    @classmethod
    def _anchor_mlflow(cls, uri: str | None, info: ValidationInfo) -> str | None:
        """Or a rollback from another folder would move the alias of a new, empty registry there."""
        found = _MLFLOW_PATH.fullmatch(uri or "")
        return found[1] + anchored(found[2], base_of(info)) if found else uri
