"""The class that a task names, and building it."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Self

from torch import nn

from shardfit.configs.schema import Config
from shardfit.core.errors import InputError, blaming
from shardfit.core.seeds import derive_seed
from shardfit.learning.modules.learner import ModuleLearner, check_module
from shardfit.learning.runtime.generators import own_generators
from shardfit.learning.runtime.user_code import code_hash, import_function


@dataclass(frozen=True)
class ModuleClass:
    """`name` is looked up from `import_path`. It may also be the class itself."""

    name: str | Callable[..., Any]
    import_path: str | None
    options: Mapping[str, Any]
    seed: int
    key: str = "module"

    @classmethod
    def of(cls, config: Config) -> Self:
        ((task, settings),) = config.tasks.items()
        return cls(
            settings.module or "", config.model.import_path, settings.options, config.seed, f"tasks.{task}.module"
        )

    def code(self) -> str:
        """A hash of its source and helpers as they are now."""
        return code_hash(self._class(), self.import_path)

    def build(self) -> ModuleLearner:
        """It is always drawn from one seed, on the CPU."""
        maker = self._class()
        fault = f"{self.key} is {self.name!r}, which cannot be built"
        with own_generators(derive_seed(self.seed, "weights")), blaming(fault, "Check its options"):
            module = maker(**deepcopy(dict(self.options)))
        if not isinstance(module, nn.Module):
            raise InputError(
                f"{self.key} is {self.name!r}, which gives a {type(module).__name__}. Name a torch.nn.Module."
            )
        check_module(module)
        return ModuleLearner(module.cpu())

    def _class(self) -> Callable[..., Any]:
        return import_function(self.name, self.key, self.import_path) if isinstance(self.name, str) else self.name
