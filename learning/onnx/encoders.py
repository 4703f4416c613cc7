"""The text encoders for one sentence at a time, in operators that ONNX has. Each gives rows of states."""

from typing import Any

import torch
from torch import Tensor, nn

from shardfit.learning.batching.examples import Examples
from shardfit.learning.inputs.pretrained import PretrainedEncoder
from shardfit.learning.inputs.recurrent import BidirectionalRnn, NgramBag, RecurrentEncoder
from shardfit.learning.inputs.text_features import NO_CHARACTER
from shardfit.learning.inputs.vocabulary import UNKNOWN

# For each of ONNX's RNN operators, where its gates lie among PyTorch's, and what makes the two agree.
_OPERATORS: dict[str, tuple[list[int], dict[str, int]]] = {
    "LSTM": ([0, 3, 1, 2], {}),
    "GRU": ([1, 0, 2], {"linear_before_reset": 1}),
}


class OneBag(nn.Module):
    """The bag of n-grams, for one text."""

    def __init__(self, bag: NgramBag) -> None:
        super().__init__()
        self.ngrams = bag.ngrams
        self.axes = {"ngrams": {0: "ngrams"}}

    def feeds(self, examples: Examples) -> Examples:
        """Pick the graph's input, the n-gram ids, out of one encoded text."""
        return {"ngrams": examples["ngrams.ids"]}

    def forward(self, task: str, feeds: Examples) -> Tensor:
        """Average the vectors of the text's known n-grams, as a single row."""
        known = (feeds["ngrams"] != UNKNOWN).float()[:, None]
        mean: Tensor = (self.ngrams(task, feeds["ngrams"]) * known).sum(dim=0, keepdim=True) / known.sum().clamp(min=1)
        return mean


class OneSentence(nn.Module):
    """The recurrent encoder, for one sentence."""

    def __init__(self, encoder: RecurrentEncoder, features: Any) -> None:
        super().__init__()
        self.encoder = encoder
        names = ["words", "vectors", "characters", "pos", "entities"]
        self.axes = {name: {0: "tokens"} for name in names if name in features.vocabularies}

    def feeds(self, examples: Examples) -> Examples:
        """Return no further graph inputs, since the encoded tokens serve as they are."""
        return {}

    def forward(self, task: str, feeds: Examples) -> Tensor:
        """Return a state for each token of one sentence, as `RecurrentEncoder.forward` does, but in ONNX's RNNs."""
        encoder = self.encoder
        unknown = torch.full_like(feeds["words"], UNKNOWN)
        parts = [table(task, feeds.get(name, unknown)) for name, table in encoder.tables.items()]
        if encoder.spelling is not None:
            lengths = (feeds["characters"] != NO_CHARACTER).sum(dim=1).int()
            characters = encoder.spelling.characters(task, feeds["characters"].clamp(min=0).T)
            parts += [last for _, last in _both_ways(encoder.spelling.rnn, characters, lengths)]
        positions = torch.arange(unknown.shape[0])
        states = torch.cat(parts + encoder.placement(positions, feeds.get("heads"), unknown.device), dim=1)
        for block in encoder.blocks:
            both_ways = [each[:, 0] for each, _ in _both_ways(block, states[:, None], None)]  # type: ignore[arg-type]
            states = torch.cat([*both_ways, states] if encoder.highway else both_ways, dim=1)
        return states


class OneText(nn.Module):
    """The pretrained encoder, for one text. Its windows are all as long as each other, so they need no padding."""

    def __init__(self, encoder: PretrainedEncoder) -> None:
        super().__init__()
        self.encoder = encoder
        self.axes = {"pieces": {0: "windows", 1: "pieces"}, "kept": {0: "tokens"}}

    def feeds(self, examples: Examples) -> Examples:
        """Make the graph's inputs for one text: its windows of subword ids, and the places to read states from.

        The places count through the windows laid end to end. There is one for each subword, or for each token if the
        examples say in `tokens.pieces` which subword stands for it.
        """
        ids, kept = self.encoder.windows(examples)
        places = torch.tensor([window * len(ids[0]) + position for window, position in kept])
        return {"pieces": torch.stack(ids), "kept": places[examples.get("tokens.pieces", slice(None))]}

    def forward(self, task: str, feeds: Examples) -> Tensor:
        """Run the transformer over the windows, and return the states at the places in `kept`."""
        states: Tensor = self.encoder.transformer(input_ids=feeds["pieces"]).last_hidden_state
        return states.flatten(0, 1).index_select(0, feeds["kept"])


def _both_ways(rnn: BidirectionalRnn, steps: Tensor, lengths: Tensor | None) -> list[tuple[Tensor, Tensor]]:
    """Run an RNN forward and backward in ONNX operators. Each gives its states at every step, and its last."""
    return [_run(rnn.ahead, "forward", steps, lengths), _run(rnn.back, "reverse", steps, lengths)]


def _run(stack: Any, direction: str, steps: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
    """Run a PyTorch LSTM or GRU as ONNX operators, and return the top layer's state at every step, and its last.

    PyTorch's own export would fix the number of steps. ONNX orders the gates otherwise, so the weights are reordered.
    """
    gates, attributes = _OPERATORS[stack.mode]
    size = stack.hidden_size
    length, rows, _ = steps.shape
    for layer in stack.all_weights:
        inner, recurrent, *biases = (each.unflatten(0, (-1, size))[gates].flatten(0, 1)[None] for each in layer)
        inputs = [steps, inner, recurrent, torch.cat(biases, dim=1)]
        if lengths is not None:
            inputs.append(lengths)
        states, last = torch.onnx.ops.symbolic_multi_out(
            f"::{stack.mode}",
            inputs,
            {"hidden_size": size, "direction": direction, **attributes},
            dtypes=[torch.float32] * 2,
            shapes=[(length, 1, rows, size), (1, rows, size)],
        )
        steps = states[:, 0]
    return steps, last[0]
