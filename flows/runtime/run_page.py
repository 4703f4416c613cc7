"""What a flow run shows in Prefect's UI: its name, artifacts and events."""

import json
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from uuid import UUID

import httpx
from prefect.artifacts import (
    create_markdown_artifact,
    create_progress_artifact,
    create_table_artifact,
    update_progress_artifact,
)
from prefect.context import FlowRunContext
from prefect.events import emit_event

from shardfit.core.errors import InputError
from shardfit.core.figures import figure
from shardfit.core.locations import redacted
from shardfit.flows.runtime.hosting import server_is_temporary
from shardfit.flows.runtime.prefect_internals import flush_events
from shardfit.flows.runtime.progress import Event, Notice, RoundDone, announce, listening
from shardfit.flows.runtime.rehearsal import rehearsal_engine
from shardfit.reports.comparison import compared_metrics, new_row_metrics
from shardfit.reports.served_errors import error_title, policy_table, unscored_nights
from shardfit.serving.batch_folder import PredictResult
from shardfit.storage.fs.json_records import digest
from shardfit.storage.registry.entries import Decision
from shardfit.storage.runs.replay_results import BacktestResult
from shardfit.storage.runs.results import RetrainResult, TrainResult, TuneResult

_SECONDS_BETWEEN_UPDATES = 5
_MOST_LISTED_FILES = 100
# An underscore within a word is no markup, and one of Prefect's UIs would show its escape in a table.
_MARKUP = r"[\\`*\[\]<>|#&~!$:@]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\."


