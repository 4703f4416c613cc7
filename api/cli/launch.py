"""Running a flow from a terminal: quick checks first, slow imports after, and a quiet log."""

import json
import os
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardfit.configs.loading import load_config
from shardfit.configs.schema import Config
from shardfit.core.errors import StoppedError
from shardfit.core.figures import figure
from shardfit.core.imports import importing_for_good
from shardfit.flows.backtesting.options import BacktestOptions
from shardfit.flows.backtesting.policies import policies_of
from shardfit.flows.runtime.checks import check_job, check_places
from shardfit.flows.runtime.credentials import store_credentials
from shardfit.tasks.dask.worker_template import worker_template
from shardfit.terminal import short_path, show_metrics, show_status, show_table, show_text, waiting

if TYPE_CHECKING:
    from shardfit.storage.runs.replay_results import BacktestResult
    from shardfit.storage.runs.results import RetrainResult, TrainResult, TuneResult

_ROUNDS_RESUME = "from the last round that was committed"


def launch_training(path: Path, settings: Sequence[str], *, as_json: bool, verbose: bool) -> str:
    """Train, show the result, and return the model's path."""
    config = load_config(path, settings)
    with _checked_and_running("train", config, verbose, check_job) as train:
        result: TrainResult = train(config)
    if as_json:
        print(result.model_dump_json())
    else:
        _show_trained(result)
        _show_paths(Weights=result.weights_sha256, Model=result.model, Report=result.report)
    return short_path(result.model)


def launch_tuning(path: Path, settings: Sequence[str], *, as_json: bool, verbose: bool) -> None:
    """Search, and show the best trial."""
    with _checked_and_running("tune", load_config(path, settings), verbose, check_job) as tune:
        # Trials and the tuned config start from the file, without the defaults that loading fills in.
        result: TuneResult = tune(str(path), settings)
    if as_json:
        print(result.model_dump_json())
        return
    show_text(f"{result.verdict} Its settings are:")
    for key, value in result.best.items():
        show_text(f"  {key}: {json.dumps(value, ensure_ascii=False)}")
    _show_trained(result)
    _show_paths(Weights=result.weights_sha256, Model=result.model, Config=result.config, Report=result.report)


def launch_retraining(
    path: Path, settings: Sequence[str], waivers: Mapping[str, bool], *, as_json: bool, verbose: bool
) -> None:
    """Retrain, and show how the rows have changed, both models' scores and the decision.

    The champion is the model in use, and the challenger the one just trained. `waivers` are the flow's flags
    ignore_champion and accept_data.
    """
    config = load_config(path, settings)
    with _checked_and_running("retrain", config, verbose, check_places) as retrain:
        result: RetrainResult = retrain(str(path), settings, **waivers)
    if as_json:
        print(result.model_dump_json())
        return
    for task, changes in (result.row_changes or {}).items():
        show_text(f"Against the champion's, the rows of {task} are {changes}.")
    if result.champion_on_new_rows:
        _show_champion(result.champion_promised or {}, result.champion_on_new_rows)
    if result.challenger:
        show_text("The challenger:")
        _show_trained(result.challenger)
    show_text(f"{result.headline}. {result.reason}")
    _show_paths(Champion=result.model, Report=result.challenger.report if result.challenger else None)


def _show_champion(
    on_dev_rows: Mapping[str, Mapping[str, float]], on_new_rows: Mapping[str, Mapping[str, float]]
) -> None:
    """Print the champion's dev scores at its promotion, beside its scores on newer rows. Both are by task."""
    show_text("The champion so far, on its own dev rows and on the rows that came after it:")
    table = {}
    for task, metrics in on_new_rows.items():
        comparable = {name: metrics[name] for name in on_dev_rows[task] if name in metrics}
        table[task] = {"promised": on_dev_rows[task], f"{metrics['rows']:,} new": comparable}
    show_metrics(table)


def launch_backtest(
    path: Path,
    settings: Sequence[str],
    options: Mapping[str, Any],
    vary: Sequence[str],
    *,
    as_json: bool,
    verbose: bool,
) -> None:
    """Check the options, replay the nights, and show the errors."""
    config = load_config(path, settings)
    policies_of(path, settings, vary, BacktestOptions.of(**options))
    # The files' headers are left to the nights, since a broken one is part of the history.
    with _checked_and_running("backtest", config, verbose, check_places) as backtest:
        result: BacktestResult = backtest(str(path), settings, **options, vary=vary)
    if as_json:
        print(result.model_dump_json())
    else:
        _show_backtest(result)


