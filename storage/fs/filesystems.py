"""Opening an fsspec filesystem, and retrying its transient errors."""

import errno
import logging
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import fsspec
from fsspec.dircache import DirCache
from fsspec.implementations.local import LocalFileSystem
from tenacity import RetryCallState, Retrying, retry_if_exception, stop_after_delay, wait_random_exponential

from shardfit.core.cancellation import stop_if_cancelled
from shardfit.core.errors import InputError, ShardfitError
from shardfit.core.locations import redacted

PATIENCE_SECONDS = 120.0
# At first contact, silence more likely means a wrong address.
FIRST_PATIENCE_SECONDS = 15.0

_REFUSALS = (FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError, NotADirectoryError)
_PERMANENT_CODES = (errno.EINVAL, errno.ENOSYS, errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_PAUSE_SLICE = 0.25

Answer = TypeVar("Answer")


def open_filesystem(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    """Return the filesystem behind a URL, and the path on it."""
    try:
        filesystem, path = fsspec.url_to_fs(url)
    except Exception as error:  # noqa: BLE001  Some log in here, and each library has exceptions of its own.
        reason = str(error).rstrip(".")
        fix = "Check the URL and its login, or install the package for its protocol"
        raise InputError(redacted(f"Cannot open {url}: {reason}. {fix}.", url)) from None
    # A cached listing would hide what other processes wrote. As an option, some would hand this on to their client.
    listings = filesystem.dircache
    if isinstance(listings, DirCache) and listings.use_listings_cache:
        listings.use_listings_cache = False
        listings.clear()
    return filesystem, path


def with_retries(url: str, request: Callable[[], Answer], seconds: float | None = None) -> Answer:
    """Make a request to the filesystem of a URL, and retry transient errors with backoff for so many `seconds`."""
    if isinstance(open_filesystem(url)[0], LocalFileSystem):
        return request()

    def warn(state: RetryCallState) -> None:
        """Log the request's first failure, without credentials. Later ones would only repeat it."""
        if state.attempt_number == 1 and state.outcome:
            message = redacted(f"A request to {url} failed, and is tried again: {state.outcome.exception()}", url)
            logging.getLogger(__name__).warning("%s", message)

    return Retrying(
        retry=retry_if_exception(is_transient),
        wait=wait_random_exponential(multiplier=0.2, max=10),
        stop=stop_after_delay(PATIENCE_SECONDS if seconds is None else seconds),
        sleep=_pause,
        before_sleep=warn,
        reraise=True,
    )(request)


def is_transient(error: BaseException) -> bool:
    """Say whether the network or the server failed. Asking again would not change a refusal."""
    for cause in _causes(error):
        if isinstance(cause, (*_REFUSALS, ValueError, ShardfitError)) or not isinstance(cause, Exception):
            return False
        if isinstance(cause, OSError):
            return cause.errno not in _PERMANENT_CODES
        # The clients of S3, GCS and Azure wrap its errors, some of which are no OSError, in classes of their own.
        if type(cause).__module__.startswith("aiohttp"):
            return True
    return False


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error, and then the chain of errors that led to it."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _pause(seconds: float) -> None:
    """Sleep, but stop early if the job is cancelled."""
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        stop_if_cancelled()
        time.sleep(min(left, _PAUSE_SLICE))
