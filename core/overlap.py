"""Work on helper threads. Hashing, the disk, the network and large array operations all let other threads run."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from typing import TypeVar

Item = TypeVar("Item")
Answer = TypeVar("Answer")

MOST_REQUESTS = 8
_MOST_BYTES_UNDER_WAY = 64 << 20


def overlapped(work: Callable[[Item], Answer], items: Iterable[Item], threads: int = 1) -> Iterator[Answer]:
    """Map `work` over `items` on helper threads, while the caller makes the next item and uses the last answer.

    It keeps `threads` items ahead and no more, which bounds the memory. With one thread, the work is done in order.
    """
    with ThreadPoolExecutor(threads) as helpers:
        pending = deque[Future[Answer]]()
        for item in items:
            pending.append(helpers.submit(copy_context().run, work, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


@contextmanager
def meanwhile(work: Callable[[], Answer]) -> Iterator[Future[Answer]]:
    """Run `work` on a helper thread during the block, and wait for it at the end."""
    with ThreadPoolExecutor(1) as helper:
        yield helper.submit(copy_context().run, work)


def requests_at_once(bytes_each: float) -> int:
    """Choose how many requests of this size to have under way.

    Many small requests hide a store's latency, and few large ones spare the memory.
    """
    return max(min(int(_MOST_BYTES_UNDER_WAY / max(bytes_each, 1)), MOST_REQUESTS), 1)
