"""Seeing which labels a loss leaves out, even if it is wrapped in a function of the user's."""

import inspect
from typing import Any

from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class IgnoredLabels(TorchFunctionMode):
    """Within it, the first cross-entropy leaves its `ignore_index`, `logits`, `labels` and class `weights`."""

    def __init__(self) -> None:
        super().__init__()
        self.ignore_index = -100
        self.logits: Tensor | None = None
        self.labels: Tensor | None = None
        self.weights: Tensor | None = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (functional.cross_entropy, functional.nll_loss) and self.labels is None:
            given = inspect.signature(function).bind(*args, **kwargs or {})
            given.apply_defaults()
            if not given.arguments["target"].is_floating_point():
                names = ("ignore_index", "input", "target", "weight")
                self.ignore_index, self.logits, self.labels, self.weights = (given.arguments[name] for name in names)
        return function(*args, **kwargs or {})
