"""The failures that shardfit explains in one message."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

# PyTorch's words for faults of the machine, not of the user's code.
_EXPLAINED_ELSEWHERE = ("out of memory", "can't allocate memory", "does not have a deterministic implementation")
_LONGEST_LISTED_VALUE = 60


class ShardfitError(Exception):
    """The base of shardfit's errors. The message names the cause and the fix.

    Example:
        >>> try:
        ...     shardfit.train("income.yaml")
        ... except shardfit.ShardfitError as error:
        ...     print(error)
    """


class InputError(ShardfitError, ValueError):
    """A config, file or store that cannot be used as it is.

    Args:
        args: The message.
        row: For a bad value in a dict to predict, that dict's index.
        column: The name of that value, where it is known.

    Example:
        >>> try:
        ...     model.predict([{"age": 41}, {"age": "old"}])
        ... except shardfit.InputError as error:
        ...     print(error.row, error.column)
    """

    def __init__(self, *args: object, row: int | None = None, column: str | None = None) -> None:
        super().__init__(*args)
        self.row = row
        self.column = column


class NoRowsError(InputError):
    """A file that has its header and nothing else."""


class MisfitError(InputError):
    """Stored weights that do not fit the network which today's code builds."""


class DivergedError(ShardfitError):
    """Training produced numbers that are not finite. A lower learning rate usually helps.

    Example:
        >>> try:
        ...     shardfit.train("income.yaml")
        ... except shardfit.DivergedError as error:
        ...     print(error)
    """


class StoreError(ShardfitError):
    """The store failed, or holds something other than what was written.

    Example:
        >>> try:
        ...     shardfit.retrain("income.yaml")
        ... except shardfit.StoreError as error:
        ...     print(error)
    """


class RequestError(StoreError):
    """The store refused a request, or failed at it for too long."""

    def __init__(self, request: str, reason: str, fix: str) -> None:
        super().__init__(request, reason, fix)
        self.reason = reason

    def __str__(self) -> str:
        request, reason, fix = self.args
        return f"Cannot {request}: {reason}. {fix}, and the same command goes on."


class DamageError(StoreError):
    """The file `name` in `folder` is missing, or is not what was written."""

    def __init__(self, folder: str, name: str, fault: str) -> None:
        super().__init__(folder, name, fault)
        self.folder = folder
        self.name = name
        self.finding = f"{folder}/{name} {fault}."

    def __str__(self) -> str:
        return (
            f"{self.finding} Restore it from a copy, or delete the folder of the run, prepared data or model that "
            "it belongs to and train again."
        )


class LeaseError(StoreError):
    """Another process is the one writer of this run or registry."""


class StoppedError(ShardfitError):
    """The run was cancelled, or had ended before this work did."""


class WorkerLostError(ShardfitError):
    """A job's worker died, hung or left, so the job may be tried on another."""


class DeviceError(ShardfitError):
    """A GPU failed in a way that only a new process recovers from."""


class LinkError(ShardfitError):
    """A worker that others were stepping with is gone, so their round must start again."""


class NcclStartError(LinkError):
    """The workers can reach each other, but NCCL could not connect their GPUs."""


class LostPeerError(LinkError):
    """The error of the lost worker's own job. The other workers raise a plain `LinkError`."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the nearest choice, or an empty string if none is near."""
    by_folded = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.casefold(), by_folded, n=1)
    return f" Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""


def listed(values: Sequence[str], most: int = 12) -> str:
    """Quote values for a message, cutting long lists and long values."""
    shown = ", ".join(repr(_shortened(value)) for value in values[:most])
    return shown if len(values) <= most else f"{shown} and {len(values) - most:,} more"


def _shortened(value: str) -> str:
    """Cut a value that is too long for a message, and end it with three dots."""
    if len(value) <= _LONGEST_LISTED_VALUE:
        return value
    return value[: _LONGEST_LISTED_VALUE - len("...")] + "..."


@contextmanager
def blaming(fault: str, fix: str) -> Iterator[None]:
    """Turn an exception of the user's code into an `InputError` that states the `fault` and the `fix`.

    shardfit's own errors pass unchanged, as do a lack of memory and PyTorch's lack of a deterministic kernel.
    """
    try:
        yield
    except (ShardfitError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, RuntimeError) and any(sign in str(error) for sign in _EXPLAINED_ELSEWHERE):
            raise
        raise InputError(f"{fault}, with {error!r}. {fix}.") from error
