"""A view of the plan that training follows: its tasks, shards and order of examples."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import torch
from pydantic import TypeAdapter, ValidationError

from shardfit.configs.compute import ComputeConfig
from shardfit.configs.loading import ConfigSource, hocon_values, load_config
from shardfit.configs.schema import Config
from shardfit.core.errors import InputError
from shardfit.data.sql.delta import with_delta_queries
from shardfit.flows.runtime.checks import check_places, check_store, find_kind
from shardfit.flows.runtime.credentials import store_credentials
from shardfit.kinds.builtin.kind import BuiltinKind
from shardfit.kinds.builtin.prepare import read_training_rows
from shardfit.kinds.jobs import PrepareJob, prepare, rows_for_training
from shardfit.kinds.protocol import Kind
from shardfit.kinds.run_spec import RunSpec
from shardfit.learning.batching.batches import shard_batches
from shardfit.learning.batching.epoch_sizes import EpochSizes, rows_per_epoch
from shardfit.learning.batching.planning import EpochPlan, Shard
from shardfit.learning.networks.learner import Learner
from shardfit.learning.profiles.profiles import TARGET
from shardfit.learning.runtime.generators import own_generators
from shardfit.learning.sync.partitions import flatten
from shardfit.learning.training.optimizers import optimizer_state_bytes
from shardfit.storage.fs.store import Store
from shardfit.storage.runs.traffic import Traffic, round_traffic
from shardfit.tasks.jobs.runner import run_job

Value = TypeVar("Value")

_ABSENT: Any = object()


@dataclass(frozen=True)
class LearningTask:
    """One of a config's tasks. `rows` has a count for train, dev and test."""

    index: int
    name: str
    type: str
    weight: float
    rows: Mapping[str, int]
    rows_per_epoch: int
    labels: tuple[str, ...]
    notices: tuple[str, ...]


