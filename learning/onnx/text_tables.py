"""A table that has text columns as a module that ONNX can hold, and the choice of each task's graph."""

import pyarrow as pa
import torch
from torch import Tensor

from shardfit.learning.batching.examples import pad_rows
from shardfit.learning.inputs.pretrained import PretrainedEncoder
from shardfit.learning.inputs.table_features import Features
from shardfit.learning.inputs.text_columns import TextTableFeatures
from shardfit.learning.networks.network import Network
from shardfit.learning.networks.text_layers import NgramLayers
from shardfit.learning.onnx.encoders import OneText
from shardfit.learning.onnx.graphs import Feeds, Graph, SentenceGraph, TableGraph


class TextTableGraph(TableGraph):
    """What the graphs of tables with text columns have in common."""

    def __init__(self, network: Network, task: str) -> None:
        """Note the names of the inputs for numbers and categories, before a subclass adds the texts' to `axes`."""
        super().__init__(network, task)
        assert isinstance(self.schema.features, TextTableFeatures)
        self.features = self.schema.features
        self._other_inputs = list(self.axes)

    def _with_others(self, of_texts: Tensor, feeds: Feeds) -> Tensor:
        """Add the outputs for the numeric and categorical columns to those for the texts.

        A table that has only texts still gets a constant from those layers, which are run on an input of no columns.
        """
        others = {name: feeds[name] for name in self._other_inputs}
        if others:
            return of_texts + super().outputs(others)
        constant: Tensor = self.layers({"numbers": of_texts[:, :0]}, self.shared)
        return of_texts + constant

    def _other_feeds(self, table: pa.Table) -> Feeds:
        """Make the graph's inputs for the columns that are not texts."""
        return {name: each for name, each in self.table_feeds(table).items() if name in self._other_inputs}


class NgramTableGraph(TextTableGraph):
    """The graph of a table whose texts are read as n-grams."""

    def __init__(self, network: Network, task: str) -> None:
        """Add the input `texts`, of the shape (rows, columns, n-grams), with any number of rows and n-grams."""
        super().__init__(network, task)
        self.axes["texts"] = {0: "rows", 2: "ngrams"}

    def feeds(self, table: pa.Table) -> Feeds:
        """Make the graph's inputs, with the texts as n-gram ids padded to the shape (rows, columns, n-grams)."""
        examples = self.features.encode_texts(table)
        counts = examples["ngram_counts"]
        padded, _ = pad_rows(examples["tokens.ngrams"].long(), counts.flatten())
        ids = padded.T.unflatten(0, counts.shape)
        # The exporter would fix an axis that has fewer than two entries.
        return self._other_feeds(table) | {"texts": torch.nn.functional.pad(ids, (0, 2))}

    def outputs(self, feeds: Feeds) -> Tensor:
        """Add up the outputs of the texts' n-grams and those of the other columns."""
        assert isinstance(self.layers.texts, NgramLayers)
        return self._with_others(self.layers.texts.on_padded_ids(feeds["texts"]), feeds)


class EncoderTableGraph(TextTableGraph):
    """The graph of a table whose texts a pretrained encoder reads. A call takes one row."""

    def __init__(self, network: Network, task: str) -> None:
        """Add the encoder's inputs. A call takes one row, so the other inputs lose their axis of any length."""
        super().__init__(network, task)
        assert isinstance(self.shared.encoder, PretrainedEncoder)
        self.text = OneText(self.shared.encoder)
        self.axes = {name: {} for name in self.axes} | self.text.axes

    def feeds(self, table: pa.Table) -> Feeds:
        """Make the graph's inputs for one row: its other columns, and its texts as windows of subword ids."""
        return self._other_feeds(table) | self.text.feeds(self.features.encode_texts(table))

    def outputs(self, feeds: Feeds) -> Tensor:
        """Add up the outputs for the text's mean encoder state and those of the other columns."""
        assert self.layers.texts is not None
        mean_state = self.text(self.task, feeds).mean(dim=0, keepdim=True)
        return self._with_others(self.layers.texts.head(mean_state), feeds)


def graph_of(network: Network, task: str) -> Graph:
    """Build the graph for the task's kind of inputs."""
    features = network.tasks[task].features
    kind: type[Graph]
    if isinstance(features, TextTableFeatures):
        kind = EncoderTableGraph if features.subwords else NgramTableGraph
    elif isinstance(features, Features):
        kind = TableGraph
    else:
        kind = SentenceGraph
    return kind(network, task).eval()