def _show_backtest(result: "BacktestResult") -> None:
    """Print the table of policies if several were compared, and else each task's errors."""
    # Importing this needs PyTorch, which the quick checks should not wait for.
    from shardfit.reports.served_errors import error_title, policy_table, unscored_nights

    if result.policies:
        headings, cells = policy_table(result.policies)
        show_text("The mean error on the rows that came next, and the cost after the first night:")
        show_table(headings[:1], headings[1:], cells)
        for sentence in unscored_nights(result.policies):
            show_text(sentence)
        _show_paths(Report=result.report)
        return
    show_text(result.headline)
    rows = []
    for task, each in result.errors.items():
        errors = (each.served, each.never_retraining, each.every_challenger)
        rows.append([task, error_title(each.metric), *map(figure, errors)])
    if rows:
        show_text("The mean error on the rows that came next:")
        show_table(["task", "error"], ["served", "never retraining", "every challenger"], rows)
    _show_paths(Folder=result.folder, Report=result.report)


def launch_scoring(**parameters: Any) -> None:
    """Run the predict flow with these parameters, and say where the predictions are."""
    _choose_log(verbose=False)
    with _running("predict", "with the files that are not done", verbose=False) as predict:
        result = predict(**parameters)
    model = f"version {result.version}" if result.version else short_path(result.model)
    show_text(f"{short_path(result.into)} has the predictions of {model}. Input files: {len(result.outputs):,}.")


def _choose_log(verbose: bool) -> None:
    """Keep Prefect's log off the console unless it is asked for. Call it before Prefect is imported."""
    if not verbose:
        # Prefect reads this on import. Its server still gets the log.
        os.environ["PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL"] = "CRITICAL"


@contextmanager
def _checked_and_running(flow: str, config: Config, verbose: bool, check: Callable[[Config], object]) -> Iterator[Any]:
    """Run a quick `check` of the config, start the workers early, and then yield the flow of that name.

    The process that workers are forked from starts before the slow imports, so that the two overlap. For train, the
    data also begins to be prepared in a fork (`head_start`), and the flow does whatever is left.
    """
    _choose_log(verbose)
    with ExitStack() as stack:
        with store_credentials(config):
            check(config)
            stack.enter_context(worker_template.offered(config.compute))
        if flow == "train":
            with waiting("Starting"), importing_for_good():
                from shardfit.flows.runtime.head_start import head_start
            stack.enter_context(head_start(config))
        yield stack.enter_context(_running(flow, _ROUNDS_RESUME, verbose))


@contextmanager
def _running(name: str, resumes: str, verbose: bool) -> Iterator[Any]:
    """Import and yield the flow of that name, and show its progress.

    If it is stopped or cancelled, say that the same command goes on. `resumes` ends that sentence, with where it goes
    on from.
    """
    with waiting("Starting"), importing_for_good():
        from shardfit.flows.runtime.hosting import settle_on_a_server

        settle_on_a_server()
        flow = getattr(import_module(f"shardfit.flows.{name}"), name)
        from prefect.exceptions import CancelledRun

        from shardfit.cli.progress_bar import showing_progress

    # Prefect ends the flow first, and then hands the signal on to this handler.
    before = signal.signal(signal.SIGTERM, _exit_on_signal)
    try:
        with nullcontext() if verbose else showing_progress():
            yield flow
    except (KeyboardInterrupt, SystemExit):
        show_status(f"Stopped. The same command goes on {resumes}.")
        raise
    except CancelledRun:
        raise StoppedError(f"The run was cancelled in Prefect. The same command goes on {resumes}.") from None
    finally:
        signal.signal(signal.SIGTERM, before)


def _exit_on_signal(number: int, frame: object) -> None:
    """Exit with the status that a shell gives to a process which this signal ended."""
    raise SystemExit(128 + number)


def _show_trained(result: "TrainResult") -> None:
    """Print a run's metrics, and which epoch was saved."""
    show_metrics(result.metrics)
    show_text(f"Saved epoch {result.best_epoch} of {result.epochs}, at {result.rows_per_second:,.0f} rows/s.")
    if result.refit_run:
        show_text("The model was then refitted, on the dev rows too. The dev scores are from before that.")


def _show_paths(**places: str | None) -> None:
    """Print the paths that are given, each after its name."""
    width = max(map(len, places)) + 2
    for name, place in places.items():
        if place:
            show_text(f"{name + ':':<{width}}{short_path(place)}")
