"""Training a module of your own on arrays, in the manner of MXNet's FeedForward."""

import os
import tempfile
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from shardfit.builder.callbacks import module_folder
from shardfit.builder.choices import TASK, Choices
from shardfit.builder.handover import hand_over
from shardfit.builder.setters import Builder
from shardfit.configs.schema import Config
from shardfit.core.errors import InputError, blaming, listed
from shardfit.data.datasets.arrays import Arrays
from shardfit.learning.feed_forward.blueprint import Blueprint, ModuleSource, build_module
from shardfit.learning.feed_forward.network import outputs_of
from shardfit.learning.feed_forward.trial import check_loss, check_plain
from shardfit.learning.feed_forward.weights import draw_weights, give_weights
from shardfit.learning.metrics.tallies import Metrics
from shardfit.learning.modules.learner import check_module
from shardfit.learning.runtime.devices import choose_device, full_float32, is_present
from shardfit.learning.sync.partitions import load_named, named_tensors, saved_buffers
from shardfit.learning.training.optimizers import names_matching
from shardfit.storage.fs.store import Store
from shardfit.storage.models.model_folder import Usage, load_module, save_module

if TYPE_CHECKING:
    from shardfit.storage.runs.results import TrainResult

Location = str | os.PathLike[str]


class FeedForward:
    """A module of your own, trained in parallel on arrays, in the manner of MXNet's FeedForward.

    Make one with `FeedForward.builder`, or open a saved one with `FeedForward.load`.

    Attributes:
        module: A copy of the module, so the one that was handed over never changes.
        epoch: The epochs that it has been trained for.
        result: The flow's `TrainResult`, after `fit`.
        history: The metrics on the eval data, by epoch.

    Example:
        >>> model = (
        ...     FeedForward.builder(torch.nn.Linear(64, 10))
        ...     .set_train_data(inputs, labels)
        ...     .set_optimizer("sgd", lr=0.1)
        ...     .set_num_epoch(5)
        ...     .build()
        ... )
        >>> classes = model.predict(inputs).argmax(axis=1)
    """

    def __init__(self, module: ModuleSource, choices: Choices) -> None:
        """Copy or build the module, check it and its loss, and give it the first weights that the `choices` name."""
        if not callable(module):
            raise InputError(f"The module is a {type(module).__name__}. Give a torch.nn.Module, or a function for one.")
        config = choices.config()
        if isinstance(module, nn.Module):
            check_module(module)
        self._choices = choices
        self._blueprint = Blueprint[ModuleSource].of(module, "The module")
        self.module = build_module(self._blueprint, config.seed).eval()
        check_plain(self.module)
        check_loss(choices.loss, module, self.module)
        if isinstance(module, nn.Module):
            load_named(self.module, named_tensors(module))
        if choices.initializer:
            draw_weights(self.module, choices.initializer, config.seed)
        give_weights(self.module, choices.arg_params, "set_arg_params", allow_extra=choices.allow_extra_params)
        give_weights(self.module, choices.aux_params, "set_aux_params", allow_extra=choices.allow_extra_params)
        if choices.has_optimizer_per_layer:
            _require_optimizer_for_all(self.module, config)
        self.epoch = choices.begin_epoch
        self._usage = Usage()
        self._first_outline = _outline(self.module)
        self.result: TrainResult | None = None
        self.history: dict[int, Metrics] = {}

    @classmethod
    def builder(cls, module: ModuleSource) -> Builder[Self]:
        """Start a chain of setters, which ends with `build` or `setup`.

        Args:
            module: A torch.nn.Module, or a function that builds one, which is then called under the seed.

        Returns:
            The builder. Its `build()` returns a trained model, and its `setup()` an untrained one.

        Example:
            >>> builder = FeedForward.builder(torch.nn.Linear(64, 10))
            >>> model = builder.set_train_data(inputs, labels).build()
        """
        return Builder(partial(cls, module))

    @classmethod
    def load(cls, location: Location, module: ModuleSource, epoch: int | None = None) -> Self:
        """Open a model that `save` or a `Checkpoint` wrote.

        Args:
            location: The path or URL that it was saved under.
            module: The module that the weights belong to, or a function that builds it. A folder holds no code.
            epoch: The epoch in the folder's name, if it has one.

        Returns:
            The model, with the builder's default settings.

        Example:
            >>> model = FeedForward.load("models/digits", torch.nn.Linear(64, 10))
        """
        return cls.builder(module).setup().restore(location, epoch)

    def restore(self, location: Location, epoch: int | None = None) -> Self:
        """Load the weights and the epoch of a saved model into this one, and keep the builder's settings.

        Args:
            location: The path or URL that it was saved under.
            epoch: The epoch in the folder's name, if it has one.

        Returns:
            This model.

        Example:
            >>> model = builder.setup().restore("models/digits", epoch=5).fit()
        """
        return self._load_folder(module_folder(location, epoch))

    @property
    def columns(self) -> tuple[str, ...] | None:
        """The names of the input columns, if the module was trained on a table."""
        return self._usage.columns

    @property
    def arg_params(self) -> dict[str, Tensor]:
        """The module's parameters by name."""
        return {name: each.detach() for name, each in self.module.named_parameters()}

    @property
    def aux_params(self) -> dict[str, Tensor]:
        """The module's buffers by name."""
        return saved_buffers(self.module)

    def fit(
        self, inputs: Any = None, targets: Any = None, *, eval_data: Any = None, num_epoch: int | None = None
    ) -> Self:
        """Train `module` as it is now, with a fresh optimizer. What is left out is as the builder set it.

        Args:
            inputs: The training data, in a form that `set_train_data` takes.
            targets: Its targets, or the name of their column.
            eval_data: Data that is scored after each epoch, in place of that of `set_eval_data`.
            num_epoch: The epoch before which training ends.

        Returns:
            This model, trained.

        Example:
            >>> model = FeedForward.builder(torch.nn.Linear(64, 10)).setup()
            >>> model.fit(inputs, labels, num_epoch=5)
        """
        choices = self._choices.from_epoch(self.epoch, num_epoch)
        if inputs is not None:
            choices = replace(choices, train_data=(inputs, targets))
        if eval_data is not None:
            choices = replace(choices, eval_data=(eval_data, None))
        if self._usage.has_own_loss and choices.loss is None:
            raise InputError(
                "This model was trained with a loss of your own, which a folder cannot hold. Open it with "
                "FeedForward.builder(module).set_loss(loss).setup().restore(location)."
            )
        if choices.train_data is None:
            raise InputError("There is no data to train on. Call set_train_data, or give the data to fit.")
        data = {"train": Arrays("set_train_data", *choices.train_data, columns=self.columns)}
        if choices.eval_data:
            data["dev"] = Arrays("set_eval_data", *choices.eval_data)
        with tempfile.TemporaryDirectory(prefix="shardfit-") as scratch:
            config = choices.config(scratch)
            weights = {name: tensor.cpu() for name, tensor in named_tensors(self.module).items()}
            config, given = hand_over(config, choices, self._current_blueprint(), weights, data)
            # Prefect takes seconds to import, which neither a check nor prediction should wait for.
            from shardfit.builder.fitting import run_flow

            self.result, run = run_flow(config, given, choices)
            self._load_folder(run.model_folder(self.result.best_epoch))
        if config.store == scratch:
            # The model's folder went with the temporary store.
            self.result = self.result.model_copy(update={"model": ""})
        for end in run.epochs[: self.result.epochs]:
            if end.dev:
                # The flow counts epochs from 1.
                self.history[given.first_epoch + end.epoch - 1] = end.dev[TASK]
        return self

    def predict(self, inputs: Any) -> NDArray[Any]:
        """Compute the module's outputs for each row, on the first device or the CPU.

        Args:
            inputs: The rows, in a form that `set_train_data` takes.

        Returns:
            An array with an output for each row. For classes, these are the logits.

        Example:
            >>> classes = model.predict(inputs).argmax(axis=1)
        """
        self.module.to(self._prediction_device())
        outputs = []
        try:
            for block in Arrays("The data to predict", inputs, columns=self.columns).inputs():
                fault = f"The module failed on rows of the shape {tuple(block.shape[1:])}"
                with blaming(fault, "Shape them as before"), full_float32():
                    outputs.append(outputs_of(self.module, block).numpy())
        finally:
            self.module.cpu()
        return np.concatenate(outputs)

    def save(self, location: Location, epoch: int | None = None) -> str:
        """Write the weights to a folder.

        Args:
            location: The folder's path or URL.
            epoch: A number to add to the folder's name, as in `location-0007`.

        Returns:
            The folder that was written.

        Example:
            >>> folder = model.save("models/digits")
        """
        folder = module_folder(location, epoch)
        save_module(folder, self.module, self.epoch if epoch is None else epoch, self._usage)
        return str(folder)

    def _prediction_device(self) -> torch.device:
        """Choose the first training device, or the CPU if this machine lacks it: it may be a cluster's."""
        compute = self._choices.config().compute
        device = choose_device(compute.device if is_present(compute.device) else "cpu")
        if device.type == "cuda" and compute.gpus and compute.gpus[0] < torch.cuda.device_count():
            return torch.device("cuda", compute.gpus[0])
        return device

    def _load_folder(self, folder: Store) -> Self:
        """Load a saved model's weights, its epoch, and its usage: its input columns and whether it had its own loss."""
        stored = load_module(folder, self.module)
        self.epoch = stored.epoch
        self._usage = stored.usage
        return self

    def _current_blueprint(self) -> Blueprint[ModuleSource]:
        """Pickle the module as it is now, for the workers to build it from.

        Layers may have been frozen or replaced since it was built. If none was, a module that cannot be pickled falls
        back on the function that built it.
        """
        check_module(self.module)
        try:
            return Blueprint[ModuleSource].of(self.module, "The module")
        except InputError:
            if _outline(self.module) != self._first_outline:
                raise
            # It cannot be pickled, but the function that built it can.
            return self._blueprint


def _outline(module: nn.Module) -> tuple[str, list[bool]]:
    """Describe a module's layers, and which of its parameters are trained."""
    return repr(module), [parameter.requires_grad for parameter in module.parameters()]


def _require_optimizer_for_all(module: nn.Module, config: Config) -> None:
    """Refuse optimizers for single layers that leave a trained parameter without one."""
    names = [name for name, parameter in module.named_parameters() if parameter.requires_grad]
    covered: set[str] = set()
    for part in config.training.parts.values():
        for pattern in part.parameters:
            covered.update(names_matching(names, pattern))
    if gaps := [name for name in names if name not in covered]:
        raise InputError(f"set_optimizer leaves a gap: no optimizer has {listed(gaps, 5)}. Add their layers.")
