"""What a night writes to the registry: its attempt, an acceptance, and how it ended."""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from shardfit.configs.schema import Config
from shardfit.core.cancellation import stop_if_cancelled
from shardfit.core.errors import DamageError, InputError, ShardfitError
from shardfit.core.locations import redacted, redacted_within
from shardfit.data.datasets.prepared import TaskData, profiles_in
from shardfit.data.rows.keyed_rows import KeyedRows
from shardfit.flows.retraining.bad_files import BadFiles, arrival_sentences, left_out_sentence
from shardfit.flows.retraining.judgement import Judgement
from shardfit.flows.retraining.stops import BrokenDataError, broken_data_error, require_dev_rows, require_dev_settings
from shardfit.flows.runtime.progress import Notice, Status, announce
from shardfit.flows.training.recipe import Recipe
from shardfit.kinds.ancestors import Champion, starting_tasks
from shardfit.kinds.jobs import ReadJob, RowsJob
from shardfit.kinds.protocol import Kind
from shardfit.promotion.data_review import Finding, sentences_of
from shardfit.promotion.drift import Drift
from shardfit.promotion.gate import Ruling
from shardfit.promotion.old_rows import are_still_there
from shardfit.storage.models.model_folder import read_profiles
from shardfit.storage.registry.entries import Acceptance, Attempt, Decision, Fingerprints, Flaw, Undecided
from shardfit.storage.registry.file_lists import FileLists
from shardfit.storage.registry.registry import Registry
from shardfit.storage.registry.versions import Version, library_versions
from shardfit.storage.runs.results import TrainResult
from shardfit.storage.runs.row_changes import RowChanges
from shardfit.storage.runs.run import Run


@dataclass(frozen=True)
class Waivers:
    """The flags of `retrain` that switch tests off."""

    ignore_champion: bool
    accept_data: bool

    def reopen(self, earlier: Decision) -> bool:
        """Tell whether these flags call for judging the data of an `earlier` decision again, instead of skipping.

        They do if it left files out, or if its challenger lost by a test that may be switched off now. So they do not
        if that challenger became a version, had no champion to go `against`, or was already spared the same test.
        """
        if earlier.left_out and (self.accept_data or self.ignore_champion):
            return True
        if earlier.version or earlier.against is None or earlier.waived == "champion":
            return False
        return self.ignore_champion or (self.accept_data and not earlier.waived)


@dataclass
class _Traces:
    """What a night that ends without a decision leaves in the store, and what it has found out."""

    data: str | None = None
    run: str | None = None
    rows: dict[str, str] = field(default_factory=dict)
    prepared: tuple[str, ...] = ()
    row_changes: dict[str, RowChanges] = field(default_factory=dict)
    findings: tuple[Flaw, ...] = ()
    blamed: dict[str, str] = field(default_factory=dict)


