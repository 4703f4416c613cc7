"""One night, for any kind of model: read the rows, check them, train a challenger, and judge it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from shardfit.configs.metric_names import Directions
from shardfit.core.errors import DivergedError, InputError
from shardfit.core.locations import redacted
from shardfit.data.datasets.prepared import TaskData
from shardfit.data.rows.variants import is_mostly_seen
from shardfit.flows.retraining.half_lives import choose_half_life, tasks_to_choose_for, with_standing_choice
from shardfit.flows.retraining.judgement import Judgement, circumstances_of
from shardfit.flows.retraining.ledger import Ledger
from shardfit.flows.retraining.new_columns import ignored_sentences, ignoring
from shardfit.flows.retraining.updates import best_update, is_an_update, obstacles_to_an_update, reasons_to_start_afresh
from shardfit.flows.runtime.progress import Notice, Status, announce
from shardfit.flows.runtime.run_page import RunPage
from shardfit.flows.train import train_to_the_end
from shardfit.flows.training.recipe import Recipe
from shardfit.kinds.ancestors import Champion
from shardfit.kinds.jobs import CompareJob
from shardfit.kinds.protocol import Challenger, Kind, Night, Review
from shardfit.learning.metrics.evaluation import TaskEvaluation
from shardfit.learning.metrics.optimism import Optimism, less_optimism
from shardfit.promotion.evidence import Comparison
from shardfit.promotion.gate import check_gate, decide
from shardfit.promotion.segments import held_to_segments
from shardfit.reports.trackers import Trackers
from shardfit.storage.runs.results import TrainResult
from shardfit.storage.runs.run import Run
from shardfit.tasks.engines import Engine
from shardfit.tasks.steps import compare_step, review_step


@dataclass(frozen=True)
class Venue:
    """What all of a night's work shares: its workers, its log and its page in Prefect."""

    engine: Engine
    ledger: Ledger
    page: RunPage


def judge_data(venue: Venue, kind: Kind, champion: Champion | None, *, is_suspect: bool = False) -> Judgement:
    """Read and check tonight's data, train a challenger, and judge it, without committing a decision.

    Data that fails the checks raises `BrokenDataError`. `is_suspect` says that a file has stopped an earlier night.
    """
    engine = venue.engine
    ledger = venue.ledger

    partial_columns = kind.partial_columns(champion) if champion else {}
    kind = ignoring(kind, partial_columns)
    kind.check_files()
    recipe = _read(venue, with_standing_choice(kind, champion), champion)
    ledger.note_rows(recipe, champion)

    night = Night(kind, recipe.rows, champion)
    review = _review(engine, night)
    ledger.stop_at(review.findings)

    training = _Training(venue, night, review, recipe, is_suspect)
    if champion and kind.config.retrain.incremental:
        judgement = _judge_incrementally(training, champion)
    else:
        judgement = training.from_scratch()
    return judgement.with_remark(" ".join(ignored_sentences(partial_columns)))


def review_new_rows(venue: Venue, kind: Kind, champion: Champion) -> Review:
    """Score the champion on each task's new rows, without training anything."""
    kind = ignoring(kind, kind.partial_columns(champion))
    kind.check_files()
    recipe = _read(venue, with_standing_choice(kind, champion), champion)
    return review_step(venue.engine, Night(kind, recipe.rows, champion))


