"""A whole config, with its tasks and its model."""

import unicodedata
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from shardfit.configs.compute import ComputeConfig
from shardfit.configs.encoder import EncoderConfig
from shardfit.configs.ensemble import ENSEMBLE_DEFAULTS, MEMBERS, for_an_ensemble
from shardfit.configs.metric_names import GATE_METRICS, METRICS, has_direction, is_lower_better
from shardfit.configs.own_module import TORCH, TRAINING_DEFAULTS, with_default_sync
from shardfit.configs.parallel import ParallelConfig
from shardfit.configs.reading import ReadConfig, SentenceFormat
from shardfit.configs.retraining import RetrainConfig, TrackingConfig
from shardfit.configs.section import (
    Conditions,
    ImportName,
    Levels,
    Location,
    Locations,
    MaybeLocations,
    OneOf,
    Section,
    Share,
    Widths,
    Word,
    Words,
    base_of,
    used_by,
)
from shardfit.configs.sync_modes import Dispatch
from shardfit.configs.task_types import TABLE_WITH_LABEL_LISTS, TASK_TYPES, TaskType
from shardfit.configs.threshold import Threshold
from shardfit.configs.training import LAST_EPOCH, ScheduleConfig, TrainingConfig
from shardfit.core.errors import did_you_mean
from shardfit.core.locations import redacted_within

TaskTypeName = Annotated[str, OneOf(TASK_TYPES)]


