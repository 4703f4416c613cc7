"""What `shardfit plan` shows."""

from collections.abc import Sequence
from pathlib import Path

from rich.filesize import decimal

from shardfit.configs.sync_modes import Dispatch
from shardfit.learning.batching.planning import Shard
from shardfit.task_manager import LearningTask, TaskManager
from shardfit.terminal import show_notice, show_table, show_text

_NAME_WIDTH = 20


def show_plan(config: Path, settings: Sequence[str]) -> None:
    """Print a table of the tasks, and the sizes and costs of training."""
    manager = TaskManager(config, settings)
    tasks = manager.tasks
    pace = manager.pace
    shards = manager.shards
    for task in tasks:
        for notice in task.notices:
            show_notice(f"{task.name}: {notice}")

    show_table(
        ["task", "type"],
        ["weight", "labels", "train", "dev", "test", "per epoch", "per shard"],
        [_task_row(task, shards) for task in tasks],
    )
    trained, frozen = manager.count_parameters()
    traffic = manager.round_traffic()
    moved = f"{decimal(round(traffic.read_bytes))} read, {decimal(round(traffic.written_bytes))} written"
    if manager.config.parallel.mode.dispatch is Dispatch.EACH_STEP:
        moved += ", and the gradients of each step between the workers"
    figures = {
        "Defaults": manager.describe_defaults(),
        "Replicas": f"{pace.replicas}, with batches of {pace.batch_size}",
        "Shards per epoch": str(pace.shards_per_epoch),
        "Rounds per epoch": str(pace.rounds_per_epoch),
        "Epochs": f"at most {manager.max_epochs}, with a patience of {manager.epoch_patience}",
        "Parameters": f"{trained:,} trained, {frozen:,} frozen",
        "Bytes per round": moved,
        "Requests per round": f"{traffic.reads:,.0f} reads, {traffic.writes:,.0f} writes, {traffic.others:,.0f} others",
    }
    for name, figure in figures.items():
        if figure:
            show_text(f"{name}:".ljust(_NAME_WIDTH) + figure)


def _task_row(task: LearningTask, shards: Sequence[Shard]) -> list[str]:
    """Write a task as a row of the table. Where its shards differ in size, the last cell has each size."""
    label_count = str(len(task.labels)) if task.labels else ""
    split_rows = [f"{count:,}" for count in task.rows.values()]
    shard_sizes = sorted({shard.rows[task.name] for shard in shards})
    per_shard = "-".join(f"{size:,}" for size in shard_sizes)
    return [task.name, task.type, f"{task.weight:g}", label_count, *split_rows, f"{task.rows_per_epoch:,}", per_shard]
