"""A user's module as a network that training can step. It needs `dataset` and `step`, and no base class."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn, optim
from torch.utils.data import IterableDataset, default_collate

from shardfit.core.errors import InputError, blaming, listed
from shardfit.learning.modules.state import ModuleState, snapshot
from shardfit.learning.modules.values import Values, ValueTally, checked_values
from shardfit.learning.networks.learner import Learner, own_schedule
from shardfit.learning.runtime.devices import batch_on
from shardfit.learning.runtime.generators import generator_states, own_generators


class ModuleLearner(Learner):
    # Its code may change any parameter, and must do so once for each replica.
    shares_parameters = False
    required_methods: ClassVar[Mapping[str, str]] = {"dataset": "files, train", "step": "batch"}
    # The generators as the last call of `dataset` left them.
    after_dataset: tuple[object, ...] = ()

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    @property
    def device(self) -> torch.device:
        return next(self.module.parameters()).device

    def method(self, name: str) -> Callable[..., Any] | None:
        """Only the class's own count, since a layer or a number may well be called `rate`."""
        return getattr(self.module, name) if callable(getattr(type(self.module), name, None)) else None

    def dataset(self, files: Sequence[Path], *, train: bool) -> Any:
        with own_generators(seed=0):
            dataset = self._call(
                "dataset", list(files), train, on=f" on {listed(['/'.join(each.parts[-2:]) for each in files], 3)}"
            )
            self.after_dataset = generator_states()
        if isinstance(dataset, IterableDataset) or not all(
            hasattr(dataset, each) for each in ("__len__", "__getitem__")
        ):
            raise InputError(
                f"The module's dataset returned a {type(dataset).__name__}. Return something with __len__ and "
                "__getitem__, so that any worker can load any item."
            )
        return dataset

    def collate(self, items: list[Any]) -> Any:
        if self.method("collate"):
            return self._call("collate", items)
        with blaming("The items do not stack into a batch", "Give the module a collate(self, items) that pads them"):
            return default_collate(items)

    def collator(self, *, train: bool) -> "ModuleLearner":
        """What collates for a whole job. In any process, and at any step, it sees the module as it is now."""
        return ModuleLearner(snapshot(self.module, {})).train(train) if self.method("collate") else self

    def step(self, batch: Any) -> Values:
        return checked_values(self._call("step", self.placed(batch)))

    def step_and_tally(self, batch: Any) -> tuple[Values, ValueTally]:
        values = self.step(batch)
        return values, ValueTally.of(values)

    def predict(self, batch: Any) -> Any:
        if not self.method("predict"):
            raise InputError("The module has no predict(self, batch). Add one that returns the output columns.")
        return self._call("predict", self.placed(batch))

    def placed(self, batch: Any) -> Any:
        return batch_on(batch, self.device)

    def parameters_by_name(self) -> dict[str, nn.Parameter]:
        return dict(self.module.named_parameters())

    def own_optimizers(self) -> list[optim.Optimizer] | None:
        if not self.method("optimizer"):
            return None
        given = self._call("optimizer")
        optimizers = list(given) if isinstance(given, list | tuple) else [given]
        if not optimizers or not all(isinstance(each, optim.Optimizer) for each in optimizers):
            raise InputError(
                f"The module's optimizer returned a {type(given).__name__}. Return a torch.optim.Optimizer or a list "
                "of them, and write any schedule as rate(self, step, steps)."
            )
        if any("initial_lr" in group for each in optimizers for group in each.param_groups):
            raise own_schedule()
        return optimizers

    def own_rate(self, step: int, steps: int) -> float | None:
        if not self.method("rate"):
            return None
        rate = self._call("rate", step, steps)
        with blaming(f"The module's rate returned {rate!r} at step {step}", "Return a factor of 0 or more"):
            if not 0 <= float(rate) < float("inf"):
                raise ValueError("it is out of range")
        return float(rate)

    def after_step(self, step: int) -> None:
        if self.method("after_step"):
            self._call("after_step", step)
        self.state.check_flags()

    def changed_state(self) -> dict[str, Tensor]:
        return self.state.changes()

    def load_changed_state(self, state: Mapping[str, Tensor]) -> None:
        self.state = ModuleState(self.module)
        self.state.load(state)

    def _call(self, name: str, *arguments: Any, on: str = "") -> Any:
        with blaming(f"The module's {name} failed{on}", "Fix the module or the data"):
            return getattr(self.module, name)(*arguments)


def check_module(module: nn.Module) -> None:
    parameters = dict(module.named_parameters())
    if lazy := [name for name, each in parameters.items() if isinstance(each, nn.UninitializedParameter)]:
        raise InputError(f"The module's {listed(lazy, 3)} has no shape yet. Run the module on a batch first.")
    if not parameters:
        raise InputError("The module has no parameters. Give one that has some to train.")
    if odd := [name for name, each in parameters.items() if each.requires_grad and each.dtype != torch.float32]:
        raise InputError(f"The module's {odd[0]!r} is {parameters[odd[0]].dtype}. Call .float() on it.")
