"""The multilayer perceptron for tables."""

from collections.abc import Mapping
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardfit.configs.schema import ModelConfig
from shardfit.learning.batches import Examples, row_count
from shardfit.learning.features import UNKNOWN_CATEGORY, Features, NumberColumn
from shardfit.learning.records import Record
from shardfit.learning.targets import Target

ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU, "silu": nn.SiLU, "elu": nn.ELU, "tanh": nn.Tanh}

_EMBEDDING_DEVIATION = 0.3
_INFERENCE_ROWS = 256


class TaskSchema(Record):
    """A task's inputs and target, as learnt from its training rows."""

    features: Features
    target: Target


class Bins(nn.Module):
    """Piecewise-linear encoding: a bin's input rises from 0 to 1 as the number crosses it, less its mean."""

    sources: Tensor
    starts: Tensor
    means: Tensor

    def __init__(self, columns: list[NumberColumn]) -> None:
        super().__init__()
        constants = {
            "sources": [position for position, column in enumerate(columns) for _ in column.bin_means],
            "starts": [float(start) for column in columns for start in range(len(column.bin_means))],
            "means": [mean for column in columns for mean in column.bin_means],
        }
        for name, values in constants.items():
            self.register_buffer(name, torch.tensor(values), persistent=False)

    def forward(self, ranks: Tensor) -> Tensor:
        return ranks.index_select(1, self.sources).sub_(self.starts).clamp_(0, 1) - self.means


class Embeddings(nn.Module):
    """One table for all category columns. An unknown value reads as zeros, and is never trained."""

    offsets: Tensor

    def __init__(self, levels: list[int], size: int) -> None:
        super().__init__()
        self.table = nn.Embedding(1 + sum(levels), size, padding_idx=UNKNOWN_CATEGORY)
        with torch.no_grad():
            self.table.weight.mul_(_EMBEDDING_DEVIATION)
        offsets = torch.tensor([0, *accumulate(levels[:-1])], dtype=torch.int32)
        self.register_buffer("offsets", offsets, persistent=False)

    def forward(self, codes: Tensor) -> Tensor:
        rows = torch.where(codes == UNKNOWN_CATEGORY, codes, codes + self.offsets)
        vectors: Tensor = self.table(rows)
        return vectors.flatten(1)


class TableInput(nn.Module):
    """One task's numbers, bins and embeddings, side by side."""

    def __init__(self, features: Features, embedding_size: int) -> None:
        super().__init__()
        bins = sum(len(column.bin_means) for column in features.numbers)
        flags = sum(column.flags_missing for column in features.numbers)
        levels = [len(column.levels) for column in features.categories]
        self.bins = Bins([column for column in features.numbers if column.edges]) if bins else None
        self.embeddings = Embeddings(levels, embedding_size) if levels else None
        self.width = len(features.numbers) + flags + bins + len(levels) * embedding_size

    def forward(self, examples: Examples) -> Tensor:
        parts = [examples["numbers"]]
        if self.bins is not None:
            parts.append(self.bins(examples["ranks"]))
        if self.embeddings is not None:
            parts.append(self.embeddings(examples["categories"]))
        return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]


class Network(nn.Module):
    """Each task has its own inputs, first hidden layer and head. The layers between are shared."""

    def __init__(self, tasks: Mapping[str, TaskSchema], config: ModelConfig) -> None:
        super().__init__()
        self.tasks = dict(tasks)
        self._positions = {name: position for position, name in enumerate(tasks)}
        inputs = [TableInput(task.features, config.embedding_size) for task in tasks.values()]
        self.inputs = nn.ModuleList(inputs)
        self.entries = nn.ModuleList(_layers([each.width, *config.hidden[:1]], config) for each in inputs)
        self.trunk = _layers(list(config.hidden), config)
        self.heads = nn.ModuleList(
            nn.Linear((each.width, *config.hidden)[-1], task.target.outputs)
            for each, task in zip(inputs, tasks.values(), strict=True)
        )

    def forward(self, task: str, examples: Examples) -> Tensor:
        position = self._positions[task]
        hidden = self.trunk(self.entries[position](self.inputs[position](examples)))
        outputs: Tensor = self.heads[position](hidden)
        return outputs

    def loss(self, task: str, examples: Examples) -> Tensor:
        """The mean loss of a batch."""
        return self.tasks[task].target.loss(self(task, examples), examples["target"])

    @torch.no_grad()
    def infer(self, task: str, examples: Examples) -> Tensor:
        """Outputs on the CPU, without dropout.

        Matrix kernels round differently for different shapes. Every pass therefore has one shape, and
        a row's outputs do not depend on the rows around it.
        """
        self.eval()
        rows, device = row_count(examples), next(self.parameters()).device
        padding = (0, 0, 0, -rows % _INFERENCE_ROWS)
        inputs = {name: examples[name] for name in examples.keys() - {"target"}}
        blocks = [functional.pad(tensor, padding).to(device).split(_INFERENCE_ROWS) for tensor in inputs.values()]
        outputs = [self(task, dict(zip(inputs, block, strict=True))) for block in zip(*blocks, strict=True)]
        return torch.cat(outputs)[:rows].cpu()


def _layers(widths: list[int], config: ModelConfig) -> nn.Sequential:
    layers = nn.Sequential()
    for inputs, outputs in pairwise(widths):
        layers.extend([nn.Linear(inputs, outputs), ACTIVATIONS[config.activation](), nn.Dropout(config.dropout)])
    return layers