class TaskConfig(Section):
    """One thing to learn."""

    applies_when = {"dev_fraction": ("dev", (None,))}

    type: TaskTypeName = Field(
        description="What is predicted: a class, a number or several labels for a row of a table, a class for a text, "
        "a label for each token (tagging, also called basic), or a label for each token given its head (dual). "
        "With torch, your own module decides."
    )
    module: ImportName | None = Field(
        None, description="For type torch, your torch.nn.Module class, as package.module:Class."
    )
    options: dict[str, JsonValue] = Field({}, description="The keyword arguments of module.")
    depends: MaybeLocations = Field(
        (), description="Other files that module reads, such as a vocabulary. An edit to one starts a new run."
    )
    train: Locations = Field(description="The training data: a path or fsspec URL, a glob, or a list of them.")
    target: str | None = Field(
        None,
        description="The column to predict. For CoNLL-U it is a field, such as upos or deprel. For CoNLL columns "
        "it is a number, counted from 1, and may be left out.",
    )
    text: str | tuple[str, ...] | None = Field(
        None,
        description="The column that holds the text of a text task. In a table, the columns to read as free text; "
        "unset, they are those whose values are phrases that rarely repeat.",
    )
    dev: Locations | None = Field(
        None, description="The data that picks the best epoch. Unset, a share of train is held out."
    )
    test: Locations | None = Field(None, description="Data that is scored once, with the saved model.")
    dev_fraction: Share = Field(
        0.1,
        description="The share of train to hold out when there is no dev file. With 0, every row is "
        "trained on and the last epoch is saved.",
    )
    group: Word | None = Field(
        None,
        description="A column, such as a customer's id, whose rows are all trained on or all held out. It is no input. "
        "Unset, it is an id column whose values repeat, if there is one.",
    )
    time: Word | None = Field(
        None,
        description="A column of dates or numbers. The newest rows are held out, and once they have picked the best "
        "epoch, the model is refitted on all rows.",
    )
    ignore: Words = Field((), description="Columns that the model must not see.")
    categorical: Words = Field(
        (), description="Columns to treat as categories whatever they hold, such as numeric codes."
    )
    drop_unlabelled: bool = Field(
        False, description="Drop and count rows with no target, instead of refusing the file."
    )
    weight: PositiveFloat = Field(
        1.0, description="Multiplies this task's loss, and its share of the score that picks the best epoch."
    )
    row_weight: Word | None = Field(
        None,
        description="A column of numbers from 0 up: how much each row counts in the loss and in the metrics. It is "
        "no input.",
    )
    threshold: Threshold | None = Field(
        None,
        description="The probability from which the positive class is predicted, or a goal for which that is chosen on "
        "the dev rows: f1, {precision: 0.8} or {recall: 0.9}. Unset, the likelier class is predicted, unless "
        "training.monitor or retrain.metric is f1, which is then the goal. For multilabel, each label has its own, "
        "and the default is f1.",
    )
    positive: Word | None = Field(
        None,
        description="Of two classes, the one that precision, recall, average_precision and threshold are about. Unset, "
        "it is the one that means yes, such as true or 1, or else the rare one.",
    )
    quantiles: Levels = Field(
        (),
        description="Quantiles to predict beside the mean, such as [0.1, 0.9] for a range that holds 80% of the "
        "targets. Each adds a column, and is calibrated on the dev rows.",
    )
    inference: Literal["greedy", "viterbi"] = Field(
        "greedy", description="greedy labels each token on its own. viterbi adds a CRF, and takes its best path."
    )
    loss: ImportName | None = Field(
        None,
        description="Your own training loss, as package.module:function. It takes outputs and targets, and "
        "returns their mean loss.",
    )
    read: ReadConfig = Field(ReadConfig(), description="How the files are read.")

    @property
    def kind(self) -> TaskType:
        return TASK_TYPES[self.type]

    @classmethod
    def conditions(cls) -> Conditions:
        keys = {name: (*each.inputs.task_keys, *each.target_keys) for name, each in TASK_TYPES.items()}
        return {**cls.applies_when, **used_by("type", keys)}

    @field_validator("type", mode="before")
    @classmethod
    def _accept_basic(cls, name: Any) -> Any:
        return "tagging" if name == "basic" else name

    @field_validator("text", mode="before")
    @classmethod
    def _accept_column_names(cls, given: Any) -> Any:
        names = given if isinstance(given, list | tuple) else [given]
        if given is not None and not all(isinstance(name, str | int) for name in names):
            raise ValueError("Give a column's name, or a list of them")
        return given

    @model_validator(mode="after")
    def _check_text_columns(self) -> Self:
        if not self.kind.inputs.is_table and isinstance(self.text, tuple):
            raise ValueError("a text task takes one column as text. Name one, or set type to classification")
        uses = {"target": [self.target], "ignore": self.ignore, "categorical": self.categorical}
        for key, columns in (uses | {"group": [self.group], "row_weight": [self.row_weight]}).items():
            for column in (column for column in self.text_columns or () if column in columns):
                raise ValueError(f"text lists {column!r}, which {key} names too. Name it in only one of them")
        return self

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        if self.type == TORCH:
            return self._check_own_module()
        is_sentences = self.kind.inputs.is_sentence
        if self.target is None and not is_sentences:
            raise ValueError("target is missing. Add it, with the name of the column to predict")
        if "text" in self.kind.inputs.task_keys and not self.kind.inputs.is_table and self.text in (None, self.target):
            raise ValueError("a text task needs text. Add it, with the name of the column that holds the texts")
        if self.loss and self.inference == "viterbi":
            raise ValueError("loss cannot replace the loss of a CRF. Remove it, or set inference to greedy")
        if self.read.format and is_sentences != (self.read.format in get_args(SentenceFormat)):
            raise ValueError(f"read.format is {self.read.format!r}, which a {self.type} task cannot read. Remove it")
        if self.read.labels and self.kind.predicts_numbers:
            raise ValueError("read.labels does nothing for regression. Remove it")
        if "label_separator" in self.read.changed_keys() and self.kind.inputs is not TABLE_WITH_LABEL_LISTS:
            raise ValueError("read.label_separator does nothing unless type is multilabel. Remove it")
        if fault := self.read.idle_setting(is_sentences=is_sentences):
            raise ValueError(fault)
        for key, column in {"group": self.group, "time": self.time}.items():
            if column is not None and column == self.target:
                raise ValueError(f"{key} is the target {column!r}. Name another column")
            if column is not None and self.dev:
                raise ValueError(f"{key} chooses the rows to hold out, so it does nothing beside dev. Remove either")
        if self.target in self.ignore:
            raise ValueError(f"ignore lists the target {self.target!r}. Remove it from ignore")
        return self

    def _check_own_module(self) -> Self:
        if self.module is None:
            raise ValueError("module is missing. Add it, with your class as package.module:Class")
        if idle := {"target", "loss", "read", "weight"} & set(self.changed_keys()):
            raise ValueError(f"{min(idle)} does nothing for type torch, whose module decides that. Remove it")
        if redacted_within(self.options) != self.options:
            raise ValueError("options may hold a credential, and are stored with the model. Use the environment")
        return self

    @model_validator(mode="after")
    def _check_row_weight(self) -> Self:
        if (column := self.row_weight) is None:
            return self
        uses = {
            "target": [self.target],
            "text": [self.sole_text],
            "ignore": self.ignore,
            "categorical": self.categorical,
        }
        for key in (key for key, columns in uses.items() if column in columns):
            raise ValueError(f"row_weight is {column!r}, which {key} names too. Name it in only one of them")
        if self.loss:
            raise ValueError("loss returns a mean, in which rows cannot be weighted. Remove it, or row_weight")
        return self

    @model_validator(mode="after")
    def _check_threshold(self) -> Self:
        if isinstance(self.threshold, str | dict) and not (self.dev or self.dev_fraction):
            raise ValueError("threshold is chosen on the dev rows, but dev_fraction is 0. Raise that, or give a number")
        return self

    @model_validator(mode="after")
    def _check_quantiles(self) -> Self:
        if self.quantiles and self.loss:
            raise ValueError("loss would leave the quantiles untrained. Remove it, or quantiles")
        if self.quantiles and not (self.dev or self.dev_fraction):
            raise ValueError("quantiles are calibrated on the dev rows, but dev_fraction is 0. Raise it, or set dev")
        return self

    @property
    def sole_text(self) -> str | None:
        """The column of a text task, which is its only input."""
        return self.text if isinstance(self.text, str) and not self.kind.inputs.is_table else None

    @property
    def text_columns(self) -> tuple[str, ...] | None:
        """Those that a table's task names, if it does."""
        if not self.kind.inputs.is_table:
            return None
        return (self.text,) if isinstance(self.text, str) else self.text

    @property
    def named_columns(self) -> dict[str, str]:
        """By key, for tables and texts."""
        named = {"target": self.target, "text": self.sole_text, "group": self.group, "time": self.time}
        named["row_weight"] = self.row_weight
        return {key: column for key, column in named.items() if column is not None}

    @property
    def holds_rows_out(self) -> bool:
        return bool(self.dev_fraction) and not self.dev

    def holdout_columns(self, split: str) -> list[str]:
        """The columns by which that split's rows are held out."""
        return [column for column in (self.group, self.time) if column is not None and split == "train"]

    def files(self) -> dict[str, tuple[str, ...]]:
        """The locations of each split that is set."""
        splits = {"train": self.train, "dev": self.dev, "test": self.test}
        return {split: locations for split, locations in splits.items() if locations}


