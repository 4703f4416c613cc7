"""Each type of task's own way from its examples, through the shared layers, to the input of its head."""

from collections.abc import Mapping
from itertools import pairwise

import torch
from torch import Tensor, nn

from shardfit.configs.schema import ModelConfig
from shardfit.learning.batching.examples import Examples, entries_of, row_count, row_lengths, starts_of, take
from shardfit.learning.inputs.pretrained import PretrainedEncoder, SubwordFeatures
from shardfit.learning.inputs.recurrent import NgramBag, RecurrentEncoder
from shardfit.learning.inputs.table_embeddings import MemberInput
from shardfit.learning.inputs.table_features import Features
from shardfit.learning.inputs.table_input import TableInput
from shardfit.learning.inputs.text_columns import TextTableFeatures
from shardfit.learning.inputs.text_features import WordFeatures
from shardfit.learning.networks.members import MemberLinear
from shardfit.learning.networks.task_schema import TaskSchema
from shardfit.learning.runtime.devices import moved
from shardfit.learning.runtime.linear import Linear


class Maxout(nn.Module):
    """The larger of each pair of neighbouring inputs."""

    def forward(self, pieces: Tensor) -> Tensor:
        """Keep the larger of each pair of neighbouring values, which halves the last dimension."""
        return torch.maximum(pieces[..., 0::2], pieces[..., 1::2])


_ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU, "silu": nn.SiLU, "elu": nn.ELU, "tanh": nn.Tanh, "maxout": Maxout}
_PIECES = {"maxout": 2}
_TABLE_ROWS_PER_PASS = 256
FEW_TABLE_ROWS = 32
_SEQUENCES_PER_PASS = 64
# The share of steps in which a text task that has a bag of n-grams does without the encoder.
_ENCODER_SKIP_SHARE = 0.75


def _dropout(share: float) -> nn.Module:
    return nn.Dropout(share) if share else nn.Identity()


def hidden_layers(widths: list[int], config: ModelConfig) -> nn.Sequential:
    """Build an MLP from the first of the `widths` through the others."""
    layers = nn.Sequential()
    for inputs, outputs in pairwise(widths):
        units = outputs * _PIECES.get(config.activation, 1)
        linear = MemberLinear(inputs, units, config.members) if config.members else Linear(inputs, units)
        layers.extend([linear, _ACTIVATIONS[config.activation](), _dropout(config.dropout)])
    return layers


class Shared(nn.Module):
    """The layers that tasks have in common. Only those that some task uses are built."""

    def __init__(self, tasks: Mapping[str, TaskSchema], config: ModelConfig) -> None:
        """Build the shared layers that the tasks' kinds of features call for.

        The `trunk` is the tables' hidden layers after each task's own first one, and is empty if a user's factory takes
        their place. The `bag` averages n-gram vectors. The `encoder` is pretrained if a task reads subwords, or else an
        RNN if a task has words but no n-grams.
        """
        super().__init__()
        features = {name: task.features for name, task in tasks.items()}
        subwords = [each for each in features.values() if isinstance(each, SubwordFeatures)]
        for each in features.values():
            if isinstance(each, TextTableFeatures) and each.subwords:
                subwords.append(each.subwords)
        words = {name: each for name, each in features.items() if isinstance(each, WordFeatures)}
        bagged = {name: each for name, each in words.items() if "ngrams" in each.vocabularies}
        has_trunk = not config.factory and any(isinstance(each, Features) and each.names for each in features.values())
        self.trunk = hidden_layers(list(config.hidden) if has_trunk else [], config)
        self.bag = NgramBag(bagged, config.encoder.ngram_size, config.dropout) if bagged else None
        # Where every task has a bag of n-grams, an RNN would cost more time than it gains accuracy.
        encoder = RecurrentEncoder(words, config.encoder, config.dropout) if words.keys() - bagged.keys() else None
        self.encoder = PretrainedEncoder(subwords[0], config.encoder) if subwords else encoder


class Branch(nn.Module):
    """A task's layers before its head. `width` is the size of what they hand to the head."""

    width: int

    def __init__(self, name: str, task: TaskSchema, shared: Shared, config: ModelConfig) -> None:
        super().__init__()
        self._task = name

    def passes(self, examples: Examples, device: torch.device) -> tuple[list[Examples], Tensor]:
        """Cut the examples into batches for inference, and return those with the index that restores the order."""
        lengths = row_lengths(examples)
        assert lengths is not None
        order = lengths.argsort(stable=True)
        return [take(examples, rows) for rows in order.split(_SEQUENCES_PER_PASS)], order.argsort()


