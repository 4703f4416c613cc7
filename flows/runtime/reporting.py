"""The report that a flow leaves in its run's folder."""

from shardfit.configs.schema import Config
from shardfit.core.errors import StoreError
from shardfit.core.locations import redacted
from shardfit.flows.runtime.progress import Notice, announce
from shardfit.storage.runs.run_history import REPORT, RunHistory


def store_report(config: Config, run: RunHistory, epoch: int) -> None:
    """The model is committed by now, so a page that cannot be drawn does not fail the run."""
    # Importing Matplotlib takes half a second, which a skipped run should not spend.
    from shardfit.reports.page import render_report

    try:
        run.folder.write(REPORT, render_report(config, run, epoch).encode())
    except (ValueError, ArithmeticError, StoreError) as error:
        announce(Notice(redacted(f"The report was not written: {error!r}. `shardfit report` tries again.")))
