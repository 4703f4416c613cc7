"""A whole config, with its model."""

import unicodedata
from typing import Any, Literal

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from shardfit.configs.compute import ComputeConfig
from shardfit.configs.encoder import EncoderConfig
from shardfit.configs.ensemble import ENSEMBLE_DEFAULTS, MEMBERS, for_an_ensemble
from shardfit.configs.metric_names import (
    GATE_METRICS,
    METRICS,
    SKILL,
    Directions,
    has_direction,
    is_lower_better,
    split_metric,
)
from shardfit.configs.own_module import TORCH, TRAINING_DEFAULTS, with_default_sync
from shardfit.configs.parallel import ParallelConfig
from shardfit.configs.retraining import Recipient, RetrainConfig, TrackingConfig
from shardfit.configs.section import (
    ImportName,
    Location,
    Section,
    Share,
    Widths,
    base_of,
    used_by,
)
from shardfit.configs.sql.query import Query
from shardfit.configs.sync_modes import Dispatch
from shardfit.configs.task import TaskConfig
from shardfit.configs.task_types import BUILTIN, TASK_TYPES, ModelKind
from shardfit.configs.training import LAST_EPOCH, ScheduleConfig, TrainingConfig
from shardfit.configs.tuning import TuneConfig
from shardfit.core.errors import did_you_mean


class ModelConfig(Section):
    """The network."""

    applies_when = {
        "bins": ("numeric", ("bins",)),
        **dict.fromkeys(("members", "hidden", "head_hidden"), ("factory", (None,))),
    }

    members: PositiveInt | None = Field(
        None,
        description="Networks in a table's ensemble; null for a plain one. Unset, 4, unless there is hidden, factory, "
        "a pretrained encoder or another kind of task. Ensembles default to hidden [96, 96, 96], gelu and "
        "no dropout.",
    )
    hidden: Widths = Field(
        (256, 256),
        description="A table's hidden widths; [] is linear. Without members, it chooses the plain network and its "
        "defaults.",
    )
    activation: Literal["relu", "gelu", "silu", "elu", "tanh", "maxout"] = Field(
        "relu", description="The hidden layers' activation."
    )
    input_dropout: Share = Field(0.0, description="Dropout on a table's inputs.")
    dropout: Share = Field(0.3, description="Dropout on the hidden layers.")
    numeric: Literal["bins", "standard", "raw"] = Field(
        "bins",
        description="standard scales numbers, and is a factory's default. bins adds piecewise-linear quantile bins "
        "and missing flags. raw does neither.",
    )
    bins: int | None = Field(
        None,
        ge=2,
        le=128,
        description="The most bins per column. Unset, 32, and 512 in all; for ensembles, 128 and 4,096. None with "
        "over 256 numbers.",
    )
    embedding_size: PositiveInt = Field(8, description="The category embedding's size.")
    head_hidden: NonNegativeInt = Field(256, description="The hidden width of a dual task's head; 0 is linear.")
    factory: ImportName | None = Field(
        None, description="Your package.module:function from a task's input and output sizes to a torch.nn.Module."
    )
    import_path: Location | None = Field(
        None, description="Where to find module, factory and loss. Unset, the config's folder."
    )
    init_from: Location | None = Field(
        None, description="A model folder with the starting weights, scaling and vocabularies."
    )
    encoder: EncoderConfig = Field(
        EncoderConfig(), description="The encoder of texts and sentences, which tasks share."
    )


LONGEST_NAME = 80
TEXT_ADAM_RATE = 0.003
TEXT_DEFAULTS = {"batch_size": 32, "max_epochs": 30, "patience": 5}
PRETRAINED_DEFAULTS = {"batch_size": 32, "max_epochs": 5, "schedule": ScheduleConfig(name="linear", warmup_epochs=0.3)}
# A sentence has a label for each token, so a smaller batch is enough. One label is often nearly all of them, and
# unclipped, the large first gradients towards it would hold Adam's steps down for epochs.
_FOR_SENTENCES = {"batch_size": 16, "clip_norm": 1.0}


