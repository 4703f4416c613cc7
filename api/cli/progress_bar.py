"""A flow's events as a progress bar on a terminal, and as plain lines elsewhere."""

from collections.abc import Iterator
from contextlib import contextmanager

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

    def show(self, event: Event) -> None:
        """Hand an event of progress to the method for its type, and print any other as a note or a status."""
        match event:
            case RoundDone():
                self.advance_round(event)
            case EpochDone():
                self.finish_epoch(event)
            case InTrial():
                self.advance_trial(event)
            case TrialDone():
                self.finish_trial(event)
            case InNight():
                self.advance_night(event)
            case Notice():
                show_notice(str(event))
            case _:
                show_status(str(event))

    def advance_night(self, event: InNight) -> None:
        """Print nothing: a line per night is enough for a log."""

    def advance_trial(self, event: InTrial) -> None:
        """Print nothing: a line per trial is enough for a log."""

    def finish_trial(self, event: TrialDone) -> None:
        """Print a finished trial's line."""
        show_status(str(event))

    def advance_round(self, event: RoundDone) -> None:
        """Print nothing: a line per epoch is enough for a log."""

    def finish_epoch(self, event: EpochDone) -> None:
        """Print a finished epoch's line."""
        show_status(str(event))


class _Bar(_Lines):
    """Shows rounds and epochs in a progress bar, and other events as lines."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._bar = progress.add_task("Starting", total=None, figures="")
        self._dev_score = ""

    def advance_round(self, event: RoundDone) -> None:
        """Move the bar to the epochs that are done, and show the round's loss and speed with the last dev score."""
        figures = [f"loss {event.loss:.4f}", self._dev_score, f"{event.rows_per_second:,.0f} rows/s"]
        self._progress.update(
            self._bar,
            description=f"epoch {event.epoch}/{event.max_epochs}",
            total=event.max_epochs,
            completed=event.epochs_done,
            figures="  ".join(filter(None, figures)),
        )

    def finish_epoch(self, event: EpochDone) -> None:
        """Keep the epoch's first dev score, to show it beside the next rounds."""
        self._dev_score = escape_controls(event.dev_summary.partition("  ")[0])

    def advance_night(self, event: InNight) -> None:
        """Move the bar to a backtest's current night, and show the epoch and loss of its training."""
        description = f"night {event.number}/{event.total}"
        self._progress.update(self._bar, description=description, total=event.total, completed=event.number - 1)
        if isinstance(event.event, RoundDone):
            self._progress.update(self._bar, figures=f"epoch {event.event.epoch}  loss {event.event.loss:.4f}")

    def advance_trial(self, event: InTrial) -> None:
        """Show the epoch and loss of a search's trial beside the bar, which only finished trials move."""
        if isinstance(event.event, RoundDone):
            figures = f"trial {event.number}: epoch {event.event.epoch}  loss {event.event.loss:.4f}"
            self._progress.update(self._bar, description="Searching", figures=figures)

    def finish_trial(self, event: TrialDone) -> None:
        """Print a finished trial's line, and move the bar to the count of trials that are done."""
        super().finish_trial(event)
        self._progress.update(self._bar, total=event.total, completed=event.done)
