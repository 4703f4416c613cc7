"""The flow's side of a cluster that exists only for its run."""

import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Collection
from multiprocessing import Pipe

from shardfit.configs.compute import ComputeConfig
from shardfit.core.errors import ShardfitError
from shardfit.core.locations import redacted
from shardfit.storage.fs.chunk_cache import cache_folder
from shardfit.tasks.dask.cluster_keeper import Delay, SizeRequest, Started
from shardfit.tasks.dask.members import Member

_KEEPER = "from shardfit.tasks.dask.cluster_keeper import main; main()"
_POLL_SECONDS = 0.1
_CLOSE_SECONDS = 60
# Getting a worker back means queueing again, so one is kept through the pauses between a night's stages.
_SPARE_SECONDS = 120.0


class OwnCluster:
    """A cluster that the keeper process runs for this flow. Only one thread may use it.

    It has `most` workers at first, and then as many as were lately in demand.
    """

    def __init__(self, compute: ComputeConfig, most: int) -> None:
        """Start the keeper, the process that owns the cluster, and ask it for `most` workers."""
        self.delay = Delay()
        self.size = most
        self._most = most
        self._demands = deque([(time.monotonic(), most)])
        self._keeper, keepers_end = Pipe()
        with keepers_end:
            # In a session of its own, it is spared a signal for the flow's whole process group.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _KEEPER, str(keepers_end.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[keepers_end.fileno()],
                start_new_session=True,
            )
        self._keeper.send(sys.path)
        self._keeper.send((compute, cache_folder(compute), SizeRequest(most)))

    @property
    def is_running(self) -> bool:
        """Whether the process that owns the cluster is still alive."""
        return self._process.poll() is None

    def started(self, is_cancelled: Callable[[], bool]) -> Started | None:
        """Wait for the scheduler, and return where it is. Return None if the run ends first."""
        while not self._keeper.poll(_POLL_SECONDS):
            if is_cancelled():
                return None
        try:
            answer: Started | ShardfitError = self._keeper.recv()
        except (EOFError, ConnectionError):
            raise ShardfitError(f"compute.cluster ended as it started, with status {self._process.wait()}.") from None
        if isinstance(answer, ShardfitError):
            raise type(answer)(redacted(str(answer)))
        return answer

    def plan(self, members: Collection[Member], demand: int) -> tuple[int, list[Member]]:
        """Return how many workers to have for a `demand` of so many jobs at once, and the idle ones to let go.

        The size follows the recent peak of the demand, and does not shrink while no worker is idle. Those that have
        been idle longest go first.
        """
        present = [each for each in members if not each.fate]
        idle = [each for each in present if each.is_usable and not each.is_busy]
        if not idle:
            # Batch jobs that were submitted for further workers keep their place in the site's queue.
            demand = max(demand, self.size)
        size = self._size_for(demand)
        if size >= self.size:
            return size, []
        idle.sort(key=lambda each: each.last_used)
        return size, idle[: max(len(present) - size, 0)]

    def _size_for(self, demand: int) -> int:
        """Note the present demand for workers, and return its recent peak, from 1 up to the most that are allowed."""
        now = time.monotonic()
        self._demands.append((now, demand))
        while self._demands[0][0] < now - _SPARE_SECONDS:
            self._demands.popleft()
        recent_peak = max(each for _, each in self._demands)
        return min(max(recent_peak, 1), self._most)

    def resize(self, size: int, let_go: Collection[str]) -> None:
        """Send the cluster's process a new size and the workers to let go, and read its latest reason for any delay.

        Raise ConnectionError if that process is gone.
        """
        if size != self.size or let_go:
            self._keeper.send(SizeRequest(size, let_go))
            self.size = size
        try:
            while self._keeper.poll():
                self.delay = self._keeper.recv()
        except EOFError as error:
            raise ConnectionError("The cluster's process has ended.") from error

    def close(self) -> None:
        """Tell the cluster's process to cancel its jobs, and wait for that. If it is slow, it goes on by itself."""
        self._keeper.close()
        deadline = time.monotonic() + _CLOSE_SECONDS
        while self.is_running and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
