"""The recipe of a run whose task is of type torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from shardfit.configs.schema import Config
from shardfit.core.errors import DamageError
from shardfit.flows.runtime.progress import Notice, Status, announce
from shardfit.learning.modules.source import ModuleClass
from shardfit.learning.modules.trial import check_metrics
from shardfit.storage.datasets.identity import describe_model
from shardfit.storage.datasets.prepared import Prepared
from shardfit.storage.items.data import ItemData, locate_items
from shardfit.storage.items.files import ItemFiles
from shardfit.storage.runs.run import Run, open_run
from shardfit.tasks.data.item_prepare import PrepareItemsJob
from shardfit.tasks.engines import Engine
from shardfit.tasks.jobs.item_spec import ItemSpec
from shardfit.tasks.steps import prepare_items_step


@dataclass(frozen=True)
class ItemRecipe:
    """`past` is a champion's data. `claim` hears of a run before it trains."""

    config: Config
    files: ItemFiles
    past: ItemData | None = None
    claim: Callable[[Run, Mapping[str, Prepared]], None] = lambda run, data: None

    @cached_property
    def _model(self) -> dict[str, Any]:
        return describe_model(self.config)

    @cached_property
    def data(self) -> ItemData:
        return locate_items(self.config, self.files, self._model, self.past)

    def open(self, engine: Engine) -> tuple[ItemSpec, Run]:
        source, (task,) = ModuleClass.of(self.config), self.config.tasks
        code, data = source.code(), {task: self.data}
        self.restore(engine)
        record = self.data.record
        check_metrics(self.config, record.metrics)
        run = open_run(self.config, data, self._model | {"has_rate": record.has_rate})
        self.claim(run, data)
        announce(Status(f"{task}: {', '.join(f'{count:,} {split}' for split, count in record.counts.items())} items"))
        for notice in record.notices:
            announce(Notice(f"{task}: {notice}"))
        if not self.data.rows("dev"):
            announce(Notice("There are no dev items, so training runs to max_epochs and saves the last epoch."))
        return ItemSpec(self.config, data, run.blocks, code=code), run

    def restore(self, engine: Engine) -> None:
        try:
            if self.data.exists() and self.data.keys():
                return
        except DamageError as damage:
            announce(Notice(f"{damage.finding} The data is prepared again."))
        announce(Status("Trying the module on the data"))
        prepare_items_step(engine, PrepareItemsJob(self.config, self.files.hashed, self.data, self.past))

    def refit(self, run: Run) -> None:
        """Its dev items are never the newest ones."""
