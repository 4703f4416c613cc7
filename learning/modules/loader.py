"""Loading batches ahead of the step, in forked processes.

A thread would share the random generators with the step, and a DataLoader cannot start in one of Dask's workers.
"""

import fcntl
import gc
import io
import os
import pickle
import signal
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from shardfit.core.cancellation import stop_if_cancelled
from shardfit.core.errors import ShardfitError, blaming

Batch = TypeVar("Batch")

_MOST_DEATHS = 3
_POLL_SECONDS = 0.2
# About what a fork was measured to cost a worker, with the page faults of the steps after it.
_FORK_SECONDS = 0.05
_STANDARD_STREAMS = (0, 1, 2)
_NUMPY_DTYPES = (torch.float32, torch.float64, torch.int64, torch.int32, torch.uint8, torch.bool)


def loaded_ahead(load: Callable[[int], Batch], numbers: range, processes: int) -> Iterator[Batch]:
    """Yield `load` of each number, in order, from that many processes."""
    if not _can_fork(processes):
        yield from map(load, numbers)
        return
    with ExitStack() as stack:
        loaders = [_Loader(load, numbers[first::processes]) for first in range(min(processes, len(numbers)))]
        for loader in loaders:
            stack.callback(loader.stop)
        for turn in range(len(numbers)):
            batch = loaders[turn % processes].take()
            if turn == len(numbers) - 1:
                stack.close()
            yield batch


class WindowLoader:
    """Loads a stream's windows in turn. Each needs a fork of its own, so one that loads quicker than that gets none."""

    def __init__(self, processes: int) -> None:
        """Allow so many loader `processes`. The first batch will be timed, to tell whether forking them pays."""
        self._processes = processes
        self._seconds_per_batch: float | None = None

    def batches(self, load: Callable[[int], Batch], numbers: range) -> Iterator[Batch]:
        """Yield `load` of each number, in order. Processes are forked only if that is quicker than loading here.

        The very first batch is timed to tell.
        """
        if not _can_fork(self._processes):
            yield from map(load, numbers)
            return
        if self._seconds_per_batch is None:
            started = time.perf_counter()
            first = _on_one_thread(load, numbers[0])
            self._seconds_per_batch = time.perf_counter() - started
            numbers = numbers[1:]
            yield first
        if self._seconds_per_batch * len(numbers) > _FORK_SECONDS:
            yield from loaded_ahead(load, numbers, self._processes)
        else:
            yield from (_on_one_thread(load, number) for number in numbers)


def _can_fork(processes: int) -> bool:
    """Tell whether loader processes are wanted and safe. With PyTorch imported, a fork is safe only on Linux."""
    return processes > 0 and sys.platform == "linux"


def _on_one_thread(load: Callable[[int], Batch], number: int) -> Batch:
    """Load a batch as a loader process would, since a sum may round otherwise on several threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return load(number)
    finally:
        torch.set_num_threads(threads)


class _Loader(Generic[Batch]):
    """A process that loads batches. A batch follows from its number alone, so one that dies is simply replaced."""

    def __init__(self, load: Callable[[int], Batch], numbers: range) -> None:
        self._load = load
        self._numbers = numbers
        self._start()

    def take(self) -> Batch:
        """Wait for the next batch, and raise any error from loading it.

        If the loading process has died, a new one is forked to go on from this batch, a few times at most.
        """
        for _ in range(_MOST_DEATHS):
            try:
                while not self._pipe.poll(_POLL_SECONDS):
                    stop_if_cancelled()
                batch, error = pickle.loads(self._pipe.recv_bytes())
            except (EOFError, OSError):
                self.stop()
                self._start()
                continue
            if error:
                raise error
            self._numbers = self._numbers[1:]
            return batch  # type: ignore[no-any-return]
        raise ShardfitError(
            f"The process that loads items died {_MOST_DEATHS} times at one batch. Set compute.loaders to 0 to load "
            "them in the worker, which shows the cause."
        )

    def stop(self) -> None:
        """Kill the loading process and reap it, unless it has gone already."""
        self._pipe.close()
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(self._process, signal.SIGKILL)
            os.waitpid(self._process, 0)

    def _start(self) -> None:
        """Fork a process that loads the batches that are left."""
        self._pipe, sending = Pipe(duplex=False)
        parent = os.getpid()
        # After the fork, another process may already have moved them.
        positions = _file_positions()
        if process := os.fork():
            self._process = process
            sending.close()
            return
        try:
            _detach_from_parent(parent)
            _reopen(positions)
            self._serve(sending)
        finally:
            os._exit(0)

    def _serve(self, sending: Connection) -> None:
        """In the child, send each batch or its error to the parent."""
        for number in self._numbers:
            content = io.BytesIO()
            try:
                batch = self._load(number)
                with blaming(
                    "A batch cannot be sent between processes", "Collate into tensors, or set compute.loaders to 0"
                ):
                    _Pickler(content, protocol=5).dump((batch, None))
            except ShardfitError as error:
                content = io.BytesIO(pickle.dumps((None, error)))
            sending.send_bytes(content.getbuffer())


def _detach_from_parent(parent: int) -> None:
    """Drop what a forked child must not share with its parent, and make it end with the parent."""

    def end_with_it() -> None:
        """Wait until the parent process is gone, and then exit."""
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS)
        os._exit(0)

    # Collecting the parent's garbage here could delete its temporary files.
    gc.freeze()
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    torch.set_num_threads(1)
    threading.Thread(target=end_with_it, daemon=True).start()


def _file_positions() -> dict[int, int]:
    """Map the descriptor of each regular file that is open for reading to its position in that file.

    Descriptors are used and not paths, since an open temporary file may have no path.
    """
    positions = {}
    for entry in Path("/proc/self/fd").iterdir():
        descriptor = int(entry.name)
        # Another thread may close it meanwhile.
        with suppress(OSError):
            is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
            only_writes = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_WRONLY
            if is_file and not only_writes and descriptor not in _STANDARD_STREAMS:
                positions[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    return positions


def _reopen(positions: Mapping[int, int]) -> None:
    """Open each file descriptor afresh in a forked child, at its given position.

    Otherwise the child would share the file's position with the parent and the other loaders.
    """
    for descriptor, position in positions.items():
        # It may have been closed just before the fork.
        with suppress(FileNotFoundError):
            path = Path(f"/proc/self/fd/{descriptor}")
            if stat.S_ISREG(path.stat().st_mode):
                own = os.open(path, fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND))
                os.lseek(own, position, os.SEEK_SET)
                os.dup2(own, descriptor)
                os.close(own)


class _Pickler(pickle.Pickler):
    """Pickles a batch for the pipe to the parent process."""

    def reducer_override(self, thing: Any) -> Any:
        """Pickle a tensor by its values. PyTorch's own way is slow, and sends all of a tensor for a slice."""
        if type(thing) is not Tensor or thing.is_sparse or thing.requires_grad:
            return NotImplemented
        if thing.dtype in _NUMPY_DTYPES and thing.is_contiguous():
            return torch.tensor, (thing.numpy(),)
        return thing.clone().__reduce_ex__(5)
