"""The settings of scheduled retraining, and of where a run is shown."""

from pydantic import Field, PositiveInt

from shardfit.configs.section import Location, Section, Share


class RetrainConfig(Section):
    """How `retrain` decides. `train` reads none of it."""

    warm_start: bool = Field(False, description="Start from the champion's weights instead of from scratch.")
    metric: str | None = Field(
        None,
        description="What challenger and champion are compared on, such as accuracy, or TASK.accuracy for one task. "
        "Unset, it is the skill, which is 0 for a constant prediction and 1 for a perfect one.",
    )
    margin: float = Field(
        0.0, description="How much better than the champion a challenger must be. Below 0, it may be that much worse."
    )
    floors: dict[str, dict[str, float]] = Field(
        {},
        description="The worst that each task may score, as in {TASK: {accuracy: 0.8}}. For loss, rmse and mae "
        "that is the most.",
    )
    min_skill: Share = Field(0.01, description="The least skill that counts as better than a constant prediction.")
    keep: PositiveInt = Field(
        5, description="How many of the newest versions, and of retrain's runs, stay in the store."
    )


class TrackingConfig(Section):
    """Where a run is shown. Changing these settings never starts a new run."""

    report: bool = Field(True, description="Write report.html into the run's folder at the end of training.")
    artifacts: bool = Field(True, description="Show progress, metrics and decisions as Prefect artifacts.")
    mlflow: str | None = Field(
        None, min_length=1, description="The tracking URI of an MLflow server or database to log to."
    )
    tensorboard: Location | None = Field(None, description="A folder to write TensorBoard's event files to.")
