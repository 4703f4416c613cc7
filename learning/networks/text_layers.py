"""The layers of a table's text columns. Their outputs are added to those that the other columns give."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardfit.configs.schema import ModelConfig
from shardfit.learning.batching.examples import Examples, row_count, starts_of, take
from shardfit.learning.inputs.text_columns import TextTableFeatures
from shardfit.learning.inputs.vocabulary import UNKNOWN
from shardfit.learning.networks.branches import Branch, Shared
from shardfit.learning.networks.task_schema import TaskSchema
from shardfit.learning.runtime.devices import moved

_ROWS_PER_PASS = 256
_SEQUENCES_PER_PASS = 64
_WIDTH = 64
_DEVIATION = 0.1
_NGRAM_DROPOUT = 0.5
_HIDDEN_DROPOUT = 0.3
_RATE_SCALE = 5.0


class NoOtherColumns(Branch):
    """The branch of a table that has only text columns. It gives the head a single zero for each row."""

    width = 1

    def forward(self, examples: Examples, shared: Shared) -> Tensor:
        return examples["numbers"].new_zeros(examples["numbers"].shape[0], 1)

    def passes(self, examples: Examples, device: torch.device) -> tuple[list[Examples], Tensor]:
        """Return all rows as one batch, with an index that leaves their order as it is."""
        return [{"numbers": examples["numbers"].to(device)}], torch.arange(row_count(examples))


class TextLayers(nn.Module):
    """A vector for each row's texts, and a linear head."""

    def __init__(self, name: str, task: TaskSchema, width: int) -> None:
        super().__init__()
        self._task = name
        self._labels = task.target.keys.to_pylist()
        self.head = nn.Linear(width, task.target.outputs)
        with torch.no_grad():
            self.head.bias.copy_(task.target.first_outputs())

    def vectors(self, examples: Examples, shared: Shared) -> Tensor:
        """Compute one vector for the texts of each row."""
        raise NotImplementedError

    def forward(self, examples: Examples, shared: Shared) -> Tensor:
        outputs: Tensor = self.head(self.vectors(examples, shared))
        return outputs

    def infer(self, examples: Examples, shared: Shared) -> Tensor:
        """Compute what the texts add to the outputs, in batches, and return that on the CPU."""
        raise NotImplementedError

    def other_columns(self, examples: Examples) -> Examples:
        """Drop a batch's texts, whose tensors have a dot in their names, and move the rest to the device.

        A batch that has texts arrives on the CPU.
        """
        return {name: moved(each, self.head.weight.device) for name, each in examples.items() if "." not in name}

    def row_keys(self) -> dict[str, tuple[Sequence[object], ...]]:
        """Name the label of each row of the head, so that a warm start can match the rows."""
        return {f"head.{tensor}": (self._labels,) for tensor in ("weight", "bias")}

    def rate_scales(self) -> dict[Tensor, float]:
        """Return a factor on the learning rate, for the parameters that have one."""
        return {}


