"""Why a worker ended, as its nanny and the scheduler saw it."""

import asyncio
import logging
import re
import signal
from dataclasses import dataclass

from distributed import Client

from shardfit.tasks.dask.dask_internals import closing_event, nanny_log

_PATIENCE_SECONDS = 2.0
_PAUSE_SECONDS = 0.02
_CRASH = ", a crash in native code"
_MEANINGS = {
    "SIGKILL": ", which is also how the kernel ends a process when memory runs out",
    **dict.fromkeys(["SIGSEGV", "SIGBUS", "SIGABRT", "SIGFPE"], _CRASH),
    "SIGILL": ", for an instruction that its processor lacks",
}
_SIGNALS = {each.value: each.name for each in signal.Signals}


@dataclass(frozen=True)
class WorkerProcess:
    """The process of a worker that has ended.

    `nanny` is the address of the process that started it, which alone learns how it ends. It was `seen` alive at that
    time of the scheduler's, and earlier events at its address are another worker's.
    """

    address: str
    nanny: str | None
    pid: int | None
    seen: float


def cause_of_death(client: Client, process: WorkerProcess) -> str | None:
    """Say why a worker ended, as the end of a sentence that starts with "it", or return None if nobody knows."""
    try:
        cause: str | None = client.sync(_inquire, client, process, callback_timeout=_PATIENCE_SECONDS)
    except (OSError, RuntimeError) as error:  # Its whole machine may be gone.
        logging.getLogger(__name__).info("Nobody tells how the worker at %s ended: %r", process.address, error)
        return None
    return cause


async def _inquire(client: Client, process: WorkerProcess) -> str | None:
    """Look for the worker's end in the scheduler's events, and then in its nanny's log."""
    if event := await closing_event(client, process.address, process.seen):
        return f"was closed by Dask, for the reason {event.get('reason')!r}"
    if not (process.nanny and process.pid):
        return None
    # The scheduler misses a worker a moment before the nanny does, so ask until the caller's timeout.
    while True:
        for line in await nanny_log(client, process.nanny):
            if found := re.search(rf"Worker process {process.pid} ((?:was killed|exited) .*)", line):
                return re.sub(r"signal (\d+)", _signal_name, found[1])
        await asyncio.sleep(_PAUSE_SECONDS)


def _signal_name(found: re.Match[str]) -> str:
    """Turn a matched "signal 9" into the signal's name, and what it usually means."""
    name = _SIGNALS.get(int(found[1]), found[0])
    return name + _MEANINGS.get(name, "")
