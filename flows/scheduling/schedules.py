"""A schedule from what a user types."""

import re
from datetime import datetime, timedelta
from zoneinfo import available_timezones

from prefect.schedules import Cron, Interval, Schedule

from shardfit.core.errors import InputError, did_you_mean
from shardfit.flows.runtime.prefect_internals import next_cron_time

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_CRON_FORM = 'Give minute, hour, day, month and weekday in quotes, as in "0 2 * * *" for 02:00 each night.'


def schedule_of(cron: str | None, interval: str | None, timezone: str) -> tuple[Schedule, datetime]:
    """Check the options of `serve`, and return the schedule and the time when it is first due."""
    zones = available_timezones()
    if timezone not in zones:
        raise InputError(
            f"--timezone is {timezone!r}, which is no time zone. Give a name such as Europe/Paris or UTC."
            f"{did_you_mean(timezone, zones)}"
        )
    if cron is not None and interval is None:
        due = _first_due(cron, timezone)
        return Cron(cron, timezone=timezone), due
    if interval is not None and cron is None:
        every = _duration(interval)
        due = datetime.now().astimezone() + every
        return Interval(every, anchor_date=due - every, timezone=timezone), due
    raise InputError('Give either --cron or --interval, as in --cron "0 2 * * *" or --interval 6h.')


def _first_due(cron: str, timezone: str) -> datetime:
    """Return when a cron schedule is first due, or refuse one that never is."""
    try:
        # Prefect accepts a date that never comes, such as 30 February, and would then never run.
        return next_cron_time(cron, timezone)
    except ValueError as error:
        raise InputError(f"--cron is {cron!r}, which names no time that will come. {_CRON_FORM}") from error


def _duration(text: str) -> timedelta:
    """Parse --interval, in which a plain number counts seconds."""
    found = re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]+)?) *([smhd]?)", text.strip())
    seconds = float(found[1]) * _SECONDS[found[2]] if found else 0
    if seconds < 1:
        raise InputError(f"--interval is {text!r}. Give a second or more, as in 90, 30m, 6h or 1d.")
    return timedelta(seconds=seconds)
