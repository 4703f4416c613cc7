"""The backtest flow: replay history through retrain, and score each night's model on the rows that came next."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from shardfit.configs.loading import load_config
from shardfit.configs.schema import Config
from shardfit.core.errors import InputError
from shardfit.data.sql.delta import with_delta_queries
from shardfit.flows.backtesting.arrivals import ArrivalOrder
from shardfit.flows.backtesting.history import History, history_of
from shardfit.flows.backtesting.night import NightRunner
from shardfit.flows.backtesting.options import BacktestOptions
from shardfit.flows.backtesting.policies import Policy, policies_of
from shardfit.flows.backtesting.results import result_of
from shardfit.flows.runtime.checks import check_places, check_store, find_kind
from shardfit.flows.runtime.compute import engine_for
from shardfit.flows.runtime.credentials import store_credentials
from shardfit.flows.runtime.hosting import hosted_flow
from shardfit.flows.runtime.progress import NightDone, Notice, Status, announce, in_night, without_repeats
from shardfit.flows.runtime.run_page import RunPage
from shardfit.flows.runtime.snapshots import snapshotted
from shardfit.storage.fs.json_records import RELEASE
from shardfit.storage.fs.store import Store
from shardfit.storage.runs.replay import BACKTESTS, Replay
from shardfit.storage.runs.replay_results import BacktestResult

# The store for the snapshots and the hashes of files that all backtests of a model share.
_INPUTS = "inputs"


@hosted_flow
def backtest(
    config: str | Path | dict[str, Any] | Config,
    overrides: Sequence[str] = (),
    every: str | float | None = None,
    nights: int | None = None,
    label_delay: str | float | None = None,
    vary: Sequence[str] = (),
) -> BacktestResult:
    """Replay history through the data checks and the gate in a store of its own, or go on from where that stopped.

    Args:
        config: The path of a config file, or its settings.
        overrides: Settings to change, each as KEY=VALUE, such as retrain.margin=0.01.
        every: The time between nights, such as 14d. Unset, there is a night for each training file.
        nights: How many of the last nights to replay. Unset, all are.
        label_delay: How long a row waits for its label, such as 30d.
        vary: Policies to set side by side, each as KEY=A,B,C. The key is a setting, or every.

    Returns:
        Each night's decision and scores, each task's mean errors, and the path of the report.

    Example:
        >>> result = shardfit.backtest("income.yaml", nights=8)
        >>> print(result.errors["income"].served, result.report)
    """
    settings = load_config(config, overrides)
    policies, options = policies_of(config, overrides, vary, BacktestOptions.of(every, nights, label_delay))
    page = RunPage(settings.name, artifacts=settings.tracking.artifacts)
    page.name("backtest")
    home = Store(settings.store) / settings.name
    with_inputs_store = settings.model_copy(update={"store": (home / BACKTESTS / _INPUTS).url})
    queried = [name for name, task in with_delta_queries(settings).tasks.items() if "train" in task.queries()]
    with store_credentials(settings), without_repeats():
        for policy in policies:
            _check_dev_rows(policy.config)
        check_places(settings)
        with snapshotted(with_inputs_store, "backtest") as data:
            # Close the model's folder as retrain would, since copies of the rows will lie below it.
            check_store(find_kind(data.config.model_copy(update={"store": settings.store})))
            arrivals = {name: ArrivalOrder.of(name, task) for name, task in data.config.tasks.items()}
            history = history_of(data.config, arrivals, options, queried)
            steps = _last_steps(history, options)
            replays = [Replay(home, _identity(each, data.config, arrivals, options)) for each in policies]
            with engine_for(settings) as engine:
                runners = [
                    NightRunner(policy.with_data_of(data.config), history, replay, engine, policy.stride)
                    for policy, replay in zip(policies, replays, strict=True)
                ]
                for runner in runners:
                    runner.check(steps[0])
                for policy, runner in zip(policies, runners, strict=True):
                    if policy.settings:
                        announce(Status(f"Policy {policy}"))
                    _replay(runner, steps, page)
        result = result_of(settings, policies, replays)
    page.show_backtest(result)
    return result


def _check_dev_rows(config: Config) -> None:
    """Refuse a task with no dev rows, and warn of a fixed dev set, which may hold rows from a night's future."""
    for name, task in config.tasks.items():
        if task.dev:
            announce(
                Notice(f"{name}: every night has all of tasks.{name}.dev. If those rows are recent, they flatter it.")
            )
        elif not task.dev_fraction:
            raise InputError(
                f"tasks.{name}.dev_fraction is 0, so no night could judge a challenger. Raise it, or set "
                f"tasks.{name}.dev."
            )


def _last_steps(history: History, options: BacktestOptions) -> list[int]:
    """Choose the steps of the history, each a file or a period, to replay a night for: all, or the last --nights."""
    steps = history.steps
    if not steps:
        spans = " and ".join(str(span) for span in (options.every, options.label_delay) if span)
        raise InputError(f"{spans}, so no night has both labelled rows and rows after it. Give less, or more history.")
    if options.nights is None:
        return steps
    if options.nights > len(steps):
        announce(Notice(f"--nights is {options.nights:,}, but the history has only {len(steps):,}."))
    return steps[-options.nights :]


def _identity(policy: Policy, shared: Config, arrivals: Mapping[str, ArrivalOrder], options: BacktestOptions) -> object:
    """Describe all that decides a policy's nights, as the key under which its backtest is stored.

    The same command so resumes it, and any other starts anew. `shared` is the config with the files that all policies
    use.
    """
    config = policy.with_data_of(shared)
    kind = find_kind(config)
    settings = config.model_dump(
        mode="json",
        include={"seed", "tasks", "training", "parallel", "retrain"},
        exclude={"tasks": {"__all__": {"train", "dev", "test", "depends"}}},
    )
    order = {name: [each.steps, shared.tasks[name].time] for name, each in arrivals.items()}
    return [RELEASE, kind.describe_data(), kind.describe_model(), settings, order, options.describe(), policy.stride]


def _replay(runner: NightRunner, steps: Sequence[int], page: RunPage) -> None:
    """Run the nights of one policy that its log does not have yet: one for each of the history's `steps`."""
    with runner.held() as replay:
        done = len(replay.ends)
        announce(Status(f"Backtest {replay.name}: {done} of {len(steps)} nights are done"))
        with page.showing_progress():
            for number, step in enumerate(steps[done:], start=done + 1):
                with in_night(number, len(steps)):
                    night = runner.replay(step)
                announce(NightDone(night, len(steps)))
                page.advance(number / len(steps))
