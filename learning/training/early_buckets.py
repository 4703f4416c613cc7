"""Sending a step's gradients while its backward pass still runs, in buckets of a fixed order."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import Tensor

from shardfit.learning.training.flat_gradients import Bucket, FlatGradients
from shardfit.learning.training.link import Link


class EarlyBuckets:
    """Sends each bucket of gradients but the last, as soon as the backward pass has filled it.

    It watches the `parameters` of this worker's last replica, whose flat vector is number `slot` of `flat`.
    """

    def __init__(self, link: Link, flat: FlatGradients, parameters: Sequence[Tensor], slot: int) -> None:
        self._link = link
        self._flat = flat
        self._parameters = parameters
        self._slot = slot
        self._hooks = ExitStack()
        # Each gradient of this step that is in the flat vector already, with its count of changes then.
        self._taken: dict[int, tuple[Tensor, int]] = {}
        self._waits: list[Callable[[], None]] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Hook the parameters during the block, so that each gradient is taken as soon as it is computed."""
        with self._hooks:
            for bucket in self._flat.buckets[:-1]:
                for position in bucket.positions:
                    parameter = self._parameters[position]
                    if parameter.requires_grad:
                        hook = parameter.register_post_accumulate_grad_hook(partial(self._take, position))
                        self._hooks.callback(hook.remove)
            yield

    def stop(self) -> None:
        """Remove the hooks, so that later steps send nothing during the backward pass."""
        self._hooks.close()

    def has_taken(self, position: int) -> bool:
        """Tell whether this step's gradient of the parameter at `position` is in the flat vector already."""
        return position in self._taken

    def took_too_early(self) -> bool:
        """Tell whether a gradient changed after it was taken, as it does if a step has several backward passes."""
        return any(
            self._parameters[position].grad is not gradient or gradient._version != version
            for position, (gradient, version) in self._taken.items()
        )

    def unsent(self) -> Sequence[Bucket]:
        """List the buckets of gradients that this step has not begun to send."""
        return self._flat.buckets[len(self._waits) :]

    def wait(self) -> None:
        """Wait for the buckets that were sent early, and be ready for the next step."""
        for wait in self._waits:
            wait()
        self._waits.clear()
        self._taken.clear()

    def _take(self, position: int, parameter: Tensor) -> None:
        """Copy a finished gradient into the flat vector, and send the buckets that are now full."""
        if position in self._taken or parameter.grad is None:
            return
        self._taken[position] = parameter.grad, parameter.grad._version
        self._flat.put(self._slot, position, parameter.grad)
        for bucket in self.unsent()[:-1]:
            if not all(map(self.has_taken, bucket.positions)):
                return
            self._waits.append(self._link.start(bucket.outgoing, bucket.incoming))
