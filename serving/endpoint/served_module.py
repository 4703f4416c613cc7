"""One version of a module of type torch in memory, and its answers to requests."""

from collections.abc import Sequence

from shardfit.core.errors import InputError
from shardfit.learning.runtime.devices import choose_device
from shardfit.serving.endpoint.drift import RecentRows
from shardfit.serving.endpoint.served import Answer, PredictBody, failed
from shardfit.serving.module_model import ModuleAddress, origin_of
from shardfit.serving.reproducing import try_on_its_device
from shardfit.serving.trained_model import choose_task
from shardfit.storage.models.model_folder import read_description


class ServedModule:
    """One version of type torch in memory, which has been tried on its device."""

    def __init__(self, address: ModuleAddress, version: int | None, task: str | None = None) -> None:
        """Load the version, and refuse it if it takes no rows, lacks the `task` or fails on its device."""
        device = choose_device(address.device)
        require_rows(address)
        self._model = address.open()
        choose_task(self._model.tasks, task)
        try_on_its_device(self._model.origin, self._model.to(device).learner)
        self.folder = address.folder
        self.version = version
        self.name = self._model.name
        # Drift is measured by column, and only the module knows its columns.
        self.recent: dict[str, RecentRows] = {}

    def answer(self, queries: Sequence[PredictBody]) -> list[Answer]:
        """Answer each request alone, since a module's outputs may depend on the whole batch."""
        return [self._answer(query) for query in queries]

    def _answer(self, query: PredictBody) -> Answer:
        """Predict one request's rows. Bad input gets 422, and any other error 500."""
        try:
            self._model.check_reasons(query.reasons, query.task)
            return Answer.success(self.version, self._model.predict_rows(query.rows))
        except InputError as error:
            return Answer.refusal(error)
        except Exception as error:  # noqa: BLE001  The device may run out of memory, and the server goes on.
            return failed(error)


def require_rows(address: ModuleAddress) -> None:
    """Refuse a module that lacks the method `item` or `predict`, without which it cannot answer for JSON rows."""
    stored = read_description(address.folder)
    for name, argument in {"item": "row", "predict": "batch"}.items():
        if not address.source(stored).has_method(name):
            raise InputError(
                f"{origin_of(stored).name} cannot predict for rows: it has no method {name}(self, {argument}). Add it."
            )
