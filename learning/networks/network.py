"""The whole network: shared layers, and for each task a branch, a head and a decoder."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import pyarrow as pa
import torch
from torch import Tensor, nn

from shardfit.configs.schema import ModelConfig
from shardfit.core.errors import InputError
from shardfit.learning.batching.examples import Examples, row_count, target_of
from shardfit.learning.inputs.pretrained import PretrainedEncoder
from shardfit.learning.metrics.tallies import Tally
from shardfit.learning.networks.branches import Branch, Shared
from shardfit.learning.networks.learner import Learner, Loss
from shardfit.learning.networks.members import MemberHead
from shardfit.learning.networks.task_schema import TaskSchema
from shardfit.learning.networks.text_layers import branch_for, text_layers

Factory = Callable[[int, int], nn.Module]

# An n-gram's vector gets a gradient in few steps, and a small one, since it is averaged with many.
_NGRAM_RATE_SCALE = 3.0
# By the most width that each holds for. Wide encoders diverge at the rates that narrow ones need.
_PRETRAINED_RATE_SCALES = {384: 0.2, 768: 0.1, math.inf: 0.02}


class TaskLayers(nn.Module):
    """What one task has to itself. The user's factory, if there is one, builds the head."""

    def __init__(self, name: str, task: TaskSchema, shared: Shared, config: ModelConfig, factory: Factory) -> None:
        super().__init__()
        self._labels = task.target.keys.to_pylist()
        self.branch: Branch = branch_for(name, task, shared, config)
        self.head = factory(self.branch.width, task.target.outputs)
        self.decoder = task.target.decoder(viterbi=task.settings.inference == "viterbi")
        # They are no part of `forward`. The network adds their outputs.
        self.texts = text_layers(name, task, shared)

    def forward(self, examples: Examples, shared: Shared) -> Tensor:
        """Compute the task's outputs: its branch, which uses the `shared` layers, and then its head."""
        outputs: Tensor = self.head(self.branch(examples, shared))
        return outputs

    def row_keys(self) -> dict[str, tuple[Sequence[object], ...]]:
        """Name the label of each row of the head's last linear layer, so that a warm start can match the rows.

        A layer that does not have one row for each label gets no names.
        """
        linear = [(name, each) for name, each in self.head.named_modules(prefix="head") if isinstance(each, nn.Linear)]
        if not linear:
            return {}
        name, last = linear[-1]
        if last.out_features != len(self._labels):
            return {}
        return {f"{name}.weight": (self._labels,), f"{name}.bias": (self._labels,)}


