"""An endpoint on a thread of the test's process, on a real port."""

import socket
import threading
from contextlib import contextmanager

import httpx
from prometheus_client.parser import text_string_to_metric_families
from servers import eventually

from shardfit.flows.runtime.references import following
from shardfit.serving.endpoint.app import build_app
from shardfit.serving.endpoint.follower import Follower
from shardfit.serving.endpoint.server import build_server


@contextmanager
def endpoint(model, *overrides, token=None, task=None, factory=None):
    """Gives a client for it."""
    with following(model, overrides, factory) as locate, socket.create_server(("127.0.0.1", 0)) as listener:
        app = build_app(Follower(locate, task), token)
        server = build_server(app, loop="asyncio", log_config=None)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            assert eventually(lambda: server.started, pause=0.01)
            with client_of(listener.getsockname()[1]) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def client_of(port):
    return httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60)


def ask(client, rows, **more):
    return client.post("/predict", json={"rows": rows, **more})


def gauges(client, name, label):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {each.labels.get(label): each.value for family in families for each in family.samples if each.name == name}
