"""Randomness that follows from position, so that a retry repeats it."""

import hashlib
import json


def derive_seed(*position: int | str) -> int:
    """Derive a 63-bit seed. The parts are hashed, since a sum would give (1, 0) and (0, 1) the same one."""
    digest = hashlib.sha256(json.dumps(position).encode()).digest()
    return int.from_bytes(digest[:8], "big") >> 1