@dataclass(frozen=True)
class _Training:
    """The two ways to train and judge a challenger, on data that has passed the checks."""

    venue: Venue
    night: Night
    review: Review
    recipe: Recipe
    is_suspect: bool

    def from_scratch(self) -> Judgement:
        """Train on all rows and judge the model. If it may have lost by bad luck alone, try another seed.

        The second model must show that the data is harmless, by the test for a file that has stopped a night.
        """
        first = self._on_all_rows(self.recipe, is_suspect=self.is_suspect)
        if not first.ruling.may_be_luck:
            return first
        announce(Status(f"{first.ruling.reason} Training with another seed, to see whether that was luck"))
        config = self.recipe.config
        seed = config.seed + 1
        reseeded = self.recipe.kind.under(config.model_copy(update={"seed": seed}))
        second = self._on_all_rows(_read(self.venue, reseeded, self.night.champion), is_suspect=True)
        if second.ruling.passes:
            return second.with_remark(f"It has the seed {seed}, since the model of seed {config.seed} was unlucky.")
        return first.with_remark("A model with another seed did not pass either.")

    def _on_all_rows(self, standing: Recipe, *, is_suspect: bool) -> Judgement:
        """Train one challenger on all rows, and judge it.

        `standing` is the recipe with the champion's half-lives, which may be chosen anew. With `is_suspect`, the gate
        wants the model to show that the data is harmless, as for a file that stopped an earlier night.
        """
        recipe = _full_training(self.venue, self.night, self.review, standing)
        return _train_and_judge(self.venue, self.night, self.review, recipe, is_suspect=is_suspect)

    def by_an_update(self, champion: Champion) -> Judgement | str:
        """Update the champion. Return the judgement if it passes the gate, and else the cause."""
        try:
            update = best_update(self.venue.engine, self.venue.page, self.recipe, champion)
            judgement = _train_and_judge(self.venue, self.night, self.review, update, is_suspect=self.is_suspect)
        except (InputError, DivergedError) as error:
            # Its sample may lack what all rows have, such as a rare class. A full training shows any other fault.
            return f"an update failed. {redacted(str(error)).removesuffix('.')}"
        if not judgement.ruling.passes:
            announce(Status(f"The update did not pass the gate. {judgement.ruling.reason}"))
            return "an update did not pass the gate"
        return judgement.with_remark(f"It is an incremental update of version {champion.version.number}.")


def _judge_incrementally(training: _Training, champion: Champion) -> Judgement:
    """Update the champion or train from scratch, whichever is due. If that does not pass, try the other."""
    ledger = training.venue.ledger
    recipe = training.recipe
    obstacle = next(obstacles_to_an_update(recipe, champion, training.review, ledger.registry, ledger.fingerprints), "")
    reason = obstacle or next(reasons_to_start_afresh(recipe, champion, ledger.registry), "")
    may_still_update = bool(reason) and not obstacle
    if not reason:
        updated = training.by_an_update(champion)
        if isinstance(updated, Judgement):
            return updated
        reason = updated
    announce(Notice(f"Training starts from scratch: {reason}."))
    judgement = training.from_scratch().with_remark(f"It was trained from scratch: {reason}.")
    if judgement.ruling.passes or any(each.is_rewritten for each in judgement.comparison.evidence.values()):
        return judgement
    # Updates may have taken the champion further than one training gets, and the data is not to blame for that.
    if may_still_update and is_an_update(champion):
        announce(Status(f"That did not pass the gate. {judgement.ruling.reason}"))
        updated = training.by_an_update(champion)
        if isinstance(updated, Judgement):
            return updated.with_remark(f"A training from scratch did not pass the gate. It was due because {reason}.")
    return judgement


def _read(venue: Venue, kind: Kind, champion: Champion | None) -> Recipe:
    """Read every task's rows into a new recipe."""
    recipe = Recipe(kind, venue.ledger.rows_to_read(kind, champion), venue.ledger.claim)
    recipe.read(venue.engine)
    return recipe


def _full_training(venue: Venue, night: Night, review: Review, standing: Recipe) -> Recipe:
    """Give the recipe that trains on all rows. `standing` has the half-lives that were chosen for the champion."""
    champion = night.champion
    starts_warm = champion is not None and _starts_warm(standing, champion, review)

    def started(recipe: Recipe) -> Recipe:
        if champion and starts_warm:
            return recipe.warm_start(champion)
        return recipe

    # Updates choose nothing, so the choice may be many nights old.
    follows_an_update = champion is not None and is_an_update(champion)
    tasks = tasks_to_choose_for(night.kind, standing, champion, is_forced=follows_an_update)
    if not tasks:
        return started(standing)
    return choose_half_life(
        venue.engine, venue.page, standing.kind, tasks, lambda kind: started(_read(venue, kind, champion))
    )


