"""Ray asks for cloud metadata and H2O looks for peers, so neither may see a network."""

import socket


def require_loopback_alone() -> None:
    if (names := [name for _, name in socket.if_nameindex()]) != ["lo"]:
        raise RuntimeError(f"This needs a network namespace with nothing but loopback, not {names}. Use make bench.")
