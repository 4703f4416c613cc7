"""Loading `timestamptz` at the ends of Python's calendar, where the server's time zone decides whether a value fits."""

from datetime import UTC, datetime, timedelta

from psycopg import adapters
from psycopg.abc import AdaptContext, Buffer
from psycopg.adapt import Loader
from psycopg.pq import Format

_EARLIEST = datetime.min.replace(tzinfo=UTC)
_LATEST = datetime.max.replace(tzinfo=UTC)
_CALENDAR = _LATEST - _EARLIEST
_ANY_MIDNIGHT = datetime(2000, 1, 1, tzinfo=UTC)
# The days on either side of each end, as PostgreSQL writes them, and the time from _EARLIEST to their start.
_EDGE_DAYS = {
    "0001-12-31 BC": timedelta(days=-1),
    "0001-01-01": timedelta(0),
    "9999-12-31": timedelta(days=_CALENDAR.days),
    "10000-01-01": timedelta(days=_CALENDAR.days + 1),
}
_EDGE_YEARS = (b"0001", b"9999", b"1000")


class InstantLoader(Loader):
    """Loads as psycopg does, but a marker such as 9999-12-31 23:59:59 becomes the nearest instant that UTC can hold."""

    def __init__(self, oid: int, context: AdaptContext | None = None) -> None:
        """Keep psycopg's own loader for this type, to which `load` hands all ordinary timestamps."""
        super().__init__(oid, context)
        usual = adapters.get_loader(oid, Format.TEXT)
        assert usual is not None
        self._usual = usual(oid, context)

    def load(self, data: Buffer) -> datetime:
        """Parse a timestamp. One on a day at either end of Python's calendar is clamped to what a datetime can hold."""
        if bytes(data[:4]) in _EDGE_YEARS:
            day, clock, *era = bytes(data).decode().split()
            start = _EDGE_DAYS.get(" ".join([day, *era]))
            if start is not None:
                since_midnight = datetime.fromisoformat(f"{_ANY_MIDNIGHT.date()} {clock}") - _ANY_MIDNIGHT
                return _EARLIEST + min(max(start + since_midnight, timedelta(0)), _CALENDAR)
        instant: datetime = self._usual.load(data)
        return instant
