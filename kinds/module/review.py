"""The data checks of a task of type torch: tonight's items against those of its champion."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from shardfit.core.errors import listed
from shardfit.data.rows.marks import RowMark
from shardfit.kinds.module.champion import MOST_CHECKED_ITEMS, ModuleChampion, Scorer
from shardfit.kinds.module.data import Selection
from shardfit.kinds.protocol import Night, Review
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.profile import ItemProfile
from shardfit.learning.modules.scores import Scores
from shardfit.learning.modules.traits import folders_of
from shardfit.learning.modules.values import ValueTally

# The share of its lead over untrained weights that the champion must keep on new items.
_LEAST_KEPT_LEAD = 0.2
_STANDARD_ERRORS = 3


def review_items(night: Night, score: Scorer) -> Review:
    assert night.champion is not None
    (task,) = night.rows
    champion = ModuleChampion(night, score)
    faults = [f"tasks.{task}.train: {each}" for each in _losses(champion, score, night.champion.version.result.rows)]
    notes = []
    on_new_rows = {}
    if champion.learner:
        changed = {"new": champion.arrived(), "changed": champion.rows.having(RowMark.CHANGED)}
        for change, selection in changed.items():
            if selection:
                count, tally, found = _check(champion, champion.learner, score, selection)
                faults += [f"{count:,} {change} items, as in {_example(champion, selection)}: {each}" for each in found]
                if change == "new":
                    on_new_rows[task] = night.champion.new_rows(task, count, tally.metrics())
    else:
        notes.append(f"{champion.obstacle}. So it cannot check the new items, and its stored dev scores stand in.")
    obstacle = None
    if faults or champion.is_edited or not champion.learner:
        obstacle = "the module has changed, or the data too much"
    return Review(faults, notes, obstacle, bool(champion.learner), on_new_rows)


def _losses(champion: ModuleChampion, score: Scorer, old_items: Mapping[str, int]) -> Iterator[str]:
    """Say if most items, or a whole class, are gone."""
    limits = score.config.retrain
    traits = champion.origin.traits
    before = champion.data.record.files["train"] if champion.data else ()
    now, then, unit = score.data.rows("train"), sum(old_items.values()), "items"
    if champion.is_edited:
        # Other code or options may cut the same files into fewer items.
        now, then, unit = len(score.data.record.files["train"]), len(before), "files"
    if now < limits.min_kept_rows * then:
        yield f"most {unit} are gone: there were {then:,}, and now there are {now:,}."
    folders = [set(folders_of(each.path for each in files)) for files in (before, champion.rows.files)]
    if traits.is_labelled_by_folder and (lost := sorted(folders[0] - folders[1])):
        yield f"every file of the class {listed(lost, 5)} is gone."
    elif champion.learner and not champion.is_edited:
        yield from traits.profile.lost_labels(score.data.record.traits.profile, limits)


def _check(
    champion: ModuleChampion, learner: ModuleLearner, score: Scorer, selection: Selection
) -> tuple[int, Scores, list[str]]:
    """Return the number of items, the champion's scores on them, and their faults."""
    traits = champion.origin.traits
    if traits.folders:
        # The dataset numbers its classes by the folders that it is given, so it needs a file of each.
        present = {each.path.parent.name for each in selection.files}
        fillers = {each.path.parent.name: each for each in champion.rows.files if each.path.parent.name not in present}
        selection = replace(selection, files=[*selection.files, *fillers.values()])
    items = selection.items(learner, score.copies)
    faults = list(traits.profile.faults(ItemProfile.of(items.profiled()), score.config.retrain, labelled=True))
    tally, base = (score(each, selection, most=MOST_CHECKED_ITEMS) for each in (learner, score.untrained))
    return len(items), tally, faults or list(_lost_lead(champion, score, tally, base))


def _example(champion: ModuleChampion, selection: Selection) -> str:
    """The last of the files that the champion did not have."""
    known = {each.sha256 for files in champion.data.record.files.values() for each in files} if champion.data else set()
    return ([each for each in selection.files if each.sha256 not in known] or selection.files)[-1].name


def _lost_lead(champion: ModuleChampion, score: Scorer, found: ValueTally, base: ValueTally) -> Iterator[str]:
    earlier, promised = champion.earlier(fair=False), champion.dev["loss"]
    lead = (score(score.untrained, earlier, most=MOST_CHECKED_ITEMS) if earlier else base).loss - promised
    is_worse = found.loss - promised > _STANDARD_ERRORS * found.standard_error
    if found.rows and lead > 0 and is_worse and not base.loss - found.loss > _LEAST_KEPT_LEAD * lead:
        yield (
            f"the champion's loss was {promised:.4g} and on them is {found.loss:.4g}, where untrained weights give "
            f"{base.loss:.4g}."
        )
