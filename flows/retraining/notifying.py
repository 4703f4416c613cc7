"""Sending a night's notice to the Prefect block or the Apprise URL that `notify` names. It never fails the night."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from typing import Any

from prefect import get_client
from prefect.blocks.core import Block

from shardfit.configs.retraining import variable_in
from shardfit.configs.schema import Config
from shardfit.core.errors import LeaseError, ShardfitError, StoppedError
from shardfit.flows.retraining.notices import News, news_of
from shardfit.flows.runtime.credentials import store_credentials
from shardfit.flows.runtime.progress import Notice, announce
from shardfit.flows.runtime.rehearsal import rehearsal_engine
from shardfit.storage.registry.registry import Registry


class _UnsentError(Exception):
    """A notice cannot be sent. The message holds no secret, unlike those of the libraries, which may quote a URL."""


@contextmanager
def notifying(config: Config) -> Iterator[None]:
    """Send at most one notice when the retrain within the block ends.

    None is sent if it was cancelled, or if another process holds the lease.
    """
    began = datetime.now(UTC)
    try:
        yield
    except (StoppedError, LeaseError):
        raise
    except Exception as error:
        _notify(config, began, error)
        raise
    _notify(config, began, None)


def _notify(config: Config, began: datetime, error: Exception | None) -> None:
    """Send the news of the night, if there is any. A failure to send becomes a note."""
    if config.notify is None or rehearsal_engine() is not None:
        return
    try:
        with ExitStack() as stack:
            registry = None
            # The store or its credentials may be what failed, and that is worth a notice too.
            with suppress(ShardfitError):
                stack.enter_context(store_credentials(config))
                registry = _read_registry(config)
            stack.enter_context(_without_apprise_log())
            # On a quiet night too, so that a slip shows before it matters.
            recipient = _recipient(config.notify)
            if news := news_of(config, registry, began, error):
                headlines = dict.fromkeys(each.headline for each in news)
                recipient.send(f"{config.name}: {', and '.join(headlines)}", _body(news, registry))
    except Exception as failure:  # noqa: BLE001  Each service's library has exceptions of its own.
        reason = failure if isinstance(failure, _UnsentError) else f"sending failed with {type(failure).__name__}"
        announce(Notice(f"notify is {config.notify!r}, but nobody can be told: {reason}."))


def _read_registry(config: Config) -> Registry:
    """Open the model's registry and read its log now, so that a store which cannot be read fails here."""
    registry = Registry(config)
    registry.refresh()
    return registry


def _body(news: Sequence[News], registry: Registry | None) -> str:
    """Write a notice's body: a line for each piece of news, and one that says which version is in use."""
    lines = [each.text for each in news]
    if registry is None:
        lines.append("The store cannot be read. The run's log has the details.")
    elif number := registry.champion_number:
        lines.append(f"Version {number} is in use. `shardfit report` has the details.")
    else:
        lines.append("There is no champion yet. `shardfit report` has the details.")
    return "\n".join(lines)


class _AppriseRecipient:
    """The service whose Apprise URL is in an environment variable."""

    def __init__(self, variable: str) -> None:
        """Read the service's URL from the environment, and refuse one that is missing or unknown to Apprise."""
        # Importing it takes time that other runs should not spend.
        from apprise import Apprise

        self._apprise = Apprise()
        if not (url := os.environ.get(variable)):
            raise _UnsentError(f"{variable} is not set. Set it, or add it to the block that credentials names")
        if not self._apprise.add(url):
            raise _UnsentError(f"{variable} holds no URL that Apprise knows. Write it like json://HOST/PATH")

    def send(self, subject: str, body: str) -> None:
        """Send the notice as plain text, and raise `_UnsentError` if the service does not take it."""
        if not self._apprise.notify(body, subject, notify_type="warning", body_format="text"):
            raise _UnsentError("the service refused the notice, or did not answer. Check its URL")


class _BlockRecipient:
    """A notification block on the Prefect server."""

    def __init__(self, name: str) -> None:
        self._block: Any = Block.load(_with_its_type(name), _sync=True)  # type: ignore[call-arg]

    def send(self, subject: str, body: str) -> None:
        """Send the notice, and raise any failure, which the block would otherwise only log."""
        with self._block.raise_on_failure():
            self._block.notify(body, subject)


def _recipient(notify: str) -> _AppriseRecipient | _BlockRecipient:
    """Open what the setting `notify` names: an environment variable with an Apprise URL, or a Prefect block."""
    variable = variable_in(notify)
    return _AppriseRecipient(variable) if variable else _BlockRecipient(notify)


def _with_its_type(given: str) -> str:
    """Find the TYPE/NAME of the one notification block that has this name, which may have its type already."""
    name = given.rpartition("/")[2]
    wanted = {
        "block_documents": {"name": {"any_": [name]}},
        "block_schemas": {"block_capabilities": {"all_": ["notify"]}},
    }
    with get_client(sync_client=True) as client:
        documents = client.request("POST", "/block_documents/filter", json=wanted).json()
    slugs = [f"{each['block_type']['slug']}/{name}" for each in documents]
    found = [slug for slug in slugs if given in (name, slug)]
    if not found:
        raise _UnsentError("the Prefect server has no notification block of that name. Create it under Blocks")
    if len(found) > 1:
        raise _UnsentError(f"several blocks have that name. Write one of {', '.join(found)}")
    return found[0]


@contextmanager
def _without_apprise_log() -> Iterator[None]:
    """Silence Apprise's log, whose lines may quote the secret URL."""
    logger = logging.getLogger("apprise")
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = was_disabled