class Config(Section):
    """A whole training job, checked and with its defaults filled in. It cannot be changed.

    `load_config` makes one from a file or a mapping, and every flow takes one in place of a path.

    Example:
        >>> task = {"type": "classification", "train": "income.csv", "target": "income"}
        >>> config = shardfit.load_config({"name": "income", "tasks": {"income": task}})
        >>> result = shardfit.train(config)
    """

    name: str = Field(description="The model's name, and its folder in the store.")
    store: Location = Field(
        "runs", validate_default=True, description="The folder or fsspec URL for data, checkpoints and models."
    )
    credentials: str | None = Field(
        None,
        pattern=r"^[a-z0-9-]+$",
        description="A Prefect Secret block with the store's and databases' credentials, as a JSON object of "
        "environment variables. Unset, the environment's.",
    )
    seed: int = Field(0, description="Fixes the starting weights, row order and dropout.")
    tasks: dict[str, TaskConfig] = Field(min_length=1, description="What to learn, by name.")
    model: ModelConfig = Field(ModelConfig(), validate_default=True, description="The network.")
    training: TrainingConfig = Field(
        TrainingConfig(), validate_default=True, description="How long and how fast to train."
    )
    parallel: ParallelConfig = Field(ParallelConfig(), description="How the work is cut and folded together.")
    compute: ComputeConfig = Field(ComputeConfig(), description="Where the work runs.")
    retrain: RetrainConfig = Field(
        RetrainConfig(), validate_default=True, description="When a new model replaces the one in use."
    )
    tracking: TrackingConfig = Field(TrackingConfig(), description="Where a run is shown.")
    notify: Recipient | None = Field(
        None, description="Whom retrain alerts: a Prefect notification block, or a $VARIABLE with an Apprise URL."
    )
    tune: TuneConfig = Field(TuneConfig(), description="What `shardfit tune` searches.")

    @property
    def model_kind(self) -> ModelKind:
        """The kind of model, which all the tasks share."""
        return _kind_of(self.tasks)

    def queries(self) -> dict[str, Query]:
        """Return the splits that come from a database, by their dotted keys."""
        queries = {}
        for name, task in self.tasks.items():
            for split, query in task.queries().items():
                queries[f"tasks.{name}.{split}"] = query
        return queries

    def file_locations(self) -> list[str]:
        """List the paths, URLs and globs of all splits of all tasks."""
        locations: list[str] = []
        for task in self.tasks.values():
            for urls in task.files().values():
                locations += urls
        return locations

    @property
    def depends_on_timing(self) -> tuple[str, ...]:
        """The settings under which the weights depend on timing, and so do not repeat."""
        settings = self.parallel.depends_on_timing
        if self.training.max_minutes:
            return (*settings, "max_minutes")
        return settings

    @property
    def names_a_gate_metric(self) -> bool:
        """Whether retrain.metric, which compares a new model with the champion, is set to other than its default."""
        return self.retrain.metric not in (None, self.model_kind.default_metric)

    def named_metrics(self) -> dict[str, str]:
        """Return the metrics that pick the best epoch and decide at the gate, by the keys that name them."""
        named = {"training.monitor": self.training.monitor, "retrain.metric": self.retrain.metric}
        for task, floors in self.retrain.floors.items():
            named |= {f"retrain.floors.{task}.{name}": name for name in floors}
        return {key: split_metric(name, self.tasks)[1] for key, name in named.items() if name and name != LAST_EPOCH}

    @model_validator(mode="before")
    @classmethod
    def _choose_sync(cls, given: Any) -> Any:
        """Make allreduce the default sync mode for a task of type torch."""
        return with_default_sync(given)

    def implies_a_threshold(self, name: str) -> bool:
        """Tell whether a task's threshold is to be tuned for F1: it sets none itself, and is judged by its F1."""
        task = self.tasks[name]
        if "positive" not in task.kind.target_keys or task.threshold is not None:
            return False
        names_of_f1 = ("f1", f"{name}.f1")
        return self.training.monitor in names_of_f1 or self.retrain.metric in names_of_f1

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        """Normalize the name, and refuse one that cannot be a folder's."""
        name = unicodedata.normalize("NFC", name)
        has_plain_signs = all(sign.isalnum() or sign in " ._-" for sign in name)
        if not (name[:1].isalnum() and len(name) <= LONGEST_NAME and has_plain_signs):
            raise ValueError(
                f"Use up to {LONGEST_NAME} letters, digits, spaces, dots, dashes and underscores, with a letter or "
                "digit first"
            )
        return name

    @field_validator("tasks")
    @classmethod
    def _sort_tasks(cls, tasks: dict[str, TaskConfig]) -> dict[str, TaskConfig]:
        """Sort the tasks by name, and refuse type torch beside another task."""
        if len(tasks) > 1 and any(task.type == TORCH for task in tasks.values()):
            raise ValueError("a task of type torch shares no layers with another. Give it a config of its own")
        # The order in which tasks are written must not reach the weights.
        return dict(sorted(tasks.items()))

    @field_validator("model")
    @classmethod
    def _fit_model_to_tasks(cls, model: ModelConfig, info: ValidationInfo) -> ModelConfig:
        """Refuse keys that these tasks have no use for, and fill in the defaults that follow from them."""
        tasks: dict[str, TaskConfig] = info.data.get("tasks", {})
        if tasks:
            _refuse_idle_model_keys(model, tasks)
            _refuse_idle_encoder_keys(model.encoder, tasks)
        imports_code = model.factory or any(task.loss or task.module for task in tasks.values())
        if imports_code and model.import_path is None:
            model = model.model_copy(update={"import_path": str(base_of(info).absolute())})
        model = _with_members(model, tasks)
        has_table = any(task.kind.inputs.is_table for task in tasks.values())
        if model.factory and has_table and not model.bins:
            return model.with_defaults({"numeric": "standard"})
        return model

    @field_validator("training")
    @classmethod
    def _fit_training_to_model(cls, training: TrainingConfig, info: ValidationInfo) -> TrainingConfig:
        """Check the metrics and optimizers against the model, and fill in its defaults."""
        if not {"tasks", "model"} <= info.data.keys():
            return training
        tasks = info.data["tasks"]
        model = info.data["model"]
        if training.directions and not _kind_of(tasks).has_custom_metrics:
            raise ValueError("directions does nothing without type torch. Remove it")
        if fixed := training.directions.keys() & {"loss", SKILL}:
            raise ValueError(f"directions names {min(fixed)!r}, whose direction is fixed. Remove it")
        if training.monitor not in (None, LAST_EPOCH):
            _check_metric("monitor", training.monitor, tasks, training.directions, METRICS, f", or {LAST_EPOCH}")
        optimizers = [training.optimizer, *(part.optimizer for part in training.parts.values())]
        if not model.members and any(each.name == "muon" for each in optimizers):
            raise ValueError("optimizer.name is 'muon', which needs an ensemble. Set model.members, or use adamw")
        return _with_training_defaults(training, model, tasks)

    @field_validator("compute")
    @classmethod
    def _fit_compute_to_job(cls, compute: ComputeConfig, info: ValidationInfo) -> ComputeConfig:
        """Refuse keys that the sync mode or the tasks have no use for."""
        parallel = info.data.get("parallel")
        if compute.route != "auto" and parallel and parallel.mode.dispatch is not Dispatch.EACH_STEP:
            raise ValueError(
                f"route is {compute.route!r}, but it does nothing unless parallel.sync is allreduce. Remove it"
            )
        tasks = info.data.get("tasks", {})
        if "loaders" in compute.changed_keys() and any(task.type != TORCH for task in tasks.values()):
            raise ValueError(f"loaders is {compute.loaders}, but it does nothing without type torch. Remove it")
        return compute

    @field_validator("retrain")
    @classmethod
    def _fit_gate_to_tasks(cls, retrain: RetrainConfig, info: ValidationInfo) -> RetrainConfig:
        """Check the gate's metric and floors, and fill in the default metric."""
        if not (tasks := info.data.get("tasks")):
            return retrain
        kind = _kind_of(tasks)
        directions = info.data["training"].directions if "training" in info.data else {}
        if retrain.metric is not None:
            _check_metric("metric", retrain.metric, tasks, directions, GATE_METRICS)
        for task, floors in retrain.floors.items():
            _check_floors(task, floors, tasks, directions)
        if retrain.metric is None and kind.default_metric:
            return retrain.model_copy(update={"metric": kind.default_metric})
        return retrain


