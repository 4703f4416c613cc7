"""Why a row got its prediction: each column's Shapley value, against made-up rows that are typical of training.

Each typical row is turned into the row in question, one column at a time. A column's effect is the mean of the steps
that it made, so the effects add up to the distance from the typical rows' mean prediction.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardfit.core.errors import InputError
from shardfit.learning.batching.examples import Examples
from shardfit.learning.inputs.table_features import CategoryColumn, Features
from shardfit.learning.inputs.text_columns import FREE_TEXT, TextTableFeatures, text_names
from shardfit.learning.metrics.tallies import Floats
from shardfit.learning.networks.network import Network
from shardfit.learning.profiles.named_rows import as_inputs
from shardfit.learning.profiles.profiles import Distribution, Profile
from shardfit.serving.importance import source_columns

# A row costs about this many predictions, unless the table is so wide that it would get too few typical rows.
_PREDICTIONS_PER_ROW = 480
_FEWEST_TYPICAL_ROWS = 16
# Of encoded inputs or of outputs.
_CELLS_AT_ONCE = 1_000_000


def check_reasons(count: object, task_type: str, *, is_table: bool) -> None:
    """Refuse a count of reasons that is no whole number, and any reasons for a task that is no table."""
    if type(count) is not int or count < 0:
        raise InputError(f"reasons is {count!r}. Give how many columns to name, such as 3.")
    if count and not is_table:
        raise InputError(f"reasons name the columns of a table, but the task's type is {task_type}. Leave them out.")


class Explainer:
    """Finds the reasons for one task's predictions.

    The typical rows and the orders are fixed, so a row's reasons depend on no other row.
    """

    def __init__(self, network: Network, task: str, profile: Profile) -> None:
        """Prepare the typical rows that predictions are compared with.

        Typical rows are made up from the `profile` of the training data. Each gets its own order in which the columns
        take the values of the row to explain, one at each step.
        """
        schema = network.tasks[task]
        assert isinstance(schema.features, Features)
        self._network = network
        self._task = task
        self._target = schema.target
        self._features = schema.features
        sources = source_columns(self._features)
        self._columns = list(sources)

        width = len(sources)
        count = max(_PREDICTIONS_PER_ROW // (width + 1), _FEWEST_TYPICAL_ROWS)
        random = np.random.default_rng(0)
        typical = _typical_rows(self._features, profile, count, random)
        self._typical = self._encoded(as_inputs(typical, self._features))
        # By typical row and column, the step at which that column takes the value of the row in question.
        self._turns = torch.from_numpy(_balanced_turns(count, width, random))
        # By typical row, step and column, whether the column has that value by then.
        self._is_taken = self._turns[:, None, :] < torch.arange(width + 1)[None, :, None]
        self._owners = _owners(self._features, sources)

    @torch.inference_mode()
    def reasons(self, inputs: pa.Table, predictions: Mapping[str, pa.Array], count: int) -> dict[str, pa.Array]:
        """Return the output columns that name the `count` inputs which moved each prediction most, with their effects.

        Made-up typical rows are turned into the row, one column at a time. A column's effect is the mean change in the
        prediction at its step.
        """
        names, explained = self._explained(predictions)
        effects = np.empty((len(inputs), len(self._columns)))
        typical = np.empty(len(inputs))
        cells = max(sum(each.shape[1] for each in self._typical.values()), self._target.outputs)
        predictions_per_row = self._is_taken.shape[0] * self._is_taken.shape[1]
        size = max(_CELLS_AT_ONCE // (cells * predictions_per_row), 1)
        for start in range(0, len(inputs), size):
            rows = slice(start, start + size)
            values = self._predict_steps(inputs[rows], torch.from_numpy(explained[rows]))
            steps = values.diff(dim=2).gather(2, self._turns.expand(len(values), -1, -1))
            effects[rows] = steps.mean(dim=1).numpy()
            typical[rows] = values[:, :, 0].mean(dim=1).numpy()

        added = {"explained": pa.array(names).take(explained), "typical": pa.array(typical)}
        order = np.argsort(-np.abs(effects), axis=1, kind="stable")[:, :count]
        for rank, places in enumerate(order.T, start=1):
            added[f"reason_{rank}"] = pa.array(self._columns).take(places)
            added[f"effect_{rank}"] = pa.array(effects[np.arange(len(effects)), places])
        return added

    def _explained(self, predictions: Mapping[str, pa.Array]) -> tuple[list[str], NDArray[np.int64]]:
        """Return the names of the outputs, and which to explain in each row.

        That is the number, the positive one of two classes, or else the likeliest label.
        """
        rows = len(predictions["prediction"])
        if not self._target.labels:
            return ["prediction"], np.zeros(rows, np.int64)
        names = list(predictions)[1:]
        rule = getattr(self._target, "rule", None)
        if len(names) == 2 and rule:
            return names, np.full(rows, rule.positive)
        return names, np.column_stack([predictions[name] for name in names]).argmax(axis=1)

    def _predict_steps(self, inputs: pa.Table, explained: Tensor) -> Tensor:
        """Predict each mix of a typical row with an input row, in the shape (rows, typical rows, steps).

        At each step, one more column has the input row's value. `explained` picks the output to return for each row.
        """
        mixed = {}
        for name, own in self._encoded(inputs).items():
            is_taken = self._is_taken[:, :, self._owners[name]]
            mixed[name] = torch.where(is_taken, own[:, None, None], self._typical[name][:, None]).flatten(0, 2)
        outputs = self._infer_without_repeats(mixed)
        if text_names(self._features):
            outputs = outputs + self._of_texts(inputs)
        values = self._target.finish(outputs.double()).reshape(len(inputs), *self._is_taken.shape[:2], -1)
        return values[torch.arange(len(inputs)), :, :, explained]

    def _infer_without_repeats(self, steps: Examples) -> Tensor:
        """Return the network's outputs for each row of `steps`, without running it on consecutive duplicates.

        Each row of `steps` is a made-up row in which one more column has the value of the row to explain. A category
        often has that value already, so the row repeats the one before, and gets a copy of its outputs.
        """
        differs = [(each[1:] != each[:-1]).any(dim=1) for each in steps.values()]
        is_new = torch.cat([torch.tensor([True]), torch.stack(differs).any(dim=0)])
        outputs = self._network.infer_without_texts(self._task, {name: each[is_new] for name, each in steps.items()})
        return outputs[is_new.cumsum(dim=0) - 1]

    def _of_texts(self, inputs: pa.Table) -> Tensor:
        """Compute what the text columns add to the outputs, for each mix of a typical row with an input row.

        A typical row's texts are empty, so only each distinct subset of the row's own texts has to be run.
        """
        layers = self._network.layers_of(self._task).texts
        assert layers is not None and isinstance(self._features, TextTableFeatures)
        names = text_names(self._features)
        is_taken = self._is_taken[:, :, [self._columns.index(name) for name in names]].flatten(0, 1)
        subsets, places = is_taken.unique(dim=0, return_inverse=True)
        empty = pa.repeat(pa.scalar("", FREE_TEXT), len(inputs))
        outputs = []
        for subset in subsets.tolist():
            texts = {name: inputs[name] if is_own else empty for name, is_own in zip(names, subset, strict=True)}
            outputs.append(layers.infer(self._features.encode_texts(pa.table(texts)), self._network.shared))
        return torch.stack(outputs, dim=1)[:, places].flatten(0, 1)

    def _encoded(self, inputs: pa.Table) -> Examples:
        """Encode the numbers and categories of the rows, without any texts."""
        return Features.encode(self._features, inputs)


def _owners(features: Features, sources: Mapping[str, Sequence[str]]) -> dict[str, list[int]]:
    """Map each position in the encoded tensors to the number of the file's column that it is made from.

    `sources` has the inputs that each column gives, such as a date's parts. The tensor `numbers` ends with the flags
    for missing values, and `ranks` has only the numbers that are binned.
    """
    places = {part: place for place, parts in enumerate(sources.values()) for part in parts}
    flagged = [column for column in features.numbers if column.flags_missing]
    return {
        "numbers": [places[column.name] for column in (*features.numbers, *flagged)],
        "ranks": [places[column.name] for column in features.numbers if column.edges],
        "categories": [places[column.name] for column in features.categories],
    }


def _balanced_turns(count: int, width: int, random: np.random.Generator) -> NDArray[np.int64]:
    """Draw `count` random orders of `width` columns.

    Each row gives every column its turn, from 0. Every second row reverses the one before, so that of any two columns
    each comes first equally often.
    """
    orders: list[NDArray[np.int64]] = []
    while len(orders) < count:
        order = random.permutation(width)
        orders += [order, width - 1 - order]
    return np.array(orders[:count])


def _typical_rows(features: Features, profile: Profile, count: int, random: np.random.Generator) -> pa.Table:
    """Make rows whose columns are each spread as in training. The model holds no real row."""

    def shares() -> Floats:
        """Return `count` evenly spaced values between 0 and 1, in a random order."""
        return (random.permutation(count) + 0.5) / count

    unknown = Distribution(missing=0)
    columns = {}
    for number in features.numbers:
        columns[number.name] = _numbers(profile.inputs.get(number.name, unknown), number.mean, shares())
    for category in features.categories:
        columns[category.name] = _levels(profile.inputs.get(category.name, unknown), category, shares())
    return pa.table(columns | {name: pa.repeat("", count) for name in text_names(features)})


def _numbers(found: Distribution, mean: float, shares: Floats) -> pa.Array:
    """Make a column of numbers by reading the distribution's quantiles at these `shares`, between 0 and 1.

    The highest shares give missing values, as many as training had.
    """
    quantiles = np.array(found.quantiles or [mean])
    values = np.full(len(shares), np.nan)
    is_present = shares < 1 - found.missing
    values[is_present] = quantiles[(shares[is_present] / (1 - found.missing) * len(quantiles)).astype(int)]
    return pa.array(values)


def _levels(found: Distribution, column: CategoryColumn, shares: Floats) -> pa.Array:
    """Make a column of categories by reading the cumulative distribution at these `shares`, between 0 and 1.

    The levels that are too rare to be in the profile share what the others leave.
    """
    weights = {**found.shares, "": found.missing}
    rare = [level for level in column.levels if level not in weights]
    weights |= dict.fromkeys(rare, max(1 - sum(weights.values()), 0) / max(len(rare), 1))
    ends = np.cumsum(list(weights.values()))
    return pa.array(list(weights)).take(ends.searchsorted(shares * ends[-1]))