class RunPage:
    """A flow run's page in Prefect's UI.

    A temporary server has no UI, so it is sent nothing. Nor is anything sent of a rehearsal.
    """

    def __init__(self, model: str, *, artifacts: bool) -> None:
        """Prepare the page of this model's flow run in Prefect's UI.

        Nobody sees it on the temporary server or in a rehearsal, such as a backtest's night, so nothing is sent then.
        """
        self._model = model
        self._slug = slug_of(model)
        self.is_seen = not server_is_temporary() and rehearsal_engine() is None
        self._has_artifacts = artifacts and self.is_seen
        self._bar: Any = None
        self._updated = time.monotonic()

    def name(self, text: str) -> None:
        """Name the flow run, unless the user gave the flow's runs a name."""
        context = FlowRunContext.get()
        if not (self.is_seen and context and context.flow and context.flow_run):
            return
        if not context.flow.flow_run_name:
            with _tolerating_http_errors("name"):
                context.client.update_flow_run(context.flow_run.id, name=f"{self._model}: {text}")

    @contextmanager
    def showing_progress(self) -> Iterator[None]:
        """Show a progress bar for the block. It follows training by itself, and other work through `advance`."""
        if self._has_artifacts:
            with _tolerating_http_errors("progress"):
                self._bar = create_progress_artifact(0.0, key=f"{self._slug}-progress", description="Progress")
        with listening(self._follow):
            yield
        self._move_bar(1.0)

    def advance(self, share: float) -> None:
        """Move the bar to this share of the work, at most once every few seconds."""
        if time.monotonic() - self._updated >= _SECONDS_BETWEEN_UPDATES:
            self._move_bar(share)

    def show_metrics(self, result: TrainResult) -> None:
        """Publish a table with a row for each task and split that has metrics."""
        scored = []
        for task, splits in result.metrics.items():
            scored += [(task, split, metrics) for split, metrics in splits.items() if metrics]
        names = list(dict.fromkeys(name for _, _, metrics in scored for name in metrics))
        rows = []
        for task, split, metrics in scored:
            figures = {name: _rounded(metrics.get(name)) for name in names}
            rows.append({"task": _escaped(task), "rows": split, **figures})
        if self._has_artifacts and rows:
            description = f"Metrics of run {result.run}, at epoch {result.best_epoch} of {result.epochs}"
            with _tolerating_http_errors("metrics"):
                create_table_artifact(rows, key=f"{self._slug}-metrics", description=description)

    def show_backtest(self, result: BacktestResult) -> None:
        """Publish the table of policies if several were compared, and else each task's errors."""
        if result.policies:
            headings, cells = policy_table(result.policies)
            parts = [_table(list(map(_escaped, headings)), cells), *map(_escaped, unscored_nights(result.policies))]
        else:
            rows = []
            for task, each in result.errors.items():
                errors = (each.served, each.never_retraining, each.every_challenger)
                rows.append((task, error_title(each.metric), *map(figure, errors)))
            parts = [result.headline, _table(["task", "error", "served", "never retraining", "every challenger"], rows)]
        if result.report:
            parts.append(f"Report: {_escaped(result.report)}")
        self._show_markdown("backtest", parts, "Backtest")

    def show_trials(self, result: TuneResult) -> None:
        """Name the run after its search, and publish the table of trials."""
        self.name(f"best of {len(result.trials)} trials")
        rows = [
            (str(each.number), each.state, figure(each.score), *map(json.dumps, each.settings.values()))
            for each in result.trials
        ]
        parts = [
            f"### Trial {result.best_trial} is the best of {len(rows)}",
            f"Tuned config: {_escaped(result.config)}",
            _table(["trial", "state", "dev score", *map(_escaped, result.best)], rows),
        ]
        self._show_markdown("trials", parts, "Trials")

    def show_decision(self, result: RetrainResult, decision: Decision | None) -> None:
        """Name the run after its outcome, and publish the reason and the scores. A skipped night has no `decision`."""
        self.name(f"promoted version {result.version}" if result.decision == "promoted" else result.decision)
        parts = [f"### {result.headline}", _escaped(result.reason)]
        if decision:
            rows = [
                (row.task, row.metric, figure(row.value), figure(row.reference)) for row in compared_metrics(decision)
            ]
            parts.append(_table(["task", "metric", "challenger", "champion"], rows))
            if on_new_rows := new_row_metrics(decision):
                parts.append(f"Version {decision.against} on the rows that came after it:")
                cells = [
                    (row.task, f"{row.rows:,}", row.metric, figure(row.reference), figure(row.value))
                    for row in on_new_rows
                ]
                parts.append(_table(["task", "new rows", "metric", "promised", "on the new rows"], cells))
            parts += [_escaped(f"The rows of {task} are {each}.") for task, each in decision.row_changes.items()]
        if result.challenger and result.challenger.report:
            parts.append(f"Report: {_escaped(result.challenger.report)}")
        self._show_markdown("decision", parts, result.headline)

    @contextmanager
    def showing_a_stop(self) -> Iterator[None]:
        """Publish an InputError from the block as the night's decision, and raise it again."""
        try:
            yield
        except InputError as error:
            self.name("stopped")
            self._show_markdown("decision", ["### Stopped", *map(_escaped, str(error).splitlines())], "Stopped")
            self.emit("stopped", reason=str(error))
            raise

    def show_predictions(self, result: PredictResult, *, has_manifest: bool = True) -> None:
        """Publish the inputs with their outputs, below any warnings about them."""
        rows = [(source, output or "none: it has no rows") for source, output in result.outputs.items()]
        model = f"version {result.version}" if result.version else _escaped(result.model)
        listing = ", whose `_predictions.json` lists them all" if has_manifest else ""
        parts = [f"Files scored with {model} (weights `{result.weights_sha256}`): {len(rows):,}."]
        warnings = [(source, each) for source, found in result.warnings.items() for each in found]
        if warnings:
            parts.append("### Some input looks broken")
            parts.append(_table(["input", "warning"], warnings[:_MOST_LISTED_FILES]))
        parts.append(f"They are in {_escaped(result.into)}{listing}.")
        parts.append(_table(["input", "output"], rows[:_MOST_LISTED_FILES]))
        self._show_markdown("predictions", parts, "Predictions")

    def emit(self, outcome: str, event_id: UUID | None = None, **payload: Any) -> None:
        """Send the Prefect event shardfit.model.OUTCOME, and wait until it has left."""
        if self.is_seen:
            resource = {"prefect.resource.id": f"shardfit.model.{self._slug}", "prefect.resource.name": self._model}
            if emit_event(f"shardfit.model.{outcome}", resource=resource, payload=payload, id=event_id):
                flush_events()

    def _show_markdown(self, topic: str, paragraphs: Sequence[str], description: str) -> None:
        """Publish paragraphs as the model's Markdown artifact on this topic, unless artifacts are off."""
        if self._has_artifacts:
            with _tolerating_http_errors(topic):
                create_markdown_artifact("\n\n".join(paragraphs), key=f"{self._slug}-{topic}", description=description)

    def _follow(self, event: Event) -> None:
        """Advance the progress bar if the event is a finished round of training."""
        if isinstance(event, RoundDone):
            self.advance(event.epochs_done / event.max_epochs)

    def _move_bar(self, share: float) -> None:
        """Set the progress bar, if there is one, to this share of the work, and note when that was."""
        if self._bar:
            with _tolerating_http_errors("progress"):
                update_progress_artifact(self._bar, round(100 * share, 1))
        self._updated = time.monotonic()


def slug_of(name: str) -> str:
    """Turn a name into an artifact's key, of lower-case letters, digits and dashes. Different names stay different."""
    slug = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")
    return slug if slug == name else f"{slug}-{digest(name)[:6]}".lstrip("-")


@contextmanager
def _tolerating_http_errors(topic: str) -> Iterator[None]:
    """Turn a failed request to Prefect's server into a note, since the page must not fail the run."""
    try:
        yield
    except httpx.HTTPError as error:
        announce(Notice(redacted(f"Prefect's server did not take the run's {topic}: {error!r}.")))


def _escaped(text: str) -> str:
    """Escape a text so that Markdown shows it as it is, on one line, with no link, image or tag."""
    return re.sub(_MARKUP, r"\\\g<0>", " ".join(text.split()))


def _rounded(value: float | None) -> float | None:
    """Round a metric to five significant digits, for a table."""
    return None if value is None else float(f"{value:.5g}")


def _table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Write a Markdown table. The cells are escaped, and the headings are not."""
    lines = [heads, ["---"] * len(heads), *(map(_escaped, row) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
