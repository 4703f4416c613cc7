"""Scores requests on one thread. Those that arrive while it works form its next batch, so none waits for company."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from shardfit.serving.endpoint.follower import Follower
from shardfit.serving.endpoint.metrics import Metrics
from shardfit.serving.endpoint.served import Answer, PredictBody, failed

# So that a queue of large requests is answered one by one, and not all at its end.
_MOST_ROWS = 1_024


class Batcher:
    """The queue of requests, and the loop that scores them."""

    def __init__(self, follower: Follower, metrics: Metrics) -> None:
        self._follower = follower
        self._metrics = metrics
        # In order of arrival.
        self._waiting: dict[asyncio.Future[Answer], PredictBody] = {}
        self._has_work = asyncio.Event()

    def submit(self, query: PredictBody) -> asyncio.Future[Answer]:
        """Queue a query. Cancelling its future takes it off the queue."""
        future: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        future.add_done_callback(lambda _: self._waiting.pop(future, None))
        self._waiting[future] = query
        self._has_work.set()
        return future

    async def run(self) -> None:
        """Score batch after batch, until cancelled."""
        with ThreadPoolExecutor(1, "scorer") as thread:
            while True:
                batch = await self._next_batch()
                answers = await asyncio.get_running_loop().run_in_executor(thread, self._score, list(batch.values()))
                for future, answer in zip(batch, answers, strict=True):
                    if not future.done():
                        future.set_result(answer)

    async def _next_batch(self) -> dict[asyncio.Future[Answer], PredictBody]:
        """Wait for a request, and take those that are waiting off the queue, up to a full batch."""
        while not self._waiting:
            self._has_work.clear()
            await self._has_work.wait()
        batch = {}
        rows = 0
        while self._waiting and rows < _MOST_ROWS:
            future = next(iter(self._waiting))
            batch[future] = self._waiting.pop(future)
            rows += len(batch[future].rows)
        return batch

    def _score(self, queries: list[PredictBody]) -> list[Answer]:
        """Answer a batch of requests with the version that is served now, or with 503 if there is none yet."""
        # It is read once, so one version checks, scores and signs the whole batch.
        served = self._follower.served
        if served is None:
            return [Answer(503, {"detail": self._follower.problem})] * len(queries)
        try:
            answers = served.answer(queries)
        except Exception as error:  # noqa: BLE001  Or no later request would be answered.
            return [failed(error)] * len(queries)
        self._metrics.count_batch(len(queries), sum(len(each.content.get("predictions", ())) for each in answers))
        return answers
