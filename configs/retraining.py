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
    if found is None:
        return None
    return found[1] or found[2]


def _check_recipient(notify: str) -> str:
    """Refuse a `notify` that is neither an environment variable nor the name of a Prefect block."""
    if not (variable_in(notify) or _BLOCK.fullmatch(notify)):
        raise ValueError(
            "give the name of a Prefect notification block, such as ml-team, or the variable that holds an Apprise "
            "URL, such as $ALERT_URL. The URL itself is a secret, and a config is stored"
        )
    return notify


Recipient = Annotated[str, AfterValidator(_check_recipient)]


class RetrainConfig(Section):
    """How `retrain` decides. `predict` uses the limits of the data checks too, and `train` reads none of it."""

    warm_start: bool = Field(False, description="Start from the champion's weights.")
    incremental: bool = Field(
        False,
        description="Update the champion with new rows and a sample of old ones. Changed history, columns or "
        "settings, or lagging updates, force full training.",
    )
    metric: str | None = Field(
        None,
        description="The gate's METRIC or TASK.METRIC. Unset, skill: 0 for a constant prediction, 1 for a perfect one.",
    )
    margin: float | None = Field(
        None,
        description="The lead a challenger needs on the dev rows; it may be negative. Unset, it must not be clearly "
        "worse.",
    )
    approval: Literal["automatic", "manual"] = Field(
        "automatic", description="automatic promotes a passing challenger; manual waits for `shardfit approve`."
    )
    floors: dict[str, dict[str, float]] = Field(
        {},
        description="The worst allowed scores: {TASK: {accuracy: 0.8}}. For loss, rmse, mae and pinball, the highest.",
    )
    segments: Words = Field(
        (), description="Columns whose values are scored separately. Being clearly worse in one rejects a challenger."
    )
    min_skill: Share = Field(0.01, description="The least skill that beats a constant prediction.")
    min_kept_rows: Share = Field(0.5, description="The fewest rows, as a share of the champion's.")
    max_scale_change: float = Field(1.8, gt=1, description="The factor by which a steady column or target may change.")
    max_seasonal_change: float = Field(
        8.0, gt=1, description="The same for seasonal or trending columns, and for one value over the largest so far."
    )
    max_seasonal_target_change: float = Field(
        4.0,
        gt=1,
        description="The same for a seasonal target, against the champion's predictions, and for the champion's "
        "error where a rare target value has become common, also in a module's items.",
    )
    max_missing_rise: float = Field(0.4, gt=0, le=1, description="How far a column's missing share may rise.")
    max_unseen_share: float = Field(
        0.8, gt=0, le=1, description="The share of a file's categories or words that may be new."
    )
    unchecked: Words = Field((), description="Columns that the data checks skip.")
    keep: PositiveInt = Field(5, description="How many versions and nightly runs to keep.")
    stale_after: str | None = Field(None, description="The age, such as 14d, at which the champion is reported stale.")

    @field_validator("stale_after", mode="before")
    @classmethod
    def _check_age(cls, age: object) -> object:
        """Refuse a `stale_after` that is no length of time with a unit."""
        length = Length.parse(age)
        if age is not None and not (length and length.unit is Unit.SECONDS):
            raise ValueError("Give a time with its unit, such as 36h, 14d or 2w")
        return age

    @model_validator(mode="after")
    def _refuse_two_kinds_of_start(self) -> Self:
        if self.warm_start and self.incremental:
            raise ValueError("warm_start trains on all rows, and incremental on the new ones. Set only one of them")
        return self


class TrackingConfig(Section):
    """Where a run is shown. Changing these settings never starts a new run."""

    report: bool = Field(True, description="Write report.html into the run's folder.")
    artifacts: bool = Field(True, description="Publish progress, metrics and decisions as Prefect artifacts.")
    mlflow: str | None = Field(None, min_length=1, description="An MLflow tracking URI, for runs and versions.")
    tensorboard: Location | None = Field(None, description="A folder for TensorBoard's event files.")

    @field_validator("mlflow")
    @classmethod
    def _anchor_mlflow(cls, uri: str | None, info: ValidationInfo) -> str | None:
        """Make a relative path in the URI absolute.

        Otherwise a rollback from another folder would move the alias of a new, empty registry there.
        """
        found = _MLFLOW_PATH.fullmatch(uri or "")
        if found is None:
            return uri
        scheme, path = found.groups()
        return f"{scheme}{anchored(path, base_of(info))}"
