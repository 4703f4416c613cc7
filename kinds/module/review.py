"""The data checks of a task of type torch: tonight's items against those of its champion."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from shardfit.core.errors import InputError, listed
from shardfit.data.rows.keyed_rows import KeyedRows
from shardfit.data.rows.marks import RowMark, has
from shardfit.kinds.ancestors import Champion
from shardfit.kinds.module.champion import ModuleChampion
from shardfit.kinds.module.data import Selection
from shardfit.kinds.module.files import StoredFile
from shardfit.kinds.module.inheritance import obstacle_to_inheriting
from shardfit.kinds.module.scoring import Match, OtherModel, Scorer
from shardfit.kinds.protocol import Night, Review
from shardfit.learning.modules.items import PROFILED_ITEMS, Items, Positions
from shardfit.learning.modules.profile import ItemProfile
from shardfit.learning.modules.scores import Scores
from shardfit.learning.modules.traits import folders_of
from shardfit.promotion.data_review import Finding
from shardfit.promotion.item_checks import amounts_by_part, faults_of_items, lost_labels, placeholders_in_items
from shardfit.promotion.limits import (
    CLEAR_ERRORS,
    CLEAR_EVIDENCE,
    FEWEST_COMPARED_ROWS,
    KEPT_CORRELATION,
    MOST_COMPARED_ROWS,
)


def review_items(night: Night, score: Scorer) -> Review:
    """Run a module's data checks: that no items are lost, and that new and changed ones look like the champion's.

    The result also says what rules a warm start out, if anything.
    """
    assert night.champion is not None
    (task,) = night.rows
    champion = ModuleChampion(night, score)
    review = Review(can_run_champion=bool(champion.model), has_grown=champion.has_other_shapes())
    for text in _lost_items(champion, score, night.champion.version.result.rows, night.champion.tasks[task].rows):
        review.findings.append(Finding(f"tasks.{task}.train", None, text, text))
    if champion.model:
        _review_change(review, night.champion, task, champion, score, "new", champion.new_items())
        _review_change(review, night.champion, task, champion, score, "changed", champion.rows.having(RowMark.CHANGED))
    else:
        note = f"{champion.obstacle}. So the data checks go without it."
        review.notes.append(note)
        review.findings.extend(_findings_without_a_model(champion, score))
    if champion.is_edited:
        return replace(review, obstacle=champion.edit)
    if not champion.model:
        return replace(review, obstacle="the champion cannot be run")
    if review.findings:
        return replace(review, obstacle="the data has changed too much for the champion")
    if score.config.retrain.warm_start or score.config.retrain.incremental:
        return replace(review, obstacle=obstacle_to_inheriting(champion, night.champion.tasks[task].rows, score))
    return review


def _review_change(
    review: Review,
    registered: Champion,
    task: str,
    champion: ModuleChampion,
    score: Scorer,
    change: str,
    selection: Selection,
) -> None:
    """Score and profile the items that are "new" or "changed", and add what they show to the review.

    A fault in their profile counts as harmful if the champion's loss on them is clearly above its dev loss, or cannot
    be measured. `registered` is the champion's record in the registry, and `champion` the same model, opened on this
    worker.
    """
    if not (champion.model and selection):
        return
    match = _match(champion, champion.model, selection)
    count = match.taken_count
    if count < match.count:
        review.notes.append(
            f"The champion is not scored on {match.count - count:,} of the {match.count:,} {change} items, "
            "since they or their files have labels or ids that it does not know."
        )
    if not len(match.items):
        return
    tally = match.scores
    base = score(score.untrained, match.taken)
    profile = ItemProfile.of(match.items.profiled())
    faults = faults_of_items(champion.origin.traits.profile, profile, score.config.retrain, labelled=True)
    place = f"{count:,} {change} items, as in {_example(champion, selection)}"
    is_worse = tally.loss - champion.dev["loss"] > CLEAR_ERRORS * tally.standard_error
    for number, text in enumerate(faults):
        review.findings.append(Finding(place, None, f"{change} {number}", text, is_worse or not tally.rows))
    if change == "new":
        review.findings.extend(_placeholders(champion, match, place, score))
        has_an_error = tally.rows >= FEWEST_COMPARED_ROWS and math.isfinite(tally.standard_error)
        errors = {"loss": tally.standard_error} if has_an_error else {}
        review.on_new_rows[task] = registered.new_rows(task, count, tally.metrics(), errors, tally.rows)
        if _has_lost_its_lead(champion, tally, base):
            review.fails_on_new_rows.append(task)


def _placeholders(champion: ModuleChampion, new: Match, place: str, score: Scorer) -> list[Finding]:
    """Find each value that was rare in the champion's dev items, and fills many `new` ones which it gets far wrong.

    Each new file of items is tried alone first, so that sound files neither hide a bad one nor are blamed with it.
    `place` names all the new items.
    """
    assert champion.model is not None
    model = champion.model
    earlier = champion.old_dev_items(still_held_out=False)
    if not score.data.can_score(earlier):
        return []
    amounts = amounts_by_part(earlier.items(model.learner, score.copies).profiled())
    if not amounts:
        return []

    def findings_in(items: Items, place: str, file: str | None) -> list[Finding]:
        sample = items.sample(PROFILED_ITEMS)

        def loss_at(places: Positions) -> float:
            return score.of_items(model.learner, sample.at(places)).loss

        texts = placeholders_in_items(amounts, sample.profiled(), loss_at, score.config.retrain)
        return [Finding(place, file, f"placeholder {number}", text) for number, text in enumerate(texts)]

    found = []
    if champion.rows.are_items:
        for file in _unknown_files(champion, new.taken):
            # A dataset may need several files together.
            with suppress(InputError):
                found += findings_in(_match(champion, model, Selection([file])).items, file.name, file.name)
    return found or findings_in(new.items, place, None)


def _findings_without_a_model(champion: ModuleChampion, score: Scorer) -> Iterator[Finding]:
    """Yield the faults of the new items against the unchanged ones, for a night on which the champion cannot be run.

    Tonight's module makes both, so an edit to its dataset is no fault. Each counts as harmful, as nothing can measure
    that.
    """
    new = champion.new_items()
    marks = champion.rows.marks
    unchanged = champion.rows.selection(~has(marks, RowMark.NEW | RowMark.CHANGED))
    if not (new and unchanged):
        return
    before = _with_every_folder(champion, unchanged).items(score.untrained, score.copies)
    now = _with_every_folder(champion, new).items(score.untrained, score.copies)
    if not (len(before) and len(now)):
        return
    trained = ItemProfile.of(before.profiled())
    faults = faults_of_items(trained, ItemProfile.of(now.profiled()), score.config.retrain, labelled=True)
    place = f"{len(now):,} new items, as in {_example(champion, new)}"
    for number, text in enumerate(faults):
        yield Finding(place, None, f"new {number}", text)


def _lost_items(
    champion: ModuleChampion, score: Scorer, old_items: Mapping[str, int], old_rows: KeyedRows | None
) -> Iterator[str]:
    """Yield a sentence if most of the champion's items are gone, and one for a class that is gone."""
    limits = score.config.retrain
    traits = champion.origin.traits
    before = champion.data.record.files["train"] if champion.data else ()
    now = score.data.rows("train")
    then = sum(old_items.values())
    unit = "items"
    # Items that were left out for their age, or from an update, were there all the same.
    now += _left_out(champion.rows.rows, now)
    if champion.rows.index.changes:
        then += _left_out(old_rows, then)
    if champion.is_edited:
        # Other code or options may cut the same files into fewer items.
        now = len(score.data.record.files["train"])
        then = len(before)
        unit = "files"
    if now < limits.min_kept_rows * then:
        yield f"most {unit} are gone: there were {then:,}, and now there are {now:,}."
    folders_then = folders_of(each.path for each in before)
    folders_now = folders_of(each.path for each in champion.rows.files)
    lost = sorted(set(folders_then) - set(folders_now))
    if traits.is_labelled_by_folder and lost:
        yield f"every file of the class {listed(lost, 5)} is gone."
    elif champion.model and not champion.is_edited:
        yield from lost_labels(traits.profile, score.data.record.traits.profile, limits)