class TableBranch(Branch):
    """The branch of a table task: its own inputs and first hidden layer, and then the shared trunk."""

    def __init__(self, name: str, task: TaskSchema, shared: Shared, config: ModelConfig) -> None:
        """Build the task's input layer and its first hidden layer, `entry`. The later ones are in the shared trunk.

        With `members`, the inputs are made for each member of an ensemble. With a user's `factory` there are no hidden
        layers, and its head gets the inputs directly.
        """
        super().__init__(name, task, shared, config)
        assert isinstance(task.features, Features)
        self.inputs: MemberInput | TableInput
        if config.members:
            self.inputs = MemberInput(task.features, config.embedding_size, config.members)
        else:
            self.inputs = TableInput(task.features, config.embedding_size)
        self.dropout = _dropout(config.input_dropout)
        widths = [self.inputs.width]
        if not config.factory:
            widths += config.hidden
        self.entry = hidden_layers(widths[:2], config)
        self.width = widths[-1]

    def forward(self, examples: Examples, shared: Shared) -> Tensor:
        """Run a table's rows through the task's own first layer, and then through the layers that tasks share."""
        hidden: Tensor = shared.trunk(self.entry(self.dropout(self.inputs(examples))))
        return hidden

    def passes(self, examples: Examples, device: torch.device) -> tuple[list[Examples], Tensor]:
        """Cut the rows into batches of one size, padded with zeros. Also return where the real rows lie.

        Matrix kernels round by shape. With one shape, a row's outputs do not depend on the rows around it.
        """
        rows = row_count(examples)
        names = ("numbers", "ranks", "categories")
        # A second shape spares a request for one row most of its time. It rounds alike on the CPUs tried.
        size = FEW_TABLE_ROWS if rows <= FEW_TABLE_ROWS and device.type == "cpu" else _TABLE_ROWS_PER_PASS
        padded = (_with_zero_rows(examples[name], -rows % size).to(device) for name in names)
        blocks = [matrix.split(size) if rows > size else [matrix] for matrix in padded]
        return [dict(zip(names, block, strict=True)) for block in zip(*blocks, strict=True)], torch.arange(rows)


def _with_zero_rows(matrix: Tensor, count: int) -> Tensor:
    """Append `count` rows of zeros to a matrix."""
    # PyTorch 2.6 cannot pad a matrix that has no columns.
    return torch.cat([matrix, matrix.new_zeros(count, matrix.shape[1])])


class TextBranch(Branch):
    """The encoder's mean state, the bag of n-grams, or both."""

    def __init__(self, name: str, task: TaskSchema, shared: Shared, config: ModelConfig) -> None:
        super().__init__(name, task, shared, config)
        self.dropout = nn.Dropout(config.dropout)
        self.width = sum(part.width for part in (shared.encoder, shared.bag) if part is not None)

    def forward(self, examples: Examples, shared: Shared) -> Tensor:
        """Return a vector for each text: its mean n-gram vector, the encoder's mean state, or both side by side.

        Where there are both, training often puts zeros in place of the encoder's part.
        """
        parts = [shared.bag(self._task, examples)] if shared.bag else []
        if shared.encoder is not None:
            # Left to itself, the RNN learns the training texts by heart before the bag has learnt much.
            if parts and self.training and torch.rand(()) < _ENCODER_SKIP_SHARE:
                parts.append(parts[0].new_zeros(len(parts[0]), shared.encoder.width))
            else:
                parts.append(shared.encoder.summary(self._task, examples))
        hidden: Tensor = self.dropout(torch.cat(parts, dim=1))
        return hidden


class TagBranch(Branch):
    """The encoder's state of each token."""

    def __init__(self, name: str, task: TaskSchema, shared: Shared, config: ModelConfig) -> None:
        super().__init__(name, task, shared, config)
        self.dropout = nn.Dropout(config.dropout)
        assert shared.encoder is not None
        self.width = shared.encoder.width

    def forward(self, examples: Examples, shared: Shared) -> Tensor:
        """Return the shared encoder's state of each token, after dropout."""
        assert shared.encoder is not None
        states: Tensor = self.dropout(shared.encoder(self._task, examples))
        return states

    def passes(self, examples: Examples, device: torch.device) -> tuple[list[Examples], Tensor]:
        """Cut the sentences into batches by length, and return the index that restores the order of their tokens."""
        passes, places = super().passes(examples, device)
        lengths_as_run = examples["tokens.lengths"][places.argsort()]
        return passes, entries_of(lengths_as_run, places)


class DualBranch(TagBranch):
    """Each token's state beside its head's. The root has a learned state."""

    def __init__(self, name: str, task: TaskSchema, shared: Shared, config: ModelConfig) -> None:
        """Make a learned state for the parse tree's root, and a layer over each token's state joined to its parent's.

        That hidden layer is built only if `head_hidden` is set and no user's factory makes the output layers.
        """
        super().__init__(name, task, shared, config)
        self.root = nn.Parameter(torch.zeros(1, self.width))
        widths = [2 * self.width]
        if config.head_hidden and not config.factory:
            widths.append(config.head_hidden)
        self.pair = hidden_layers(widths, config)
        self.width = widths[-1]

    def forward(self, examples: Examples, shared: Shared) -> Tensor:
        """Return a vector for each token, from its own state and that of its head word. A head of -1 is the root."""
        states = super().forward(examples, shared)
        heads = examples["tokens.heads"]
        lengths = examples["tokens.lengths"]
        places = torch.where(heads < 0, len(states), heads + starts_of(lengths).repeat_interleave(lengths))
        return self.beside_heads(states, places)

    def beside_heads(self, states: Tensor, places: Tensor) -> Tensor:
        """Join each state to its head's, which is at `places`. The root's place is the one after the last state."""
        of_heads = torch.cat([states, self.root]).index_select(0, moved(places, states.device))
        hidden: Tensor = self.pair(torch.cat([states, of_heads], dim=1))
        return hidden
