"""Keeps the version to serve in memory. A new one takes over only once it is loaded and has scored a row."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from shardfit.core.cancellation import cancellable
from shardfit.core.errors import ShardfitError
from shardfit.core.locations import redacted
from shardfit.serving.endpoint.served import Served
from shardfit.serving.endpoint.served_module import ServedModule
from shardfit.serving.module_model import ModuleAddress
from shardfit.serving.trained_model import ModelAddress

logger = logging.getLogger("shardfit")

Locate = Callable[[], tuple[ModelAddress, int | None] | None]
"""Gives the model to serve now and its version, or None if there is no champion."""

_SECONDS_BETWEEN_LOOKS = 1.0
# Loading a damaged version reads all of its weights.
_SECONDS_AFTER_A_FAILED_LOAD = 10.0
# A remote store is asked again for minutes before a request to it fails.
_MOST_SILENT_SECONDS = 10.0


class Follower:
    """Holds the version to serve, and follows the champion.

    An error in the first look is raised. A later one becomes the `problem`, and the version in memory stays.
    """

    def __init__(self, locate: Locate, task: str | None = None) -> None:
        """Start with no version, and at once look for the one that `locate` finds."""
        self._locate = locate
        self._task = task
        self.served: Served | ServedModule | None = None
        self._problem: str | None = None
        self._asking_since: float | None = None
        # The folder that last failed to load, and when to try it again.
        self._failed_folder: str | None = None
        self._retry_at = 0.0
        self._look()

    @property
    def problem(self) -> str | None:
        """Why the served version may not be the champion, or None if all is well.

        Either the request to the store that is under way has hung, or the last check for a new champion failed.
        """
        since = self._asking_since
        if since is not None and time.monotonic() - since > _MOST_SILENT_SECONDS:
            return "The store does not answer."
        return self._problem

    @contextmanager
    def following(self) -> Iterator[None]:
        """Look for a new champion on a thread, for as long as the block lasts."""
        is_over = threading.Event()

        def follow() -> None:
            """Check for a new champion again and again until the block ends, and note any error as the problem."""
            with cancellable(is_over.is_set):
                while not is_over.wait(_SECONDS_BETWEEN_LOOKS):
                    try:
                        self._look()
                    except Exception as error:  # noqa: BLE001  Whatever is wrong with a new version, the old one serves.
                        if not is_over.is_set():
                            self._note(str(error) if isinstance(error, ShardfitError) else redacted(repr(error)))

        thread = threading.Thread(target=follow, name="follower", daemon=True)
        thread.start()
        try:
            yield
        finally:
            is_over.set()
            # Python aborts if it ends while a thread is within PyTorch.
            thread.join(_MOST_SILENT_SECONDS)

    def _look(self) -> None:
        """Ask once which version to serve, and load it if it is new."""
        self._asking_since = time.monotonic()
        try:
            found = self._locate()
        finally:
            self._asking_since = None
        if found is None:
            gone = "The store no longer has a champion. Check that it is still in its place."
            self._note(gone if self.served else "There is no champion yet. `shardfit retrain` makes the first.")
            return
        address, version = found
        if self.served and self.served.folder == address.folder:
            self._note(None)
        else:
            self._load(address, version)

    def _load(self, address: ModelAddress, version: int | None) -> None:
        """Load a version and serve it, unless it failed to load a moment ago."""
        if self._failed_folder == address.folder.url and time.monotonic() < self._retry_at:
            return
        # It counts as failed until it has loaded.
        self._failed_folder = address.folder.url
        self._retry_at = time.monotonic() + _SECONDS_AFTER_A_FAILED_LOAD
        if isinstance(address, ModuleAddress):
            self.served = ServedModule(address, version, self._task)
        else:
            self.served = Served(address, version, self._task)
        self._failed_folder = None
        self._problem = None
        logger.info("Serving %s of %r.", f"version {version}" if version else "the model", self.served.name)

    def _note(self, problem: str | None) -> None:
        """Set or clear the reason why the served version may not be the champion, and log any change."""
        if problem and problem != self._problem:
            logger.warning("%s%s", f"Still serving version {self.served.version}. " if self.served else "", problem)
        elif self._problem and not problem:
            logger.info("The version that is served is the champion again.")
        self._problem = problem
        if not problem:
            self._failed_folder = None
