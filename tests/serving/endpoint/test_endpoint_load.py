"""Clients that are too many, too slow or gone."""

import json
import socket
import threading
from contextlib import ExitStack

import pytest
import torch
from endpoints import ask, endpoint, gauges
from samples import shapes_job
from servers import eventually, in_background

from shardfit.serving.endpoint import backlog, server
from shardfit.serving.endpoint.served import Served

ROW = {"width": 0.5, "mass": 2, "colour": "red", "price": 1}
BODY = json.dumps({"rows": [ROW]}).encode()
HEAD = b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(BODY)


@pytest.fixture(scope="module")
def model(train, tmp_path_factory):
    return train(shapes_job(tmp_path_factory.mktemp("load")), "training.max_epochs=1").model


class Gate:
    """Holds up the scoring thread until it is opened."""

    def __init__(self, monkeypatch):
        self.is_reached = threading.Event()
        self.is_open = threading.Event()
        answer = Served.answer

        def held(served, queries):
            self.is_reached.set()
            self.is_open.wait(60)
            return answer(served, queries)

        monkeypatch.setattr(Served, "answer", held)


def sending(client, content):
    connection = socket.create_connection(("127.0.0.1", client.base_url.port), timeout=30)
    connection.sendall(content)
    return connection


def has_open(client, requests):
    return eventually(lambda: gauges(client, "shardfit_open_requests", None) == {None: requests}, pause=0.01)


def test_a_request_whose_client_has_gone_is_not_scored(model, monkeypatch):
    gate = Gate(monkeypatch)
    with endpoint(model) as client:
        first = in_background(ask, client, [ROW])
        assert gate.is_reached.wait(30)
        with ExitStack() as callers:
            for _ in range(5):
                callers.enter_context(sending(client, HEAD + BODY))
            assert has_open(client, 6)
        assert has_open(client, 1)
        gate.is_open.set()
        assert first.result().json() == ask(client, [ROW]).json()
        assert gauges(client, "shardfit_rows_total", None) == {None: 2}
        assert gauges(client, "shardfit_request_seconds_count", "status") == {"200": 2, "499": 5}


@pytest.mark.parametrize(("bound", "most"), [("MOST_REQUESTS", 3), ("MOST_BYTES", 3 * len(BODY))])
def test_past_the_bound_a_request_is_told_to_come_again(model, monkeypatch, bound, most):
    monkeypatch.setattr(backlog, bound, most)
    gate = Gate(monkeypatch)
    with endpoint(model) as client:
        waiting = [in_background(lambda: client.post("/predict", content=BODY)) for _ in range(3)]
        assert has_open(client, 3)
        refusal = client.post("/predict", content=BODY)
        assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
        assert client.get("/ready").status_code == 200
        gate.is_open.set()
        assert [each.result().status_code for each in waiting] == [200] * 3
        assert client.post("/predict", content=BODY).status_code == 200


def test_a_half_sent_request_is_closed_and_a_slow_answer_is_not(model, monkeypatch):
    monkeypatch.setattr(server, "_SECONDS_TO_SEND", 0.5)
    gate = Gate(monkeypatch)
    halves = [b"", b"\r\n", HEAD[:20], HEAD + BODY[:5], b"GET /health HTTP/1.1\r\n\r\nPOST /pre"]
    with endpoint(model) as client, sending(client, HEAD + BODY) as whole:
        assert gate.is_reached.wait(30)
        for connection in [sending(client, half) for half in halves]:
            with connection:
                # It returns only at the end of the stream.
                assert b"predictions" not in connection.makefile("rb").read()
        assert has_open(client, 1)
        gate.is_open.set()
        assert whole.recv(12) == b"HTTP/1.1 200"


def test_a_connection_that_was_refused_early_is_not_kept_for_ever(model, monkeypatch):
    monkeypatch.setattr(server, "_SECONDS_TO_KEEP_ALIVE", 0.3)
    with endpoint(model, token="sesame") as client, sending(client, HEAD) as connection:
        assert connection.recv(12) == b"HTTP/1.1 401"
        connection.sendall(BODY)
        assert b"Send the token" in connection.makefile("rb").read()


def test_probes_may_use_head(model):
    with endpoint(model, token="sesame") as client:
        assert [client.head(path).status_code for path in ("/health", "/ready")] == [200, 200]


@pytest.mark.parametrize(("given", "threads"), [("", 1), ("3", 3)])
def test_the_command_caps_threads_and_outlasts_a_load_balancer(model, cli, monkeypatch, request, given, threads):
    seen = []

    def run(built, _listener):
        seen.append((in_background(torch.get_num_threads).result(), built.config.timeout_keep_alive > 600))

    monkeypatch.setattr("shardfit.cli.endpoint._run", run)
    # These two would outlast the test.
    monkeypatch.setattr("gc.freeze", lambda: None)
    monkeypatch.setattr("uvicorn.Config.configure_logging", lambda _: None)
    monkeypatch.setenv("OMP_NUM_THREADS", given)
    before = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(before))
    torch.set_num_threads(3)
    assert cli("endpoint", model, "--port", 0)[0] == 0
    assert seen == [(threads, True)]
