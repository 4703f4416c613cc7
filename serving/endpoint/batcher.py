"""Scores requests on one thread. Those that arrive while it works form its next batch, so none waits for company."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from shardfit.serving.endpoint.follower import Follower
from shardfit.serving.endpoint.metrics import Metrics
from shardfit.serving.endpoint.served import Answer, Query, failed

# So that a queue of large requests is answered one by one, and not all at its end.
_MOST_ROWS = 1_024


class Batcher:
    def __init__(self, follower: Follower, metrics: Metrics) -> None:
        self._follower, self._metrics = follower, metrics
        self._waiting = asyncio.Queue[tuple[Query, asyncio.Future[Answer]]]()

    async def answer(self, query: Query) -> Answer:
        future = asyncio.get_running_loop().create_future()
        self._waiting.put_nowait((query, future))
        answer: Answer = await future
        return answer

    async def run(self) -> None:
        with ThreadPoolExecutor(1, "scorer") as thread:
            while True:
                batch = [await self._waiting.get()]
                rows = len(batch[0][0].rows)
                while rows < _MOST_ROWS and not self._waiting.empty():
                    batch.append(self._waiting.get_nowait())
                    rows += len(batch[-1][0].rows)
                queries = [query for query, _ in batch]
                answers = await asyncio.get_running_loop().run_in_executor(thread, self._score, queries)
                for (_, future), answer in zip(batch, answers, strict=True):
                    if not future.done():
                        future.set_result(answer)

    def _score(self, queries: list[Query]) -> list[Answer]:
        # It is read once, so one version checks, scores and signs the whole batch.
        if (served := self._follower.served) is None:
            return [Answer(503, {"detail": self._follower.problem})] * len(queries)
        try:
            answers = served.answer(queries)
        except Exception as error:  # noqa: BLE001  Or no later request would be answered.
            return [failed(error)] * len(queries)
        self._metrics.count_batch(len(queries), sum(len(each.content.get("predictions", ())) for each in answers))
        return answers
