"""The report that a flow leaves in its run's folder."""

from functools import partial

from shardfit.configs.schema import Config
from shardfit.core.errors import ShardfitError, StoppedError
from shardfit.core.locations import redacted
from shardfit.flows.runtime.progress import Notice, announce
from shardfit.storage.runs.run_history import REPORT, RunHistory
from shardfit.tasks.engines import Engine
from shardfit.tasks.steps import explain_step


def store_report(engine: Engine, config: Config, run: RunHistory, epoch: int) -> None:
    """Write a run's report into its folder.

    The model is committed by now, so a page that cannot be drawn does not fail the run.
    """
    # Importing Matplotlib takes half a second, which a skipped run should not spend.
    from shardfit.reports.page import render_report

    try:
        page = render_report(config, run, epoch, partial(explain_step, engine))
        run.folder.write(REPORT, page.encode())
    except StoppedError:
        raise
    except (ValueError, ArithmeticError, ShardfitError) as error:
        announce(Notice(redacted(f"The report was not written: {error!r}. `shardfit report` tries again.")))
