"""The parts of a database's URL, whose password may hold any sign."""

import re
from dataclasses import dataclass, replace
from typing import Self

_OPTIONS_START = re.compile(r"\?(?=\w+=|$)")
_SECRET_OPTION = re.compile(r"password$|passwd|pwd|token|secret|api_?key|private_key$|credentials_|odbc_connect", re.I)


@dataclass(frozen=True, repr=False)
class DatabaseUrl:
    """A database's URL in parts, each as it was written. `place` has the host, the port and the database."""

    scheme: str
    user: str
    password: str
    place: str
    options: tuple[tuple[str, str], ...]

    @classmethod
    def parse(cls, url: str) -> Self:
        """Split a URL. The options start at the first `?NAME=`, and the place after the last `@` before that."""
        scheme, _, rest = url.partition("://")
        address, *query = _OPTIONS_START.split(rest, maxsplit=1)
        user_info, _, place = address.rpartition("@")
        user, _, password = user_info.partition(":")
        pairs = [option.partition("=") for option in "".join(query).split("&") if option]
        return cls(scheme, user, password, place, tuple((name, value) for name, _, value in pairs))

    def without_passwords(self) -> Self:
        """Return a copy without the password, and without options that hold a secret."""
        options = tuple((name, value) for name, value in self.options if not _SECRET_OPTION.search(name))
        return replace(self, password="", options=options)

    def written(self) -> str:
        """Join the parts, with each `@` within one escaped, so that every parser finds the same host."""
        user_info = f"{self.user}:{self.password}" if self.password else self.user
        address = f"{_escaped(user_info)}@{self.place}" if user_info else self.place
        query = "&".join(f"{name}={_escaped(value)}" for name, value in self.options)
        return f"{self.scheme}://{address}?{query}" if query else f"{self.scheme}://{address}"


def _escaped(part: str) -> str:
    """Percent-encode each `@` in a part of a URL, where it would be taken for the start of the host."""
    return part.replace("@", "%40")
