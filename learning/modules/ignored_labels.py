"""Seeing which labels a loss leaves out, even if it is wrapped in a function of the user's."""

import inspect
from typing import Any

from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_PYTORCHS_DEFAULT = -100


class IgnoredLabels(TorchFunctionMode):
    """A mode that notes the `ignore_index`, `logits`, `labels` and class `weights` of the first cross-entropy."""

    def __init__(self) -> None:
        super().__init__()
        self.ignore_index = _PYTORCHS_DEFAULT
        self.logits: Tensor | None = None
        self.labels: Tensor | None = None
        self.weights: Tensor | None = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run a torch function, and note its arguments if it is the first cross-entropy with class labels."""
        if function in (functional.cross_entropy, functional.nll_loss) and self.labels is None:
            given = inspect.signature(function).bind(*args, **kwargs or {})
            given.apply_defaults()
            if not given.arguments["target"].is_floating_point():
                self.ignore_index = given.arguments["ignore_index"]
                self.logits = given.arguments["input"]
                self.labels = given.arguments["target"]
                self.weights = given.arguments["weight"]
        return function(*args, **kwargs or {})
