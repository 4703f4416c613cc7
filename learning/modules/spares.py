"""Built modules that a worker keeps between jobs, since building one may load a large model."""

import hashlib
import io
import logging
import weakref
from collections.abc import Callable
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn

from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.state import checksum, is_of_own_class
from shardfit.learning.sync.partitions import load_named, saved_buffers, trainable


class Spares:
    """A pool of built modules. One is reused only if it is as it was built, so weights cannot depend on the worker."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._spares = list[_Spare]()

    def take(self, build: Callable[[], ModuleLearner], device: torch.device) -> ModuleLearner:
        """Reuse a free module from the pool or build one, and return it in evaluation mode.

        Its trainable parameters may hold an earlier job's values, so the caller must load its own. A free module that
        has changed, or is on another device, is discarded. A new one joins the pool if it can be hashed, and is free
        again once its learner is garbage collected.
        """
        for spare in [each for each in self._spares if each.is_free]:
            if spare.device == device and (learner := spare.renewed()):
                return learner
            self._spares.remove(spare)
        learner = build().on(device).eval()
        spare = _Spare(learner, device)
        if spare.first_hash:
            self._spares = [*self._spares, spare][-self._most :]
        return learner


class _Spare:
    """A built module, with its first buffers and a hash of its state as it was built."""

    def __init__(self, learner: ModuleLearner, device: torch.device) -> None:
        """Keep a learner's module for later jobs, with a copy of its buffers and a hash of its state as built.

        The learner is held weakly, so that the module becomes free once its job has dropped the learner.
        """
        self._module = learner.module
        self._user = weakref.ref(learner)
        self.device = device
        self._buffers = {name: each.detach().clone() for name, each in saved_buffers(self._module).items()}
        self.first_hash = self._hash()

    @property
    def is_free(self) -> bool:
        """Whether the learner that last had this module is gone, so that another job may take it."""
        return self._user() is None

    def renewed(self) -> ModuleLearner | None:
        """Hand the module out again, or return None if it has changed since it was built."""
        learner = ModuleLearner(self._module).eval()
        learner.zero_grad()
        if self._hash() != self.first_hash:
            return None
        load_named(self._module, self._buffers)
        self._user = weakref.ref(learner)
        return learner

    def _hash(self) -> bytes | None:
        """Hash all that the module refers to, to tell later whether it has changed. None if it cannot be pickled.

        The values of trained parameters and saved buffers do not count, since each job overwrites them.
        """
        content = io.BytesIO()
        flat = [*trainable(self._module), *saved_buffers(self._module).values()]
        try:
            _StatePickler(content, set(map(id, flat))).dump(self._module)
        except Exception as error:  # noqa: BLE001 - the user's objects may raise anything
            logging.getLogger(__name__).debug("The module is built for each job, as it cannot be pickled: %r", error)
            return None
        return hashlib.sha256(content.getbuffer()).digest()


class _StatePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles a module for hashing. The values of the tensors in `overwritten` do not count."""

    def __init__(self, file: io.BytesIO, overwritten: set[int]) -> None:
        """Pickle into `file`. `overwritten` has the `id` of each tensor whose values are to be left out."""
        super().__init__(file)
        self._overwritten = overwritten

    def reducer_override(self, thing: Any) -> Any:
        """Reduce a user's module or a tensor to all that could show a change in it. The result is only hashed."""
        if isinstance(thing, nn.Module) and is_of_own_class(thing):
            # Its __getstate__ may leave a cache out, and a cached method keeps its results outside it.
            methods = (each for kind in type(thing).__mro__ for each in vars(kind).values())
            misses = [each.cache_info().misses for each in methods if hasattr(each, "cache_info")]
            return tuple, (), (type(thing), nn.Module.__getstate__(thing), misses)
        if not isinstance(thing, Tensor):
            return super().reducer_override(thing)
        hooks = [len(each or ()) for each in (thing._backward_hooks, thing._post_accumulate_grad_hooks)]
        layout = None if thing.is_sparse else (thing.shape, thing.stride(), thing.data_ptr())
        values = None if id(thing) in self._overwritten else checksum(thing)
        return list, ([str(thing.dtype), layout, thing.requires_grad, hooks, vars(thing), values],)