class ModelConfig(Section):
    """The network."""

    applies_when = {
        "bins": ("numeric", ("bins",)),
        **dict.fromkeys(("members", "hidden", "head_hidden"), ("factory", (None,))),
    }

    members: PositiveInt | None = Field(
        None,
        description="The networks in an ensemble for tables, or null for one plain network. The default is 4, unless "
        "the config has another kind of task, or names hidden, factory or a pretrained encoder. An ensemble has "
        "defaults of its own: hidden [96, 96, 96], gelu and no dropout.",
    )
    hidden: Widths = Field(
        (256, 256),
        description="The width of each hidden layer for tables. Without members, it chooses the plain network, and an "
        "empty list gives a linear model.",
    )
    activation: Literal["relu", "gelu", "silu", "elu", "tanh", "maxout"] = Field(
        "relu", description="The function after each hidden layer. maxout takes the larger of two linear pieces."
    )
    input_dropout: Share = Field(0.0, description="The share of a table's inputs that is dropped in training.")
    dropout: Share = Field(0.3, description="The share of each hidden layer that is dropped in training.")
    numeric: Literal["bins", "standard", "raw"] = Field(
        "bins",
        description="standard gives one scaled input per number. bins adds piecewise-linear quantile "
        "bins, which suit skewed columns, and a flag for missing values. raw leaves numbers unscaled. "
        "With a factory, the default is standard.",
    )
    bins: int | None = Field(
        None,
        ge=2,
        le=128,
        description="The most bins per column. Unset, it is 32, lowered to keep a table under 512 bins in all. "
        "For an ensemble it is 128, under 4,096 in all. Either way, a table of over 256 numbers gets none.",
    )
    embedding_size: PositiveInt = Field(8, description="The length of the learned vector of a category.")
    head_hidden: NonNegativeInt = Field(
        256, description="The width of the hidden layer in the head of a dual task. With 0, the head is linear."
    )
    factory: ImportName | None = Field(
        None,
        description="Your own network, as package.module:function. For each task it gets the input and output "
        "sizes, and returns a torch.nn.Module.",
    )
    import_path: Location | None = Field(
        None, description="A folder to look in for module, factory and loss. Unset, it is the config's folder."
    )
    init_from: Location | None = Field(
        None, description="A model folder whose weights, scaling and vocabularies training starts from."
    )
    encoder: EncoderConfig = Field(
        EncoderConfig(), description="The encoder of texts and sentences, which tasks share."
    )


TEXT_ADAM_RATE = 0.003
TEXT_DEFAULTS = {"batch_size": 32, "max_epochs": 30, "patience": 5}
PRETRAINED_DEFAULTS = {"batch_size": 32, "max_epochs": 5, "schedule": ScheduleConfig(name="linear", warmup_epochs=0.3)}
# A sentence has a label for each token, so a smaller batch is enough. One label is often nearly all of them, and
# unclipped, the large first gradients towards it would hold Adam's steps down for epochs.
_FOR_SENTENCES = {"batch_size": 16, "clip_norm": 1.0}


