"""What a finished run came to."""

from shardfit.learning.metrics import Metrics
from shardfit.learning.records import Record


class TrainResult(Record):
    """What `train` returns, and what `--json` prints."""

    run: str
    model: str
    epochs: int
    best_epoch: int
    weights_sha256: str
    rows: dict[str, int]
    dropped_rows: dict[str, int]
    depends_on_timing: tuple[str, ...]
    rows_per_second: float
    metrics: dict[str, dict[str, Metrics]]
    report: str | None = None
