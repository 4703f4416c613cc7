"""Which files a stopped night blames, and which of them a later night may go on without."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from shardfit.kinds.protocol import Kind
from shardfit.promotion.limits import MOST_SHOWN
from shardfit.storage.registry.entries import Acceptance, Decision, Undecided
from shardfit.storage.registry.file_lists import FileLists
from shardfit.storage.registry.registry import Registry


class BadFiles:
    """The training files that may be blamed for a stop.

    Only a file that has arrived since the champion can be left out. One that was rewritten holds its rows too.
    """

    def __init__(self, registry: Registry, kind: Kind) -> None:
        self._registry = registry
        self._kind = kind

    def blame(self, reason: str, named: Iterable[str | None] = ()) -> dict[str, str]:
        """Give the hashes of the new files that are `named`, or that the `reason` for a stop mentions."""
        wanted = set(named)
        return {name: sha256 for name, sha256 in self._arrived.items() if name in wanted or mentions(reason, name)}

    def all_new(self) -> dict[str, str]:
        """Give the hashes of the new files, unless an old one has changed and may as well be the cause."""
        known = self._of_the_champion or {}
        if any(known.get(name, sha256) != sha256 for name, sha256 in self._tonight.items()):
            return {}
        return dict(self._arrived)

    def to_leave_out(self) -> list[str]:
        """List the files that stopped a night and are still as they were, if another file has arrived too."""
        blamed: dict[str, str] = {}
        for entry in self._registry.entries:
            if isinstance(entry, Acceptance):
                accepted = set(blamed) if entry.data else {file for file, _ in entry.findings}
                blamed = {name: sha256 for name, sha256 in blamed.items() if name not in accepted}
            elif isinstance(entry, Decision | Undecided):
                blamed |= entry.blamed
        found = [name for name, sha256 in blamed.items() if self._arrived.get(name) == sha256]
        return found if len(found) < len(self._arrived) else []

    @cached_property
    def _tonight(self) -> dict[str, str]:
        return self._kind.training_files()

    @cached_property
    def _of_the_champion(self) -> Mapping[str, str] | None:
        if (number := self._registry.champion_number) is None:
            return None
        return FileLists(self._registry.home).read(self._registry.promotions[number].fingerprints.data)

    @cached_property
    def _arrived(self) -> dict[str, str]:
        """The hash of each file whose name and content the champion's data lacked."""
        if (known := self._of_the_champion) is None:
            return {}
        hashes = set(known.values())
        found = {name: each for name, each in self._tonight.items() if name not in known and each not in hashes}
        # With no old file left, as when a query gives a new one each night, there is nothing to go on with.
        return found if len(found) < len(self._tonight) else {}


def mentions(text: str, file: str) -> bool:
    """Whether a text has the file's whole name, as against 11.csv or 1.csv.gz for 1.csv."""
    return re.search(rf"(?<![\w.-]){re.escape(file)}(?![.-]?\w)", text) is not None


def left_out_sentence(names: Sequence[str]) -> str:
    advice = "Repair or remove that, or retrain once with --accept-data."
    return f"Left out, after stopping an earlier night: {shown_names(names)}. {advice}"


def arrival_sentences(names: Iterable[str], left_out: Sequence[str]) -> list[str]:
    """A sentence that names the new files which were trained on, if there are any."""
    used = [name for name in names if name not in left_out]
    return [f"New since the champion: {shown_names(used)}."] if used else []


def shown_names(names: Sequence[str]) -> str:
    """Join the first few names, and count the rest."""
    shown = ", ".join(names[:MOST_SHOWN])
    if rest := names[MOST_SHOWN:]:
        shown += f" and {len(rest):,} more"
    return shown
