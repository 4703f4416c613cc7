"""Opens a shardfit model for MLflow. A copy of this file lies in each model, with one of the library."""

import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any


def _load_pyfunc(data_path: str) -> Any:
    """Open the model in this folder. MLflow calls this function by its name."""
    # An installed shardfit reads what earlier ones stored, and the copy would hide the rest of it from the caller.
    # A mere folder of that name has no origin.
    if not getattr(find_spec("shardfit"), "origin", None):
        sys.path.append(str(Path(data_path, "shardfit.zip")))
    from shardfit.serving.pyfunc import PyfuncModel

    return PyfuncModel(Path(data_path))
