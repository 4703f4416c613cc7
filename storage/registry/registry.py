"""A model's versions, and the log whose next entry is the only way to move its champion."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Annotated

from pydantic import Field, TypeAdapter

from shardfit.configs.schema import Config
from shardfit.core.errors import InputError, StoreError
from shardfit.learning.profiles.profiles import Profile
from shardfit.storage.fs.lease import Lease
from shardfit.storage.fs.numbered_log import Claim, NumberedLog
from shardfit.storage.fs.store import Store
from shardfit.storage.models.model_folder import read_description, verified_weights
from shardfit.storage.registry.entries import (
    Acceptance,
    Announcement,
    Attempt,
    Decision,
    Fingerprints,
    RegistryEntry,
    Removal,
    Rollback,
    Undecided,
)
from shardfit.storage.registry.versions import Version, delete_version, holds_version, read_version, write_version

_ENTRY: TypeAdapter[RegistryEntry | Claim] = TypeAdapter(Annotated[RegistryEntry | Claim, Field(discriminator="kind")])


@dataclass(frozen=True)
class Registered:
    folder: Store
    version: Version


class Registry:
    """It reads the log once, and again only when it finds that another process has written to it."""

    def __init__(self, config: Config) -> None:
        self.name = config.name
        self.home = Store(config.store) / config.name
        self.folders = self.home / "registry" / "versions"
        self._log = NumberedLog(self.home / "registry" / "log", _ENTRY)
        # A retrain holds it. A rollback does not wait for it, since it may be urgent.
        self.lease = Lease(self._log, self.home, "registry", f"the model {self.name!r}")

    @property
    def attempts(self) -> list[Attempt]:
        return [entry for entry in self._log.entries if isinstance(entry, Attempt)]

    @property
    def decisions(self) -> list[Decision]:
        return [entry for entry in self._log.entries if isinstance(entry, Decision)]

    @property
    def entries(self) -> Sequence[object]:
        return self._log.entries

    @property
    def nights(self) -> list[Decision | Undecided]:
        """How each night ended, in their order. A skipped one is there only if it followed a stop or a failure."""
        return [entry for entry in self._log.entries if isinstance(entry, Decision | Undecided)]

    @property
    def open_trouble(self) -> Decision | Undecided | None:
        """The last night, if it stopped or failed."""
        return next((night for night in self.nights[-1:] if night.outcome in ("stopped", "failed")), None)

    def waiting(self) -> Decision | None:
        """The last decision, if its challenger can be approved."""
        last = self.decisions[-1:]
        return next((each for each in last if each.pending and each.against == self.champion_number), None)

    def held_for_drift(self) -> Decision | None:
        """The first night since the champion that was held until later rows confirm a drift."""
        decisions = (entry for entry in reversed(self.since_the_champion()) if isinstance(entry, Decision))
        return next((each for each in decisions if each.drifting is not None), None)

    def since_the_champion(self) -> list[object]:
        """The entries since the champion last moved, newest first."""
        return list(takewhile(lambda entry: not getattr(entry, "version", None), reversed(self._log.entries)))

    def unannounced(self) -> list[Decision]:
        sent = {entry.event for entry in self._log.entries if isinstance(entry, Announcement)}
        return [decision for decision in self.decisions if decision.event and decision.event not in sent]

    @property
    def promotions(self) -> dict[int, Decision]:
        return {decision.version: decision for decision in self.decisions if decision.version}

    @property
    def champion_number(self) -> int | None:
        moves = [
            entry.version for entry in self._log.entries if isinstance(entry, Decision | Rollback) and entry.version
        ]
        return moves[-1] if moves else None

    @property
    def withdrawn(self) -> set[int]:
        """The versions that a rollback passed over, and none has returned to."""
        numbers: set[int] = set()
        for entry in self._log.entries:
            if isinstance(entry, Rollback):
                numbers = (numbers | {entry.replaced, *range(entry.version, entry.replaced)}) - {entry.version}
        return numbers

    @property
    def removed(self) -> set[int]:
        return {number for entry in self._log.entries if isinstance(entry, Removal) for number in entry.versions}

    @property
    def next_number(self) -> int:
        return len(self.promotions) + 1

    def refresh(self) -> None:
        """Take in what other processes have written. With no news, it costs the same for a log of any length."""
        if not self._log.is_current():
            self._log.catch_up()

    def kept(self) -> list[int]:
        """The numbers of the versions that retention has left."""
        present = set(self.folders.folders())
        listed = (number for number, decision in self.promotions.items() if decision.folder in present)
        return [number for number in listed if self._has(number)]

    def champion(self) -> Registered | None:
        return self.find(self.champion_number) if self.champion_number else None

    def find(self, number: int | None = None) -> Registered:
        """A version, by default the champion."""
        number = self.champion_number if number is None else number
        if number is None or not self.promotions:
            raise InputError(
                f"The model {self.name!r} has no champion yet in {self.home}. Run `shardfit retrain` on its config "
                "until a model is promoted, or give the model folder that `shardfit train` printed."
            )
        if number not in self.promotions or not self._has(number):
            fate = "no longer has" if number in self.promotions else "has no"
            kept = ", ".join(map(str, self.kept())) or "none, so restore the folder or delete the registry"
            why = " retrain.keep says how many stay." if number in self.promotions else ""
            raise InputError(f"The model {self.name!r} {fate} version {number}. It has {kept}.{why}")
        return Registered(self.folder_of(number), read_version(self.folder_of(number)))

    def standing_decision(self, fingerprints: Fingerprints, *, ignore_champion: bool = False) -> Decision | None:
        """The decision that stands for this data and these settings. A new gate reopens only a rejection.

        A later promotion reopens either, since data that was restored must be able to win again.
        """
        regardless = {"gate": fingerprints.gate}
        is_overtaken = False
        barred = self.barred(ignore_champion=ignore_champion)
        for decision in reversed(self.decisions):
            if decision.fingerprints.model_copy(update=regardless if decision.version else {}) == fingerprints:
                if decision.version:
                    return decision if decision.version in {self.champion_number, *barred} else None
                return None if is_overtaken or decision.halt == "stopped" else decision
            is_overtaken |= bool(decision.version)
        return None

    def decision_on(self, run: str, epoch: int) -> Decision | None:
        return next((each for each in reversed(self.decisions) if (each.run, each.epoch) == (run, epoch)), None)

    def barred(self, *, ignore_champion: bool) -> set[int]:
        """The versions that may not come back by a retrain. Once no rollback can reach one, that is the only way."""
        return self.withdrawn - (self.removed if ignore_champion else set())

    def note(self, entry: Attempt | Acceptance | Undecided | Announcement) -> None:
        self.lease.check()
        while not self._log.append(entry):
            self.lease.confirm()

    def has_accepted(self, data: str) -> bool:
        return any(isinstance(entry, Acceptance) and entry.data == data for entry in self.since_the_champion())

    def log_removal(self, numbers: set[int]) -> bool:
        """Whether these versions may now be deleted. If not, the log had news, which may spare some."""
        fresh = sorted(numbers - self.removed)
        if fresh and not self._log.append(Removal(versions=fresh)):
            self.lease.confirm()
            return False
        return True

    def decline(self, decision: Decision) -> Decision:
        """Commit a decision that leaves the champion as it is."""
        self._commit(decision)
        return decision

    def promote(self, decision: Decision, model: Store, version: Version, profiles: dict[str, Profile]) -> Decision:
        # A name of its own, so that a writer who goes on to lose cannot change the winner's files.
        folder = f"{version.number:04d}-{uuid.uuid4().hex[:8]}"
        promoted = decision.model_copy(update={"version": version.number, "folder": folder})
        may_yet_land = False
        try:
            write_version(self.folders / folder, model, version, profiles)
            # A request to a remote store can take effect after it has failed.
            may_yet_land = not self.home.is_local
            self._commit(promoted)
        except StoreError:
            self._log.catch_up()
            if not may_yet_land and folder not in [each.folder for each in self.decisions]:
                delete_version(self.folders / folder)
            raise
        return promoted

    def roll_back(self, number: int | None = None, check: Callable[[Store, int], None] | None = None) -> Rollback:
        """Make an earlier version the champion, by default the one that the champion replaced.

        `check` gets its folder and number first, and may refuse it.
        """
        current = self.champion_number or self.find().version.number
        number = self.promotions[current].against if number is None else number
        if number is None:
            raise InputError(f"The champion of {self.name!r}, version {current}, replaced none. Name one with --to.")
        if number == current:
            raise InputError(f"Version {number} already is the champion of {self.name!r}.")
        folder = self.find(number).folder
        verified_weights(folder, read_description(folder))
        if check:
            check(folder, number)
        entry = Rollback(version=number, replaced=current)
        self._commit(entry)
        return entry

    def _has(self, number: int) -> bool:
        return number not in self.removed and holds_version(self.folder_of(number))

    def folder_of(self, number: int) -> Store:
        return self.folders / str(self.promotions[number].folder)

    def _commit(self, entry: Decision | Rollback) -> None:
        """An entry holds only for the champion that its writer saw, and a decision only under its writer's lease."""
        seen = entry.against if isinstance(entry, Decision) else entry.replaced
        self.lease.check()
        while self.champion_number == seen and (isinstance(entry, Rollback) or entry.version not in self.promotions):
            if isinstance(entry, Rollback):
                self.find(entry.version)
            if self._log.append(entry):
                return
            self.lease.confirm()
        raise StoreError(
            f"Another process made version {self.champion_number} the champion of {self.name!r} meanwhile, "
            "so nothing was changed. Run the same command again."
        )