class Config(Section):
    """A whole training job."""

    name: str = Field(description="The model's name, and its folder in the store.")
    store: Location = Field(
        "runs",
        validate_default=True,
        description="The folder or fsspec URL that holds prepared data, checkpoints and models.",
    )
    credentials: str | None = Field(
        None,
        pattern=r"^[a-z0-9-]+$",
        description="The name of a Prefect Secret block that holds the store's credentials, as a JSON object of "
        "environment variables. Unset, they come from the environment.",
    )
    seed: int = Field(0, description="Fixes the starting weights, the order of the rows and dropout.")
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

    @property
    def has_own_module(self) -> bool:
        return _has_own_module(self.tasks)

    def named_metrics(self) -> dict[str, str]:
        """By key, the metrics that pick the best epoch and decide at the gate."""
        named = {"training.monitor": self.training.monitor, "retrain.metric": self.retrain.metric}
        named |= {f"retrain.floors.{task}.{name}": name for task, own in self.retrain.floors.items() for name in own}
        return {key: name.rpartition(".")[2] for key, name in named.items() if name and name != LAST_EPOCH}

    @model_validator(mode="before")
    @classmethod
    def _choose_sync(cls, given: Any) -> Any:
        return with_default_sync(given)

    def implies_a_threshold(self, name: str) -> bool:
        """Whether that task has none of its own, and is judged by its F1."""
        task, metrics = self.tasks[name], {self.training.monitor, self.retrain.metric}
        return "positive" in task.kind.target_keys and task.threshold is None and bool(metrics & {"f1", f"{name}.f1"})

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        name = unicodedata.normalize("NFC", name)
        if not (name[:1].isalnum() and len(name) <= 80 and all(c.isalnum() or c in " ._-" for c in name)):
            raise ValueError(
                "Use up to 80 letters, digits, spaces, dots, dashes and underscores, with a letter or digit first"
            )
        return name

    @field_validator("tasks")
    @classmethod
    def _sort_tasks(cls, tasks: dict[str, TaskConfig]) -> dict[str, TaskConfig]:
        if len(tasks) > 1 and _has_own_module(tasks):
            raise ValueError("a task of type torch shares no layers with another. Give it a config of its own")
        # The order in which tasks are written must not reach the weights.
        return dict(sorted(tasks.items()))

    @field_validator("model")
    @classmethod
    def _fit_model_to_tasks(cls, model: ModelConfig, info: ValidationInfo) -> ModelConfig:
        tasks: dict[str, TaskConfig] = info.data.get("tasks", {})
        keys = {name: each.inputs.model_keys for name, each in TASK_TYPES.items()}
        for key, (_, types) in used_by("type", keys).items():
            if tasks and key in model.changed_keys() and not any(task.type in types for task in tasks.values()):
                raise ValueError(f"{key} does nothing without a task of type {' or '.join(map(str, types))}. Remove it")
        if _has_own_module(tasks) and (idle := set(model.changed_keys()) - {"import_path", "init_from"}):
            raise ValueError(
                f"{min(idle)} does nothing for type torch. Remove it, and pass any to the module's options"
            )
        if (model.factory or any(task.loss or task.module for task in tasks.values())) and model.import_path is None:
            model = model.model_copy(update={"import_path": str(base_of(info).absolute())})
        encoder, has_sentences = model.encoder, any(task.kind.inputs.is_sentence for task in tasks.values())
        only_tables = bool(tasks) and all(task.kind.inputs.is_table for task in tasks.values())
        if only_tables and not encoder.pretrained and (keys_set := encoder.changed_keys()):
            raise ValueError(f"encoder.{min(keys_set)} does nothing for the text columns of a table. Remove it")
        only_ngrams = bool(tasks and encoder.ngram_size) and not (has_sentences or encoder.pretrained)
        if only_ngrams and (idle := set(encoder.changed_keys()) - {"ngram_size"}):
            raise ValueError(
                f"encoder.{min(idle)} does nothing, since text tasks on their own use only n-grams. "
                "Remove it, or set encoder.ngram_size to 0 to use the RNN"
            )
        model = _with_members(model, tasks)
        has_table = any(task.kind.inputs.is_table for task in tasks.values())
        return model.with_defaults({"numeric": "standard"} if model.factory and has_table and not model.bins else {})

    @field_validator("training")
    @classmethod
    def _fit_training_to_model(cls, training: TrainingConfig, info: ValidationInfo) -> TrainingConfig:
        if not {"tasks", "model"} <= info.data.keys():
            return training
        if training.monitor not in (None, LAST_EPOCH):
            _check_metric("monitor", training.monitor, info.data["tasks"], METRICS, f", or {LAST_EPOCH}")
        sized = {"batch_size": None} if training.total_batch_size else {}
        optimizers = [training.optimizer, *(part.optimizer for part in training.parts.values())]
        if not info.data["model"].members and any(each.name == "muon" for each in optimizers):
            raise ValueError("optimizer.name is 'muon', which needs an ensemble. Set model.members, or use adamw")
        if _has_own_module(info.data["tasks"]):
            defaults = training.with_defaults(TRAINING_DEFAULTS | sized)
            return defaults.model_copy(update={"monitor": training.monitor or "loss"})
        if info.data["model"].encoder.pretrained:
            has_sentences = any(task.kind.inputs.is_sentence for task in info.data["tasks"].values())
            return training.with_defaults(PRETRAINED_DEFAULTS | (_FOR_SENTENCES if has_sentences else {}) | sized)
        if info.data["model"].members:
            return for_an_ensemble(training)
        has_text = any(not task.kind.inputs.is_table for task in info.data["tasks"].values())
        training = training.with_adam_rate(TEXT_ADAM_RATE) if has_text else training
        return training.with_defaults(TEXT_DEFAULTS | sized if has_text else {})

    @field_validator("compute")
    @classmethod
    def _fit_route_to_sync(cls, compute: ComputeConfig, info: ValidationInfo) -> ComputeConfig:
        parallel = info.data.get("parallel")
        if compute.route != "auto" and parallel and parallel.mode.dispatch is not Dispatch.EACH_STEP:
            raise ValueError(
                f"route is {compute.route!r}, but it does nothing unless parallel.sync is allreduce. Remove it"
            )
        return compute

    @field_validator("retrain")
    @classmethod
    def _fit_gate_to_tasks(cls, retrain: RetrainConfig, info: ValidationInfo) -> RetrainConfig:
        if not (tasks := info.data.get("tasks")):
            return retrain
        if retrain.metric is not None:
            _check_metric("metric", retrain.metric, tasks, GATE_METRICS)
        for task, floors in retrain.floors.items():
            if task not in tasks:
                raise ValueError(f"floors names {task!r}, which is no task.{did_you_mean(task, tasks)} Name a task")
            if _has_own_module(tasks):
                for name in floors:
                    _check_metric(f"floors.{task}", name, tasks, ())
                continue
            if unknown := floors.keys() - set(GATE_METRICS):
                raise ValueError(f"floors.{task} names {min(unknown)!r}. Use one of {', '.join(GATE_METRICS)}")
            for name in floors:
                if floors[name] > 1 and not is_lower_better(name):
                    raise ValueError(f"floors.{task}.{name} is {floors[name]:g}, and 1 is the best. Write 90% as 0.9")
        return retrain.model_copy(update={"metric": retrain.metric or "loss"}) if _has_own_module(tasks) else retrain


