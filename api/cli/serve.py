"""What `shardfit serve` does: check all that it can, deploy, say where to look, and wait for runs."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from zoneinfo import ZoneInfo

from shardfit.configs.loading import load_config
from shardfit.configs.schema import Config
from shardfit.core.errors import InputError, ShardfitError
from shardfit.core.locations import redacted, redacted_within
from shardfit.flows.runtime.checks import check_job, check_places
from shardfit.flows.runtime.credentials import store_credentials
from shardfit.terminal import show_notice, show_text, waiting


@dataclass(frozen=True)
class Timing:
    """When `serve` retrains: by `cron` or `interval`, and perhaps also `now`."""

    cron: str | None
    interval: str | None
    timezone: str
    now: bool


def serve_config(path: Path, settings: Sequence[str], timing: Timing, port: int | None) -> None:
    """Deploy the retrain flow of a config, and carry out its runs until the process is stopped."""
    config = load_config(path, settings)
    for setting in settings:
        if redacted_within(setting) != setting:
            raise InputError(
                f"--set {redacted_within(setting)} may hold a credential, and Prefect would store it as a parameter. "
                "Put it in the config file or the environment."
            )
    # Prefect reads this on import. A line for each finished shard would bury the epochs and the decision.
    os.environ.setdefault("PREFECT_LOGGING_LOGGERS_PREFECT_TASK_RUNS_LEVEL", "WARNING")
    with waiting("Starting"):
        import prefect
        from prefect.settings import PREFECT_UI_URL

        from shardfit.flows.scheduling.schedules import schedule_of

        schedule, due = schedule_of(timing.cron, timing.interval, timing.timezone)
        _check_store_and_data(config)
        from shardfit.flows.scheduling.serve import deploy_retrain, queue_run, serving_api

    server_home = path.expanduser().absolute().parent / ".shardfit-prefect" / config.name
    with serving_api(server_home, port) as password_place:
        deployment, identifier = deploy_retrain(config.name, path, settings, schedule)
        if timing.now:
            queue_run(identifier)
        first = f"{due.astimezone(ZoneInfo(timing.timezone)):%Y-%m-%d %H:%M:%S} {timing.timezone}"
        when = f"now, and then at {first}" if timing.now else f"at {first}"
        show_text(f"Serving retrain/{config.name}. It runs {when}. Ctrl-C stops it.")
        show_text(f"Prefect's UI: {redacted(PREFECT_UI_URL.value())}")
        if password_place:
            show_text(f"Its password is in {password_place}")
        prefect.serve(deployment, limit=1, print_starting_message=False)


def _check_store_and_data(config: Config) -> None:
    """Refuse a bad store, but only warn of bad data, which may be put right before the first run."""
    with store_credentials(config):
        check_places(config)
        try:
            check_job(config)
            if config.queries():
                from shardfit.data.sql.fetching import try_out

                try_out(config.queries())
        except ShardfitError as error:
            show_notice(f"As the data is now, a run would fail. {error}")
