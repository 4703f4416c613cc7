"""Opening a trained model."""

from collections.abc import Sequence

from shardfit.configs.loading import ConfigSource
from shardfit.flows.runtime.references import reaching
from shardfit.learning.networks.network import Factory
from shardfit.serving.trained_model import Model

__all__ = ["Model", "load"]


def load(
    model: ConfigSource,
    *,
    factory: str | Factory | None = None,
    module: str | type | None = None,
    overrides: Sequence[str] = (),
) -> Model:
    """Open a model folder by its path or fsspec URL, a config's champion, or the version in `CONFIG@3`.

    A model that was built by a factory runs that code. So it opens only if the config names that factory, or if
    you pass it: the function, or its name as package.module:function. The same goes for the `module` of a task of
    type torch.
    """
    with reaching(model, overrides, factory or module) as reference:
        return reference.address.open()
