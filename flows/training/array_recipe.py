"""The recipe of a run whose module and data a program hands over."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from shardfit.configs.schema import Config
from shardfit.flows.runtime.checks import check_places
from shardfit.learning.batching.epoch_sizes import choose_epoch_sizes
from shardfit.learning.batching.examples import row_count, take
from shardfit.learning.feed_forward.blueprint import Blueprint, ModuleSource, build_module
from shardfit.learning.feed_forward.code_hash import CodeHash
from shardfit.learning.feed_forward.metrics import Metric
from shardfit.learning.feed_forward.network import Supervised
from shardfit.learning.feed_forward.trial import choose_goal, trial_step, try_one_row
from shardfit.learning.metrics.tallies import Metrics
from shardfit.learning.modules.items import Items
from shardfit.learning.modules.trial import check_repeatable
from shardfit.learning.networks.learner import Loss
from shardfit.learning.runtime.generators import own_generators
from shardfit.learning.sync.partitions import load_named
from shardfit.learning.training.optimizers import assign_parts
from shardfit.storage.datasets.array_data import store_arrays
from shardfit.storage.datasets.arrays import Arrays
from shardfit.storage.fs.blocks import block_for, block_label, pack_tensors, write_block
from shardfit.storage.fs.store import Store
from shardfit.storage.models.model_folder import Usage
from shardfit.storage.runs.run import Run, open_run
from shardfit.storage.runs.run_log import Checkpoint
from shardfit.tasks.jobs.array_spec import ArraySpec

TASK = "main"
_TRIAL_ROWS = 4
_GIVEN = block_label(0, "given")


class ArrayRecipe:
    """Making one stores the data and tries the module on it, which needs neither Prefect nor a worker."""

    def __init__(
        self,
        config: Config,
        module: Blueprint[ModuleSource],
        weights: Mapping[str, Tensor],
        data: Mapping[str, Arrays],
        *,
        loss: Loss | None,
        metrics: Mapping[str, Metric | None],
        first_epoch: int,
        traced: bool,
    ) -> None:
        check_places(config, has_files=False)
        prepared, ranges = store_arrays(Store(config.store) / config.name, data, config.seed)
        chunk = prepared.load("train", 0)
        sample = take(chunk, torch.arange(_TRIAL_ROWS) % row_count(chunk))
        given, augmented = data["train"], None
        with own_generators(config.seed):
            if given.dataset is not None:
                check_repeatable(Items(given))
                augmented = Blueprint.of(given, "A Dataset with random transforms") if given.draws else None
            trial = build_module(module)
            load_named(trial, weights)
            goal = Blueprint.of(choose_goal(trial, sample, ranges, loss, metrics), "The loss or a metric")
            code = CodeHash(trial, loss, metrics, given.dataset if augmented else None).hexdigest()
            trial_step(trial, goal.build(), sample)
            pace = choose_epoch_sizes(config, {TASK: prepared.chunk_rows("train")})
            if min(pace.batch_sizes) // config.parallel.sub_models == 1:
                try_one_row(trial, goal.build(), sample)
        assign_parts(Supervised(trial, goal.build()), config.training)
        columns = tuple(data["train"].columns or ()) or None
        start = block_for(_GIVEN, pack_tensors(weights))
        described = {
            "code": code,
            "weights": start.sha256,
            "metrics": list(metrics),
            "columns": columns,
            "first_epoch": first_epoch,
        }
        self.config, self.run = config, open_run(config, {TASK: prepared}, described)
        self._data, self._weights = data, weights
        self.spec = ArraySpec(
            config,
            {TASK: prepared},
            self.run.blocks,
            traced=traced,
            module=module,
            goal=goal,
            augmented=augmented,
            start=start,
            usage=Usage(columns=columns, has_own_loss=loss is not None),
            first_epoch=first_epoch,
        )

    def open(self, engine: object) -> tuple[ArraySpec, Run]:
        if not self.run.started:
            write_block(self.run.blocks, _GIVEN, self._weights)
        return self.spec, self.run

    def restore(self, engine: object) -> None:
        if not self.spec.data[TASK].exists():
            store_arrays(self.run.home, self._data, self.config.seed)
        self.open(engine)

    def refit(self, run: Run) -> None:
        """Its dev rows are given, never held out."""

    def history(self, epochs: int) -> dict[int, Metrics]:
        """The dev metrics by the user's count of epochs, those from before a resume too."""
        ends = self.run.epochs[:epochs]
        return {self.spec.first_epoch + end.epoch - 1: end.dev[TASK] for end in ends if end.dev}

    def module_at(self, checkpoint: Checkpoint) -> tuple[nn.Module, Usage]:
        """The module of a checkpoint, in this process."""
        spec = replace(self.spec, size=self.run.start.size, constants=self.run.start.constants)
        with own_generators():
            network = spec.network_at(checkpoint, torch.device("cpu"))
        return network.get_submodule("module").eval(), spec.usage_of(network)
