"""What a person is told of a night. A reason may quote a row, so a notice is made of names and figures alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from shardfit.configs.schema import Config
from shardfit.core.errors import InputError, ShardfitError, listed
from shardfit.core.figures import figure
from shardfit.core.locations import redacted
from shardfit.flows.retraining.bad_files import mentions, shown_names
from shardfit.flows.retraining.stops import BrokenDataError
from shardfit.learning.profiles.profiles import TARGET
from shardfit.promotion.decay import has_decayed, is_stale
from shardfit.promotion.limits import MOST_SHOWN
from shardfit.storage.fs.sources import find_sources
from shardfit.storage.registry.entries import Decision, Flaw, Undecided
from shardfit.storage.registry.registry import Registry


@dataclass(frozen=True)
class News:
    """One thing to tell: a few words for the subject, and a sentence for the body."""

    headline: str
    text: str


def news_of(config: Config, registry: Registry | None, began: datetime, error: Exception | None) -> list[News]:
    """List what there is to tell of the night that `began` then. `registry` is None if the store cannot be read."""
    nights = [night for night in registry.nights if night.at >= began] if registry else []
    night = nights[-1] if nights else None
    news = []
    if error is not None:
        news.append(_news_of_an_error(config, night, error))
    if isinstance(night, Decision):
        news += _news_of_a_decision(night)
    if registry and (number := registry.champion_number):
        promotion = registry.promotions[number]
        if is_stale(promotion, config.retrain, datetime.now(UTC)):
            text = (
                f"Version {number} was promoted on {promotion.at:%Y-%m-%d at %H:%M} UTC, and retrain.stale_after is "
                f"{config.retrain.stale_after}."
            )
            news.append(News("the champion is stale", text))
    return news


def _news_of_an_error(config: Config, night: Decision | Undecided | None, error: Exception) -> News:
    """Say that the night failed or stopped, with the files and columns at fault.

    The error's own message is left out, since it may quote a row.
    """
    if not isinstance(error, InputError):
        return News("the night failed", f"The retrain failed with {type(error).__name__}.")
    lines = ["The retrain stopped at its data or its settings."]
    if isinstance(error, BrokenDataError):
        lines = ["The retrain stopped, since the data looks broken."]
    if files := _files_at_fault(config, night, error):
        lines.append(f"Files: {shown_names(files)}")
    if columns := _columns_at_fault(config, night, error):
        lines.append(f"Columns: {listed(columns, MOST_SHOWN)}")
    return News("the night stopped", "\n".join(lines))


def _files_at_fault(config: Config, night: Decision | Undecided | None, error: InputError) -> list[str]:
    """List the files that the night blames, or else the config's files that the error's message names."""
    files = list(night.blamed) if night else []
    if isinstance(night, Undecided):
        files += [file for file, _ in night.findings if file]
    if not files:
        message = str(error)
        files = [name for name in _file_names(config) if name in message and mentions(message, name)]
    return list(dict.fromkeys(files))


def _file_names(config: Config) -> Iterator[str]:
    """Name each of the config's files as messages do. A path or glob that cannot be listed stands for itself."""
    for location in config.file_locations():
        try:
            sources = find_sources([location], "train")
        except ShardfitError:
            yield redacted(location)
        else:
            yield from map(str, sources)


def _columns_at_fault(config: Config, night: Decision | Undecided | None, error: InputError) -> list[str]:
    """List the columns that the data checks or the error name."""
    if isinstance(error, BrokenDataError):
        return _checked_columns(config, night.findings) if isinstance(night, Undecided) else []
    if error.column:
        return [error.column]
    message = str(error)
    named = [column for task in config.tasks.values() for column in task.named_columns.values()]
    quoted = [column for column in named if repr(column) in message]
    # After the column at fault, a message may list those that the file has.
    return sorted(quoted, key=lambda column: message.index(repr(column)))[:1]


def _checked_columns(config: Config, findings: Sequence[Flaw]) -> list[str]:
    """List the columns in which the data checks found a fault, with the target by its own name."""
    # A network of the user's own reads its files itself, so its findings name no columns, and may quote a class.
    if not config.model_kind.builds_network:
        return []
    targets = {task.target for task in config.tasks.values() if task.target}
    columns = []
    for _, column in findings:
        if column == TARGET:
            columns += sorted(targets)
        # The checks' own names, as for the count of rows, start with a space.
        elif not column.startswith(" "):
            columns.append(column)
    return list(dict.fromkeys(columns))


def _news_of_a_decision(decision: Decision) -> Iterator[News]:
    """Yield news of a challenger that waits for approval, and of a champion that does clearly worse on new rows."""
    if decision.outcome == "held":
        yield News("a challenger waits for approval", "A challenger is held. `shardfit approve` promotes it.")
    for task, found in decision.champion_on_new_rows.items():
        if has_decayed(found):
            text = (
                f"On {task!r} version {decision.against} has a loss of {figure(found.metrics['loss'])} on "
                f"{found.rows:,} new rows, against {figure(found.promised['loss'])} on its own dev rows."
            )
            yield News("the champion has decayed", text)
