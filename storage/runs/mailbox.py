"""Short-lived messages between the workers of one attempt at a round, through the store."""

import hashlib
import time
from dataclasses import dataclass

from shardfit.core.cancellation import stop_if_cancelled
from shardfit.core.errors import DamageError, LinkError
from shardfit.storage.fs.store import Store

_FIRST_PAUSE = 0.0002
_LONGEST_PAUSE = 0.05
_PAUSE_GROWTH = 1.3
_CLOSED = "closed"
_HASH_BYTES = 32


@dataclass(frozen=True)
class Mailbox:
    """Messages as files in a store. Their names start with `prefix`, by which they are pruned with their round."""

    store: Store
    prefix: str

    def post(self, name: str, content: bytes) -> None:
        """Write a message, with its hash at the end."""
        self.store.write(self._file(name), content + hashlib.sha256(content).digest(), durable=False)

    def holds(self, name: str) -> bool:
        """Tell whether a message of this name has been posted."""
        return self.store.exists(self._file(name))

    def receive(self, name: str) -> bytes:
        """Wait for a message, for as long as the mailbox is open."""
        pause = _FIRST_PAUSE
        while not self.holds(name):
            if self.holds(_CLOSED):
                raise LinkError("Another worker left the round.")
            stop_if_cancelled()
            time.sleep(pause)
            pause = min(pause * _PAUSE_GROWTH, _LONGEST_PAUSE)
        sealed = self.store.read(self._file(name))
        content = sealed[:-_HASH_BYTES]
        if hashlib.sha256(content).digest() != sealed[-_HASH_BYTES:]:
            raise DamageError(str(self.store), self._file(name), "does not match its hash")
        return content

    def discard(self, names: list[str]) -> None:
        """Delete these messages."""
        self.store.delete(map(self._file, names))

    def close(self) -> None:
        """Make every worker that waits for a message raise LinkError."""
        self.post(_CLOSED, b"")

    def _file(self, name: str) -> str:
        """Name a message's file in the store."""
        return f"{self.prefix}-{name}"
