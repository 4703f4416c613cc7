"""The recipe of a run whose task is of type torch, as the builder's is too."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from shardfit.configs.schema import Config
from shardfit.configs.training import LAST_EPOCH
from shardfit.core.errors import DamageError
from shardfit.data.datasets.prepared import Prepared
from shardfit.flows.runtime.progress import Notice, Status, announce
from shardfit.flows.training.starting_model import require_unseen_dev_rows
from shardfit.kinds.module.data import ItemData, locate_items
from shardfit.kinds.module.files import ItemFiles
from shardfit.kinds.module.makers import ModuleMaker, NamedModule
from shardfit.kinds.module.prepare import PrepareItemsJob
from shardfit.kinds.module.spec import ItemSpec
from shardfit.learning.modules.trial import check_metrics
from shardfit.storage.fs.store import Store
from shardfit.storage.models.frozen import holds_frozen
from shardfit.storage.runs.run import Run, open_run
from shardfit.tasks.engines import Engine
from shardfit.tasks.steps import prepare_items_step


@dataclass(frozen=True)
class ItemRecipe:
    """`past` is a champion's data. `claim` hears of a run before it trains. A `given` module replaces the config's."""

    config: Config
    files: ItemFiles
    past: ItemData | None = None
    claim: Callable[[Run, Mapping[str, Prepared]], None] = lambda run, data: None
    given: ModuleMaker | None = None
    traced: bool = False

    @cached_property
    def maker(self) -> ModuleMaker:
        return self.given or NamedModule.of(self.config)

    @cached_property
    def _model(self) -> dict[str, Any]:
        return self.maker.described()

    @cached_property
    def data(self) -> ItemData:
        return locate_items(self.config, self.files, self._model, self.past)

    @cached_property
    def opened(self) -> tuple[ItemSpec, Run]:
        """Once the data is prepared."""
        data = dict.fromkeys(self.config.tasks, self.data)
        run = open_run(
            self.config,
            dict.fromkeys(data, self.data.fingerprint),
            self._model | {"has_rate": self.data.record.has_rate},
        )
        return ItemSpec(self.config, data, run.blocks, traced=self.traced, maker=self.maker), run

    def open(self, engine: Engine) -> tuple[ItemSpec, Run]:
        self.restore(engine)
        record, (task,), (spec, run) = self.data.record, self.config.tasks, self.opened
        check_metrics(self.config, record.metrics)
        self.claim(run, spec.data)
        if not run.started:
            require_unseen_dev_rows(engine, self.config, spec.data)
        announce(Status(f"{task}: {', '.join(f'{count:,} {split}' for split, count in record.counts.items())} items"))
        for notice in record.notices:
            announce(Notice(f"{task}: {notice}"))
        if not self.data.rows("dev") and self.config.training.monitor != LAST_EPOCH:
            announce(Notice("There are no dev items, so training runs to max_epochs and saves the last epoch."))
        return spec, run

    def restore(self, engine: Engine) -> None:
        home = Store(self.config.store) / self.config.name
        try:
            if self.data.exists() and self.data.keys() and holds_frozen(home, self.data.record.frozen):
                return
        except DamageError as damage:
            announce(Notice(f"{damage.finding} The data is prepared again."))
        announce(Status("Trying the module on the data"))
        prepare_items_step(engine, PrepareItemsJob(self.config, self.maker, self.files.hashed, self.data, self.past))

    def refit(self, run: Run) -> None:
        """Its dev items are never the newest ones."""
