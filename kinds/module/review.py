"""The data checks of a task of type torch: tonight's items against those of its champion."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from shardfit.core.errors import listed
from shardfit.kinds.module.champion import MOST_CHECKED_ITEMS, ModuleChampion, NightJob, Scorer
from shardfit.learning.metrics.tallies import Metrics
from shardfit.learning.modules.profile import ItemProfile
from shardfit.learning.modules.values import ValueTally

# The share of its lead over untrained weights that the champion must keep on new items.
_LEAST_KEPT_LEAD = 0.2
_STANDARD_ERRORS = 3


@dataclass(frozen=True)
class ItemReview:
    """`obstacle` says why the champion cannot be run as it was trained, if it cannot."""

    faults: list[str]
    obstacle: str | None
    is_edited: bool = False
    new_rows: int = 0
    on_new_rows: Metrics | None = None


def review_items(job: NightJob, device: torch.device) -> ItemReview:
    assert job.champion is not None
    score, limits, faults, found = Scorer(job, device), job.config.retrain, [], {}
    champion = ModuleChampion(job.champion, score)
    overlap, traits = champion.overlap, champion.origin.traits
    # Other code or options may cut the same files into fewer items.
    now, then = overlap.file_counts() if champion.is_edited else (job.data.rows("train"), job.champion.rows)
    if now < limits.min_kept_rows * then:
        unit = "files" if champion.is_edited else "items"
        faults.append(f"tasks.{job}.train: most {unit} are gone: there were {then:,}, and now there are {now:,}.")
    if lost := overlap.lost_classes():
        faults.append(f"tasks.{job}.train: every file of the class {listed(lost, 5)} is gone.")
    elif champion.learner and not champion.is_edited:
        faults += [
            f"tasks.{job}.train: {each}" for each in traits.profile.lost_labels(job.data.record.traits.profile, limits)
        ]
    if not champion.learner:
        return ItemReview(faults, champion.obstacle, champion.is_edited)
    for kind, selection in {"new": overlap.arrived(), "changed": overlap.rewritten()}.items():
        if selection:
            whole = overlap.with_every_folder(selection) if traits.folders else selection
            items = whole.items(champion.learner, score.copies)
            own = list(traits.profile.faults(ItemProfile.of(items.profiled()), limits, labelled=True))
            tally, base = (score(each, whole, most=MOST_CHECKED_ITEMS) for each in (champion.learner, score.untrained))
            origin = f"{len(items):,} {kind} items, as in {overlap.example(selection)}"
            faults += [f"{origin}: {fault}" for fault in own or _lost_lead(champion, score, tally, base)]
            found[kind] = len(items), tally.metrics()
    return ItemReview(faults, None, champion.is_edited, *found.get("new", ()))


def _lost_lead(champion: ModuleChampion, score: Scorer, found: ValueTally, base: ValueTally) -> Iterator[str]:
    earlier, promised = champion.overlap.earlier(fair=False), champion.dev["loss"]
    lead = (score(score.untrained, earlier, most=MOST_CHECKED_ITEMS) if earlier else base).loss - promised
    is_worse = found.loss - promised > _STANDARD_ERRORS * found.standard_error
    if found.rows and lead > 0 and is_worse and not base.loss - found.loss > _LEAST_KEPT_LEAD * lead:
        yield (
            f"the champion's loss was {promised:.4g} and on them is {found.loss:.4g}, where untrained weights give "
            f"{base.loss:.4g}."
        )
