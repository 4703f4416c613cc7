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
    """A version and its folder."""

    folder: Store
    version: Version


class Registry:
    """A model's versions and decisions. It reads the log once, and again only if another process has added to it."""

    def __init__(self, config: Config) -> None:
        """Open the registry of the config's model, and read its log."""
        self.name = config.name
        self.home = Store(config.store) / config.name
        self.folders = self.home / "registry" / "versions"
        self._log = NumberedLog(self.home / "registry" / "log", _ENTRY)
        # A retrain holds it. A rollback does not wait for it, since it may be urgent.
        self.lease = Lease(self._log, self.home, "registry", f"the model {self.name!r}")

    @property
    def attempts(self) -> list[Attempt]:
        """The log's entries for the runs that retrain began, oldest first."""
        return [entry for entry in self._log.entries if isinstance(entry, Attempt)]

    @property
    def decisions(self) -> list[Decision]:
        """The log's decisions on challengers, oldest first."""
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
        """The entry of the last retrain, if that was stopped by the data checks or failed, and else None."""
        nights = self.nights
        if nights and nights[-1].outcome in ("stopped", "failed"):
            return nights[-1]
        return None

    def killed_night(self) -> Undecided | None:
        """Make a "failed" entry for the last retrain, if its process died before it could log how it ended."""
        since_the_lease = takewhile(lambda entry: not isinstance(entry, Claim), reversed(self._log.entries))
        if any(isinstance(entry, Decision | Undecided) for entry in since_the_lease):
            return None
        at = self.lease.abandoned_at()
        if at is None:
            return None
        reason = "Its process was killed, as by a lack of memory or a reboot."
        return Undecided(at=at, outcome="failed", reason=reason, against=self.champion_number)

    def note_killed_night(self) -> None:
        """Log that the last retrain's process was killed, if it was.

        Call it before taking the lease, which removes the heartbeat that shows this.
        """
        while (killed := self.killed_night()) and not self._log.append(killed):
            self._log.catch_up()

    def nights_with_a_killed_one(self) -> list[Decision | Undecided]:
        """List how each retrain ended, with the last one even if it was killed and is not yet in the log."""
        killed = self.killed_night()
        return [*self.nights, killed] if killed else self.nights

    def waiting(self) -> Decision | None:
        """Return the last decision if its challenger can be approved, and else None.

        That takes a challenger that was held or stopped, and so has a `pending` version, and a champion that is still
        the one it was judged `against`.
        """
        if not self.decisions:
            return None
        last = self.decisions[-1]
        return last if last.pending and last.against == self.champion_number else None

    def held_for_drift(self) -> Decision | None:
        """Return the first decision since the champion changed that awaits later rows to confirm a drift, if any.

        Such a decision has `drifting` set, to the hashes of the files that brought the drift, which may be empty.
        """
        decisions = (entry for entry in reversed(self.since_the_champion()) if isinstance(entry, Decision))
        return next((each for each in decisions if each.drifting is not None), None)

    def since_the_champion(self) -> list[object]:
        """List the entries since the champion last changed, newest first."""
        # Only a promotion and a rollback name a version.
        return list(takewhile(lambda entry: not getattr(entry, "version", None), reversed(self._log.entries)))

    def unannounced(self) -> list[Decision]:
        """List the decisions that have an event for Prefect which the log does not yet record as sent."""
        sent = {entry.event for entry in self._log.entries if isinstance(entry, Announcement)}
        return [decision for decision in self.decisions if decision.event and decision.event not in sent]

    @property
    def promotions(self) -> dict[int, Decision]:
        """The decision that promoted each version, by number."""
        return {decision.version: decision for decision in self.decisions if decision.version}

    @property
    def champion_number(self) -> int | None:
        """The version that the last promotion or rollback named, if there is one."""
        for entry in reversed(self._log.entries):
            if isinstance(entry, Decision | Rollback) and entry.version:
                return entry.version
        return None

    @property
    def withdrawn(self) -> set[int]:
        """The versions that a rollback passed over, and none has returned to."""
        numbers: set[int] = set()
        for entry in self._log.entries:
            if isinstance(entry, Rollback):
                numbers.add(entry.replaced)
                numbers.update(range(entry.version, entry.replaced))
                numbers.discard(entry.version)
        return numbers

    @property
    def removed(self) -> set[int]:
        """The versions that retention has removed."""
        return {number for entry in self._log.entries if isinstance(entry, Removal) for number in entry.versions}

    @property
    def next_number(self) -> int:
        """The number that the next promoted version gets."""
        return len(self.promotions) + 1

    def refresh(self) -> None:
        """Take in what other processes have written. With no news, it costs the same for a log of any length."""
        if not self._log.is_current():
            self._log.catch_up()

    def kept(self) -> list[int]:
        """List the numbers of the versions that retention has left."""
        present = set(self.folders.folders())
        listed = (number for number, decision in self.promotions.items() if decision.folder in present)
        return [number for number in listed if self._has(number)]

    def champion(self) -> Registered | None:
        """Read the champion, or return None if there is none yet."""
        return self.find(self.champion_number) if self.champion_number else None

    def find(self, number: int | None = None) -> Registered:
        """Read a version, by default the champion. Raise InputError if it is not there."""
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
        """Find the earlier decision that still holds for this data and these settings, so that nothing need be trained.

        Return None if there is none. A promotion holds, whatever the gate's settings, while its version is the champion
        or is barred because a rollback withdrew it. With `ignore_champion`, a removed version is not barred. Any other
        decision holds only under the same gate, if it did not stop the night for broken data, and until a later
        promotion, since data that was restored must be able to win again.
        """
        barred = self.barred(ignore_champion=ignore_champion)
        has_later_promotion = False
        for decision in reversed(self.decisions):
            if decision.version:
                under_this_gate = decision.fingerprints.model_copy(update={"gate": fingerprints.gate})
                if under_this_gate == fingerprints:
                    return decision if decision.version in {self.champion_number, *barred} else None
                has_later_promotion = True
            elif decision.fingerprints == fingerprints:
                return None if has_later_promotion or decision.halt == "stopped" else decision
        return None

    def decision_on(self, run: str, epoch: int) -> Decision | None:
        """Find the last decision on the model of this run and epoch."""
        return next((each for each in reversed(self.decisions) if (each.run, each.epoch) == (run, epoch)), None)

    def barred(self, *, ignore_champion: bool) -> set[int]:
        """Return the versions that a retrain may not promote again, since a rollback withdrew them.

        With `ignore_champion`, removed versions may come back, since no rollback can reach them any more.
        """
        return self.withdrawn - self.removed if ignore_champion else self.withdrawn

    def note(self, entry: Attempt | Acceptance | Undecided | Announcement) -> None:
        """Add an entry that leaves the champion as it is. If another process wrote first, catch up and try again."""
        self.lease.check()
        while not self._log.append(entry):
            self.lease.confirm()

    def has_accepted(self, data: str) -> bool:
        """Say whether the user has accepted the data of this fingerprint since the champion last changed."""
        return any(isinstance(entry, Acceptance) and entry.data == data for entry in self.since_the_champion())

    def log_removal(self, numbers: set[int]) -> bool:
        """Log that these versions will be deleted, unless that is logged already.

        Return False, with nothing logged, if another process wrote to the log first. The caller must then choose again,
        since a rollback may have made one of them the champion.
        """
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
        """Copy a model into a new version, and commit the decision that makes it the champion.

        After a StoreError the copy is deleted, unless the decision was committed or still may be.
        """
        # A name of its own, so that a writer who goes on to lose cannot change the winner's files.
        folder = f"{version.number:04d}-{uuid.uuid4().hex[:8]}"
        promoted = decision.model_copy(update={"version": version.number, "folder": folder})
        may_still_commit = False
        try:
            write_version(self.folders / folder, model, version, profiles)
            # A request to a remote store can take effect after it has failed.
            may_still_commit = not self.home.is_local
            self._commit(promoted)
        except StoreError:
            self._log.catch_up()
            if not may_still_commit and folder not in [each.folder for each in self.decisions]:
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
        """Say whether a version is complete and not removed."""
        return number not in self.removed and holds_version(self.folder_of(number))

    def folder_of(self, number: int) -> Store:
        """Return the folder of the version with this number."""
        return self.folders / str(self.promotions[number].folder)

    def _commit(self, entry: Decision | Rollback) -> None:
        """Add a decision or a rollback, or raise StoreError if the champion that it is based on has changed.

        If another process takes the next place in the log, try again, as long as the champion is the same, a
        promotion's version number is still free, and a rollback's version is still there.
        """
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
