"""The spec of a run whose network is a module that a program handed over."""

from dataclasses import dataclass

from shardfit.learning.modules.blueprint import Blueprint, ModuleSource, build_module
from shardfit.learning.modules.network import Goal, ModuleNetwork
from shardfit.learning.networks.learner import Learner
from shardfit.learning.sync.partitions import load_named
from shardfit.learning.training.replica import Objective
from shardfit.storage.fs.blocks import Block
from shardfit.storage.fs.store import Store
from shardfit.storage.models.model_folder import Usage, save_module
from shardfit.tasks.jobs.run_spec import RunSpec


@dataclass(frozen=True, kw_only=True)
class ModuleSpec(RunSpec):
    """`start` holds the module's tensors by name, until the run has begun. `first_epoch` is the user's count."""

    module: Blueprint[ModuleSource]
    goal: Blueprint[Goal]
    start: Block
    usage: Usage
    first_epoch: int

    def objectives(self) -> dict[str, Objective]:
        return {task: Objective(1.0, None) for task in self.data}

    def new_network(self) -> ModuleNetwork:
        self._seed_weights()
        return ModuleNetwork(build_module(self.module), self.goal.build())

    def start_weights(self, network: Learner) -> None:
        load_named(network.get_submodule("module"), self.read_state(self.start))

    def save(self, network: Learner, folder: Store, *, run: str, epoch: int) -> str:
        return save_module(folder, network.get_submodule("module"), self.first_epoch + epoch, self.usage)