def _kind_of(tasks: dict[str, TaskConfig]) -> ModelKind:
    """Return the tasks' kind of model. There are no tasks where they failed their own checks."""
    return next((task.kind.model for task in tasks.values()), BUILTIN)


def _check_floors(task: str, floors: dict[str, float], tasks: dict[str, TaskConfig], directions: Directions) -> None:
    """Check one task's floors, which are the worst scores with which a model may be promoted, by metric.

    Refuse an unknown task or metric, and a floor above 1 where 1 is the best. A metric of the user's module needs only
    a known direction.
    """
    if task not in tasks:
        raise ValueError(f"floors names {task!r}, which is no task.{did_you_mean(task, tasks)} Name a task")
    if _kind_of(tasks).has_custom_metrics:
        for name in floors:
            _check_metric(f"floors.{task}", name, tasks, directions, ())
        return
    if unknown := floors.keys() - set(GATE_METRICS):
        raise ValueError(f"floors.{task} names {min(unknown)!r}. Use one of {', '.join(GATE_METRICS)}")
    for name, floor in floors.items():
        if floor > 1 and not is_lower_better(name):
            raise ValueError(f"floors.{task}.{name} is {floor:g}, and 1 is the best. Write 90% as 0.9")


def _refuse_idle_model_keys(model: ModelConfig, tasks: dict[str, TaskConfig]) -> None:
    """Refuse keys of `model` that none of the tasks uses."""
    keys = {name: each.inputs.model_keys for name, each in TASK_TYPES.items()}
    for key, (_, types) in used_by("type", keys).items():
        if key in model.changed_keys() and not any(task.type in types for task in tasks.values()):
            raise ValueError(f"{key} does nothing without a task of type {' or '.join(map(str, types))}. Remove it")
    network_keys = set(model.changed_keys()) - {"import_path", "init_from"}
    if network_keys and not _kind_of(tasks).builds_network:
        raise ValueError(
            f"{min(network_keys)} does nothing for type torch. Remove it, and pass any to the module's options"
        )


