"""The class that a task names, and building it."""

import hashlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from torch import nn

from shardfit.configs.schema import Config
from shardfit.core.errors import InputError, blaming
from shardfit.core.seeds import derive_seed
from shardfit.learning.modules.learner import ModuleLearner, check_module
from shardfit.learning.runtime.factory_files import hash_file
from shardfit.learning.runtime.generators import own_generators
from shardfit.learning.runtime.own_files import is_installed, unordered_places
from shardfit.learning.runtime.trees import mapped
from shardfit.learning.runtime.user_code import files_read, import_function, keep_searching, source_files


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
        texts = (each.read_bytes().replace(b"\r\n", b"\n") for each in source_files(self._class(), self.import_path))
        return hashlib.sha256(b"".join(sorted(hashlib.sha256(each).digest() for each in texts))).hexdigest()

    def imported_files(self) -> dict[str, str]:
        """By name, the hashes of the data files that importing it reads, or that its source names."""
        paths = filter(Path.is_file, files_read(str(self.name), self.key, self.import_path))
        return {os.path.normpath(each).removeprefix(f"{self.import_path}/"): hash_file(each) for each in paths}

    def check_source(self) -> None:
        files = [each for each in source_files(self._class(), self.import_path) if not is_installed(each)]
        for place in unordered_places(files):
            raise InputError(
                f"{place} takes the order of a set, which differs from process to process, so classes or words would "
                "be numbered differently. Write sorted(...) around the set."
            )

    def build(self) -> ModuleLearner:
        """It is always drawn from one seed, on the CPU."""
        maker = self._class()
        keep_searching(self.import_path)
        fault = f"{self.key} is {self.name!r}, which cannot be built"
        with own_generators(derive_seed(self.seed, "weights")), blaming(fault, "Check its options"):
            module = maker(**mapped(dict(self.options), self._anchored))
        if not isinstance(module, nn.Module):
            raise InputError(
                f"{self.key} is {self.name!r}, which gives a {type(module).__name__}. Name a torch.nn.Module."
            )
        check_module(module)
        return ModuleLearner(module.cpu())

    def _anchored(self, option: Any) -> Any:
        """A path starts at the config's folder, on any worker. A bare word such as train may be no path at all."""
        if not (isinstance(option, str) and option.strip("./") and self.import_path):
            return option
        # Unlike a Path, these take any text, and keep a slash at the end.
        path = os.path.join(self.import_path, option)  # noqa: PTH118
        is_path = os.path.exists(path if {".", "/"} & set(option) else f"{path}/config.json")  # noqa: PTH110
        return path if is_path else option

    def _class(self) -> Callable[..., Any]:
        return import_function(self.name, self.key, self.import_path) if isinstance(self.name, str) else self.name