def _has_own_module(tasks: dict[str, TaskConfig]) -> bool:
    return any(task.type == TORCH for task in tasks.values())


def _with_members(model: ModelConfig, tasks: dict[str, TaskConfig]) -> ModelConfig:
    """A stored model that lacks the key is a plain network, so this default is not the field's."""
    others = [name for name, task in tasks.items() if not task.kind.inputs.is_table]
    if model.members and others:
        raise ValueError(f"members is {model.members}, but the task {others[0]!r} is no table's. Remove members")
    if not (others or model.factory or model.encoder.pretrained or "hidden" in model.model_fields_set):
        model = model.with_defaults({"members": MEMBERS})
    return model.with_defaults(ENSEMBLE_DEFAULTS) if model.members else model


def _check_metric(
    key: str, name: str | None, tasks: dict[str, TaskConfig], known: tuple[str, ...], other_choices: str = ""
) -> None:
    task, _, metric = (name or "").rpartition(".")
    if _has_own_module(tasks) and task in ("", *tasks):
        if not has_direction(metric):
            raise ValueError(
                f"{key} names {metric!r}, which does not tell whether more is better. Have the module's step return "
                f"it as {metric}_score if it is, or as {metric}_error"
            )
    elif metric not in known or task not in ("", *tasks):
        raise ValueError(
            f"{key} is {name!r}. Use one of {', '.join(known)}, with a task's name and a dot "
            f"in front if it is to follow one task{other_choices}"
        )
