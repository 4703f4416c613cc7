"""The global random generators of PyTorch, NumPy and Python, which a user's code draws from."""

import pickle
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

# The functions of `random` that draw from its hidden global generator.
_RANDOM_FUNCTIONS = {
    name: each for name, each in vars(random).items() if isinstance(getattr(each, "__self__", None), random.Random)
}
_spare = random.Random()
# The threads that are within `own_generators`.
_holders: list[int] = []


def seed_generators(seed: int, device: torch.device | None = None) -> None:
    """Seed PyTorch, NumPy and Python. It avoids `torch.manual_seed`, which is too slow to call at each step."""
    torch.default_generator.manual_seed(seed)
    if device and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def generator_states() -> tuple[object, ...]:
    """Return the states of the three generators, which change with any draw."""
    return torch.get_rng_state().numpy().tobytes(), pickle.dumps(np.random.get_state()), random.getstate()


@contextmanager
def own_generators(seed: int | None = None) -> Iterator[None]:
    """Reserve the global generators for this thread, seed them if asked, and restore them afterwards.

    Meanwhile other threads, such as Dask's, draw from a spare one in place of Python's.
    """
    with ExitStack() as undo:
        if not _holders:
            undo.callback(vars(random).update, _RANDOM_FUNCTIONS)
            vars(random).update({name: _by_thread(name) for name in _RANDOM_FUNCTIONS})
        _holders.append(threading.get_ident())
        undo.callback(_holders.remove, threading.get_ident())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(random.setstate, random.getstate())
        if seed is not None:
            seed_generators(seed)
        yield


def _by_thread(name: str) -> Callable[..., Any]:
    """Wrap a function of `random`, so that threads which do not hold the generators draw from the spare one."""

    def draw(*arguments: Any, **options: Any) -> Any:
        """Draw from the global generator, or from the spare one while another thread has reserved that."""
        if _holders and threading.get_ident() not in _holders:
            return getattr(_spare, name)(*arguments, **options)
        return _RANDOM_FUNCTIONS[name](*arguments, **options)

    return draw