class Ledger:
    """The writer of one night's entries in the registry's log.

    Call `begin` under the registry's lease. `champion` is then None if there is none, or if it is ignored.
    """

    def __init__(self, config: Config, waivers: Waivers, *, sends_events: bool) -> None:
        self.registry = Registry(config)
        self.waivers = waivers
        self.champion: Champion | None = None
        self.is_accepted = False
        self._config = config
        self._sends_events = sends_events
        self._is_decided = False
        self.bad_files: BadFiles | None = None
        # The files that tonight does without, since they stopped an earlier night.
        self.left_out: Sequence[str] = ()
        self._traces = _Traces()
        self._runs: dict[str, Run] = {}

    def begin(self, kind: Kind, fingerprints: Fingerprints) -> None:
        """Start a night on data with these fingerprints, and load the champion.

        With --ignore-champion, `champion` stays None and so judges nothing. The registered one is still loaded if it
        can be, to match tonight's rows with its own.
        """
        require_dev_settings(self._config)
        self.fingerprints = fingerprints
        self._champion_number = self.registry.champion_number
        self._registered_champion = None
        self._traces = _Traces(fingerprints.data)
        self.bad_files = BadFiles(self.registry, kind)
        if self.waivers.ignore_champion:
            # An ignored champion only gives tonight's rows their keys, so a damaged one must not stop the night.
            with suppress(InputError, DamageError, FileNotFoundError):
                self._registered_champion = Champion.of(self.registry, self._config)
        elif champion := Champion.of(self.registry, self._config):
            champion.require_comparable(self._config)
            self.champion = champion
            self._registered_champion = champion
        self.is_accepted = self.registry.has_accepted(fingerprints.data)

    def rows_to_read(self, kind: Kind, champion: Champion | None) -> dict[str, RowsJob]:
        """Make the job that reads each task's rows, and matches them with the champion's."""
        starts = starting_tasks(kind.config)
        to_match = champion or self._registered_champion
        champion_tasks = to_match.tasks if to_match else {}
        return {
            task: ReadJob(
                kind,
                task,
                starts.get(task),
                is_nightly=True,
                champion=champion_tasks.get(task),
                is_ignored=self.waivers.ignore_champion and task in champion_tasks,
            )
            for task in kind.config.tasks
        }

    def ancestors(self) -> Iterator[Champion]:
        """Yield the kept versions from which the champion descends, newest first."""
        kept = self.registry.kept()
        if self._champion_number is None:
            return
        number = self.registry.promotions[self._champion_number].against
        while number and number in kept:
            if ancestor := Champion.of(self.registry, self._config, number):
                yield ancestor
            number = self.registry.promotions[number].against

    def rows_held_for_drift(self) -> dict[str, KeyedRows]:
        """Give each task's rows of the night that was held because its new rows looked like drift, if there was one.

        Such a night waits for later rows to show whether the data has really moved, or was faulty.
        """
        held = self.registry.held_for_drift()
        if held is None:
            return {}
        found = {task: KeyedRows(self.registry.home, name) for task, name in held.rows.items()}
        return {task: rows for task, rows in found.items() if rows.exists()}

    def has_window_moved_on(self) -> bool:
        """Whether the files' names, or the rows of a night that was held for drift, show that a window only slid."""
        return bool(self.bad_files and self.bad_files.has_window_moved_on) or self._has_held_rows()

    def _has_held_rows(self) -> bool:
        """Whether tonight still has the new rows of a night that was held for drift."""
        held = self.registry.held_for_drift()
        return held is not None and self._has_rows_of(held)

    def has_refuted_rows(self) -> bool:
        """Whether tonight still has the rows of a night whose drift turned out to be a fault."""
        decisions = (entry for entry in self.registry.since_the_champion() if isinstance(entry, Decision))
        return any(each.refutes_drift for each in decisions) and self._has_held_rows()

    def note_rows(self, recipe: Recipe, champion: Champion | None) -> None:
        """Say how tonight's rows differ from the champion's, and refuse them if none can judge a challenger.

        `champion` is tonight's judge, which after a repair is an ancestor of `self.champion`. A task has no `changes`
        only if the judge's rows are unknown.
        """
        indexes = {task: rows.index() for task, rows in recipe.rows.items()}
        self._traces.findings = ()
        self._traces.rows = {task: rows.name for task, rows in recipe.rows.items()}
        self._traces.prepared = tuple(data.fingerprint for data in recipe.data().values())
        self._traces.row_changes = _row_changes(recipe)
        for task, index in indexes.items():
            if index.changes:
                number = champion.version.number if champion else self._champion_number
                announce(Status(f"{task}: against version {number}, the rows are {index.changes}"))
            elif self.champion and task in self.champion.tasks:
                announce(
                    Notice(f"{task}: the champion's rows are gone from the store, so its stored dev scores stand in.")
                )
            require_dev_rows(f"tasks.{task}", index)

    def stop_at(self, findings: Sequence[Finding]) -> None:
        """Raise `BrokenDataError` if a finding of the data checks is harmful and not accepted. Announce the others.

        With --accept-data, tonight's findings are logged as accepted. An earlier acceptance counts while its rows are
        still in the data.
        """
        harmful = [each for each in findings if each.is_harmful]
        flaws = tuple(dict.fromkeys((each.file, each.column) for each in harmful))
        if self.champion and self.waivers.accept_data and not self.is_accepted:
            self.registry.note(Acceptance(data=self.fingerprints.data, rows=self._traces.rows, findings=flaws))
            self.is_accepted = True
        acceptances = [entry for entry in self.registry.since_the_champion() if isinstance(entry, Acceptance)]
        accepted = {flaw for entry in acceptances if self._has_rows_of(entry) for flaw in entry.findings}
        faults = [each for each in harmful if (each.file, each.column) not in accepted]
        if faults and not self.is_accepted:
            self._traces.findings = flaws
            left_out = [left_out_sentence(self.left_out)] if self.left_out else []
            raise broken_data_error(self._champion_number, [*sentences_of(faults), *left_out])
        for sentence in sentences_of(harmful):
            announce(Notice(f"Accepted: {sentence}"))
        for sentence in sentences_of(each for each in findings if not each.is_harmful):
            announce(Notice(f"{sentence} That does the champion no harm."))

    def _has_rows_of(self, night: Acceptance | Decision) -> bool:
        """Whether the rows that were new on that night are still there. Another file of the same name has others."""
        home = self.registry.home
        with suppress(DamageError, KeyError):
            pairs = [(name, self._traces.rows[task]) for task, name in night.rows.items()]
            return all(are_still_there(KeyedRows(home, then), KeyedRows(home, now)) for then, now in pairs)
        return False

    def claim(self, run: Run, data: Mapping[str, TaskData]) -> None:
        """Log that retrain is starting this run on this prepared data, unless the log says so already.

        Retention later removes the runs and the data that are logged in this way, and only those.
        """
        run.outer_leases.append(self.registry.lease)
        self._runs[run.name] = run
        refit_of = run.identity.get("refit_of")
        self._traces.run = refit_of or run.name
        if run.started:
            return
        attempts = self.registry.attempts
        if not attempts or attempts[-1].run != run.name:
            prepared = [each.fingerprint for each in data.values()]
            self.registry.note(Attempt(run=run.name, prepared=prepared, refit_of=refit_of, rows=self._traces.rows))

    def reject_if_rolled_back(self, result: TrainResult) -> Ruling | None:
        """Reject a challenger that has the weights of a version which was rolled back."""
        for number in sorted(self.registry.barred(ignore_champion=self.waivers.ignore_champion)):
            if self.registry.promotions[number].weights_sha256 == result.weights_sha256:
                return Ruling("rejected", f"It has the very weights of version {number}, which was rolled back.")
        return None

    def commit(self, judgement: Judgement) -> Decision:
        """Log the night's decision, and promote or hold a challenger that was not rejected.

        If the decision stops the night, raise `BrokenDataError` once it is logged.
        """
        stop_if_cancelled()
        ruling = judgement.ruling
        decision = self._decision(judgement)
        if ruling.outcome == "rejected":
            self.registry.decline(decision)
        else:
            FileLists(self.registry.home).write(self.fingerprints.data, judgement.night.kind.training_files())
            version = Version(
                number=self.registry.next_number,
                parent=self._champion_number,
                warm_start=judgement.recipe.config.model.init_from != self._config.model.init_from,
                data_fingerprint=self.fingerprints.data,
                config=redacted_within(self._config.model_dump(mode="json")),
                result=judgement.result,
                libraries=library_versions(),
            )
            decision = self._promote_or_hold(decision, judgement, version)
        self._is_decided = True
        if ruling.outcome == "stopped":
            causes = [decision.reason, *arrival_sentences(decision.blamed, self.left_out)]
            raise broken_data_error(self._champion_number, causes)
        return decision

    def _promote_or_hold(self, decision: Decision, judgement: Judgement, version: Version) -> Decision:
        """Promote the challenger, or log that it waits for `shardfit approve`, and return the logged decision.

        A waiting one is logged with the new files that look like drift, or that are blamed for the stop. Drift is a
        real change in the data, which only later rows can tell from a faulty export. If those refute it, just the files
        of the night that was held for it are blamed.
        """
        challenger = judgement.challenger
        outcome = judgement.ruling.outcome
        if outcome == "promoted":
            # A model that an earlier release saved has no profiles in its folder.
            profiles = read_profiles(challenger.final) or profiles_in(challenger.data)
            return self.registry.promote(decision, challenger.final, version, profiles)
        update: dict[str, Any] = {"halt": outcome, "pending": version}
        new_files = self.bad_files.all_new() if self.bad_files else {}
        if judgement.ruling.drift is Drift.UNCONFIRMED:
            update["drifting"] = new_files
            update["reason"] = " ".join([decision.reason, *arrival_sentences(new_files, self.left_out)])
        if judgement.ruling.drift is Drift.REFUTED and (held := self.registry.held_for_drift()):
            update["refutes_drift"] = True
            new_files = {name: sha256 for name, sha256 in new_files.items() if name in (held.drifting or {})}
        if outcome == "stopped":
            # The error that ends the night sends its own event.
            update |= {"blamed": new_files, "event": None}
        return self.registry.decline(decision.model_copy(update=update))

    def _decision(self, judgement: Judgement) -> Decision:
        """Make the log's entry for a judgement."""
        result = judgement.result
        evidence = judgement.comparison.evidence
        sentences = [judgement.ruling.reason]
        judge = judgement.night.champion
        if judge and judge.version.number != self._champion_number:
            sentences.append(
                f"The old rows are again as version {judge.version.number} had them, so that was the judge."
            )
        if self.left_out:
            sentences.append(left_out_sentence(self.left_out))
        return Decision(
            fingerprints=self.fingerprints,
            run=result.run,
            epoch=result.best_epoch,
            weights_sha256=result.weights_sha256,
            against=self._champion_number,
            reason=" ".join(sentences),
            challenger=judgement.comparison.challenger,
            champion=judgement.comparison.champion,
            champion_on_new_rows=judgement.review.on_new_rows,
            waived=self._waived_test,
            rows=judgement.recipe.row_names(judgement.challenger.data),
            row_changes=_row_changes(judgement.recipe),
            event=uuid.uuid4() if self._sends_events else None,
            on_old_rows={task: each.old.difference for task, each in evidence.items() if each.old},
            on_new_rows={task: each.new.difference for task, each in evidence.items() if each.new},
            losses=judgement.ruling.losses,
            left_out=self.left_out,
            trained_rows=sum(sum(each.examples.values()) for run in self._runs.values() for each in run.round_ends),
        )

    def note_skip(self, reason: str) -> None:
        """Log a skipped night only after a stop or a failure, which would otherwise seem to go on."""
        if self.registry.open_trouble:
            self.registry.note(Undecided(outcome="skipped", reason=reason, against=self.registry.champion_number))

    def note_trouble(self, error: Exception) -> None:
        """Log that `error` ended the night before a decision: as stopped if it is bad input, and else as failed.

        The entry names the files to blame, and what the night has left in the store.
        """
        if self._is_decided:
            return
        self.registry.refresh()
        reason = str(error) if isinstance(error, ShardfitError) else repr(error)
        if self.bad_files and isinstance(error, InputError):
            named = (file for file, _ in self._traces.findings)
            self._traces.blamed = self.bad_files.blame(reason, named) or self._blame_all_new_files(error)
        if self.left_out:
            # Approving this night must not let the files in that it did without.
            self._traces.data = None
        entry = Undecided(
            outcome="stopped" if isinstance(error, InputError) else "failed",
            reason=redacted(reason),
            against=self.registry.champion_number,
            **vars(self._traces),
        )
        self.registry.note(entry)

    def _blame_all_new_files(self, error: InputError) -> dict[str, str]:
        """Blame all new files, if the checks or the gate stopped the night without naming one."""
        if self.bad_files and isinstance(error, BrokenDataError):
            return self.bad_files.all_new()
        return {}

    @property
    def _waived_test(self) -> Literal["data checks", "champion"] | None:
        """What tonight's challenger was spared: the comparison with the champion, the data checks, or nothing."""
        if self.waivers.ignore_champion:
            return "champion"
        return "data checks" if self.is_accepted else None


def _row_changes(recipe: Recipe) -> dict[str, RowChanges]:
    """Give how each task's rows differ from the champion's, for the tasks where that is known."""
    return {task: changes for task, rows in recipe.rows.items() if (changes := rows.index().changes)}
