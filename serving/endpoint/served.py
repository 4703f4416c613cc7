"""One version in memory, and its answers to requests."""

import logging
import math
import traceback
from collections import defaultdict
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

from shardfit.core.errors import InputError, listed
from shardfit.learning.networks.branches import FEW_TABLE_ROWS
from shardfit.learning.runtime.trees import leaves_of
from shardfit.promotion.data_checks import DataChecks
from shardfit.serving.endpoint.columns import InputColumns, Row
from shardfit.serving.endpoint.drift import RecentRows
from shardfit.serving.trained_model import Model, ModelAddress, choose_task
from shardfit.storage.models.model_folder import profiles_of, read_description

logger = logging.getLogger("shardfit")


@dataclass(frozen=True)
class PredictBody:
    """The body of a request. `size` is its length in bytes."""

    rows: Sequence[Any]
    task: str | None
    size: int
    reasons: int = 0


@dataclass(frozen=True)
class Answer:
    """The HTTP status and the JSON body of a response."""

    status: int
    content: dict[str, Any]

    @classmethod
    def refusal(cls, error: InputError) -> "Answer":
        """Answer bad input with 422, and name the row and the column at fault."""
        return cls(422, {"detail": str(error), "row": error.row, "column": error.column})

    @classmethod
    def success(cls, version: int | None, predictions: list[Row]) -> "Answer":
        """Answer with the predictions, or with an error if one is not finite."""
        for row, prediction in enumerate(predictions):
            # JSON has no NaN, and the class that is chosen among such probabilities would look like any other.
            if not all(map(_is_finite, prediction.values())):
                return cls(500, {"detail": f"The model's output for row {row} is not finite.", "row": row})
        return cls(200, {"version": version, "predictions": predictions})


class Served:
    """One version in memory, which has scored a made-up row of each task. `task` is for requests that name none."""

    def __init__(self, address: ModelAddress, version: int | None, task: str | None = None) -> None:
        """Load a model, predict an example row for each task, and set up the recent rows that drift is measured on.

        The example prediction shows that the model works. `task` is the one for requests that name none.
        """
        stored = read_description(address.folder)
        self.folder = address.folder
        self.version = version
        self.name = stored.name
        # Warnings quote values, and one row is too few for the data checks. The metrics have those of recent rows.
        profiles = profiles_of(address.folder, stored)
        self._model = Model(stored, address.open().network, lambda _: None, {}, profiles)
        self.columns = {name: InputColumns(schema) for name, schema in stored.tasks.items()}
        self.default_task = None
        if task or len(stored.tasks) == 1:
            self.default_task = choose_task(self._model.tasks, task)
        self.examples = {name: self._model.predict(each.example, name) for name, each in self.columns.items()}
        self.recent = {
            name: RecentRows(self.columns[name], DataChecks(stored.tasks[name], profile, address.limits))
            for name, profile in profiles.items()
        }

    def answer(self, queries: Sequence[PredictBody]) -> list[Answer]:
        """Answer a batch of requests, in their order, each with what it would get alone.

        Valid requests for the same task and count of reasons are scored together. Their rows are kept to measure drift.
        """
        answers: dict[int, Answer] = {}
        checked = defaultdict[tuple[str, int], dict[int, list[Row]]](dict)
        for place, query in enumerate(queries):
            try:
                task = self._task_of(query)
                self._model.check_reasons(query.reasons, task)
                checked[task, query.reasons][place] = self.columns[task].checked(query.rows)
            except InputError as error:
                answers[place] = Answer.refusal(error)
        for (task, reasons), requests in checked.items():
            # Up to FEW_TABLE_ROWS rows go through a table's network in one shape of matrix, and so round as a single
            # row does. Texts are padded to the longest beside them, so their requests are scored one by one.
            most_rows = 0 if self.columns[task].depend_on_neighbours else FEW_TABLE_ROWS
            for group in _groups(requests, most_rows):
                answers |= zip(group, self._score(task, [requests[each] for each in group], reasons), strict=True)
            for place, rows in requests.items():
                if answers[place].status == 200 and task in self.recent:
                    self.recent[task].add(rows, queries[place].size)
        return [answers[place] for place in range(len(queries))]

    def _task_of(self, query: PredictBody) -> str:
        """Return the task that a request names, or the default one. Refuse a task that the model lacks."""
        task = self.default_task if query.task is None else query.task
        if task not in self.columns:
            raise InputError(f'Set "task" in the body to one of the model\'s tasks: {listed(list(self.columns))}.')
        return str(task)

    def _score(self, task: str, requests: list[list[Row]], reasons: int) -> list[Answer]:
        """Score several requests together.

        A group that fails is halved, until the request at fault stands alone and its rows have their own numbers.
        """
        try:
            predictions = iter(self._model.predict([row for rows in requests for row in rows], task, reasons=reasons))
        except Exception as error:  # noqa: BLE001  A user's network may raise anything, and the server goes on.
            if len(requests) > 1:
                middle = len(requests) // 2
                return self._score(task, requests[:middle], reasons) + self._score(task, requests[middle:], reasons)
            return [Answer.refusal(error) if isinstance(error, InputError) else failed(error)]
        return [Answer.success(self.version, [next(predictions) for _ in rows]) for rows in requests]


def _is_finite(value: Any) -> bool:
    """Whether a value holds no NaN or infinity, even within lists and dicts."""
    if type(value) in (list, dict):
        return all(_is_finite(leaf) for _, leaf in leaves_of(value))
    return type(value) is not float or math.isfinite(value)


def _groups(requests: Mapping[int, Sized], most_rows: int) -> list[list[int]]:
    """Pack the places of requests into groups of up to `most_rows` rows. A larger request is a group of its own."""
    groups: list[list[int]] = []
    rows = 0
    for place, request in requests.items():
        rows += len(request)
        if not groups or rows > most_rows:
            groups.append([])
            rows = len(request)
        groups[-1].append(place)
    return groups


def failed(error: Exception) -> Answer:
    """Log an unexpected error, and answer 500. Its message may quote a row, so only its type and place are told."""
    place = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    logger.error("A request failed with %s, at:\n%s", type(error).__name__, place)
    return Answer(500, {"detail": f"The request failed with {type(error).__name__}. The endpoint's log says where."})
