"""What `shardfit endpoint` does: take the port, load the model, and answer until it is stopped."""

import errno
import gc
import ipaddress
import logging
import os
import signal
import socket
from collections.abc import Sequence

import uvicorn

from shardfit.core.errors import InputError
from shardfit.core.extras import import_extra
from shardfit.terminal import show_text, waiting

_PACKAGES = ("fastapi", "fastapi_offline", "httptools", "prometheus_client", "uvloop")
_SHORTEST_TOKEN = 16


def serve_endpoint(
    model: str, settings: Sequence[str], host: str, port: int, task: str | None, factory: str | None
) -> None:
    """Check the address and the token, load the model, and answer requests until a signal comes."""
    for package in _PACKAGES:
        import_extra(package, extra="endpoint", needed_by="shardfit endpoint")
    from shardfit.serving.endpoint.access import TOKEN_VARIABLE

    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    family, address = _resolve(host, port)
    if not ipaddress.ip_address(address[0]).is_loopback and len(token) < _SHORTEST_TOKEN:
        raise InputError(
            f"--host is {host!r}, which other machines can reach, so it needs a token of {_SHORTEST_TOKEN} characters "
            f"or more. Set one in the environment, as in `export {TOKEN_VARIABLE}=$(openssl rand -hex 32)`."
        )
    with _bind(family, address) as listener:
        with waiting("Starting"):
            from shardfit.flows.runtime.references import following
            from shardfit.serving.endpoint.app import build_app
            from shardfit.serving.endpoint.follower import Follower
            from shardfit.serving.endpoint.server import build_server

        _cap_threads()
        # A full collection would search all that PyTorch's import made, while requests wait.
        gc.freeze()
        logging.getLogger("shardfit").setLevel(logging.INFO)
        with following(model, settings, factory) as locate:
            app = build_app(Follower(locate, task), token or None)
            _run(build_server(app, loop="uvloop", log_level="warning"), listener)


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, tuple[str, int]]:
    """Look up the address of --host, and return it with its family."""
    try:
        # IPv4 first, since localhost has both kinds and more clients try that one.
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda each: each[0])
    except (OSError, UnicodeError) as error:
        raise InputError(f"--host is {host!r}, which has no address: {error}. Give one of this machine's.") from error
    return family, (str(address[0]), port)


def _bind(family: socket.AddressFamily, address: tuple[str, int]) -> socket.socket:
    """Bind a socket without listening on it.

    It listens only once the model is loaded, so an open port means that requests are answered.
    """
    listener = socket.socket(family)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise _cannot_listen(address, error) from error
    return listener


def _cannot_listen(address: tuple[str, int], error: OSError) -> InputError:
    """Make the error for an address that cannot be used, naming the option to change."""
    host, port = address
    option = "--host" if error.errno == errno.EADDRNOTAVAIL else "--port"
    return InputError(f"Cannot listen on port {port} of {host}: {error.strerror}. Choose another {option}.")


def _cap_threads() -> None:
    """Keep PyTorch to one thread, unless OMP_NUM_THREADS is set.

    It would start one for each core of the host, whatever share of them a container may use.
    """
    import torch

    if not os.environ.get("OMP_NUM_THREADS"):
        torch.set_num_threads(1)


def _run(server: uvicorn.Server, listener: socket.socket) -> None:
    """Listen, print the address, and serve until SIGINT or SIGTERM."""
    # Uvicorn raises the signal again once it has drained. With these, the command then ends with status 0.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    host, port = listener.getsockname()[:2]
    try:
        listener.listen(server.config.backlog)
    except OSError as error:
        raise _cannot_listen((host, port), error) from error
    is_ipv6 = ":" in host
    url = f"http://[{host}]:{port}" if is_ipv6 else f"http://{host}:{port}"
    show_text(f"POST rows to {url}/predict. {url}/docs has the columns. Ctrl-C stops it.")
    server.run([listener])
