"""What the gate is told about a night from the registry's log, and what it makes of it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from shardfit.flows.training.recipe import Recipe
from shardfit.kinds.protocol import Challenger, Night, Review
from shardfit.promotion.decay import has_decayed
from shardfit.promotion.evidence import ByTask, Circumstances, Comparison
from shardfit.promotion.gate import Ruling
from shardfit.promotion.limits import CLEAR_ERRORS, CLEAR_LOSS, MOST_PROMOTIONS, MOST_UNLUCKY_NIGHTS
from shardfit.storage.registry.entries import Decision, Fingerprints, NewRows
from shardfit.storage.registry.registry import Registry
from shardfit.storage.runs.results import TrainResult
from shardfit.storage.runs.row_changes import RowChanges
from shardfit.storage.runs.run import Run


@dataclass(frozen=True)
class Judgement:
    """The gate's ruling on a challenger, and all that led to it."""

    ruling: Ruling
    night: Night
    recipe: Recipe
    review: Review
    run: Run
    result: TrainResult
    challenger: Challenger
    comparison: Comparison

    def with_remark(self, sentence: str) -> Self:
        """Return a copy with a sentence added to the reason."""
        reason = f"{self.ruling.reason} {sentence}".strip()
        return replace(self, ruling=replace(self.ruling, reason=reason))


def circumstances_of(
    night: Night,
    review: Review,
    allowed: ByTask,
    registry: Registry,
    tonight: Fingerprints,
    *,
    lacks_files: bool = False,
) -> Circumstances:
    """Gather what the gate needs to know of earlier nights, and of what has changed since the champion's.

    `allowed` has the challenger's dev scores, less the optimism that comes from choosing on dev rows. A lost night is
    other data whose challenger did not replace this champion. After one, new labels or ids (`has_grown`) no longer
    count, and after several, nor do new rows on which the champion does as usual. `lacks_files` says that files are
    left out. A night that was short of rows for that reason is not lost.
    """
    if night.champion is None:
        return Circumstances(night.kind.baseline, allowed)
    promotion = registry.promotions[night.champion.version.number]
    has_same_settings = promotion.fingerprints.settings == tonight.settings
    # Luck must not excuse a loss that new settings may have caused.
    earlier = _promotions_by_data_alone(registry)[-MOST_PROMOTIONS:] if has_same_settings else []
    decisions = [entry for entry in registry.since_the_champion() if isinstance(entry, Decision)]
    on_all_rows = [each for each in decisions if not (each.left_out and _has_shrunk(each.row_changes.values()))]
    lost_nights = len({each.fingerprints.data for each in on_all_rows} - {tonight.data})
    usual = [task for task, each in review.on_new_rows.items() if _are_usual(each)]
    changes = [rows.index().changes for rows in night.rows.values()]
    # A sliding window that lacks a file has fewer rows, and sound new files are not to blame for the loss.
    is_short_of_rows = lacks_files and _has_shrunk(changes)
    return Circumstances(
        baseline=night.kind.baseline,
        allowed=allowed,
        has_same_data=all(map(_is_unchanged, changes)),
        has_same_settings=has_same_settings,
        has_grown=review.has_grown and not review.fails_on_new_rows and not lost_nights,
        is_accepted=registry.has_accepted(tonight.data),
        is_short_of_rows=is_short_of_rows,
        fails_on_new_rows=review.fails_on_new_rows,
        losses=promotion.losses,
        accepted_losses=next((each.losses for each in decisions if each.waived == "data checks"), {}),
        earlier_changes={
            task: [each.on_old_rows[task].change for each in earlier if task in each.on_old_rows] for task in night.rows
        },
        has_usual_new_rows=usual if lost_nights < MOST_UNLUCKY_NIGHTS or is_short_of_rows else [],
    )


def _promotions_by_data_alone(registry: Registry) -> list[Decision]:
    """List the promotions at which the challenger had its champion's settings, and the new rows were like the old.

    Only those show how far luck moves the error, since a gain or a loss by other settings, by drift or with a check
    waived is no luck.
    """
    settings = {number: each.fingerprints.settings for number, each in registry.promotions.items()}
    return [
        each
        for each in registry.promotions.values()
        if each.against and settings.get(each.against) == each.fingerprints.settings and not each.waived
        if not any(map(has_decayed, each.champion_on_new_rows.values()))
    ]


def _has_shrunk(changes: Iterable[RowChanges | None]) -> bool:
    """Whether some task has fewer rows than the champion had."""
    return any(each and each.vanished > each.new for each in changes)


def _is_unchanged(changes: RowChanges | None) -> bool:
    return changes is not None and not (changes.new or changes.changed or changes.repeated or changes.vanished)


def _are_usual(found: NewRows) -> bool:
    """Whether the champion's loss on the new rows is near that on its own dev rows, or within the sampling error."""
    promised = found.promised.get("loss", 0)
    rise = found.metrics.get("loss", math.inf) - promised
    return rise <= max(CLEAR_LOSS * promised, CLEAR_ERRORS * found.errors.get("loss", 0))
