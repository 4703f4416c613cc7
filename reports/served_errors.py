"""A backtest's errors on the next rows: as served, when never retraining, and when promoting every challenger."""

from collections.abc import Mapping, Sequence
from statistics import fmean, median

from shardfit.configs.metric_names import GATE_METRICS, is_lower_better
from shardfit.configs.schema import Config
from shardfit.core.figures import figure
from shardfit.learning.metrics.tallies import Metrics, headline_of
from shardfit.storage.runs.replay_results import ErrorSummary, PolicyResult, ReplayedNight


def error_in(scores: Mapping[str, Metrics], task: str, metric: str) -> float | None:
    """Return a task's metric, or 1 minus it if more is better, or None if it was not measured."""
    value = scores.get(task, {}).get(metric)
    if value is None or is_lower_better(metric):
        return value
    return 1 - value


def error_title(metric: str) -> str:
    return metric if is_lower_better(metric) else f"1 - {metric}"


def summarize_errors(config: Config, nights: Sequence[ReplayedNight]) -> dict[str, ErrorSummary]:
    """Sum up each task that was scored on some night."""
    summaries = {}
    for task in config.tasks:
        metric = _metric_of(config, task, nights)
        if metric and (summary := _summarize(task, metric, nights)):
            summaries[task] = summary
    return summaries


def summarize_side_by_side(
    config: Config, policies: Sequence[Sequence[ReplayedNight]]
) -> list[dict[str, ErrorSummary]]:
    """Sum up each policy's nights, but only those on which all policies were scored."""
    summaries: list[dict[str, ErrorSummary]] = [{} for _ in policies]
    for task in config.tasks:
        metric = _metric_of(config, task, policies[0])
        if metric is None:
            continue
        shared = [
            same for same in zip(*policies, strict=True) if all(_summarize(task, metric, [each]) for each in same)
        ]
        for position, own in enumerate(summaries):
            if summary := _summarize(task, metric, [same[position] for same in shared]):
                own[task] = summary
    return summaries


def policy_table(policies: Sequence[PolicyResult]) -> tuple[list[str], list[list[str]]]:
    """Give the headings and the rows of a table with each policy's served error beside its cost."""
    tasks = policies[0].errors
    headings = ["policy"]
    for task, errors in tasks.items():
        title = f"served {error_title(errors.metric)}"
        headings += [f"{task}: {title}" if len(tasks) > 1 else title, "against the best"]
    rows = []
    for policy in policies:
        cells = [policy.title]
        for task in tasks:
            served = policy.errors[task].served
            best = min(each.errors[task].served for each in policies)
            cells += [figure(served), f"{served / best - 1:+.1%}" if best > 0 else ""]
        rows.append([*cells, f"{policy.retrains:,}", f"{policy.trained_rows:,}", f"{policy.seconds:,.0f}"])
    return [*headings, "retrains", "rows trained", "seconds"], rows


def _metric_of(config: Config, task: str, nights: Sequence[ReplayedNight]) -> str | None:
    """Choose the gate's metric if it makes an error, and else the task's usual one."""
    measured = {name: value for night in nights for name, value in night.on_next_rows.get(task, {}).items()}
    owner, _, metric = (config.retrain.metric or "").rpartition(".")
    # A module's own score may have any range, so 1 minus it is no error.
    makes_an_error = metric in GATE_METRICS or is_lower_better(metric)
    if owner in ("", task) and metric in measured and makes_an_error:
        return metric
    return config.model_kind.default_metric or headline_of(measured)


def _summarize(task: str, metric: str, nights: Sequence[ReplayedNight]) -> ErrorSummary | None:
    """Average the three errors over the nights that have all three, if there are any."""
    served = []
    never = []
    always = []
    ratios = []
    for night in nights:
        own = error_in(night.on_next_rows, task, metric)
        first = error_in(night.first_on_next_rows, task, metric)
        newest = error_in(night.challenger_on_next_rows, task, metric)
        if own is None or first is None or newest is None:
            continue
        served.append(own)
        never.append(first)
        always.append(newest)
        reported = error_in(night.reported, task, metric)
        if reported is not None and own > 0:
            ratios.append(reported / own)
    if not served:
        return None
    return ErrorSummary(
        metric=metric,
        nights=len(served),
        served=fmean(served),
        never_retraining=fmean(never),
        every_challenger=fmean(always),
        reported_ratio=median(ratios) if ratios else None,
    )


def unscored_nights(policies: Sequence[PolicyResult]) -> list[str]:
    """Write a sentence for each policy that has no score on some nights, which no policy's mean then includes."""
    sentences = []
    for policy in policies:
        if missing := sum(not night.on_next_rows for night in policy.nights):
            sentences.append(
                f"{policy.title} has no score on {missing} of {len(policy.nights)} nights, which all means leave out."
            )
    return sentences
