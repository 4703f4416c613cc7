"""MXNet's names for the ways to combine devices, as settings."""

from typing import Any

from shardfit.configs.sync_modes import SYNC_MODES
from shardfit.core.errors import InputError, did_you_mean, listed

_ALLREDUCE = {"parallel.sync": "allreduce"}
_TYPES: dict[str, dict[str, str]] = {
    "local": _ALLREDUCE,
    "local_update_cpu": _ALLREDUCE | {"compute.route": "gloo"},
    "local_allreduce_cpu": _ALLREDUCE | {"compute.route": "gloo"},
    "local_allreduce_device": _ALLREDUCE | {"compute.route": "direct"},
    "dist_sync": _ALLREDUCE,
    "dist_async": {"parallel.sync": "async"},
    **{sync: {"parallel.sync": sync} for sync in SYNC_MODES},
}


class KVStore:
    """How a `FeedForward` model combines its devices.

    Args:
        type: One of MXNet's types, such as "local" or "dist_async", or a value of `parallel.sync`.
        **parallel: Any other keys of the config's `parallel` section.

    Example:
        >>> builder.set_kvstore(KVStore("average", compression="bf16"))
    """

    def __init__(self, type: str = "local", **parallel: Any) -> None:
        if not isinstance(type, str) or type not in _TYPES:
            raise InputError(
                f"The kvstore is {type!r}.{did_you_mean(str(type), _TYPES)} Use one of {listed(list(_TYPES))}."
            )
        self.type = type
        self.settings = _TYPES[type] | {f"parallel.{key}": value for key, value in parallel.items()}
