"""After a retrain, MLflow gets what it lacks."""

from collections.abc import Iterator
from contextlib import contextmanager

from shardfit.configs.schema import Config
from shardfit.core.errors import DivergedError, InputError
from shardfit.flows.runtime.progress import Notice, announce
from shardfit.reports.mlflow.registry import mirror_registry
from shardfit.serving.addresses import trusted_address


@contextmanager
def mirrored(config: Config) -> Iterator[None]:
    """Copy the registry to MLflow after the block, even if bad data stopped it: MLflow may have missed a rollback."""
    try:
        yield
    except (InputError, DivergedError):
        _mirror(config)
        raise
    _mirror(config)


def _mirror(config: Config) -> None:
    """Copy to MLflow what it lacks of the registry, and announce any notes from that."""
    for note in mirror_registry(config, trusted_address):
        announce(Notice(note))
