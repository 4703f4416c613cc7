"""A backtest's errors on the next rows: as served, when never retraining, and when promoting every challenger."""

from collections.abc import Mapping, Sequence
from statistics import fmean, median

from shardfit.configs.metric_names import GATE_METRICS, is_lower_better, split_metric
from shardfit.configs.schema import Config
from shardfit.core.figures import figure
from shardfit.learning.metrics.tallies import Metrics, headline_of
from shardfit.storage.runs.replay_results import IDLE, ErrorSummary, PolicyResult, ReplayedNight

# The decisions that need a verb. A night "stopped" or "failed" as it is.
_ENDINGS = {"rejected": "was rejected", "skipped": "was skipped", "held": "was held"}


def error_in(scores: Mapping[str, Metrics], task: str, metric: str) -> float | None:
    """Return a task's metric, or 1 minus it if more is better, or None if it was not measured."""
    value = scores.get(task, {}).get(metric)
    if value is None or is_lower_better(metric):
        return value
    return 1 - value


def error_title(metric: str) -> str:
    """Name the error that `error_in` makes of a metric, such as `1 - accuracy`."""
    return metric if is_lower_better(metric) else f"1 - {metric}"


def summarize_errors(config: Config, nights: Sequence[ReplayedNight]) -> dict[str, ErrorSummary]:
    """Average each task's errors over a backtest's nights. A task that was never scored is left out."""
    summaries = {}
    for task in config.tasks:
        metric = _metric_of(config, task, nights)
        if metric and (summary := _summarize(task, metric, nights)):
            summaries[task] = summary
    return summaries


def summarize_side_by_side(
    config: Config, policies: Sequence[Sequence[ReplayedNight]]
) -> list[dict[str, ErrorSummary]]:
    """Average each retraining policy's errors by task, over only the nights on which all were scored.

    `policies` has each one's nights. One that had its first model later than the others gets no summary, since it would
    cost them those nights.
    """
    summaries: list[dict[str, ErrorSummary]] = [{} for _ in policies]
    for task in config.tasks:
        metric = _metric_of(config, task, [night for nights in policies for night in nights])
        if metric is None:
            continue
        compared = _comparable(task, metric, policies)
        shared = [
            place
            for place in range(len(policies[0]))
            if all(_summarize(task, metric, [nights[place]]) for nights in compared.values())
        ]
        for position, nights in compared.items():
            if summary := _summarize(task, metric, [nights[place] for place in shared]):
                summaries[position][task] = summary
    return summaries


def _comparable(
    task: str, metric: str, policies: Sequence[Sequence[ReplayedNight]]
) -> dict[int, Sequence[ReplayedNight]]:
    """Pick the policies that were ever scored and had the fewest nights without a model, keyed by their position."""
    scored = {position: nights for position, nights in enumerate(policies) if _summarize(task, metric, nights)}
    gaps = {position: len(_without_a_model(nights)) for position, nights in scored.items()}
    return {position: nights for position, nights in scored.items() if gaps[position] == min(gaps.values())}


def _without_a_model(nights: Sequence[ReplayedNight]) -> list[ReplayedNight]:
    """List the nights after which no version was in use."""
    return [night for night in nights if night.version is None]


def compared_tasks(policies: Sequence[PolicyResult]) -> dict[str, str]:
    """Give the metric of each task on which some policy has a mean error."""
    return {task: errors.metric for policy in policies for task, errors in policy.errors.items()}


def policy_table(policies: Sequence[PolicyResult]) -> tuple[list[str], list[list[str]]]:
    """Give the headings and the rows of a table with each policy's served error beside its cost."""
    tasks = compared_tasks(policies)
    headings = ["policy"]
    for task, metric in tasks.items():
        title = f"served {error_title(metric)}"
        headings += [f"{task}: {title}" if len(tasks) > 1 else title, "against the best"]
    rows = []
    for policy in policies:
        cells = [policy.title]
        for task in tasks:
            if task not in policy.errors:
                cells += ["no score", ""]
                continue
            served = policy.errors[task].served
            best = min(each.errors[task].served for each in policies if task in each.errors)
            cells += [figure(served), f"{served / best - 1:+.1%}" if best > 0 else ""]
        rows.append([*cells, f"{policy.retrains:,}", f"{policy.trained_rows:,}", f"{policy.seconds:,.0f}"])
    return [*headings, "retrains", "rows trained", "seconds"], rows


def _metric_of(config: Config, task: str, nights: Sequence[ReplayedNight]) -> str | None:
    """Choose the metric for a task's errors in a backtest: the gate's if it gives an error, or else the default.

    An error is a metric of which less is better, or 1 minus a built-in score. The gate's metric must also apply to this
    task, have been measured, and have the direction that its name implies, since errors are computed by name.
    """
    measured = {name: value for night in nights for name, value in night.on_next_rows.get(task, {}).items()}
    owner, metric = split_metric(config.retrain.metric or "", config.tasks)
    # A module's own score may have any range, so 1 minus it is no error.
    makes_an_error = metric in GATE_METRICS or is_lower_better(metric)
    is_named_for_its_direction = is_lower_better(metric) == is_lower_better(metric, config.training.directions)
    if owner in ("", task) and metric in measured and makes_an_error and is_named_for_its_direction:
        return metric
    return config.model_kind.default_metric or headline_of(measured)


def _summarize(task: str, metric: str, nights: Sequence[ReplayedNight]) -> ErrorSummary | None:
    """Average a task's error as served, when never retraining, and when promoting every challenger.

    Each is measured on the rows that came after a night. Only the nights that have all three count. Return None if
    there is none. `reported_ratio` is the median of the error that the model in use had reported over the one that it
    then made.
    """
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
    """Say why each policy that lacks a score on some nights does, and whether the means leave nights out."""
    sentences = []
    total = len(policies[0].nights)
    for policy in policies:
        if bare := _without_a_model(policy.nights):
            last = [night for night in bare if night.decision != IDLE][-1]
            sentences.append(
                f"{policy.title} had no model on {len(bare)} of {total} nights. Night {last.number} "
                f"{_ENDINGS.get(last.decision, last.decision)}: {last.reason}"
            )
        if refused := [night for night in policy.nights if night.unscored]:
            sentences.append(
                f"{policy.title} could not be scored on {len(refused)} of {total} nights. After night "
                f"{refused[-1].number}: {' '.join(refused[-1].unscored.values())}"
            )
    fewest = min((errors.nights for policy in policies for errors in policy.errors.values()), default=total)
    if fewest < total:
        sentences.append(f"The means are over the {fewest} of {total} nights that the scored policies share.")
    return sentences
