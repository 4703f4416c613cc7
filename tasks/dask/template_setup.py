"""What the workers' template imports before it is forked."""

import atexit
import os
import signal

from shardfit.core.imports import importing_for_good

signal.signal(signal.SIGINT, signal.SIG_IGN)
# It shares the command's output, whose reader would wait while PyTorch is taken apart.
atexit.register(os._exit, 0)

with importing_for_good():
    import distributed  # noqa: F401

    # The first optimizer would import it, which takes each worker seconds.
    import torch._dynamo  # noqa: F401

    import shardfit.tasks.dask.job
    import shardfit.tasks.dask.worker_setup  # noqa: F401
