"""The steps of one replica, in pieces that a loop of your own can use too."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple, Self

from torch import Tensor

from shardfit.core.errors import InputError, listed
from shardfit.learning.batching.batches import Batch
from shardfit.learning.batching.epoch_sizes import even_ranges
from shardfit.learning.networks.learner import Loss
from shardfit.learning.training.segments import Segments


class Pair(NamedTuple):
    """A batch of inputs and targets."""

    inputs: Tensor
    targets: Tensor

    @property
    def rows(self) -> int:
        return len(self.targets)

    @property
    def target_count(self) -> int:
        return self.rows

    def cut(self, rows: range) -> "Pair":
        """Return the part of the batch that has these rows."""
        return Pair(self.inputs[rows.start : rows.stop], self.targets[rows.start : rows.stop])


@dataclass(frozen=True)
class SubModelResult:
    """One part of a batch. `loss` is the mean over its `targets`, as a tensor, so that nothing waits for a GPU."""

    index: int
    loss: Tensor
    targets: int
    seconds: float


class TrainingContext:
    """Takes training steps, with each batch cut into parts whose gradients are accumulated.

    `state` holds `epoch`, `step`, `loss`, `score`, `samples_done` and `parallelism`.

    Args:
        sub_models: The number of parts of a batch.
        samples: The number of rows in an epoch.

    Example:
        >>> context = TrainingContext(sub_models=2)
        >>> context.train(context.fetch_batch(batches), model, nn.functional.mse_loss)
        >>> context.update(segments)
    """

    def __init__(self, sub_models: int = 1, samples: int = 0) -> None:
        if sub_models < 1:
            raise InputError(f"sub_models is {sub_models}. Give 1 or more.")
        self.sub_models = sub_models
        self.samples = samples
        self.state: dict[str, Any] = {"epoch": 1, "step": 1, "loss": math.inf, "score": 0.0, "samples_done": 0}
        self.state["parallelism"] = sub_models

    def load_state(self, state: Mapping[str, Any]) -> Self:
        """Restore some or all of an earlier `state`, and return this context."""
        if unknown := sorted(state.keys() - self.state.keys()):
            raise InputError(f"The state has {listed(unknown)}. Use only {listed(list(self.state))}.")
        self.state |= {**state, "parallelism": self.sub_models}
        return self

    def fetch_batch(self, batches: Iterator[Any]) -> list[Any]:
        """Take the next batch, and cut it up.

        Args:
            batches: An iterator of (inputs, targets).

        Returns:
            Contiguous parts whose sizes differ by at most one. None is empty.
        """
        taken = next(batches)
        batch = taken if isinstance(taken, Batch) else Pair(*taken)
        ranges = [rows for rows in even_ranges(batch.rows, self.sub_models) if rows]
        return [batch] if len(ranges) == 1 else [batch.cut(rows) for rows in ranges]

    def train(
        self, parts: Sequence[Any], model: Callable[..., Tensor], criterion: Loss | None = None
    ) -> list[SubModelResult]:
        """Add the gradient of the whole batch's mean loss to the model's, one part at a time.

        Args:
            parts: What `fetch_batch` returned.
            model: Maps a part's inputs to outputs, or with no criterion a part to its loss.
            criterion: Maps outputs and targets to their mean loss.

        Returns:
            Each part's `index`, `loss`, `targets` and `seconds`.
        """
        results = []
        total = sum(part.target_count for part in parts)
        for index, part in enumerate(parts):
            started = time.perf_counter()
            loss = model(part) if criterion is None else criterion(model(part.inputs), part.targets)
            weighted = loss if len(parts) == 1 else loss * (part.target_count / total)
            weighted.backward()
            results.append(SubModelResult(index, loss.detach(), part.target_count, time.perf_counter() - started))
        if len(results) == 1:
            self.state["loss"] = results[0].loss
        elif results:
            self.state["loss"] = self.aggregate(each.loss * (each.targets / total) for each in results)
        self.state["samples_done"] += sum(part.rows for part in parts)
        return results

    @staticmethod
    def aggregate(gradients: Iterable[Tensor]) -> Tensor:
        """Add the gradients, in order, into the first, and return that."""
        return reduce(Tensor.add_, gradients)

    def update(self, segments: Segments, gradient: Tensor | None = None) -> None:
        """Step each segment's optimizer, on a flat gradient if one is given, and clear the gradients."""
        if gradient is not None:
            segments.set_gradient(gradient)
        for optimizer in segments.optimizers:
            optimizer.step()
        for parameter in segments.parameters:
            parameter.grad = None
        self.state["step"] += 1

    def has_completed_all_samples(self) -> bool:
        """Tell whether this epoch has trained on `samples` rows."""
        return bool(self.state["samples_done"] >= self.samples)

    def next_epoch(self) -> None:
        """Start to count the rows of the next epoch."""
        self.state |= {"epoch": self.state["epoch"] + 1, "samples_done": 0}