class Network(Learner):
    """The built-in network, for one task or several."""

    def __init__(self, tasks: Mapping[str, TaskSchema], config: ModelConfig, factory: Factory | None = None) -> None:
        """Build the shared layers and each task's own. A user's `factory` makes the heads, if there is one."""
        super().__init__()
        self.tasks = dict(tasks)
        self.config = config
        self.shared = Shared(tasks, config)
        head: Factory
        if factory is not None:
            head = factory
        elif config.members:
            head = partial(MemberHead, members=config.members)
        else:
            head = nn.Linear
        self._layers = {name: TaskLayers(name, task, self.shared, config, head) for name, task in tasks.items()}
        # A list, since a task's name may hold characters that a module's may not.
        self.own = nn.ModuleList(self._layers.values())

    def forward(self, task: str, examples: Examples) -> Tensor:
        """Compute a task's outputs for training. A table's text columns add theirs to those of the other columns."""
        layers = self._layers[task]
        inputs = examples if layers.texts is None else layers.texts.other_columns(examples)
        outputs: Tensor = layers(inputs, self.shared)
        if layers.texts is not None:
            outputs = outputs + layers.texts(examples, self.shared)
        return outputs

    def layers_of(self, task: str) -> TaskLayers:
        return self._layers[task]

    def loss(self, task: str, outputs: Tensor, examples: Examples, custom: Loss | None = None) -> Tensor:
        """Compute a batch's mean loss, with the user's `custom` function if there is one, or else the task's own."""
        if custom is None:
            return self._layers[task].decoder.loss(outputs, examples)
        target = target_of(examples).to(outputs.device)
        if target.is_floating_point():
            outputs = outputs.view_as(target)
        return custom(outputs, target)

    @torch.no_grad()
    def infer(self, task: str, examples: Examples) -> Tensor:
        """Compute a task's outputs in evaluation mode, a batch at a time, and return them on the CPU."""
        if self.training:
            self.eval()
        if not row_count(examples):
            return torch.empty(0, self.tasks[task].target.outputs)
        outputs = self.infer_without_texts(task, examples)
        texts = self._layers[task].texts
        return outputs + texts.infer(examples, self.shared) if texts else outputs

    @torch.no_grad()
    def infer_without_texts(self, task: str, examples: Examples) -> Tensor:
        """Compute a task's outputs without what a table's text columns add, and return them on the CPU.

        The task's branch cuts the examples into batches, and `places` puts the outputs back in the examples' order.
        """
        passes, places = self._layers[task].branch.passes(examples, next(self.parameters()).device)
        outputs = torch.cat([self._layers[task](each, self.shared) for each in passes])
        return outputs.cpu().index_select(0, places)

    def tally(self, task: str, outputs: Tensor, examples: Examples) -> Tally:
        """Gather the sums and counts from which the task's metrics follow."""
        return self._layers[task].decoder.tally(outputs, examples)

    @torch.inference_mode()
    def predict(self, task: str, examples: Examples) -> dict[str, pa.Array]:
        """Predict the examples, as the columns that a user gets."""
        return self._layers[task].decoder.predictions(self.infer(task, examples), examples)

    def parameters_by_name(self) -> dict[str, nn.Parameter]:
        """Return the parameters under names that start with `shared`, or with the name of their task."""
        owners = [("shared", self.shared), *self._layers.items()]
        return {f"{owner}.{name}": each for owner, part in owners for name, each in part.named_parameters()}

    def rate_scales(self) -> dict[Tensor, float]:
        """Return the factors on the learning rate for n-gram vectors and for a pretrained encoder."""
        scales: dict[Tensor, float] = {}
        for layers in self._layers.values():
            if layers.texts is not None:
                scales |= layers.texts.rate_scales()
        if self.shared.bag:
            scales |= dict.fromkeys(self.shared.bag.parameters(), _NGRAM_RATE_SCALE)
        encoder = self.shared.encoder
        if isinstance(encoder, PretrainedEncoder):
            default = next(scale for widest, scale in _PRETRAINED_RATE_SCALES.items() if encoder.width <= widest)
            scales |= dict.fromkeys(encoder.parameters(), self.config.encoder.lr_scale or default)
        return scales


def checked_factory(factory: Callable[..., object], name: str) -> Factory:
    """Wrap the user's factory, so that it raises an `InputError` unless its module maps the right shapes."""

    def build(inputs: int, outputs: int) -> nn.Module:
        """Call the user's factory, and try its module on two rows of zeros to check the shape of its outputs."""
        wanted = f"It must return a torch.nn.Module that maps (rows, {inputs}) to (rows, {outputs})."
        try:
            module = factory(inputs, outputs)
            result = module.eval()(torch.zeros(2, inputs)) if isinstance(module, nn.Module) else None
        except Exception as error:  # The user's code may raise anything.
            raise InputError(f"model.factory is {name!r}, which failed with {error!r}. {wanted}") from error
        if not isinstance(module, nn.Module):
            raise InputError(f"model.factory is {name!r}, which returned a {type(module).__name__}. {wanted}")
        if not isinstance(result, Tensor) or result.shape != (2, outputs):
            gave = f"the shape {tuple(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
            raise InputError(f"model.factory is {name!r}, whose module gave {gave} for 2 rows. {wanted}")
        return module

    return build
