"""One task of a network as a module that ONNX can hold: raw numbers or ids in, and predictions out.

Training lays sentences end to end, with shapes that depend on the data. Here a call takes one sentence.
"""

from copy import deepcopy
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from shardfit.learning.batching.examples import Examples
from shardfit.learning.inputs.number_matrix import number_matrix
from shardfit.learning.inputs.pretrained import PretrainedEncoder
from shardfit.learning.inputs.recurrent import RecurrentEncoder
from shardfit.learning.inputs.table_features import MOST_DEVIATIONS, Features
from shardfit.learning.networks.branches import DualBranch
from shardfit.learning.networks.network import Network
from shardfit.learning.onnx.encoders import OneBag, OneSentence, OneText

Feeds = dict[str, Tensor]


class Graph(nn.Module):
    """One task of a network, ready for export.

    `axes` has the name of each input, and names for those of its axes that may have any length.
    """

    axes: dict[str, dict[int, str]]

    def __init__(self, network: Network, task: str) -> None:
        super().__init__()
        network = deepcopy(network).eval().requires_grad_(False)
        self.task = task
        self.schema = network.tasks[task]
        self.shared = network.shared
        self.layers = network.layers_of(task)
        self.output = self.schema.target.onnx_output

    def feeds(self, table: pa.Table) -> Feeds:
        """Make the inputs of one call, from rows as the task's features take them."""
        raise NotImplementedError

    def outputs(self, feeds: Feeds) -> Tensor:
        """Compute the outputs of the task's head."""
        raise NotImplementedError

    def forward(self, *inputs: Tensor) -> Tensor:
        """Compute the exported graph's output from its inputs, which come in the order of `axes`."""
        return self.finish(self.outputs(dict(zip(self.axes, inputs, strict=True))))

    def finish(self, outputs: Tensor) -> Tensor:
        """Turn the head's outputs into what the graph returns, such as probabilities or unscaled numbers."""
        return self.schema.target.finish(outputs)


class TableGraph(Graph):
    """The graph of a table task. It scales and bins the numbers, in float64 as in training."""

    def __init__(self, network: Network, task: str) -> None:
        """Declare the inputs `numbers` and `categories`, of any number of rows, unless one has no columns."""
        super().__init__(network, task)
        assert isinstance(self.schema.features, Features)
        self._features = self.schema.features
        kinds = {"numbers": self._features.numbers, "categories": self._features.categories}
        self.axes = {name: {0: "rows"} for name, columns in kinds.items() if columns}

    def feeds(self, table: pa.Table) -> Feeds:
        """Make the graph's inputs from a table's rows, without any input that has no columns."""
        feeds = self.table_feeds(table)
        return {name: feeds[name] for name in self.axes}

    def table_feeds(self, table: pa.Table) -> Feeds:
        """Make the inputs `numbers` and `categories`, even one that has no columns."""
        return {
            "numbers": torch.tensor(number_matrix(table)),
            "categories": self._features.encode(table)["categories"].long(),
        }

    def outputs(self, feeds: Feeds) -> Tensor:
        """Scale and rank the raw numbers within the graph, and run the task's layers on them and the categories."""
        examples = dict(feeds)
        if "numbers" in feeds:
            examples |= {"numbers": self._scaled(feeds["numbers"]), "ranks": self._ranks(feeds["numbers"])}
        else:
            examples["numbers"] = feeds["categories"][:, :0].float()
        outputs: Tensor = self.layers(examples, self.shared)
        return outputs

    def _scaled(self, raw: Tensor) -> Tensor:
        """Scale the numbers and add their missing flags, as `Features.encode` does."""
        columns = self._features.numbers
        missing = raw.isnan()
        means = _doubles([column.mean for column in columns])
        values = torch.where(missing, means, raw.clamp(*map(_doubles, self._features.bounds)))
        if self._features.scaled:
            deviations = _doubles([column.deviation or np.inf for column in columns])
            values = ((values - means) / deviations).clamp(-MOST_DEVIATIONS, MOST_DEVIATIONS)
        flagged = [position for position, column in enumerate(columns) if column.flags_missing]
        return torch.cat([values.float(), missing.float()[:, flagged]], dim=1) if flagged else values.float()

    def _ranks(self, raw: Tensor) -> Tensor:
        """Rank each binned number among its bins, as `NumberColumn.ranks` does."""
        binned = {position: column for position, column in enumerate(self._features.numbers) if column.edges}
        if not binned:
            return raw
        # A column with fewer bins gets endless ones, which no value enters.
        shape = len(binned), max(len(column.bin_means) for column in binned.values())
        starts = np.zeros(shape)
        widths = np.full(shape, np.inf)
        for row, column in enumerate(binned.values()):
            starts[row, : len(column.bin_means)] = column.edges[:-1]
            widths[row, : len(column.bin_means)] = np.diff(column.edges)
        values = raw[:, list(binned)]
        middles = _doubles([sum(column.bin_means) for column in binned.values()])
        ranks = ((values[:, :, None] - _doubles(starts)) / _doubles(widths)).clamp(0, 1).sum(dim=2)
        return torch.where(values.isnan(), middles, ranks).float()


class SentenceGraph(Graph):
    """The graph of a task that reads a text, or a sentence of tokens."""

    def __init__(self, network: Network, task: str) -> None:
        """Wrap the network's word bag and encoder for one input at a time, and name their axes of free length."""
        super().__init__(network, task)
        shared = self.shared
        kind = self.schema.settings.kind.inputs
        parts: dict[str, Any] = {}
        if shared.bag and not kind.is_sentence:
            parts["bag"] = OneBag(shared.bag)
        if isinstance(shared.encoder, RecurrentEncoder):
            parts["encoder"] = OneSentence(shared.encoder, self.schema.features)
        elif isinstance(shared.encoder, PretrainedEncoder):
            parts["encoder"] = OneText(shared.encoder)
        self.parts = nn.ModuleDict(parts)
        self.axes = {name: axes for part in parts.values() for name, axes in part.axes.items()}
        if kind.has_heads:
            self.axes["heads"] = {0: "tokens"}

    def feeds(self, table: pa.Table) -> Feeds:
        """Encode one text or sentence, and return the ids that the graph takes, by input name."""
        examples: Examples = self.schema.features.encode(table)
        feeds = {name.removeprefix("tokens."): tensor for name, tensor in examples.items()}
        for part in self.parts.values():
            feeds |= part.feeds(examples)  # type: ignore[operator]
        return {name: feeds[name].long() for name in self.axes}

    def outputs(self, feeds: Feeds) -> Tensor:
        """Compute the head's outputs: a row for each token of a sentence, or one row for a whole text."""
        states = [part(self.task, feeds) for part in self.parts.values()]
        if not self.schema.settings.kind.inputs.is_sentence:
            states = [each.mean(dim=0, keepdim=True) for each in states]
        hidden = torch.cat(states, dim=1)
        branch = self.layers.branch
        if isinstance(branch, DualBranch):
            hidden = branch.beside_heads(hidden, torch.where(feeds["heads"] < 0, hidden.shape[0], feeds["heads"]))
        outputs: Tensor = self.layers.head(hidden)
        return outputs


def _doubles(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)
