"""Running the train flow from a terminal: quick checks first, slow imports after, and a quiet log."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from shardfit.configs.imports import importing_for_good
from shardfit.configs.loading import load_config
from shardfit.flows.checks import check_job
from shardfit.terminal import short_path, show_metrics, show_status, show_text, waiting


def launch_training(path: Path, settings: Sequence[str], *, as_json: bool, verbose: bool) -> str:
    """Train, show the result, and return the model's path."""
    config = load_config(path, settings)
    check_job(config)
    if not verbose:
        # Prefect reads this on import. Its server still gets the log.
        os.environ["PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL"] = "CRITICAL"
    with waiting("Starting"), importing_for_good():
        from shardfit.flows.hosting import start_server_early

        start_server_early()
        from shardfit.flows.train import train
        from shardfit.progress_bar import showing_progress

    try:
        with nullcontext() if verbose else showing_progress():
            result = train(config)
    except KeyboardInterrupt:
        show_status("Stopped. The same command goes on from the last round that was committed.")
        raise
    if as_json:
        print(result.model_dump_json())
    else:
        show_metrics(result.metrics)
        show_text(f"Delivered epoch {result.best_epoch} of {result.epochs}, at {result.rows_per_second:,.0f} rows/s.")
        show_text(f"Weights: {result.weights_sha256}\nModel:   {short_path(result.model)}")
    return short_path(result.model)
