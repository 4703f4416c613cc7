"""The default of `half_life`: now and then the dev rows choose one, and the nights in between keep it."""

from collections.abc import Callable, Mapping
from contextlib import suppress

from shardfit.configs.task import AUTO
from shardfit.core.errors import DamageError
from shardfit.flows.retraining.candidates import Candidate
from shardfit.flows.runtime.progress import Status, announce
from shardfit.flows.runtime.run_page import RunPage
from shardfit.flows.training.recipe import Recipe
from shardfit.kinds.ancestors import Champion
from shardfit.kinds.protocol import Kind
from shardfit.tasks.engines import Engine

# Shares of the history. Each is tried only if the one before it has won.
_HALF_LIVES = ("20%", "4%")
# A half-life that is not needed costs a few percent, and luck alone moves a dev loss by as much.
_LEAST_GAIN = 0.05
_FEWEST_DEV_ROWS = 200
# A choice stands for so many versions.
_VERSIONS_PER_CHOICE = 5
# With no time and no champion, only so many files show that the rows came one after another.
_FEWEST_FILES = 5


def with_standing_choice(kind: Kind, champion: Champion | None) -> Kind:
    """Return the kind with the champion's half-life set for each task whose half_life is auto.

    A half-life is the age at which a row counts half in training. A choice is kept for several versions.
    """
    if champion is None:
        return kind
    chosen = {}
    for task, old in champion.tasks.items():
        was_auto = champion.version.config["tasks"][old.task].get("half_life") == AUTO
        if was_auto and old.rows and task in _tasks_with_auto_half_life(kind):
            with suppress(DamageError):
                chosen[task] = old.rows.index().half_life or AUTO
    return _with_half_lives(kind, chosen)


def tasks_to_choose_for(kind: Kind, standing: Recipe, champion: Champion | None, *, is_forced: bool) -> list[str]:
    """List the tasks whose half-life, the age at which a row counts half, is chosen anew tonight.

    A choice is due every few versions, and never under training.max_minutes. A task needs enough dev rows, and rows in
    a known order: by a time column, or from several files or versions. `standing` is tonight's recipe with the
    half-lives that were chosen before.
    """
    is_due = is_forced or champion is None or champion.version.number % _VERSIONS_PER_CHOICE == 0
    if not is_due or kind.config.training.max_minutes:
        return []
    versions = champion.version.number if champion else 0
    arrives_in_order = versions >= _VERSIONS_PER_CHOICE or len(kind.training_files()) >= _FEWEST_FILES
    indexes = {task: standing.rows[task].index() for task in _tasks_with_auto_half_life(kind)}
    return [
        task
        for task, each in indexes.items()
        if each.counts.dev >= _FEWEST_DEV_ROWS and (each.time or arrives_in_order)
    ]


def choose_half_life(
    engine: Engine, page: RunPage, kind: Kind, tasks: list[str], recipe_of: Callable[[Kind], Recipe]
) -> Recipe:
    """Train with all rows alike, and then with ever shorter half-lives for as long as that clearly helps.

    A half-life is the age at which a row counts half in training. All `tasks` get the same, and the recipe of the best
    is returned.
    """

    def trained(half_life: str) -> Candidate:
        return Candidate.trained(engine, page, recipe_of(_with_half_lives(kind, dict.fromkeys(tasks, half_life))))

    best = trained(AUTO)
    verdict = "All rows count alike"
    for half_life in _HALF_LIVES:
        announce(Status(f"Trying a half-life of {half_life} of the rows"))
        candidate = trained(half_life)
        gain = candidate.gain_over(best, engine)
        announce(Status(f"That changes the loss on the newest held-out rows by {-gain:+.1%}"))
        if gain < _LEAST_GAIN:
            break
        best = candidate
        verdict = f"The half-life is {half_life} of the rows"
    announce(Status(f"{verdict}, for up to {_VERSIONS_PER_CHOICE} versions"))
    return best.recipe


def _tasks_with_auto_half_life(kind: Kind) -> list[str]:
    """List the tasks whose half-life the dev rows may choose."""
    tasks = kind.config.tasks
    return [name for name, task in tasks.items() if task.half_life == AUTO and task.can_weigh_rows and not task.dev]


def _with_half_lives(kind: Kind, half_lives: Mapping[str, str | int]) -> Kind:
    """Give the kind a config in which these tasks have these half-lives."""
    config = kind.config
    changed = {
        name: config.tasks[name].model_copy(update={"half_life": each})
        for name, each in half_lives.items()
        if each != config.tasks[name].half_life
    }
    if not changed:
        return kind
    return kind.under(config.model_copy(update={"tasks": config.tasks | changed}))
