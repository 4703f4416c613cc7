"""The setup of a run whose network is a module that a program handed over."""

from dataclasses import dataclass

from shardfit.learning.blueprint import Blueprint, ModuleSource, build_module
from shardfit.learning.learner import Learner
from shardfit.learning.module_network import Goal, ModuleNetwork
from shardfit.learning.partitions import load_named
from shardfit.learning.replica import Objective
from shardfit.storage.blocks import Block
from shardfit.storage.model_folder import Usage, save_module
from shardfit.storage.store import Store
from shardfit.tasks.work.setup import Setup


@dataclass(frozen=True, kw_only=True)
class ModuleSetup(Setup):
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
