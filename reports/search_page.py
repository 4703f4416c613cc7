"""A search's report: one HTML page that needs nothing else."""

from collections.abc import Mapping

from shardfit.configs.metric_names import SKILL, is_lower_better, split_metric
from shardfit.configs.schema import Config
from shardfit.configs.tuning import Dimension
from shardfit.reports import trials
from shardfit.reports.page import template
from shardfit.storage.runs.results import TuneResult


def render_search(config: Config, name: str, space: Mapping[str, Dimension], result: TuneResult) -> str:
    """Render a search's page. `result` still has the report of the best trial's run."""
    metric = config.training.monitor or SKILL
    _, metric_name = split_metric(metric, config.tasks)
    sign = -1 if is_lower_better(metric_name, config.training.directions) else 1
    scores = trials.TrialScores(result.trials, result.best_trial, metric, sign)
    rows = []
    for task, splits in result.metrics.items():
        rows += [(task, split, metrics) for split, metrics in splits.items() if metrics]
    return template("search.html").render(
        name=config.name,
        search=name,
        result=result,
        metric=metric,
        sign=sign,
        scores=rows,
        metric_names=list(dict.fromkeys(name for _, _, metrics in rows for name in metrics)),
        history=trials.history(scores),
        by_setting=trials.by_setting(scores, space),
        as_written=trials.as_written,
    )