class TaskManager:
    """The plan that training would follow: its tasks, shards and order of examples.

    It trains nothing. It prepares the data when first needed, into the store, where training then finds it.

    Args:
        config: The path of a config file, or its settings.
        overrides: Settings to change, each as KEY=VALUE.

    Example:
        >>> manager = shardfit.TaskManager("income.yaml")
        >>> for task in manager.tasks:
        ...     print(task.name, task.rows["train"], task.labels)
        >>> epochs = manager.get_int("training.max_epochs")
    """

    def __init__(self, config: ConfigSource, overrides: Iterable[str] = ()) -> None:
        self.config = load_config(config, overrides)
        self._hocon_values = hocon_values(config)

    @property
    def tasks(self) -> list[LearningTask]:
        """The tasks, in the order of their names."""
        per_epoch = rows_per_epoch(self._spec.chunk_rows, self.pace)
        tasks = []
        for index, (name, settings) in enumerate(self.config.tasks.items()):
            data = self._spec.data[name]
            task = LearningTask(
                index=index,
                name=name,
                type=settings.type,
                weight=settings.weight,
                rows={split: data.rows(split) for split in ("train", "dev", "test")},
                rows_per_epoch=per_epoch[name],
                labels=data.schema.target.labels if data.schema else (),
                notices=(*self._jobs[name].kind.notices(name), *data.notices),
            )
            tasks.append(task)
        return tasks

    @property
    def task_count(self) -> int:
        """The number of tasks."""
        return len(self.config.tasks)

    @property
    def indices(self) -> range:
        """The positions of the tasks in `tasks`."""
        return range(self.task_count)

    @property
    def max_epochs(self) -> int:
        """The most epochs that training takes."""
        return self.config.training.max_epochs

    @property
    def epoch_patience(self) -> int:
        """The epochs without a better dev score after which training stops."""
        return self.config.training.patience

    @property
    def pace(self) -> EpochSizes:
        """The batch size, shards and rounds, as settled from the row counts."""
        return self._spec.pace

    @property
    def shards_per_epoch(self) -> int:
        """The number of shards that an epoch is cut into."""
        return self.pace.shards_per_epoch

    @property
    def shards(self) -> list[Shard]:
        """The first epoch's shards. Each has a slice of every task, whose size is in its `rows`."""
        return self._shards(self.config.seed, epoch=1)

    def describe_defaults(self) -> str | None:
        """Say which set of defaults the config chose, and the values in force. Type torch gives None."""
        return self._spec.describe_defaults()

    def count_parameters(self) -> tuple[int, int]:
        """Count the trained parameters, and the frozen ones."""
        parameters = list(self._network.parameters())
        trained = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
        return trained, sum(parameter.numel() for parameter in parameters) - trained

    def round_traffic(self) -> Traffic:
        """Work out the requests and bytes that a round costs the store, on average."""
        config = self.config
        network = self._network
        workers = min(config.compute.workers or config.parallel.replicas, config.parallel.replicas)
        state_bytes = optimizer_state_bytes(network, config.training)
        return round_traffic(config, flatten(network).nbytes, state_bytes, workers)

    def sentences(self, seed: int | None = None, epoch: int = 1) -> Iterator[tuple[LearningTask, dict[str, Any]]]:
        """Yield the examples of an epoch, shard by shard. The training rows are read into memory.

        Args:
            seed: The seed of the order. Unset, it is the config's, which gives the order of training.
            epoch: The epoch, from 1.

        Yields:
            A task and one of its examples, which is a dict of the input columns and `target`.

        Example:
            >>> task, example = next(manager.sentences())
            >>> print(task.name, example["target"])
        """
        kind = self._kind
        if not isinstance(kind, BuiltinKind):
            raise InputError("The items of a task of type torch are its module's own. Call the module's dataset.")
        tasks = {task.name: task for task in self.tasks}
        tables = {
            name: read_training_rows(kind.config, kind.files[name], job.source.rows) for name, job in self._jobs.items()
        }
        if seed is None:
            seed = self.config.seed
        for shard in self._shards(seed, epoch):
            for batch in shard_batches(shard, self._spec.load_chunk, torch.device("cpu")):
                row_numbers = batch.examples["row"].numpy()
                for example in tables[batch.task].take(row_numbers).to_pylist():
                    example["target"] = example.pop(TARGET)
                    yield tasks[batch.task], example

    def contains(self, key: str) -> bool:
        """Tell whether the setting with this dotted key has a value."""
        return self._find(key) is not None

    def get_int(self, key: str, default: int = _ABSENT) -> int:
        """Return a setting as a whole number.

        Args:
            key: The setting's dotted key.
            default: What to return if it is not set.

        Raises:
            InputError: The setting has another type, or it is not set and there is no default.

        Example:
            >>> manager.get_int("compute.workers", default=1)
        """
        return self._get(key, int, default)

    def get_float(self, key: str, default: float = _ABSENT) -> float:
        """Return a setting as a float, like `get_int`."""
        return self._get(key, float, default)

    def get_bool(self, key: str, default: bool = _ABSENT) -> bool:
        """Return a setting as a bool, like `get_int`."""
        return self._get(key, bool, default)

    def get_str(self, key: str, default: str = _ABSENT) -> str:
        """Return a setting as text, like `get_int`."""
        return self._get(key, str, default)

    def get_strings(self, key: str, default: list[str] = _ABSENT) -> list[str]:
        """Return a setting as a list of texts, like `get_int`."""
        return self._get(key, list[str], default)

    def _get(self, key: str, kind: type[Value], default: Value) -> Value:
        """Look a setting up, and convert it to the type `kind`."""
        value = self._find(key)
        if value is None:
            if default is _ABSENT:
                raise InputError(f"{key} is not set. Set it, or pass a default.")
            return default
        try:
            return TypeAdapter(kind).validate_python(value)
        except ValidationError:
            raise InputError(f"{key} is {value!r}. {TypeAdapter(kind).core_schema['type']} was asked for.") from None

    def _find(self, key: str) -> Any:
        """Look a dotted key up in a HOCON config's own values, and else in the checked config."""
        value: Any = self.config.model_dump()
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        return self._hocon_values.get(key, value)

    def _shards(self, seed: int, epoch: int) -> list[Shard]:
        """List the shards of one epoch, round after round, as training with this seed would plan them."""
        rounds = EpochPlan(self._spec.chunk_rows, self.pace, seed=seed, epoch=epoch).rounds()
        return [shard for round_ in rounds for shard in round_.shards]

    @property
    def _kind(self) -> Kind:
        """The object that reads the files of this kind of model, which all tasks share."""
        return next(iter(self._jobs.values())).kind

    @cached_property
    def _inline_config(self) -> Config:
        """The config, set to work in this process on the CPU."""
        return self.config.model_copy(update={"compute": ComputeConfig(engine="inline", device="cpu")})

    @cached_property
    def _jobs(self) -> dict[str, PrepareJob]:
        """The job that prepared each task's data. The first use runs them.

        SQL queries and Delta tables are first saved as snapshot files, which are held while the jobs read them.
        """
        with store_credentials(self.config):
            inline = with_delta_queries(self._inline_config)
        if not inline.queries():
            return _prepare_tasks(inline)
        from shardfit.data.sql.snapshots import Snapshots

        with store_credentials(self.config):
            check_places(self._inline_config)
            with Snapshots(inline, None).held() as config:
                return _prepare_tasks(config)

    @cached_property
    def _spec(self) -> RunSpec:
        """The spec of the run that training would start: the config with its prepared data."""
        data = {name: job.data() for name, job in self._jobs.items()}
        return self._kind.spec(data, Store(self.config.store), None)

    @cached_property
    def _network(self) -> Learner:
        """An untrained network, built without disturbing the caller's random generators."""
        with own_generators():
            return self._spec.new_network()


def _prepare_tasks(config: Config) -> dict[str, PrepareJob]:
    """Prepare each task's data in this process, and return the jobs that did it."""
    kind = find_kind(config)
    check_store(kind)
    kind.check_files()
    jobs = {task: PrepareJob(kind, task, source) for task, source in rows_for_training(kind).items()}
    for job in jobs.values():
        run_job(prepare, job, config.compute)
    return jobs
