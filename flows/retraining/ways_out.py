"""What a night tries before it stops: whether the data is a repair, and whether it can do without a bad file."""

from collections.abc import Sequence

from shardfit.core.errors import InputError
from shardfit.data.rows.old_rows import trace_old_rows
from shardfit.flows.retraining.bad_files import left_out_sentence
from shardfit.flows.retraining.judgement import Judgement
from shardfit.flows.retraining.ledger import BrokenDataError
from shardfit.flows.retraining.night import Venue, judge_data
from shardfit.flows.runtime.progress import Notice, Status, announce
from shardfit.flows.training.recipe import Recipe
from shardfit.kinds.ancestors import Champion
from shardfit.kinds.protocol import Kind
from shardfit.promotion.drift import Drift
from shardfit.promotion.limits import CLEAR_ERRORS, CLEAR_LOSS, REWRITTEN_SHARE
from shardfit.storage.models.model_folder import write_profiles
from shardfit.storage.registry.entries import Decision
from shardfit.storage.registry.file_lists import FileLists
from shardfit.storage.registry.registry import Registry
from shardfit.storage.runs.night_findings import NightFindings, write_night_findings
from shardfit.tasks.steps import keep_step


def run_night(venue: Venue, kind: Kind) -> tuple[Decision, Judgement]:
    """Judge tonight's data and commit the decision."""
    judgement = _judge_night(venue, kind)
    if judgement.ruling.outcome != "rejected":
        keep_step(venue.engine, judgement.night)
    champion = judgement.night.champion
    write_profiles(judgement.run.champion_folder, champion.profiles() if champion else {})
    findings = NightFindings(breakdowns=judgement.comparison.breakdowns, new_rows=judgement.review.new_profiles)
    write_night_findings(judgement.run, findings)
    return venue.ledger.commit(judgement), judgement


def _judge_night(venue: Venue, kind: Kind) -> Judgement:
    """Give the files of one earlier stop another try. If that fails, go on without any file that stopped a night."""
    ledger = venue.ledger
    bad_files = ledger.bad_files
    assert bad_files is not None
    blamed = []
    if ledger.champion and not ledger.waivers.accept_data:
        blamed = bad_files.to_leave_out()
    if not blamed:
        return _judge_or_repair(venue, kind, is_suspect=False)
    tried = bad_files.to_try_again()
    others = [name for name in blamed if name not in tried]
    ledger.left_out = others
    with_them = None
    try:
        with_them = _judge_or_repair(venue, kind.without(others), is_suspect=True)
        if with_them.ruling.passes:
            return with_them
        cause = with_them.ruling.reason
    except BrokenDataError as error:
        cause = error.causes
    except InputError as error:
        cause = str(error)
    announce(Notice(left_out_sentence(blamed)))
    announce(Status(f"With {', '.join(tried)}: {cause}"))
    ledger.left_out = blamed
    without_them = _judge_or_repair(venue, kind.without(blamed), is_suspect=False)
    if with_them and without_them.ruling.outcome == "stopped":
        return _as_drift(venue, kind, blamed) or without_them
    return without_them


def _as_drift(venue: Venue, kind: Kind, blamed: Sequence[str]) -> Judgement | None:
    """Judge all files as one drift, which each alone may be too small to show. Return None if they are no drift."""
    judgement = judge_data(venue, kind, venue.ledger.champion)
    if judgement.ruling.drift not in (Drift.UNCONFIRMED, Drift.CONFIRMED):
        return None
    announce(Notice(f"The later files are like {', '.join(blamed)}, so none is left out after all."))
    venue.ledger.left_out = ()
    return judgement


def _judge_or_repair(venue: Venue, kind: Kind, *, is_suspect: bool) -> Judgement:
    """Judge the data against the champion. If that stops a night that repairs history, judge it against an ancestor."""
    champion = venue.ledger.champion
    try:
        judgement = judge_data(venue, kind, champion, is_suspect=is_suspect)
    except BrokenDataError:
        if ancestor := _repaired_to(venue, kind):
            return judge_data(venue, kind, ancestor, is_suspect=is_suspect)
        raise
    if judgement.ruling.outcome == "stopped" and (ancestor := _repaired_to(venue, kind)):
        return judge_data(venue, kind, ancestor, is_suspect=is_suspect)
    return judgement


def _repaired_to(venue: Venue, kind: Kind) -> Champion | None:
    """Find the newest kept ancestor whose rows tonight's have returned to, after the champion's had left them."""
    ledger = venue.ledger
    later = ledger.champion
    if later is None:
        return None
    share, has_changed_rows = _rewritten(venue, kind, later)
    if share < REWRITTEN_SHARE:
        return None
    # An export that merely lacks the newest rows is stale, unless those rows did harm.
    may_be_a_repair = has_changed_rows
    for ancestor in ledger.ancestors():
        promotion = ledger.registry.promotions[later.version.number]
        did_harm = any(each.is_loss(CLEAR_LOSS, CLEAR_ERRORS) for each in promotion.on_old_rows.values())
        if did_harm or promotion.waived:
            may_be_a_repair = True
        if not may_be_a_repair:
            may_be_a_repair = _has_replaced_a_file(ledger.registry, kind, later, ancestor)
        if may_be_a_repair and _rewritten(venue, kind, ancestor)[0] < REWRITTEN_SHARE:
            return ancestor
        later = ancestor
    return None


def _has_replaced_a_file(registry: Registry, kind: Kind, version: Champion, parent: Champion) -> bool:
    """Whether a file that came with this version now has other content.

    A module's items have no ids, so one with a corrected label only shows as one that vanished and one that is new.
    """
    lists = FileLists(registry.home)
    own = lists.read(version.version.data_fingerprint) or {}
    earlier = lists.read(parent.version.data_fingerprint) or own
    tonight = kind.training_files()
    return any(tonight.get(name, own[name]) != own[name] for name in own.keys() - earlier.keys())


def _rewritten(venue: Venue, kind: Kind, version: Champion) -> tuple[float, bool]:
    """Give the largest share of a task's rows that differ from that version's, and whether any row has changed.

    Where no row is known to be left, all count as changed.
    """
    recipe = Recipe(kind, venue.ledger.rows_to_read(kind, version))
    recipe.read(venue.engine)
    share = 0.0
    has_changed_rows = False
    for task, old in version.tasks.items():
        changes = recipe.rows[task].index().changes
        if old.rows is None or changes is None or not changes.unchanged + changes.changed:
            return 1.0, True
        share = max(share, trace_old_rows(old.rows, recipe.rows[task]).rewritten)
        has_changed_rows = has_changed_rows or bool(changes.changed)
    return share, has_changed_rows
