"""The errors that stop a night, and what they tell the user."""

from collections.abc import Sequence

from shardfit.configs.schema import Config
from shardfit.core.errors import InputError
from shardfit.data.rows.keyed_rows import RowIndex


class BrokenDataError(InputError):
    """The data checks or the gate have stopped the night."""

    @property
    def causes(self) -> str:
        """What was found wrong with the data, on one line: the message without its verdict and its advice."""
        return " ".join(line.strip() for line in str(self).splitlines()[1:-1])


def broken_data_error(champion_number: int | None, causes: Sequence[str]) -> BrokenDataError:
    """Make the error that stops a night: a line of verdict, a line for each of the `causes`, and a line of advice."""
    verdict = f"The data looks broken, so version {champion_number} stays the champion."
    advice = (
        "Repair the data. If the change is meant, or the champion's own data was wrong, run "
        "`shardfit approve`, or retrain once with --accept-data."
    )
    return BrokenDataError("\n  ".join([verdict, *causes]) + f"\n{advice}")


def require_dev_settings(config: Config) -> None:
    """Refuse a config that gives a task no dev rows, since a challenger is judged on those."""
    for name, task in config.tasks.items():
        if not (task.dev or task.dev_fraction):
            raise InputError(
                f"tasks.{name}.dev_fraction is 0, so no rows are left to judge a challenger on. Raise it, or set "
                f"tasks.{name}.dev."
            )


def require_dev_rows(key: str, index: RowIndex) -> None:
    """Refuse a task that has no rows on which to judge a challenger. `key` is the task's, as in tasks.NAME.

    That is a task with no dev rows, or one whose dev files hold only copies of training rows.
    """
    if not index.counts.dev:
        raise InputError(
            f"{key}.train has so few rows ({index.counts.train}) that none was held out to judge a challenger on. Add "
            f"rows, or set {key}.dev."
        )
    has_dev_files = index.training_file_rows < index.rows
    if has_dev_files and not index.counts.apart:
        raise InputError(
            f"Every row of {key}.dev is in {key}.train too, so a challenger cannot be judged on them. Take those rows "
            f"out of train, or remove {key}.dev."
        )
