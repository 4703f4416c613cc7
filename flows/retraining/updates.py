"""Incremental nights: whether the champion can be updated, and at which learning rate."""

import math
from collections.abc import Iterator

from shardfit.data.rows.keyed_rows import KeyedRows, Updates
from shardfit.flows.retraining.candidates import Candidate
from shardfit.flows.runtime.progress import Status, announce
from shardfit.flows.runtime.run_page import RunPage
from shardfit.flows.training.recipe import Recipe
from shardfit.kinds.ancestors import Champion
from shardfit.kinds.protocol import Review
from shardfit.promotion.limits import CLEAR_ERRORS, FEWEST_COMPARED_ROWS, REWRITTEN_SHARE
from shardfit.promotion.old_rows import trace_old_rows
from shardfit.storage.registry.entries import Fingerprints
from shardfit.storage.registry.registry import Registry
from shardfit.tasks.engines import Engine

# The low rate keeps what the champion knows, and the usual one learns a new label or a drift in time.
_RATE_FACTORS = (0.2, 1.0)
_FEWEST_EPOCHS = 2
_FEWEST_STEPS = 200
# Scaling and bins stay those of the last full training, so they are renewed once the rows have grown by this share.
_MOST_GROWTH = 0.5
# By this share the error on old rows may rise over all updates since then.
_MOST_LOSS = 0.02


def obstacles_to_an_update(
    recipe: Recipe, champion: Champion, review: Review, registry: Registry, tonight: Fingerprints
) -> Iterator[str]:
    """Yield the reasons why tonight cannot be an update, which trains the champion on with mostly new rows."""
    if review.obstacle:
        yield review.obstacle
    if registry.promotions[champion.version.number].fingerprints.settings != tonight.settings:
        yield "the settings or the code have changed"
    for task, rows in recipe.rows.items():
        old = champion.tasks.get(task)
        if not (old and old.rows and rows.index().changes):
            yield "the champion's rows are not known"
            continue
        held = rows.index().counts.update_dev
        if held < FEWEST_COMPARED_ROWS:
            yield f"an update would be judged on {held} {recipe.kind.unit}, and needs {FEWEST_COMPARED_ROWS}"


def reasons_to_start_afresh(recipe: Recipe, champion: Champion, registry: Registry) -> Iterator[str]:
    """Yield the reasons to prefer a training from scratch, though an incremental update is possible.

    One is that old rows have changed or gone, which an update cannot unlearn. The other is that the updates since the
    last full training have added too many rows or too much error.
    """
    for task, rows in recipe.rows.items():
        earlier = champion.tasks[task].rows
        assert earlier is not None
        yield from _rewriting(earlier, rows)
        if updates := earlier.index().updates:
            yield from _falling_behind(task, updates, champion, registry)


def best_update(engine: Engine, page: RunPage, recipe: Recipe, champion: Champion) -> Recipe:
    """Train the champion on with the new rows, at a low and at the usual learning rate. Return the better recipe."""
    announce(Status(f"Updating version {champion.version.number} with the new rows and a sample of the old ones"))
    # An update of one epoch is prepared only to count the steps in an epoch.
    first = recipe.update(champion, _RATE_FACTORS[0], 1)
    first.restore(engine)
    spec, _ = first.find_run()
    wanted_epochs = max(math.ceil(_FEWEST_STEPS / spec.steps_per_epoch), _FEWEST_EPOCHS)
    epochs = min(wanted_epochs, recipe.config.training.max_epochs)
    low, usual = (Candidate.trained(engine, page, recipe.update(champion, each, epochs)) for each in _RATE_FACTORS)
    return usual.recipe if usual.gain_over(low, engine) > 0 else low.recipe


def is_an_update(champion: Champion) -> bool:
    """Whether the champion came from an incremental night."""
    return champion.version.warm_start and bool(champion.version.config["retrain"].get("incremental"))


def _rewriting(earlier: KeyedRows, tonight: KeyedRows) -> Iterator[str]:
    """Yield a reason to train from scratch if old rows have changed or gone, since an update cannot unlearn them.

    A few copies of old rows come by chance, and do no harm.
    """
    changes = tonight.index().changes
    assert changes is not None
    if not (changes.changed or changes.repeated or changes.vanished):
        return
    history = trace_old_rows(earlier, tonight)
    if changes.changed or history.vanished or history.is_replaced or history.rewritten >= REWRITTEN_SHARE:
        yield f"history was rewritten. {history.text.removesuffix('.')}"
    elif not changes.unchanged:
        yield "none of the champion's rows is left"


def _falling_behind(task: str, updates: Updates, champion: Champion, registry: Registry) -> Iterator[str]:
    """Yield a reason to train from scratch if the updates so far have added too many rows or too much error.

    Both count from the last full training. The error is the sum of each update's change on the old rows, and must be
    beyond both a fixed share and the noise of measuring it.
    """
    if updates.rows_since > _MOST_GROWTH * updates.rows_at_first:
        yield (
            f"the updates have fallen behind. They added {updates.rows_since:,} rows to the {updates.rows_at_first:,} "
            "of the last full training"
        )
    differences = []
    number: int | None = champion.version.number
    for _ in range(updates.count):
        if number is None:
            break
        promotion = registry.promotions[number]
        if task in promotion.on_old_rows:
            differences.append(promotion.on_old_rows[task])
        number = promotion.against
    loss = sum(each.change for each in differences)
    # The nights share most of those rows, so their errors do not add up.
    if differences and loss > max(_MOST_LOSS, CLEAR_ERRORS * max(each.error for each in differences)):
        yield f"the updates have fallen behind. They raised the error on old rows by {loss:.1%}"
