"""From the logs of a backtest's policies to its result and its reports."""

from collections.abc import Sequence

from shardfit.configs.schema import Config
from shardfit.flows.backtesting.policies import Policy
from shardfit.reports.served_errors import summarize_errors, summarize_side_by_side
from shardfit.storage.fs.json_records import digest
from shardfit.storage.runs.replay import Replay
from shardfit.storage.runs.replay_results import IDLE, BacktestResult, PolicyResult
from shardfit.storage.runs.run_history import REPORT


def result_of(config: Config, policies: Sequence[Policy], replays: Sequence[Replay]) -> BacktestResult:
    """Make a backtest's result from its policies' logs. Write each one's report, and one that compares several."""
    results = [_policy_result(config, replay) for replay in replays]
    if len(results) == 1:
        return results[0]
    errors = summarize_side_by_side(config, [each.nights for each in results])
    compared = []
    for policy, replay, result, own in zip(policies, replays, results, errors, strict=True):
        # Every policy trains on the first night, so only the later ones count as its cost.
        later = result.nights[1:]
        compared.append(
            PolicyResult(
                settings=dict(policy.settings),
                errors=own,
                retrains=sum(night.decision != IDLE for night in later),
                trained_rows=sum(night.trained_rows for night in later),
                seconds=sum(end.seconds for end in replay.ends[1:]),
                nights=result.nights,
                folder=result.folder,
                report=result.report,
            )
        )
    whole = results[0].model_copy(update={"policies": tuple(compared)})
    if not config.tracking.report:
        return whole
    from shardfit.reports.backtest_page import render_policies

    name = f"policies-{digest([replay.name for replay in replays])}.html"
    replays[0].folder.write(name, render_policies(config.name, compared).encode())
    return whole.model_copy(update={"report": str(replays[0].folder / name)})


def _policy_result(config: Config, replay: Replay) -> BacktestResult:
    """Make one policy's result from its log, and write its report."""
    nights = [end.night for end in replay.ends]
    result = BacktestResult(nights=nights, errors=summarize_errors(config, nights), folder=str(replay.folder))
    if not config.tracking.report:
        return result
    # Importing Matplotlib takes half a second.
    from shardfit.reports.backtest_page import render_backtest

    replay.folder.write(REPORT, render_backtest(config.name, result).encode())
    return result.model_copy(update={"report": str(replay.folder / REPORT)})
