"""A user's module as a network that training can step. It needs `dataset` and `step`, and no base class."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.data import IterableDataset, default_collate

from shardfit.core.errors import InputError, blaming, listed
from shardfit.learning.metrics.tallies import Metrics
from shardfit.learning.modules.own_optimizers import own_optimizers
from shardfit.learning.modules.state import ATTRIBUTES, ModuleState, move_attributes, snapshot
from shardfit.learning.modules.streamed import FileByFile, StreamedPath, stream_of
from shardfit.learning.modules.values import Values, ValueTally, checked_values
from shardfit.learning.networks.learner import Learner, OwnOptimizers
from shardfit.learning.runtime.devices import batch_on
from shardfit.learning.runtime.generators import generator_states, own_generators
from shardfit.learning.sync.partitions import is_trained, saved_buffers

# A method of one of these names that takes other arguments is a helper of the module's own.
_ONE_ARGUMENT = ("outputs", "metrics", "item", "weights")


class ModuleLearner(Learner):
    """Calls the methods of a user's module, and names the method in any error."""

    # Its code may change any parameter, and must do so once for each replica.
    shares_parameters = False
    required_methods: ClassVar[Mapping[str, str]] = {"dataset": "files, train", "step": "batch"}
    # The generators as the last call of `dataset` left them.
    after_dataset: tuple[object, ...] = ()
    # Whether tensors in plain attributes follow the module to a device.
    moves_attributes = False
    # A hash of what it was built from, under which a stream remembers how many items it finds in each file.
    name: str | None = None

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        # As they were last loaded. They tell which tensors were on the device in training.
        self.stored_attributes: dict[str, Tensor] = {}

    @property
    def device(self) -> torch.device:
        return next(self.module.parameters()).device

    def on(self, device: torch.device) -> Self:
        """Move the module to a device, with any tensors in plain attributes that it needs there."""
        if device.type == "cpu":
            return self
        self.to(device)
        if self.stored_attributes:
            ModuleState(self.module).load(self.stored_attributes)
        if self.moves_attributes:
            move_attributes(self.module, device)
        return self

    def on_the_host(self) -> "ModuleLearner":
        """Return a learner for making items and batches, which sees buffers and attributes on the CPU."""
        return self if self.device.type == "cpu" else ModuleLearner(snapshot(self.module, {}))

    def method(self, name: str) -> Callable[..., Any] | None:
        """Find a method of the module. Only those of its class count, since a layer may well be called `rate`.

        Return None if there is none. A method such as `metrics` or `item` that cannot take one argument is the module's
        own helper, and does not count either.
        """
        if not callable(getattr(type(self.module), name, None)):
            return None
        found: Callable[..., Any] = getattr(self.module, name)
        if name in _ONE_ARGUMENT and not takes(found, 1):
            return None
        return found

    def dataset(self, files: Sequence[Path], *, train: bool) -> Any:
        """Make the dataset of these files. Streamed files are read one at a time, as they are needed."""
        if stream_of(files):
            return FileByFile(cast(Sequence[StreamedPath], files), self._read, self.name, train=train)
        return self._read(list(files), train, None)

    def _read(self, files: list[Path], train: bool, seed: int | None) -> Any:
        """Call the module's `dataset` on these files, and return something that can be indexed.

        An iterable is read into a list, under `seed`. For training that is allowed only with a seed, which is given
        when files are streamed. `after_dataset` keeps the random generators' states, so that a check can tell whether
        `dataset` draws differently for training.
        """
        named = listed(["/".join(each.parts[-2:]) for each in files], 3)
        with own_generators(seed=0):
            dataset = self.on_the_host()._call("dataset", files, train, on=f" on {named}")
            self.after_dataset = generator_states()
        has_positions = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if has_positions and not isinstance(dataset, IterableDataset):
            return dataset
        if not isinstance(dataset, Iterable) or (train and seed is None):
            raise InputError(
                f"The module's dataset returned a {type(dataset).__name__}. Return something with __len__ and "
                "__getitem__, or set the task's stream_files to read an iterable a file at a time."
            )
        with (
            own_generators(seed or 0),
            blaming(f"The module's dataset failed on {named}", "Fix the module or the data"),
        ):
            return list(dataset)

    def collate(self, items: list[Any]) -> Any:
        """Join items into a batch, with the module's `collate` or else PyTorch's default."""
        if self.method("collate"):
            return self._call("collate", items)
        with blaming("The items do not stack into a batch", "Give the module a collate(self, items) that pads them"):
            return default_collate(items)

    def collator(self, *, train: bool) -> "ModuleLearner":
        """Return the learner that collates a whole job's batches.

        If the module has its own `collate`, that is a copy of it as it is now, so that batches do not depend on which
        process makes them, or at which step.
        """
        return ModuleLearner(snapshot(self.module, {})).train(train) if self.method("collate") else self

    def item(self, row: Mapping[str, Any]) -> Any:
        """Make an item from a row of input, with the module's `item`."""
        if not self.method("item"):
            raise InputError(
                "The module reads files and not rows. Add item(self, row), which makes an item from a dict."
            )
        with blaming("The module's item failed", "Fix the row"):
            return self.module.item(dict(row))  # type: ignore[operator]

    def draw_weights(self, dataset: Any) -> Tensor | None:
        """Ask the module how often to draw each item of a training dataset. None means evenly."""
        if not self.method("weights"):
            return None
        given = self._call("weights", dataset)
        with blaming("The module's weights returned no numbers", "Return a tensor with one for each item"):
            weights = torch.as_tensor(given).detach().cpu().double()
        if weights.shape != (len(dataset),) or not (weights.isfinite() & (weights >= 0)).all():
            raise InputError(
                f"The module's weights returned the shape {tuple(weights.shape)} for {len(dataset):,} items. Return a "
                "finite number of 0 or more for each."
            )
        return weights

    def step(self, batch: Any, items: int) -> Values:
        """Run the module's `step` on a batch of so many `items`, and return its loss and metrics for each target."""
        return checked_values(self._call("step", self.placed(batch)), items)

    def step_and_tally(self, batch: Any, items: int) -> tuple[Values, ValueTally]:
        """Run the module's `step`, and return its values for each target together with their sums."""
        values = self.step(batch, items)
        return values, ValueTally.of(values)

    def outputs(self, batch: Any) -> Values:
        """Compute what `metrics` needs of a batch, on the CPU. It is empty if the module has no `metrics`."""
        if not self.method("metrics"):
            return {}
        given = self._call("outputs", self.placed(batch))
        with blaming("The module's outputs returned something else", "Return a dict of tensors"):
            return {name: torch.atleast_1d(each.detach().cpu()) for name, each in given.items()}

    def metrics(self, outputs: Sequence[Values]) -> Metrics:
        """Compute the module's metrics from the outputs of all these batches."""
        if not any(outputs):
            return {}
        with blaming("The module's outputs cannot be joined", "Let their shapes differ only in the first dimension"):
            joined = {name: torch.cat([each[name] for each in outputs]) for name in outputs[0]}
        given = self.on_the_host()._call("metrics", joined)
        with blaming("The module's metrics returned something else", "Return a dict of numbers"):
            return {str(name): float(each) for name, each in given.items()}

    def predict(self, batch: Any) -> Any:
        """Run the module's `predict` on a batch, or refuse a module that has none."""
        if not self.method("predict"):
            raise InputError("The module has no predict(self, batch). Add one that returns the output columns.")
        return self._call("predict", self.placed(batch))

    def placed(self, batch: Any) -> Any:
        """Move a batch to the module's device."""
        return batch_on(batch, self.device)

    def parameters_by_name(self) -> dict[str, nn.Parameter]:
        return dict(self.module.named_parameters())

    def trained_tensors(self) -> dict[str, Tensor]:
        """Collect by name the trained parameters and saved buffers, which replicas exchange as one flat vector."""
        parameters = {name: each.detach() for name, each in self.module.named_parameters() if is_trained(each)}
        return parameters | saved_buffers(self.module)

    def follows_the_last_step(self) -> bool:
        """Tell whether the learning rate may depend on how many steps the run has.

        It may if the module has a `rate` method, or an `optimizer` method that must be given the number of steps.
        """
        optimizer = self.method("optimizer")
        return bool(self.method("rate") or (optimizer and not takes(optimizer, 0)))

    def own_optimizers(self, steps: int) -> OwnOptimizers | None:
        """Call the module's `optimizer`, with the run's number of `steps` if it takes that. None if it has none."""
        if not (optimizer := self.method("optimizer")):
            return None
        arguments = () if takes(optimizer, 0) else (steps,)
        return own_optimizers(self.module, lambda: self._call("optimizer", *arguments))

    def own_rate(self, step: int, steps: int) -> float | None:
        """Ask the module's `rate` for the factor on the learning rate at this step. None if it has no such method."""
        if not self.method("rate"):
            return None
        rate = self._call("rate", step, steps)
        with blaming(f"The module's rate returned {rate!r} at step {step}", "Return a factor of 0 or more"):
            if not 0 <= float(rate) < float("inf"):
                raise ValueError("it is out of range")
        return float(rate)

    def after_step(self, step: int) -> None:
        """Call the module's `after_step` if it has one, and refuse any unforeseen freezing or unfreezing."""
        if self.method("after_step"):
            self._call("after_step", step)
        self.state.check_flags()

    def changed_state(self) -> dict[str, Tensor]:
        """Pack what training has changed besides the trained weights: frozen parameters and attributes."""
        return self.state.changes()

    def load_changed_state(self, state: Mapping[str, Tensor]) -> None:
        """Put back what `changed_state` packed. Changes are tracked from the module as it was before this call."""
        self.state = ModuleState(self.module)
        self.state.load(state)
        self.stored_attributes = {name: each for name, each in state.items() if name.startswith(ATTRIBUTES)}

    def _call(self, name: str, *arguments: Any, on: str = "") -> Any:
        """Call a method of the user's module, and name it in any error. `on` adds what it was called on."""
        with blaming(f"The module's {name} failed{on}", "Fix the module or the data"):
            return getattr(self.module, name)(*arguments)


def takes(function: Callable[..., Any], arguments: int) -> bool:
    """Tell whether a function can be called with that many arguments."""
    try:
        inspect.signature(function).bind(*range(arguments))
    except TypeError:
        return False
    return True


def lazy_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Name the parameters and buffers that have no shape until the first batch."""
    return {name: each for name, each in (*module.named_parameters(), *module.named_buffers()) if is_lazy(each)}


def check_module(module: nn.Module, *, may_be_lazy: bool = False) -> None:
    """Refuse a module that has no parameters, trains others than float32, or still has lazy layers."""
    parameters = dict(module.named_parameters())
    lazy = list(lazy_tensors(module))
    if lazy and not may_be_lazy:
        raise InputError(f"The module's {listed(lazy, 3)} has no shape yet. Run the module on a batch first.")
    if not parameters:
        raise InputError("The module has no parameters. Give one that has some to train.")
    if odd := [name for name, each in parameters.items() if each.requires_grad and each.dtype != torch.float32]:
        raise InputError(f"The module's {odd[0]!r} is {parameters[odd[0]].dtype}. Call .float() on it.")
