"""The spec of a run of built-in tasks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from shardfit.configs.schema import Config
from shardfit.configs.training import UpdateConfig
from shardfit.data.datasets.identity import load_starting_weights
from shardfit.data.datasets.prepared import profiles_in
from shardfit.kinds.run_spec import RunSpec
from shardfit.learning.metrics.stopping import check_monitor
from shardfit.learning.networks.ensemble import Ensemble
from shardfit.learning.networks.learner import Learner
from shardfit.learning.networks.network import Factory, Network, checked_factory
from shardfit.learning.runtime.edits import edited_in_mid_run, source_hash
from shardfit.learning.runtime.user_code import import_function
from shardfit.learning.training.replica import Objective
from shardfit.storage.fs.store import Store
from shardfit.storage.models.model_folder import save_model, write_profiles


@dataclass(frozen=True)
class NetworkSpec(RunSpec):
    """For a network that is built from the config. `code` has the hashes of the user's functions that name the run."""

    code: Mapping[str, str] = field(default_factory=dict)
    is_refit: bool = False

    def factory(self) -> Factory | None:
        """Import the user's model.factory, if the config names one."""
        name = self.config.model.factory
        return checked_factory(self._import(name, "model.factory"), name) if name else None

    def objectives(self) -> dict[str, Objective]:
        """Return each task's weight, and import its custom loss if it has one."""
        return {
            name: Objective(task.weight, self._import(task.loss, f"tasks.{name}.loss") if task.loss else None)
            for name, task in self.config.tasks.items()
        }

    def new_network(self) -> Network:
        """Build the network or ensemble with its seeded first weights.

        It gets any `tunings`: the thresholds or quantile shifts that were already chosen on the dev rows.
        """
        factory = self.factory()
        self._seed_weights()
        schemas = {task: schema.tuned(self.tunings.get(task, ())) for task, schema in self.schemas.items()}
        kind = Ensemble if self.config.model.members else Network
        return kind(schemas, self.config.model, factory)

    def start_weights(self, network: Learner) -> str | None:
        """Check the monitored metric, and load any pretrained weights and any of model.init_from.

        Return a sentence for the user on what came from model.init_from, or None if that is not set.
        """
        assert isinstance(network, Network)
        check_monitor(self.config, {name: task.target.metric_names for name, task in network.tasks.items()})
        return load_starting_weights(network, self.config, self.factory())

    def save(self, network: Learner, folder: Store, *, run: str, epoch: int) -> str:
        """Write a model folder with the profiles of the training data, and return the hash of its weights.

        A profile describes how a task's inputs and target are distributed. An ensemble's weights are first replaced,
        for good, by their moving average.
        """
        assert isinstance(network, Network)
        if isinstance(network, Ensemble):
            network.settle()
        write_profiles(folder, profiles_in(self.data))
        return save_model(folder, network, name=self.config.name, run=run, epoch=epoch, is_refit=self.is_refit)

    def describe_defaults(self) -> str | None:
        """Say which set of default settings the config chose, with the main values in force, for the user."""
        config = self.config
        training = config.training
        # A refit and an update take their epochs from an earlier run.
        if self.is_refit or isinstance(training, UpdateConfig):
            return None
        values = [f"optimizer {training.optimizer.name}"]
        if not config.model.factory:
            values.append(f"dropout {config.model.dropout:g}")
        values += [f"max_epochs {training.max_epochs}", f"patience {training.patience}"]
        values.append("a refit" if any(data.needs_refit for data in self.data.values()) else "no refit")
        return f"{_name_of_the_defaults(config)}. In force: {', '.join(values)}"

    def _import(self, name: str, key: str) -> Callable[..., Any]:
        """Import a function of the user's, and refuse it if it has been edited since the run began."""
        folder = self.config.model.import_path
        if key in self.code and source_hash(name, key, folder) != self.code[key]:
            raise edited_in_mid_run(name, key)
        return import_function(name, key, folder)


def _name_of_the_defaults(config: Config) -> str:
    """Name the set of default settings that applies to this kind of model, as a phrase for a message."""
    model = config.model
    if model.encoder.pretrained:
        return "for a pretrained encoder"
    if model.members:
        return "for an ensemble"
    if not all(task.kind.inputs.is_table for task in config.tasks.values()):
        return "for text"
    if model.factory:
        return "for model.factory"
    return "for a plain network, which model.hidden chooses unless model.members is set"