def _left_out(rows: KeyedRows | None, items: int) -> int:
    """Estimate how many items a run had but did not train on, from the number of `items` that it did train on.

    Rows are `forgotten` if they are too old, and `inherited` if an update skips them as already learnt. A row may be a
    whole file, so their count is scaled by the items per training row. Without `rows` the estimate is 0.
    """
    if rows is None:
        return 0
    counts = rows.index().counts
    return items * (counts.forgotten + counts.inherited) // counts.train


def _match(champion: ModuleChampion, model: OtherModel, selection: Selection) -> Match:
    """Score the champion, opened as `model`, on a sample of the selected items that it can take."""
    return model.match(_with_every_folder(champion, selection), most=MOST_COMPARED_ROWS)


def _with_every_folder(champion: ModuleChampion, selection: Selection) -> Selection:
    """Add one file of each class that the selection lacks, if the dataset numbers its classes by their folders."""
    if not champion.origin.traits.folders:
        return selection
    present = {each.path.parent.name for each in selection.files}
    fillers = {each.path.parent.name: each for each in champion.rows.files if each.path.parent.name not in present}
    return replace(selection, files=[*selection.files, *fillers.values()])


def _example(champion: ModuleChampion, selection: Selection) -> str:
    """Name the last of the selected files that the champion did not have, or else the last of all."""
    return (_unknown_files(champion, selection) or selection.files)[-1].name


def _unknown_files(champion: ModuleChampion, selection: Selection) -> list[StoredFile]:
    """List the selected files whose content the champion did not have."""
    known = set()
    if champion.data:
        known = {each.sha256 for files in champion.data.record.files.values() for each in files}
    return [each for each in selection.files if each.sha256 not in known]


def _has_lost_its_lead(champion: ModuleChampion, found: Scores, base: Scores) -> bool:
    """Whether the champion has clearly lost most of its lead over untrained weights, on some items.

    `found` has its scores on them, and `base` those of untrained weights. Its loss must be above its dev loss by
    several standard errors. What it has kept is the lesser of its lead on these items, and its old lead less that rise.
    A champion that had no lead loses none.
    """
    lead = champion.lead(base)
    rise = found.loss - champion.dev["loss"]
    is_worse = rise > CLEAR_EVIDENCE * found.standard_error
    kept = min(base.loss - found.loss, lead - rise)
    return bool(found.rows and lead > 0 and is_worse and not kept > KEPT_CORRELATION * lead)
