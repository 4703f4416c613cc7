"""Loading batches ahead of the step, in forked processes.

A thread would share the random generators with the step, and a DataLoader cannot start in one of Dask's workers.
"""

import gc
import io
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, Generic, TypeVar

import psutil
import torch
from torch import Tensor

from shardfit.core.cancellation import stop_if_cancelled
from shardfit.core.errors import ShardfitError, blaming

Batch = TypeVar("Batch")

_MOST_DEATHS = 3
_NUMPYS = (torch.float32, torch.float64, torch.int64, torch.int32, torch.uint8, torch.bool)


def loaded_ahead(load: Callable[[int], Batch], count: int, processes: int) -> Iterator[Batch]:
    """`load` of each number below `count`, in order. Only on Linux is it safe to fork after PyTorch is imported."""
    if not (processes and sys.platform == "linux"):
        yield from map(load, range(count))
        return
    with ExitStack() as stack:
        loaders = [_Loader(load, range(first, count, processes)) for first in range(min(processes, count))]
        for loader in loaders:
            stack.callback(loader.stop)
        for number in range(count):
            batch = loaders[number % processes].take()
            if number == count - 1:
                stack.close()
            yield batch


class _Loader(Generic[Batch]):
    """A batch follows from its number alone, so a process that is killed is simply replaced."""

    def __init__(self, load: Callable[[int], Batch], numbers: range) -> None:
        self._load, self._numbers = load, numbers
        self._start()

    def take(self) -> Batch:
        for _ in range(_MOST_DEATHS):
            try:
                while not self._pipe.poll(0.2):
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
        self._pipe.close()
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(self._process, signal.SIGKILL)
            os.waitpid(self._process, 0)

    def _start(self) -> None:
        self._pipe, sending = Pipe(duplex=False)
        parent = os.getpid()
        if process := os.fork():
            self._process = process
            sending.close()
            return
        try:
            _leave_the_parent(parent)
            self._serve(sending)
        finally:
            os._exit(0)

    def _serve(self, sending: Connection) -> None:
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


def _leave_the_parent(parent: int) -> None:
    def end_with_it() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(0)

    # Collecting the parent's garbage here could delete its temporary files.
    gc.freeze()
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    torch.set_num_threads(1)
    threading.Thread(target=end_with_it, daemon=True).start()
    # A file that the dataset keeps open would share its position with the parent and the other loaders.
    for file in psutil.Process().open_files():
        if file.mode in ("r", "r+"):
            own = os.open(f"/proc/self/fd/{file.fd}", file.flags & os.O_ACCMODE)
            os.lseek(own, file.position, os.SEEK_SET)
            os.dup2(own, file.fd)
            os.close(own)


class _Pickler(pickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        """PyTorch's own way is slow, and would send all of a tensor for a slice of it."""
        if type(thing) is not Tensor or thing.is_sparse or thing.requires_grad:
            return NotImplemented
        if thing.dtype in _NUMPYS and thing.is_contiguous():
            return torch.tensor, (thing.numpy(),)
        return thing.clone().__reduce_ex__(5)
