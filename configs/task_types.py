"""What each value of a task's `type` means: a kind of inputs paired with a kind of target.

Their classes are given by name, so that checking a config does not wait for PyTorch to import.
"""

from dataclasses import dataclass, replace
from pkgutil import resolve_name
from typing import Any


@dataclass(frozen=True)
class Inputs:
    """A kind of inputs. A `layout` converts its rows, a `corpus` is fitted to them, and a `branch` has its layers."""

    layout: str
    corpus: str
    branch: str
    # The keys of a task and of `model` that it uses, of those that some kind has no use for.
    task_keys: tuple[str, ...]
    model_keys: tuple[str, ...]
    is_table: bool = False
    is_sentence: bool = False
    has_heads: bool = False

    def load(self, part: str) -> Any:
        """Import the class that the field `part` names: "layout", "corpus" or "branch"."""
        return resolve_name(getattr(self, part))


@dataclass(frozen=True)
class ModelKind:
    """A kind of model. `trainer` names its class with the protocol `Kind`, and `address` the class that loads it."""

    trainer: str
    address: str
    # What picks the best epoch and decides at the gate, unless the config names a metric. None stands for the skill.
    default_metric: str | None = None
    # Whether shardfit builds the network from the `model` section. If not, a stored model needs the user's code.
    builds_network: bool = True
    # Whether metrics may have any name and range, since the user's code defines them.
    has_custom_metrics: bool = False
    # Whether replicas are averaged several times an epoch, because deep networks drift apart sooner.
    needs_short_rounds: bool = False


BUILTIN = ModelKind("shardfit.kinds.builtin.kind:BuiltinKind", "shardfit.serving.trained_model:ModelAddress")
MODULE = ModelKind(
    "shardfit.kinds.module.kind:ModuleKind",
    "shardfit.serving.module_model:ModuleAddress",
    default_metric="loss",
    builds_network=False,
    has_custom_metrics=True,
    needs_short_rounds=True,
)


@dataclass(frozen=True)
class TaskType:
    """A value of a task's `type`.

    `target` names a subclass of `Target`. If it `predicts_numbers`, its column is read as numbers, not labels.
    """

    inputs: Inputs
    target: str
    predicts_numbers: bool = False
    # The keys of a task that its target uses, of those that some kind has no use for.
    target_keys: tuple[str, ...] = ()
    model: ModelKind = BUILTIN

    def load_target(self) -> Any:
        """Import the class that `target` names."""
        return resolve_name(self.target)


TABLE = Inputs(
    layout="shardfit.data.columns.layout:Layout",
    corpus="shardfit.kinds.builtin.corpora:TableCorpus",
    branch="shardfit.learning.networks.branches:TableBranch",
    task_keys=("text", "ignore", "categorical", "key", "group", "time", "refit", "drop_unlabelled"),
    model_keys=("members", "hidden", "numeric", "bins", "embedding_size", "input_dropout", "encoder"),
    is_table=True,
)
TABLE_WITH_LABEL_LISTS = replace(
    TABLE,
    layout="shardfit.data.columns.label_lists:LabelListLayout",
    corpus="shardfit.kinds.builtin.corpora:LabelListCorpus",
)
TEXT = Inputs(
    layout="shardfit.data.columns.layout:TextLayout",
    corpus="shardfit.kinds.builtin.corpora:TextCorpus",
    branch="shardfit.learning.networks.branches:TextBranch",
    task_keys=("text", "key", "group", "time", "refit", "drop_unlabelled"),
    model_keys=("encoder",),
)
SENTENCE = Inputs(
    layout="shardfit.data.columns.layout:SentenceLayout",
    corpus="shardfit.kinds.builtin.corpora:Corpus",
    branch="shardfit.learning.networks.branches:TagBranch",
    task_keys=("inference",),
    model_keys=("encoder",),
    is_sentence=True,
)
SENTENCE_WITH_HEADS = replace(
    SENTENCE,
    branch="shardfit.learning.networks.branches:DualBranch",
    model_keys=("encoder", "head_hidden"),
    has_heads=True,
)

# A user's module reads its own files and has its own loss, so there is no class to name.
FILES = Inputs(
    layout="",
    corpus="",
    branch="",
    task_keys=("module", "options", "depends", "holdout", "stream_files"),
    model_keys=(),
)

_CLASS_KEYS = ("row_weight", "threshold", "positive")
_NUMBER_KEYS = ("row_weight", "quantiles")

TASK_TYPES = {
    "classification": TaskType(TABLE, "shardfit.learning.targets.classes:ClassTarget", target_keys=_CLASS_KEYS),
    "regression": TaskType(
        TABLE, "shardfit.learning.targets.numbers:NumberTarget", predicts_numbers=True, target_keys=_NUMBER_KEYS
    ),
    "multilabel": TaskType(
        TABLE_WITH_LABEL_LISTS,
        "shardfit.learning.targets.label_sets:LabelSetTarget",
        target_keys=("row_weight", "threshold"),
    ),
    "text": TaskType(TEXT, "shardfit.learning.targets.classes:ClassTarget", target_keys=_CLASS_KEYS),
    "tagging": TaskType(SENTENCE, "shardfit.learning.targets.tags:TagTarget"),
    "dual": TaskType(SENTENCE_WITH_HEADS, "shardfit.learning.targets.tags:TagTarget"),
    "torch": TaskType(FILES, "", model=MODULE),
}