def _refuse_idle_encoder_keys(encoder: EncoderConfig, tasks: dict[str, TaskConfig]) -> None:
    """Refuse keys of the built-in encoder where the tasks do not run it."""
    changed = set(encoder.changed_keys())
    if encoder.pretrained or not changed:
        return
    if all(task.kind.inputs.is_table for task in tasks.values()):
        raise ValueError(f"encoder.{min(changed)} does nothing for the text columns of a table. Remove it")
    has_sentences = any(task.kind.inputs.is_sentence for task in tasks.values())
    rnn_keys = changed - {"ngram_size"}
    if rnn_keys and encoder.ngram_size and not has_sentences:
        raise ValueError(
            f"encoder.{min(rnn_keys)} does nothing, since text tasks on their own use only n-grams. "
            "Remove it, or set encoder.ngram_size to 0 to use the RNN"
        )


def _with_training_defaults(
    training: TrainingConfig, model: ModelConfig, tasks: dict[str, TaskConfig]
) -> TrainingConfig:
    """Fill in the training defaults that suit the model, by the first of these cases that applies.

    The cases are the user's own module (type torch), a pretrained encoder, an ensemble, a plain network for tables,
    which keeps the fields' defaults, and the built-in encoder for text.
    """
    kind = _kind_of(tasks)
    # A total batch size takes the place of any default for one replica.
    batch_default = {"batch_size": None} if training.total_batch_size else {}
    if not kind.builds_network:
        training = training.with_defaults(TRAINING_DEFAULTS | batch_default)
        return training.model_copy(update={"monitor": training.monitor or kind.default_metric})
    if model.encoder.pretrained:
        defaults: dict[str, Any] = dict(PRETRAINED_DEFAULTS)
        if any(task.kind.inputs.is_sentence for task in tasks.values()):
            defaults |= _FOR_SENTENCES
        return training.with_defaults(defaults | batch_default)
    if model.members:
        return for_an_ensemble(training)
    if all(task.kind.inputs.is_table for task in tasks.values()):
        return training
    return training.with_adam_rate(TEXT_ADAM_RATE).with_defaults(TEXT_DEFAULTS | batch_default)


def _with_members(model: ModelConfig, tasks: dict[str, TaskConfig]) -> ModelConfig:
    """Choose between an ensemble and a plain network, and fill in an ensemble's defaults.

    `members` is the ensemble's size. Tasks that are all on tables get one, unless the config sets a factory, a
    pretrained encoder or `hidden`. A stored model that lacks `members` is a plain network, so this default cannot be
    the field's.
    """
    non_tables = [name for name, task in tasks.items() if not task.kind.inputs.is_table]
    if model.members and non_tables:
        raise ValueError(f"members is {model.members}, but the task {non_tables[0]!r} is no table's. Remove members")
    chooses_network = model.factory or model.encoder.pretrained or "hidden" in model.model_fields_set
    if not non_tables and not chooses_network:
        model = model.with_defaults({"members": MEMBERS})
    return model.with_defaults(ENSEMBLE_DEFAULTS) if model.members else model


def _check_metric(
    key: str,
    name: str | None,
    tasks: dict[str, TaskConfig],
    directions: Directions,
    known: tuple[str, ...],
    other_choices: str = "",
) -> None:
    """Refuse a metric that is not `known`. A module's own metric may have any name, but needs a direction."""
    metric = split_metric(name or "", tasks)[1]
    if _kind_of(tasks).has_custom_metrics:
        if not has_direction(metric, directions):
            raise ValueError(
                f"{key} names {metric!r}, which does not tell whether more is better. Set training.directions to "
                f"{{{metric}: higher}} or {{{metric}: lower}}"
            )
    elif metric not in known:
        raise ValueError(
            f"{key} is {name!r}. Use one of {', '.join(known)}, with a task's name and a dot "
            f"in front if it is to follow one task{other_choices}"
        )
