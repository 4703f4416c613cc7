"""Running a function in a process that has another hash seed, and has run none of the user's code.

Importing PyTorch takes seconds. So a template is spawned, which imports it, never touches a GPU, and is forked for each
call. It ends with its parent, or once it has been idle for a while.
"""

import os
import pickle
import select
import selectors
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import TypeVar

from shardfit.core.cancellation import stop_if_cancelled
from shardfit.core.errors import ShardfitError
from shardfit.core.locations import redacted

Result = TypeVar("Result")

_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
# The second is imported by the first optimizer that is made.
_PRELOADED = ("shardfit.learning.trials.behaviour", "torch._dynamo")
_IDLE_SECONDS = 60
_POLL_SECONDS = 0.05
_SHOWN_CHARACTERS = 500
_ACCEPTED = b"a"
_DONE = b"d"

_templates: list[subprocess.Popen[bytes]] = []


def start_template() -> None:
    """Start the process that `in_fresh_process` forks from, so that its imports run while the caller goes on."""
    if not _templates:
        _templates.append(_spawn())


def in_fresh_process(work: Callable[[], Result]) -> Result:
    """Run `work`, which must pickle, with this process's path, folder and environment. Raise what it raises."""
    with tempfile.TemporaryDirectory(prefix="shardfit-") as scratch:
        folder = Path(scratch)
        context = list(map(str, sys.path)), Path.cwd(), dict(os.environ)
        (folder / "context").write_bytes(pickle.dumps(context))
        (folder / "work").write_bytes(pickle.dumps(work))
        (folder / "log").touch()
        # A template that was idle may have ended just now.
        if not _ask(folder):
            _ask(folder)
        if not (folder / "outcome").exists():
            log = redacted((folder / "log").read_text(errors="replace")[-_SHOWN_CHARACTERS:].strip())
            raise ShardfitError(f"The process that tries the module died, perhaps for lack of memory. {log}".strip())
        outcome: Result | Exception = pickle.loads((folder / "outcome").read_bytes())
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _ask(folder: Path) -> bool:
    """Send the folder with the work to the template process, wait for the end, and return whether it was accepted.

    The template is the process that forks a child for each piece of work. It is kept for the next call only if it
    reported that it was done, and is otherwise killed.
    """
    template = _templates.pop() if _templates else _spawn()
    assert template.stdin is not None
    try:
        with suppress(BrokenPipeError):
            template.stdin.write(os.fsencode(folder) + b"\n")
        if _answer_of(template) != _ACCEPTED:
            return False
        if _answer_of(template) == _DONE:
            _templates.append(template)
        return True
    finally:
        if template not in _templates:
            # Leaving closes its pipes, and waits for it.
            with template, suppress(ProcessLookupError, PermissionError):
                os.killpg(template.pid, signal.SIGKILL)


def _spawn() -> subprocess.Popen[bytes]:
    """Start the template, the process that is forked for each piece of work, with another hash seed than this one's."""
    seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    return subprocess.Popen(
        [sys.executable, "-c", _PROGRAM, *map(str, sys.path)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
        env={**os.environ, "PYTHONHASHSEED": seed},
        start_new_session=True,
    )


def _answer_of(template: subprocess.Popen[bytes]) -> bytes:
    """Wait for the next byte that the template process writes, unless cancelled. It is empty if that has ended."""
    assert template.stdout is not None
    with selectors.DefaultSelector() as selector:
        selector.register(template.stdout, selectors.EVENT_READ)
        while not selector.select(_POLL_SECONDS):
            stop_if_cancelled()
    return template.stdout.read(1)


def serve() -> None:
    """Run the template process: for each folder named on standard input, fork a child that does the work in it.

    It writes a byte when it accepts the work, and another when that is done. It ends when idle, or with its parent.
    """
    answers = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    for name in _PRELOADED:
        import_module(name)
    while _has_input(_IDLE_SECONDS):
        line = sys.stdin.buffer.readline()
        if not line:
            break
        folder = Path(os.fsdecode(line.rstrip(b"\n")))
        os.write(answers, _ACCEPTED)
        # Only on Linux is it safe to fork after PyTorch is imported. Elsewhere a template serves once.
        child = os.fork() if sys.platform == "linux" else 0
        if not child:
            try:
                _run(folder)
            finally:
                os._exit(0)
        while not os.waitpid(child, os.WNOHANG)[0]:
            # The parent writes nothing while it waits, so this is its end.
            if _has_input(_POLL_SECONDS):
                os.killpg(0, signal.SIGKILL)
        os.write(answers, _DONE)
    os._exit(0)


def _has_input(seconds: float) -> bool:
    """Wait so long for standard input to have data, or to be closed."""
    readable, _, _ = select.select([sys.stdin], [], [], seconds)
    return bool(readable)


def _run(folder: Path) -> None:
    """Call the pickled function in this folder, with the caller's path and environment. Store its result or error."""
    with (folder / "log").open("wb") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    try:
        sys.path[:], directory, environment = pickle.loads((folder / "context").read_bytes())
        os.chdir(directory)
        os.environ.clear()
        os.environ.update(environment)
        outcome = pickle.loads((folder / "work").read_bytes())()
    except Exception as error:  # noqa: BLE001  The parent raises it.
        traceback.print_exc()
        outcome = error
    (folder / "outcome").write_bytes(pickle.dumps(outcome))
