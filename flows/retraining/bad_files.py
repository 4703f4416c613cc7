"""Which files a stopped night blames, and which of them a later night may go on without."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, cached_property
from pathlib import PurePosixPath

from shardfit.data.rows.time_order import with_numbers_by_value
from shardfit.kinds.ancestors import Champion
from shardfit.kinds.protocol import Kind, Review
from shardfit.promotion.decay import has_decayed, has_decayed_as_far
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
        """Pick the new files to blame for a night that was stopped, and give each one's hash by its name.

        Those are the files that the champion's data lacked, and that are `named` or are mentioned in the `reason`.
        """
        wanted = set(named)
        return {name: sha256 for name, sha256 in self.arrived.items() if name in wanted or mentions(reason, name)}

    def all_new(self) -> dict[str, str]:
        """Give the hashes of the new files, unless all are new, or an old one has changed and may be the cause."""
        known = self._of_the_champion or {}
        if any(known[name] != sha256 for name, sha256 in self._tonight.items() if name in known):
            return {}
        return dict(self._new) if len(self._new) < len(self._tonight) else {}

    @property
    def blamed(self) -> list[str]:
        """The files that stopped a night, are still as they were, and can be left out."""
        return [name for name in self._stop_of_each_file() if name in self.arrived]

    @property
    def are_present(self) -> bool:
        """Whether tonight has a file that stopped a night, also if none can be left out since no old file is left."""
        return bool(self._stop_of_each_file())

    @property
    def has_other_new_files(self) -> bool:
        """Whether a file has arrived that is not blamed, so that a night can go on without those that are."""
        return len(self.blamed) < len(self.arrived)

    def like(self, review_new_files: Callable[[], Review]) -> list[str]:
        """List the blamed files on which the champion did about as badly as it does on the other new files.

        `review_new_files` gives its scores on those. It is called only if a stop has scores to compare with.
        New files that fail the data checks are like no others, since accepting them must not let those in.
        """
        reviewed = cache(review_new_files)
        alike = []
        for name, stop in self._stop_of_each_file().items():
            entry = self._registry.entries[stop]
            if not isinstance(entry, Decision):
                continue
            earlier = {task: each for task, each in entry.champion_on_new_rows.items() if has_decayed(each)}
            if not earlier or any(each.is_harmful for each in reviewed().findings):
                continue
            scores = reviewed().on_new_rows
            if any(task in scores and has_decayed_as_far(scores[task], each) for task, each in earlier.items()):
                alike.append(name)
        return alike

    def to_try_again(self) -> list[str]:
        """List the files that one earlier stop blamed, to give them another try tonight.

        The stops take turns from one decision to the next, so a bad file keeps no harmless one out.
        """
        stop_of = self._stop_of_each_file()
        stops = sorted(set(stop_of.values()))
        turn = stops[len(self._registry.decisions) % len(stops)]
        return [name for name, stop in stop_of.items() if stop == turn]

    def has_replaced_a_file(self, version: Champion, parent: Champion) -> bool:
        """Whether a file that `version` was trained on, and its `parent` was not, has other content tonight.

        A module's items have no ids, so one with a corrected label only shows as one that vanished and one that is new.
        """
        lists = FileLists(self._registry.home)
        of_version = lists.read(version.version.data_fingerprint) or {}
        of_parent = lists.read(parent.version.data_fingerprint) or of_version
        added = of_version.keys() - of_parent.keys()
        return any(self._tonight[name] != of_version[name] for name in added if name in self._tonight)

    def _stop_of_each_file(self) -> dict[str, int]:
        """Map each file that stopped a night, and is still as it was, to the number of the entry that first blamed it.

        A later acceptance clears the files of its findings, or all files if it accepts the whole data.
        """
        stop_of: dict[str, int] = {}
        for number, entry in enumerate(self._registry.entries):
            if isinstance(entry, Acceptance):
                accepted = set(stop_of) if entry.data else {file for file, _ in entry.findings}
                stop_of = {name: stop for name, stop in stop_of.items() if name not in accepted}
            elif isinstance(entry, Decision | Undecided):
                for name, sha256 in entry.blamed.items():
                    if self._new.get(name) == sha256:
                        stop_of.setdefault(name, number)
        return stop_of

    @cached_property
    def _tonight(self) -> dict[str, str]:
        """The hash of each of tonight's training files, by its name."""
        return self._kind.training_files()

    @cached_property
    def _of_the_champion(self) -> Mapping[str, str] | None:
        """The hash of each file that the champion was trained on, or None if there is no champion or no such list."""
        if (number := self._registry.champion_number) is None:
            return None
        return FileLists(self._registry.home).read(self._registry.promotions[number].fingerprints.data)

    @property
    def arrived(self) -> dict[str, str]:
        """The hash of each file that is new to the champion, unless a new export has replaced all of its files.

        There is then nothing to go on with, as when a query gives a new file each night.
        """
        return self._new if len(self._new) < len(self._tonight) or self.has_window_moved_on else {}

    @property
    def has_window_moved_on(self) -> bool:
        """Whether a sliding window of several files has left all the champion's behind: tonight's follow by name."""
        # Folders do not count, since each export of the whole history may get one of its own.
        old = [with_numbers_by_value(PurePosixPath(name).name) for name in self._of_the_champion or ()]
        new = [with_numbers_by_value(PurePosixPath(name).name) for name in self._tonight]
        return bool(old) and len(new) > 1 and max(old) < min(new)

    @cached_property
    def _new(self) -> dict[str, str]:
        """The hash of each file whose name and content the champion's data lacked, if that is known."""
        if (known := self._of_the_champion) is None:
            return {}
        hashes = set(known.values())
        return {name: each for name, each in self._tonight.items() if name not in known and each not in hashes}


def mentions(text: str, file: str) -> bool:
    """Whether a text has the file's whole name, as against 11.csv or 1.csv.gz for 1.csv."""
    return re.search(rf"(?<![\w.-]){re.escape(file)}(?![.-]?\w)", text) is not None


def left_out_sentence(names: Sequence[str]) -> str:
    """Write the sentences that name the files which a night does without, and say how to let them in."""
    advice = "Repair or remove that, or retrain once with --accept-data."
    return f"Left out, after stopping an earlier night: {shown_names(names)}. {advice}"


def alike_sentence(names: Sequence[str]) -> str:
    """Write the sentences that say why these blamed files are judged together with the new ones."""
    return (
        f"The champion does about as badly on the new rows as on {shown_names(names)}, which stopped an earlier night. "
        "So they are judged together."
    )


def taken_back_sentence(names: Sequence[str]) -> str:
    """Write the sentence that names the blamed files on which a challenger that passed was trained after all."""
    return f"Taken back, after stopping an earlier night: {shown_names(names)}."


def arrival_sentences(names: Iterable[str], left_out: Sequence[str]) -> list[str]:
    """List one sentence that names the new files which were trained on, or none if there are no such files."""
    used = [name for name in names if name not in left_out]
    return [f"New since the champion: {shown_names(used)}."] if used else []


def shown_names(names: Sequence[str]) -> str:
    """Join the first few names, and count the rest."""
    shown = ", ".join(names[:MOST_SHOWN])
    if rest := names[MOST_SHOWN:]:
        shown += f" and {len(rest):,} more"
    return shown
