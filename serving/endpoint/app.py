"""The routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.openapi.utils import get_openapi
from fastapi.responses import JSONResponse, RedirectResponse
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic_core import from_json, to_json
from starlette.requests import ClientDisconnect

from shardfit.core.errors import InputError
from shardfit.serving.endpoint.access import Access
from shardfit.serving.endpoint.backlog import Backlog, BusyError
from shardfit.serving.endpoint.batcher import Batcher
from shardfit.serving.endpoint.follower import Follower
from shardfit.serving.endpoint.metrics import Metrics
from shardfit.serving.endpoint.openapi import predict_operation
from shardfit.serving.endpoint.served import Answer, PredictBody, failed

LARGEST_BODY = 8 << 20
MOST_ROWS = 20_000
# Each takes some hundred predictions, and other requests wait meanwhile.
MOST_EXPLAINED_ROWS = 1_000

_LIMITS = (
    f"A request may have {LARGEST_BODY >> 20} MiB and {MOST_ROWS:,} rows, or {MOST_EXPLAINED_ROWS:,} with reasons."
)
_TOO_LARGE = Answer(413, {"detail": f"{_LIMITS} Send the rows in several."})
_BUSY = Answer(503, {"detail": "Too many requests are waiting. Send this one again in a moment."})
# Nobody receives it, but the metrics count it, by the status that nginx logs.
_ABANDONED = Answer(499, {"detail": "The client hung up."})
_RETRY_SOON = {"Retry-After": "1"}
_FORM = 'Write it as {"rows": [{COLUMN: VALUE}]}, with a "task" if the model has several, and any "reasons".'


def build_app(follower: Follower, token: str | None) -> FastAPI:
    """Make the app that answers with the model version which the `follower` of the champion has loaded."""
    backlog = Backlog()
    metrics = Metrics(follower, backlog)
    batcher = Batcher(follower, metrics)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        """Run the scoring loop, and look for new champions, for as long as the server runs."""
        scoring = asyncio.create_task(batcher.run())
        with follower.following():
            yield
        scoring.cancel()

    app = FastAPIOffline(title="shardfit", redoc_url=None, lifespan=lifespan)
    app.add_middleware(Access, token=token)
    app.openapi = lambda: _description(app, follower, has_token=bool(token))  # type: ignore[method-assign]

    @app.post("/predict", description=f"Send every column in every row, with null for a missing value. {_LIMITS}")
    async def predict(request: Request) -> Response:
        """Answer a request for predictions, and record its status and duration."""
        started = time.perf_counter()
        answer = await _answer(request, backlog, batcher)
        content = to_json(answer.content)
        metrics.count_request(answer.status, time.perf_counter() - started)
        headers = _RETRY_SOON if answer.status == 503 else None
        return Response(content, answer.status, headers, media_type="application/json")

    @app.head("/health", include_in_schema=False)
    @app.get("/health", description="200 while the process answers. The status is `stale` if it lacks the champion.")
    async def health(request: Request) -> Response:
        return JSONResponse(_health(follower, request))

    @app.head("/ready", include_in_schema=False)
    @app.get("/ready", description="200 once a model is loaded, and 503 until then.")
    async def ready(request: Request) -> Response:
        found = _health(follower, request)
        return JSONResponse(found, 503 if found["status"] == "waiting" else 200)

    # It is not async, so the data checks run on a thread.
    @app.get("/metrics", description="Latency, the version and input drift, for Prometheus.")
    def prometheus() -> Response:
        try:
            return Response(metrics.page(), media_type=CONTENT_TYPE_LATEST)
        except Exception as error:  # noqa: BLE001  The server would log its message, which may quote a row.
            return JSONResponse(failed(error).content, 500)

    @app.get("/", include_in_schema=False)
    async def home() -> Response:
        return RedirectResponse("docs")

    return app


async def _answer(request: Request, backlog: Backlog, batcher: Batcher) -> Answer:
    """Read a request to /predict and wait for its answer, if the backlog has room."""
    try:
        with backlog.place() as take_room:
            query = await _read(request, take_room)
            if isinstance(query, Answer):
                return query
            return await _while_connected(request, batcher.submit(query))
    except BusyError:
        return _BUSY
    except ClientDisconnect:
        return _ABANDONED


async def _while_connected(request: Request, answer: asyncio.Future[Answer]) -> Answer:
    """Wait for the answer, and cancel it if the client hangs up first."""
    # Once the body is read, a hang-up is all that can come.
    hang_up = asyncio.ensure_future(request.receive())
    try:
        either: list[asyncio.Future[Any]] = [answer, hang_up]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        return answer.result() if answer.done() else _ABANDONED
    finally:
        answer.cancel()
        hang_up.cancel()


async def _read(request: Request, take_room: Callable[[int], None]) -> PredictBody | Answer:
    """Parse a request's body, or return the answer that refuses it."""
    if int(request.headers.get("content-length", 0)) > LARGEST_BODY:
        return _TOO_LARGE
    content = bytearray()
    try:
        # A body that comes in chunks has no stated length.
        async for chunk in request.stream():
            content += chunk
            if len(content) > LARGEST_BODY:
                return _TOO_LARGE
            take_room(len(chunk))
        body = from_json(content, cache_strings="keys")
    except ValueError as error:
        return Answer.refusal(InputError(f"The body is not valid JSON: {error}. {_FORM}"))
    is_known = isinstance(body, dict) and body.keys() <= {"rows", "task", "reasons"}
    if not (is_known and isinstance(body.get("rows"), list) and isinstance(body.get("task"), str | None)):
        return Answer.refusal(InputError(f"The body has another form. {_FORM}"))
    query = PredictBody(body["rows"], body.get("task"), len(content), body.get("reasons", 0))
    most_rows = MOST_EXPLAINED_ROWS if query.reasons else MOST_ROWS
    return _TOO_LARGE if len(query.rows) > most_rows else query


def _health(follower: Follower, request: Request) -> dict[str, Any]:
    """Build the body of /health and /ready: the status and version, and for a trusted caller any problem.

    The status is `waiting` until a model is loaded, and `stale` while a problem means that it may not be the champion.
    """
    served = follower.served
    problem = follower.problem
    health: dict[str, Any] = {"status": "waiting", "version": None}
    if served is not None:
        health = {"status": "stale" if problem else "ok", "version": served.version}
    # A problem names places in the store.
    if request.state.is_trusted:
        health["problem"] = problem
    return health


def _description(app: FastAPI, follower: Follower, *, has_token: bool) -> dict[str, Any]:
    """Make the OpenAPI description anew, since the next champion may have other columns."""
    served = follower.served
    title = served.name if served else app.title
    version = served.version if served else None
    description = get_openapi(title=title, version=str(version or "none"), routes=app.routes)
    if served:
        description["paths"]["/predict"]["post"] |= predict_operation(served)
    if has_token:
        description["components"] = {"securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}}
        description["security"] = [{"token": []}]
    return description
