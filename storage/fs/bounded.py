"""Streams that refuse a file as soon as it passes a limit, before it can fill memory."""

import io
from typing import IO, TYPE_CHECKING

from shardfit.core.errors import InputError
from shardfit.core.limits import FREE_EXPANSION, LONGEST_LINE, MOST_EXPANSION

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_STEP = 1 << 16


class _CheckedStream(io.RawIOBase):
    """A stream that passes all that it reads to `_check`."""

    def __init__(self, file: IO[bytes], origin: str) -> None:
        """Wrap an open file. `origin` names it in errors."""
        self._file = file
        self._origin = origin

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        """Read a piece of the file into the buffer, once `_check` has passed it, and return its length."""
        view = memoryview(buffer).cast("B")
        data = self._file.read(min(len(view), _STEP))
        self._check(data)
        view[: len(data)] = data
        return len(data)

    def buffered(self) -> io.BufferedReader:
        return io.BufferedReader(self, _STEP)

    def _check(self, data: bytes) -> None:
        """Raise InputError if the stream has passed its limit with these bytes, which were just read."""
        raise NotImplementedError


class ShortLines(_CheckedStream):
    """A stream that refuses a line longer than the limit."""

    _since_line_end = 0

    def _check(self, data: bytes) -> None:
        """Count the bytes since the last line end, and raise InputError once they pass the limit."""
        end = max(data.rfind(b"\n"), data.rfind(b"\r"))
        if end < 0:
            self._since_line_end += len(data)
        else:
            self._since_line_end = len(data) - end - 1
        if self._since_line_end > LONGEST_LINE:
            raise InputError(
                f"{self._origin} has a line longer than the limit of {LONGEST_LINE >> 20} MiB. "
                "Put each row on a line of its own."
            )


class Unpacked(_CheckedStream):
    """A stream of decompressed bytes that refuses to expand beyond the limit. `file` decompresses `packed`."""

    def __init__(self, file: IO[bytes], origin: str, packed: IO[bytes]) -> None:
        super().__init__(file, origin)
        self._packed = packed

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Move within the decompressed bytes. A seek to the end reads them all first, so that they are checked."""
        # The end is found only by unpacking everything, which has to pass the check too.
        while whence == io.SEEK_END and self.read(_STEP):
            pass
        return self._file.seek(offset, whence)

    def _check(self, data: bytes) -> None:
        """Raise InputError if what has been decompressed so far is too large for the compressed bytes behind it."""
        check_expansion(self._origin, self._packed.tell(), self._file.tell(), "Unpack it yourself if that is right")


def check_expansion(origin: str, packed: int, unpacked: int, fix: str) -> None:
    """Raise InputError if `packed` bytes have expanded to more than the limit allows."""
    if unpacked > max(FREE_EXPANSION, MOST_EXPANSION * packed):
        raise InputError(f"{origin} expands to more than the limit of {MOST_EXPANSION} times its size. {fix}.")
