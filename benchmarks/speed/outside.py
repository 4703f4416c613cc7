"""Watching a command from outside: its wall time, its memory, and the bytes on loopback."""

import os
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import psutil

_SAMPLE_SECONDS = 0.5


@dataclass
class Watched:
    """Memory is in bytes: the peak sum over all processes, and the peak of each, the command's own first."""

    began: float = field(default_factory=time.time)
    seconds: float = 0.0
    output: str = ""
    memory: int = 0
    peaks: dict[int, int] = field(default_factory=dict)
    sent: list[tuple[float, int]] = field(default_factory=list)

    def bytes_between(self, start: float, stop: float) -> float:
        before, after = np.interp([start, stop], *zip(*self.sent, strict=True))
        return float(after - before)

    def sample(self, root: psutil.Process) -> None:
        self.sent.append((time.time(), psutil.net_io_counters(pernic=True)["lo"].bytes_sent))
        total = 0
        for process in [root, *root.children(recursive=True)]:
            with suppress(OSError, KeyError):  # It may have ended.
                memory = memory_of(process.pid)
                total = total + memory["VmRSS"]
                self.peaks[process.pid] = memory["VmHWM"]
        self.memory = max(self.memory, total)


def memory_of(pid: int) -> dict[str, int]:
    lines = map(str.split, Path(f"/proc/{pid}/status").read_text().splitlines())
    return {words[0].rstrip(":"): int(words[1]) * 1024 for words in lines if words[0].startswith("Vm")}


def watch(command: Sequence[str], environment: Mapping[str, str] | None = None) -> Watched:
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as messages:
        watched = Watched()
        process = subprocess.Popen(command, stdout=output, stderr=messages, env={**os.environ, **(environment or {})})
        while process.returncode is None:
            watched.sample(psutil.Process(process.pid))
            with suppress(subprocess.TimeoutExpired):
                process.wait(_SAMPLE_SECONDS)
        watched.seconds = time.time() - watched.began
        output.seek(0)
        messages.seek(0)
        if process.returncode:
            raise RuntimeError(f"{command} ended with status {process.returncode}:\n{messages.read()[-4000:]}")
        watched.output = output.read()
    return watched
