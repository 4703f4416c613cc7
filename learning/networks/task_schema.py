"""What was learnt from a task's training rows, and what a model must know of the task's settings."""

from typing import Annotated, Any

from pydantic import Field, SerializeAsAny, ValidationInfo, field_validator

from shardfit.configs.reading import ReadConfig
from shardfit.configs.task import TaskConfig, TaskTypeName
from shardfit.configs.task_types import TASK_TYPES, TaskType
from shardfit.core.records import Record
from shardfit.learning.inputs.pretrained import SubwordFeatures
from shardfit.learning.inputs.table_features import Features
from shardfit.learning.inputs.text_columns import TextTableFeatures
from shardfit.learning.inputs.text_features import WordFeatures
from shardfit.learning.metrics.tallies import Tuning
from shardfit.learning.targets.base import Target

AnyFeatures = Features | TextTableFeatures | WordFeatures | SubwordFeatures


class TaskSettings(Record):
    """The part of a task's config that prediction needs. It names no file."""

    type: TaskTypeName
    target: str | None
    text: str | None
    inference: str
    drop_unlabelled: bool
    read: ReadConfig
    row_weight: str | None = None

    @property
    def kind(self) -> TaskType:
        """The description of the task's type, which names its kinds of inputs and of target."""
        return TASK_TYPES[self.type]

    @property
    def sole_text(self) -> str | None:
        """The text column, if that is the task's only input. A task's config has a property of the same name."""
        return self.text

    @classmethod
    def of(cls, task: TaskConfig) -> "TaskSettings":
        """Pick these settings out of a task's config."""
        values = {key: getattr(task, key) for key in cls.model_fields}
        values["text"] = task.sole_text
        return cls(**values)


class TaskSchema(Record):
    """All that a model knows of a task: its settings, its fitted inputs and its fitted target."""

    settings: TaskSettings
    features: Annotated[AnyFeatures, Field(discriminator="kind")]
    target: SerializeAsAny[Target]

    def tuned(self, tuning: Tuning) -> "TaskSchema":
        """Return a copy whose target has these thresholds or shifts."""
        return self.model_copy(update={"target": self.target.tuned(tuning)}) if tuning else self

    @field_validator("target", mode="before")
    @classmethod
    def _read_as_its_kind(cls, target: Any, info: ValidationInfo) -> Any:
        """Parse the target as the subclass that the task's type names."""
        if "settings" not in info.data:
            return target
        return info.data["settings"].kind.load_target().model_validate(target)
