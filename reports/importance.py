"""Which columns a saved model leans on, by shuffling each among some of its dev rows."""

from collections.abc import Callable, Mapping

from matplotlib.figure import Figure

from shardfit.configs.schema import Config
from shardfit.core.errors import DamageError, InputError
from shardfit.data.datasets.prepared import prepared_of
from shardfit.learning.inputs.table_features import Features
from shardfit.learning.networks.task_schema import TaskSchema
from shardfit.learning.runtime.edits import describe_code
from shardfit.reports.drawing import OTHER, OWN, chart, shortened
from shardfit.serving.dev_importance import ExplainJob
from shardfit.serving.importance import Explanation, source_columns
from shardfit.serving.trained_model import ModelAddress
from shardfit.storage.runs.run_history import RunHistory

# They keep the page from taking longer than the training.
_MOST_COLUMNS = 100
_MOST_ROWS = 2_000
_ROWS_IN_ALL = 100_000
_REPEATS = 3
_MOST_DRAWN = 15

Explain = Callable[[ExplainJob], Explanation]


def explanations(
    config: Config, run: RunHistory, epoch: int, schemas: Mapping[str, TaskSchema], explain: Explain
) -> dict[str, Explanation | str]:
    """Measure how much each column matters, for each table task that has dev rows, or say why that cannot be done."""
    tables = {task: each.features for task, each in schemas.items() if isinstance(each.features, Features)}
    found: dict[str, Explanation | str] = {}
    for task, features in tables.items():
        if task not in run.epochs[epoch - 1].dev:
            continue
        try:
            found[task] = _explanation(config, run, epoch, task, len(source_columns(features)), explain)
        except (InputError, DamageError) as error:
            found[task] = str(error)
    return found


def _explanation(
    config: Config, run: RunHistory, epoch: int, task: str, columns: int, explain: Explain
) -> Explanation | str:
    """Measure how much each of one task's `columns` matters to the model of this epoch, or say why it is not done."""
    prepared = prepared_of(run, task)
    trained = run.start.identity["model"]
    if columns > _MOST_COLUMNS:
        return f"The table has more than {_MOST_COLUMNS} columns."
    code = {key: trained[key] for key in ("code", "files") if key in trained}
    if trained.get("factory") and code != describe_code(config):
        return "model.factory has changed since the run."
    model = ModelAddress(run.model_folder(epoch), config.model.factory, config.model.import_path)
    rows = min(_MOST_ROWS, _ROWS_IN_ALL // (columns * _REPEATS))
    return explain(ExplainJob(model, task, prepared, rows, _REPEATS))


@chart
def bars(figure: Figure, explanation: Explanation) -> None:
    """Draw a bar for each of the most important columns."""
    drawn = explanation.columns[:_MOST_DRAWN]
    figure.set_size_inches(4.6, 0.7 + 0.24 * len(drawn))
    axes = figure.add_subplot()
    places = range(len(drawn))
    axes.barh(
        places,
        [each.importance for each in drawn],
        0.7,
        xerr=[each.deviation for each in drawn],
        color=OWN,
        ecolor=OTHER,
    )
    axes.set_yticks(places, [shortened(each.column) for each in drawn])
    axes.set(xlabel="skill lost when shuffled", ylim=(len(drawn) - 0.5, -0.5))
    axes.locator_params("x", nbins=5)
