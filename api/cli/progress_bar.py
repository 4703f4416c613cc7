"""A flow's events as a progress bar on a terminal, and as plain lines elsewhere."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import singledispatchmethod

from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeRemainingColumn

from shardfit.flows.runtime.progress import EpochDone, Event, InNight, InTrial, Notice, RoundDone, TrialDone, listening
from shardfit.terminal import escape_controls, messages, show_notice, show_status


@contextmanager
def showing_progress() -> Iterator[None]:
    """Show the events of the flows that run within the block."""
    if not messages.is_interactive:
        with listening(_Lines().show):
            yield
        return
    columns = (
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=None),
        TextColumn("{task.fields[figures]}", markup=False),
        TimeRemainingColumn(compact=True),
    )
    progress = Progress(*columns, console=messages, transient=True, refresh_per_second=4)
    with progress, listening(_Bar(progress).show):
        yield


class _Lines:
    """Prints a line for each event that a log should have."""

    @singledispatchmethod
    def show(self, event: Event) -> None:
        show_status(str(event))

    @show.register
    def _(self, event: Notice) -> None:
        show_notice(str(event))

    @show.register
    def _(self, event: RoundDone) -> None:
        self.advance_round(event)

    @show.register
    def _(self, event: EpochDone) -> None:
        self.finish_epoch(event)

    @show.register
    def _(self, event: InTrial) -> None:
        self.advance_trial(event)

    @show.register
    def _(self, event: TrialDone) -> None:
        self.finish_trial(event)

    @show.register
    def _(self, event: InNight) -> None:
        self.advance_night(event)

    def advance_night(self, event: InNight) -> None:
        """Print nothing: a line per night is enough for a log."""

    def advance_trial(self, event: InTrial) -> None:
        """Print nothing: a line per trial is enough for a log."""

    def finish_trial(self, event: TrialDone) -> None:
        show_status(str(event))

    def advance_round(self, event: RoundDone) -> None:
        """Print nothing: a line per epoch is enough for a log."""

    def finish_epoch(self, event: EpochDone) -> None:
        show_status(str(event))


class _Bar(_Lines):
    """Shows rounds and epochs in a progress bar, and other events as lines."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._bar = progress.add_task("Starting", total=None, figures="")
        self._dev = ""

    def advance_round(self, event: RoundDone) -> None:
        figures = [f"loss {event.loss:.4f}", self._dev, f"{event.rows_per_second:,.0f} rows/s"]
        self._progress.update(
            self._bar,
            description=f"epoch {event.epoch}/{event.max_epochs}",
            total=event.max_epochs,
            completed=event.epochs_done,
            figures="  ".join(filter(None, figures)),
        )

    def finish_epoch(self, event: EpochDone) -> None:
        """Keep the epoch's first dev score, to show it beside the next rounds."""
        self._dev = escape_controls(event.dev_summary.partition("  ")[0])

    def advance_night(self, event: InNight) -> None:
        description = f"night {event.number}/{event.total}"
        self._progress.update(self._bar, description=description, total=event.total, completed=event.number - 1)
        if isinstance(event.event, RoundDone):
            self._progress.update(self._bar, figures=f"epoch {event.event.epoch}  loss {event.event.loss:.4f}")

    def advance_trial(self, event: InTrial) -> None:
        if isinstance(event.event, RoundDone):
            figures = f"trial {event.number}: epoch {event.event.epoch}  loss {event.event.loss:.4f}"
            self._progress.update(self._bar, description="Searching", figures=figures)

    def finish_trial(self, event: TrialDone) -> None:
        super().finish_trial(event)
        self._progress.update(self._bar, total=event.total, completed=event.done)
