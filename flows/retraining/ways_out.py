"""What a night tries before it stops: whether the data is a repair, and whether it can do without a bad file."""

from collections.abc import Collection
from functools import partial
from typing import NamedTuple

from shardfit.core.errors import InputError
from shardfit.flows.retraining.bad_files import BadFiles, alike_sentence, left_out_sentence, taken_back_sentence
from shardfit.flows.retraining.judgement import Judgement
from shardfit.flows.retraining.night import Venue, judge_data, review_new_rows
from shardfit.flows.retraining.stops import BrokenDataError
from shardfit.flows.runtime.progress import Notice, Status, announce
from shardfit.flows.training.recipe import Recipe
from shardfit.kinds.ancestors import Champion
from shardfit.kinds.protocol import Kind
from shardfit.promotion.limits import CLEAR_ERRORS, CLEAR_LOSS, REWRITTEN_SHARE
from shardfit.promotion.old_rows import trace_old_rows
from shardfit.storage.models.model_folder import write_profiles
from shardfit.storage.registry.entries import Decision
from shardfit.storage.runs.night_findings import NightFindings, write_night_findings
from shardfit.tasks.steps import keep_step


class _Rewriting(NamedTuple):
    """How tonight's rows differ from a version's: the largest share of any task's, and whether any row has changed."""

    share: float
    has_changed_rows: bool


def run_night(venue: Venue, kind: Kind) -> tuple[Decision, Judgement]:
    """Train and judge a challenger on tonight's data, store what the report needs, and commit the decision.

    Unless it is rejected, copies of some rows are stored too (`keep_step`), for later models to be scored on.
    """
    judgement = _judge_night(venue, kind)
    blamed = venue.ledger.bad_files.blamed if venue.ledger.bad_files else []
    taken_back = [name for name in blamed if name not in venue.ledger.left_out]
    if taken_back and judgement.ruling.outcome == "promoted":
        judgement = judgement.with_remark(taken_back_sentence(taken_back))
    if judgement.ruling.outcome != "rejected":
        keep_step(venue.engine, judgement.night)
    champion = judgement.night.champion
    write_profiles(judgement.run.champion_folder, champion.profiles() if champion else {})
    findings = NightFindings(breakdowns=judgement.comparison.breakdowns, new_rows=judgement.review.new_profiles)
    write_night_findings(judgement.run, findings)
    return venue.ledger.commit(judgement), judgement


def _judge_night(venue: Venue, kind: Kind) -> Judgement:
    """Train and judge tonight's challenger, without the files that stopped earlier nights if need be.

    New files that are like blamed ones are judged together with those. Each alone might do too little harm to show,
    and would get in by luck on one of the nights.
    """
    ledger = venue.ledger
    bad_files = ledger.bad_files
    assert bad_files is not None
    if ledger.champion is None or ledger.waivers.accept_data or not bad_files.are_present:
        return _judge_or_repair(venue, kind, is_suspect=False)
    if not bad_files.has_other_new_files:
        return _judge_together(venue, kind)
    ledger.left_out = bad_files.blamed
    alike = bad_files.like(partial(review_new_rows, venue, _without(kind, bad_files.blamed), ledger.champion))
    if not alike:
        return _judge_apart(venue, kind, bad_files)
    announce(Notice(alike_sentence(alike)))
    ledger.left_out = [name for name in bad_files.blamed if name not in alike]
    return _judge_together(venue, _without(kind, ledger.left_out))


def _judge_together(venue: Venue, kind: Kind) -> Judgement:
    """Judge data that has blamed files. It passes as a drift, a real change in the data, or if it does no harm."""
    judgement = _judge_or_repair(venue, kind, is_suspect=False)
    if judgement.ruling.passes and judgement.ruling.drift is None:
        # The run is finished, so only the gate is applied again.
        return _judge_or_repair(venue, kind, is_suspect=True)
    return judgement


def _judge_apart(venue: Venue, kind: Kind, bad_files: BadFiles) -> Judgement:
    """Give the files of one earlier stop another try. If that does not pass the gate, leave all blamed files out."""
    ledger = venue.ledger
    tried = bad_files.to_try_again()
    ledger.left_out = [name for name in bad_files.blamed if name not in tried]
    cause = "The champion still cannot predict their labels."
    try:
        if not _are_still_unpredictable(venue, kind, bad_files, tried):
            with_them = _judge_or_repair(venue, _without(kind, ledger.left_out), is_suspect=True)
            if with_them.ruling.passes:
                return with_them
            cause = with_them.ruling.reason
    except BrokenDataError as error:
        cause = error.causes
    except InputError as error:
        cause = str(error)
    announce(Notice(left_out_sentence(bad_files.blamed)))
    announce(Status(f"With {', '.join(tried)}: {cause}"))
    ledger.left_out = bad_files.blamed
    return _judge_or_repair(venue, _without(kind, bad_files.blamed), is_suspect=False)