class NgramLayers(TextLayers):
    """One hidden layer over each text's set of n-grams, as a unit vector.

    Rare n-grams get no higher weights, as in TF-IDF, since Adam already favours them.
    """

    firsts: Tensor

    def __init__(self, name: str, task: TaskSchema, features: TextTableFeatures) -> None:
        """Make one embedding table for the n-grams of all text columns. `firsts` has each column's first row in it."""
        super().__init__(name, task, _WIDTH)
        # Each column's first row stands for no n-gram, and is never used.
        self._keys = [(column.name, ngram) for column in features.texts for ngram in (None, *column.ngrams)]
        firsts = accumulate((len(column.ngrams) + 1 for column in features.texts[:-1]), initial=0)
        self.register_buffer("firsts", torch.tensor(list(firsts)), persistent=False)
        self.ngrams = nn.Parameter(torch.randn(len(self._keys), _WIDTH) * _DEVIATION)

    def vectors(self, examples: Examples, shared: Shared) -> Tensor:
        """Sum each row's n-gram vectors, each over the root of its text's count of n-grams, and apply a ReLU."""
        counts = examples["ngram_counts"]
        cells = torch.arange(counts.numel()).repeat_interleave(counts.flatten())
        device = self.ngrams.device
        ids = moved(examples["tokens.ngrams"], device)
        columns = moved(cells % counts.shape[1], device)
        sizes = moved(counts.flatten()[cells], device)
        starts = moved(starts_of(counts.sum(dim=1)), device)
        shares = functional.dropout(sizes.float().rsqrt(), _NGRAM_DROPOUT, self.training)
        sums = functional.embedding_bag(
            ids + self.firsts[columns], self.ngrams, starts, mode="sum", per_sample_weights=shares
        )
        return functional.dropout(sums.relu(), _HIDDEN_DROPOUT, self.training)

    def infer(self, examples: Examples, shared: Shared) -> Tensor:
        """Infer in padded batches of one shape, so that a row's rounding does not depend on the rows around it."""
        vectors = self.vectors(examples, shared)
        padded = functional.pad(vectors, (0, 0, 0, -len(vectors) % _ROWS_PER_PASS))
        return torch.cat([self.head(each) for each in padded.split(_ROWS_PER_PASS)])[: len(vectors)].cpu()

    def on_padded_ids(self, ids: Tensor) -> Tensor:
        """Compute the outputs for ids of the shape (rows, columns, n-grams), in operators that ONNX has.

        The vectors of a column's known n-grams are summed and divided by the square root of their number. The columns
        are then added up, and go through a ReLU and the head.
        """
        is_known = (ids != UNKNOWN).float()
        shares = is_known / is_known.sum(dim=2, keepdim=True).clamp(min=1).sqrt()
        embedded = self.ngrams[ids + self.firsts[:, None]]
        sums = (embedded * shares[..., None]).sum(dim=(1, 2))
        outputs: Tensor = self.head(sums.relu())
        return outputs

    def row_keys(self) -> dict[str, tuple[Sequence[object], ...]]:
        """Name what each row of the head and of the n-gram table stands for, so that a warm start can match them."""
        return super().row_keys() | {"ngrams": (self._keys,)}

    def rate_scales(self) -> dict[Tensor, float]:
        return {self.ngrams: _RATE_SCALE}


class EncoderLayers(TextLayers):
    """The mean state of the pretrained encoder, which all tasks share."""

    def __init__(self, name: str, task: TaskSchema, shared: Shared) -> None:
        assert shared.encoder is not None
        super().__init__(name, task, shared.encoder.width)

    def vectors(self, examples: Examples, shared: Shared) -> Tensor:
        """Return the pretrained encoder's mean state for the texts of each row."""
        assert shared.encoder is not None
        return shared.encoder.summary(self._task, examples)

    def infer(self, examples: Examples, shared: Shared) -> Tensor:
        """Compute the outputs in batches of texts of similar length, and return them on the CPU in the rows' order."""
        order = examples["pieces.lengths"].argsort(stable=True)
        passes = (self(take(examples, rows), shared) for rows in order.split(_SEQUENCES_PER_PASS))
        return torch.cat(list(passes)).cpu()[order.argsort()]


def text_layers(name: str, task: TaskSchema, shared: Shared) -> TextLayers | None:
    """Build the layers of a table's text columns, if it has any."""
    features = task.features
    if not isinstance(features, TextTableFeatures):
        return None
    return EncoderLayers(name, task, shared) if features.subwords else NgramLayers(name, task, features)


def branch_for(name: str, task: TaskSchema, shared: Shared, config: ModelConfig) -> Branch:
    """Build the branch for the task's kind of inputs."""
    has_only_texts = isinstance(task.features, TextTableFeatures) and not task.features.names
    kind: type[Branch] = NoOtherColumns if has_only_texts else task.settings.kind.inputs.load("branch")
    return kind(name, task, shared, config)
