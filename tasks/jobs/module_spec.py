"""What the runs of users' own modules share, whether a config names the module or the builder hands it over."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping

import torch

from shardfit.learning.batching.planning import Round, Shard
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.replica import ModuleReplica, Step
from shardfit.learning.networks.learner import Learner
from shardfit.learning.training.context import TrainingContext
from shardfit.learning.training.replica import Objective, Replica
from shardfit.tasks.jobs.run_spec import RunSpec


class ModuleSpec(RunSpec):
    @abstractmethod
    def steps(
        self,
        learner: ModuleLearner,
        shard: Shard,
        context: TrainingContext,
        device: torch.device,
        steps: Mapping[str, int] | None,
    ) -> Iterator[Step]: ...

    def objectives(self) -> dict[str, Objective]:
        return {}

    def replica(
        self,
        network: Learner,
        round_: Round,
        shard: Shard,
        device: torch.device,
        steps: Mapping[str, int] | None = None,
    ) -> Replica:
        assert isinstance(network, ModuleLearner)
        context = TrainingContext(self.config.parallel.sub_models, sum(shard.rows.values()))
        batches, precision = self.steps(network, shard, context, device, steps), self.config.training.precision
        return ModuleReplica(network, context, batches, shard.seed, traced=self.traced, precision=precision)
