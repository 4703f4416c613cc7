"""Credentials from a Prefect block. Prefect is imported only if a config names one."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import fsspec
from pydantic import Json, TypeAdapter, ValidationError

from shardfit.configs.schema import Config
from shardfit.core.environment import environment_with
from shardfit.core.errors import InputError
from shardfit.core.locations import redacted

_VARIABLES: TypeAdapter[dict[str, str]] = TypeAdapter(dict[str, str] | Json[dict[str, str]])


@contextmanager
def store_credentials(config: Config) -> Iterator[None]:
    """Put the config's credentials into the environment for the block.

    Filesystems and databases read them there, and local workers inherit them.
    """
    if config.credentials is None:
        yield
        return
    with environment_with(_read_block(config.credentials)):
        _forget_filesystems()
        try:
            yield
        finally:
            _forget_filesystems()


def _read_block(name: str) -> dict[str, str]:
    """Fetch the environment variables that a Secret block holds."""
    from prefect import get_client
    from prefect.exceptions import ObjectNotFound
    from prefect.settings import PREFECT_API_URL

    from shardfit.flows.runtime.hosting import check_reachable, server_is_temporary

    url = PREFECT_API_URL.value()
    if not url or server_is_temporary():
        raise InputError(
            f"credentials is {name!r}, but no Prefect server is configured to read that block from. Set "
            "PREFECT_API_URL, or put the credentials in the environment and add --set credentials=null."
        )
    check_reachable(url)
    try:
        with get_client(sync_client=True) as client:
            block = client.read_block_document_by_name(name, "secret")
    except ObjectNotFound as error:
        raise InputError(
            f"credentials is {name!r}, but the Prefect server at {redacted(url)} has no Secret block of that name. "
            "Create it under Blocks in Prefect's UI."
        ) from error
    misshapen = InputError(
        f"credentials is {name!r}, but that block holds no JSON object of environment variables. "
        'Write it like {"AWS_ACCESS_KEY_ID": "...", "AWS_SECRET_ACCESS_KEY": "..."}.'
    )
    try:
        variables = _VARIABLES.validate_python(block.data.get("value"))
    except ValidationError:
        # The cause would quote the secret.
        raise misshapen from None
    if not all(re.fullmatch(r"\w+", variable) for variable in variables):
        raise misshapen
    return variables


def _forget_filesystems() -> None:
    """Clear fsspec's cache, since each filesystem in it keeps the credentials that it was made with."""
    for filesystem in fsspec.registry.values():
        filesystem.clear_instance_cache()
