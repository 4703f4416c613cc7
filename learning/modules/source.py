"""The class that a task names, and building it."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from torch import nn

from shardfit.configs.schema import Config
from shardfit.core.errors import InputError, blaming
from shardfit.core.seeds import derive_seed
from shardfit.learning.modules.built import Built
from shardfit.learning.modules.learner import ModuleLearner, check_module, takes
from shardfit.learning.runtime.generators import own_generators
from shardfit.learning.runtime.trees import mapped
from shardfit.learning.runtime.user_code import import_function, keep_searching, module_files


@dataclass(frozen=True)
class ModuleClass:
    """A module's class and its options. `name` is looked up from `import_path`, or is the class itself."""

    name: str | Callable[..., Any]
    import_path: str | None
    options: Mapping[str, Any]
    seed: int
    key: str = "module"

    @classmethod
    def of(cls, config: Config) -> Self:
        """Take the module's class, options and seed from the config's only task."""
        ((task, settings),) = config.tasks.items()
        return cls(
            settings.module or "", config.model.import_path, settings.options, config.seed, f"tasks.{task}.module"
        )

    def source_files(self) -> dict[str, Path]:
        """List the files of the class and its helpers."""
        return module_files(self._class().__module__, self.import_path)

    def is_importable(self) -> bool:
        """Tell whether another process can find the class. It cannot if that is in a script or a notebook."""
        return self._class().__module__ != "__main__" and bool(self.source_files())

    def has_method(self, name: str) -> bool:
        """Whether the module has this method. If `name` is a function and no class, a module is built to see."""
        maker = self._class()
        return hasattr(maker, name) if isinstance(maker, type) else bool(self.build(Built()).method(name))

    def prepare(self, files: Sequence[Path], previous: Built) -> Built:
        """Call the class's `prepare` on the training files, if it has one, and pack the result for storing.

        `previous` holds what it returned for the champion.
        """
        if not (prepare := self._prepare_method()):
            return Built()
        keep_searching(self.import_path)
        seed = derive_seed(self.seed, "prepare")
        fix = "Fix the module or the data"
        if previous.tensors:
            fix += ". If it cannot take what the champion prepared, retrain once with --ignore-champion"
        with own_generators(seed), blaming("The module's prepare failed", fix):
            prepared = prepare(list(files), previous.prepared)
        if not isinstance(prepared, Mapping):
            raise InputError(f"The module's prepare returned a {type(prepared).__name__}. Return a dict.")
        with blaming("What the module's prepare returned cannot be stored", "Return JSON values, arrays and tensors"):
            return Built().with_prepared(prepared)

    def build(self, built: Built) -> ModuleLearner:
        """Build the module on the CPU, always from the same seed."""
        maker = self._class()
        keep_searching(self.import_path)
        fault = f"{self.key} is {self.name!r}, which cannot be built"
        fix = "Check its options"
        arguments = []
        if (prepared := built.prepared) is not None:
            arguments.append(prepared)
            fix = "Check its options, and let __init__ take what prepare returns as its first argument"
        with own_generators(derive_seed(self.seed, "weights")), blaming(fault, fix):
            module = maker(*arguments, **mapped(dict(self.options), self._anchored))
        if not isinstance(module, nn.Module):
            raise InputError(
                f"{self.key} is {self.name!r}, which gives a {type(module).__name__}. Name a torch.nn.Module."
            )
        check_module(module, may_be_lazy=True)
        built.complete(module.cpu())
        return ModuleLearner(module)

    def _prepare_method(self) -> Callable[..., Any] | None:
        """Find the class's `prepare` hook: a static or class method that takes the files and the previous result.

        Any other method of that name is taken for the user's own helper, and gives None. But an instance method with a
        parameter `previous` was surely meant as the hook, and is refused.
        """
        maker = self._class()
        found = inspect.getattr_static(maker, "prepare", None)
        if isinstance(found, staticmethod | classmethod):
            prepare: Callable[..., Any] = getattr(maker, "prepare")  # noqa: B009
            if takes(prepare, 2):
                return prepare
        if inspect.isfunction(found) and "previous" in inspect.signature(found).parameters:
            raise InputError("The module's prepare runs before there is a module. Put @staticmethod above it.")
        return None

    def _anchored(self, option: Any) -> Any:
        """Make an option that is a relative path start at the config's folder, on any worker."""
        if not (isinstance(option, str) and option.strip("./") and self.import_path):
            return option
        # Unlike a Path, these take any text, and keep a slash at the end.
        path = os.path.join(self.import_path, option)  # noqa: PTH118
        # A bare word, such as train, is a path only if it names a pretrained model's folder.
        is_bare_word = "." not in option and "/" not in option
        evidence = f"{path}/config.json" if is_bare_word else path
        return path if os.path.exists(evidence) else option  # noqa: PTH110

    def _class(self) -> Callable[..., Any]:
        """Return the class or function that makes the module, after importing it if it is given by name."""
        return import_function(self.name, self.key, self.import_path) if isinstance(self.name, str) else self.name