def _train_and_judge(venue: Venue, night: Night, review: Review, recipe: Recipe, *, is_suspect: bool) -> Judgement:
    """Train a recipe to the end, compare its model with the champion, and apply the gate."""
    engine = venue.engine
    ledger = venue.ledger
    config = night.kind.config

    spec, run = recipe.open(engine)
    check_gate(config, spec.schemas)
    result = train_to_the_end(engine, recipe, spec, run, venue.page, Trackers(config))

    night = replace(night, rows=recipe.rows, held_rows=ledger.rows_held_for_drift())
    challenger = _challenger(run, result, spec.data)
    comparison = compare_step(engine, CompareJob(night, review, challenger))
    if ledger.has_window_moved_on():
        _past_the_old_rows(comparison)
    for note in comparison.notes:
        announce(Notice(note))
    allowed = _less_optimism(comparison, run, result, night.champion, config.training.directions)
    circumstances = circumstances_of(
        night, review, allowed, ledger.registry, ledger.fingerprints, lacks_files=bool(ledger.left_out)
    )
    circumstances = replace(circumstances, is_suspect=is_suspect, has_refuted_rows=ledger.has_refuted_rows())
    ruling = ledger.reject_if_rolled_back(result) or decide(comparison, circumstances, config)
    if not circumstances.is_accepted:
        ruling = held_to_segments(ruling, comparison.breakdowns)
    return Judgement(ruling, night, recipe, review, run, result, challenger, comparison)


def _past_the_old_rows(comparison: Comparison) -> None:
    """Note in each task's evidence that its old rows are gone only because a sliding window has moved on."""
    for evidence in comparison.evidence.values():
        if evidence.is_replaced:
            evidence.is_replaced = False
            evidence.history = ""


def _review(engine: Engine, night: Night) -> Review:
    """Run the data checks against the champion, and announce their notes."""
    champion = night.champion
    if champion is None:
        return Review()
    for name in sorted(champion.stored.task_types.keys() - {old.task for old in champion.tasks.values()}):
        announce(Notice(f"The champion has the task {name!r}, which the challenger will lack."))
    announce(Status(f"Checking the data against that of the champion, version {champion.version.number}"))
    review = review_step(engine, night)
    for note in review.notes:
        announce(Notice(note))
    return review


def _starts_warm(recipe: Recipe, champion: Champion, review: Review) -> bool:
    """Whether the config asks for a warm start, and nothing speaks against it."""
    if not recipe.config.retrain.warm_start:
        return False
    indexes = [recipe.rows[task].index() for task in champion.tasks]
    obstacle = review.obstacle
    if not obstacle and any(index.changes is None for index in indexes):
        obstacle = "the champion's rows are not known"
    if not obstacle and any(is_mostly_seen(index.counts.seen, index.counts.dev) for index in indexes):
        obstacle = "the champion was trained on rows that are now held out"
    if obstacle:
        announce(Notice(f"Training starts from scratch: {obstacle}."))
        return False
    announce(Status("Training starts from the champion's weights"))
    return True


def _challenger(run: Run, result: TrainResult, data: Mapping[str, TaskData]) -> Challenger:
    """Collect a finished run's models, before and after any refit, with its dev scores."""
    on_dev = run.evaluation_of(result.best_epoch)
    if on_dev.keys() != data.keys():
        raise InputError(f"{run.folder} lacks the scores of its best epoch. Delete that folder and run again.")
    final = run.sibling(result.refit_run or run.name)
    return Challenger(run.model_folder(result.best_epoch), final.model_folder(result.best_epoch), data, on_dev)


def _less_optimism(
    comparison: Comparison, run: Run, result: TrainResult, champion: Champion | None, directions: Directions
) -> dict[str, TaskEvaluation]:
    """Take off what the challenger gained by picking its best epoch on the dev rows, less what the champion did."""
    theirs: Optimism = {}
    if champion:
        earlier = champion.version.result
        history = run.sibling(earlier.run)
        found: Optimism = {}
        if len(history.epochs) >= earlier.epochs:
            found = history.optimism(earlier.epochs, earlier.best_epoch)
        for task, scores in comparison.champion.items():
            old = champion.tasks[task]
            # Its own dev rows are only some of tonight's, and hardly any if they were the newest.
            share = 0 if old.time else min(champion.dev_scores_at_promotion[task].rows / scores.rows, 1)
            theirs[task] = {name: share * amount for name, amount in found.get(old.task, {}).items()}
    own = run.optimism(result.epochs, result.best_epoch)
    return {
        task: less_optimism(scores, own.get(task, {}), theirs.get(task, {}), directions)
        for task, scores in comparison.challenger.items()
    }
