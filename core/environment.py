"""Setting environment variables temporarily."""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager


@contextmanager
def restoring_environment(names: Collection[str]) -> Iterator[None]:
    """Put these variables back as they were when the block ends."""
    before = {name: os.environ[name] for name in names if name in os.environ}
    try:
        yield
    finally:
        for name in names:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def environment_with(variables: Mapping[str, str]) -> Iterator[None]:
    """Set these variables until the block ends."""
    with restoring_environment(variables):
        os.environ.update(variables)
        yield
