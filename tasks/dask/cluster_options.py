"""What shardfit adds to the options of the cluster class that `compute.cluster` names."""

import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import dask

from shardfit.configs.compute import ComputeConfig
from shardfit.tasks.dask.keys import keys_in, temporary_keys

# Dask's HTTP servers ask for no key, so they stay on loopback.
_NO_DASHBOARD = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
_SCHEDULER = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
# One shard at a time. Dask's memory limit would pause a worker for memory that Dask does not manage.
_ONE_SHARD = ["--nthreads", "1", "--memory-limit", "0"]
_ASKS_FOR_GPUS = re.compile(r"--gres|--gpus|--tres-per|-G")
_SEPARATORS = re.compile(r"""[\s='"\\]+""")
_SHORTEST_SECRET = 6


def options_for(factory: Callable[..., Any], compute: ComputeConfig, folder: Path) -> dict[str, Any]:
    """Build the arguments for the cluster class `factory`, with the user's options over shardfit's defaults.

    A job queue's workers get one thread each, their keys and logs in `folder`, and on SLURM a GPU if the device is cuda
    and none is asked for. Any other class gets only TLS keys and a dashboard address, if it accepts them.
    """
    assert compute.cluster is not None
    given = compute.cluster.options
    if not _is_job_queue(factory):
        accepted = inspect.signature(factory).parameters
        ours = {"security": temporary_keys(), "dashboard_address": _SCHEDULER["dashboard_address"]}
        return {name: value for name, value in ours.items() if name in accepted} | given
    options = {"security": keys_in(folder), "processes": 1, "log_directory": str(folder)} | given
    options["scheduler_options"] = _SCHEDULER | (_setting(factory, given, "scheduler_options") or {})
    options["worker_extra_args"] = [*_ONE_SHARD, *_NO_DASHBOARD, *_setting(factory, given, "worker_extra_args")]
    directives = _setting(factory, given, "job_extra_directives")
    if is_slurm(factory) and compute.device == "cuda" and not any(map(_ASKS_FOR_GPUS.match, directives)):
        options["job_extra_directives"] = [*directives, "--gres=gpu:1"]
    return options


def without_options(text: str, options: dict[str, Any]) -> str:
    """Put each option's name in place of its value in the text. An error or a log may quote a token."""
    names = {piece: name for name, value in options.items() for piece in _pieces_of(value)}
    if not names:
        return text
    longest_first = sorted(names, key=len, reverse=True)
    return re.sub("|".join(map(re.escape, longest_first)), lambda found: f"<options.{names[found[0]]}>", text)


def _pieces_of(value: Any) -> set[str]:
    """Collect the strings in an option's value, and their words, that are long enough to be a secret."""
    if isinstance(value, dict):
        return _pieces_of(list(value.values()))
    if isinstance(value, list):
        return {piece for member in value for piece in _pieces_of(member)}
    if not isinstance(value, str):
        return set()
    return {piece for piece in (value, *_SEPARATORS.split(value)) if len(piece) >= _SHORTEST_SECRET}


def is_slurm(factory: Callable[..., Any]) -> bool:
    """Tell whether the cluster class submits its workers to SLURM."""
    return _is_job_queue(factory) and _section_of(factory) == "slurm"


def _is_job_queue(factory: Callable[..., Any]) -> bool:
    """Tell whether the class is one of dask-jobqueue's, which all take the same options."""
    return hasattr(factory, "job_cls")


def _section_of(factory: Any) -> str:
    """Name the section of jobqueue.yaml that a dask-jobqueue class reads, such as slurm."""
    return str(factory.job_cls.config_name)


def _setting(factory: Callable[..., Any], given: dict[str, Any], name: str) -> Any:
    """Return an option as the config gives it, or else as the site's jobqueue.yaml does, or else an empty list."""
    return given.get(name, dask.config.get(f"jobqueue.{_section_of(factory)}.{name}", None)) or []
