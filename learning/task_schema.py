"""What was learnt from a task's training rows, and what a model must know of the task's settings."""

from typing import Annotated

from pydantic import Field

from shardfit.configs.reading import ReadConfig
from shardfit.configs.schema import TaskConfig, TaskType
from shardfit.learning.features import Features
from shardfit.learning.pretrained import SubwordFeatures
from shardfit.learning.records import Record
from shardfit.learning.tagging import TagTarget
from shardfit.learning.targets import ClassTarget, NumberTarget
from shardfit.learning.text_features import WordFeatures

AnyFeatures = Features | WordFeatures | SubwordFeatures
AnyTarget = ClassTarget | NumberTarget | TagTarget


class TaskSettings(Record):
    """The part of a task's config that prediction needs. It names no file."""

    type: TaskType
    target: str | None
    text: str | None
    inference: str
    drop_unlabelled: bool
    read: ReadConfig

    @classmethod
    def of(cls, task: TaskConfig) -> "TaskSettings":
        return cls(**{key: getattr(task, key) for key in cls.model_fields})


class TaskSchema(Record):
    settings: TaskSettings
    features: Annotated[AnyFeatures, Field(discriminator="kind")]
    target: Annotated[AnyTarget, Field(discriminator="type")]