def _without(kind: Kind, names: Collection[str]) -> Kind:
    """Leave these training files out, and do not let the data checks miss their rows. The gate measures the cost."""
    config = kind.config
    kept_share = 1 - len(names) / len(kind.training_files())
    retrain = config.retrain.model_copy(update={"min_kept_rows": kept_share * config.retrain.min_kept_rows})
    return kind.without(names).under(config.model_copy(update={"retrain": retrain}))


def _are_still_unpredictable(venue: Venue, kind: Kind, bad_files: BadFiles, names: Collection[str]) -> bool:
    """Whether the champion's predictions are of no use on these files, taken without the other new ones.

    A model may shrug off some random labels. But among its reference rows, they would hide the harm of later faults.
    """
    assert venue.ledger.champion is not None
    alone = kind.without([name for name in bad_files.arrived if name not in names])
    return bool(review_new_rows(venue, alone, venue.ledger.champion).fails_on_new_rows)


def _judge_or_repair(venue: Venue, kind: Kind, *, is_suspect: bool) -> Judgement:
    """Judge the data against the champion. If that stops the night, try an earlier version whose rows it restores.

    `is_suspect` says that the data has a file which stopped an earlier night.
    """
    champion = venue.ledger.champion
    try:
        judgement = judge_data(venue, kind, champion, is_suspect=is_suspect)
    except BrokenDataError:
        if ancestor := _ancestor_with_these_rows(venue, kind):
            return judge_data(venue, kind, ancestor, is_suspect=is_suspect)
        raise
    if judgement.ruling.outcome == "stopped" and (ancestor := _ancestor_with_these_rows(venue, kind)):
        return judge_data(venue, kind, ancestor, is_suspect=is_suspect)
    return judgement


def _ancestor_with_these_rows(venue: Venue, kind: Kind) -> Champion | None:
    """Find the kept ancestor of the champion whose rows tonight's data has gone back to, or return None.

    That is a repair: the champion was trained on faulty rows, which are now put right. The ancestor is then the fair
    judge of a challenger. Missing rows alone are no repair, unless a version since that ancestor did clearly worse on
    old rows, was promoted with a test waived, or learnt from a file that has been replaced.
    """
    ledger = venue.ledger
    descendant = ledger.champion
    if descendant is None:
        return None
    since_champion = _rewriting_since(venue, kind, descendant)
    if since_champion.share < REWRITTEN_SHARE:
        return None
    # An export that merely lacks the newest rows is stale, unless those rows did harm.
    may_be_a_repair = since_champion.has_changed_rows
    judge = None
    least_share = REWRITTEN_SHARE
    for ancestor in ledger.ancestors():
        promotion = ledger.registry.promotions[descendant.version.number]
        did_harm = any(each.is_loss(CLEAR_LOSS, CLEAR_ERRORS) for each in promotion.on_old_rows.values())
        if did_harm or promotion.waived:
            may_be_a_repair = True
        if not may_be_a_repair:
            may_be_a_repair = BadFiles(ledger.registry, kind).has_replaced_a_file(descendant, ancestor)
        share = _rewriting_since(venue, kind, ancestor).share if may_be_a_repair else 1.0
        # The first that comes near may have had the first of the faulty rows, so its parent is tried too.
        if share < least_share:
            judge = ancestor
            least_share = share
        elif judge:
            break
        descendant = ancestor
    return judge


def _rewriting_since(venue: Venue, kind: Kind, version: Champion) -> _Rewriting:
    """Read tonight's rows, and measure how far they differ from those that `version` was trained on.

    Where no row is known to be left, all count as changed.
    """
    recipe = Recipe(kind, venue.ledger.rows_to_read(kind, version))
    recipe.read(venue.engine)
    share = 0.0
    has_changed_rows = False
    for task, old in version.tasks.items():
        changes = recipe.rows[task].index().changes
        if old.rows is None or changes is None:
            return _Rewriting(share=1.0, has_changed_rows=True)
        history = trace_old_rows(old.rows, recipe.rows[task])
        if history.is_replaced:
            return _Rewriting(share=1.0, has_changed_rows=True)
        share = max(share, history.rewritten)
        has_changed_rows = has_changed_rows or bool(changes.changed)
    return _Rewriting(share, has_changed_rows)
