"""Scheduling the threads that gloo starts."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def starting_patient_threads() -> Iterator[None]:
    """On Linux, make threads that start in here wait for their turn when they wake, and interrupt no other.

    gloo's thread would interrupt the one that holds its lock, and then spin on that lock for a whole time slice.
    """
    with ExitStack() as undo:
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            try:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
            except OSError as error:  # Some sandboxes refuse, which only costs speed.
                logging.getLogger(__name__).info("gloo's thread keeps the usual scheduling policy: %s", error)
        yield
