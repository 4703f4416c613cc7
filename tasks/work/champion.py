"""Score the champion on the rows that a challenger holds out, read from the files in the champion's own way."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import torch

from shardfit.configs.errors import ShardfitError
from shardfit.learning.findings import TaskFindings
from shardfit.learning.metrics import Tally
from shardfit.storage.holdout import Holdout, for_the_champion
from shardfit.storage.layout import layout_of
from shardfit.storage.prepared import Prepared
from shardfit.storage.remarks import Remarks
from shardfit.storage.rows import Rows
from shardfit.storage.task_files import TaskFiles
from shardfit.storage.trained_model import ModelAddress


@dataclass(frozen=True)
class ChampionJob:
    """`task` is the champion's name for the task that `files` and `prepared` belong to."""

    champion: ModelAddress
    task: str
    files: TaskFiles
    prepared: Prepared

    def __str__(self) -> str:
        return f"champion, {self.files.name} dev"


def score_champion(job: ChampionJob, device: torch.device) -> TaskFindings:
    network, sizes = job.champion.open().network.to(device), []
    schema = network.tasks[job.task]
    layout = layout_of(schema, job.prepared.index().task.settings)

    def tally(rows: Rows) -> Tally:
        sizes.append(len(rows))
        with for_the_champion():
            examples = Remarks().encode_for_scoring(schema, layout.labelled(rows))
        outputs = network.infer(job.task, examples)
        return network.tally(job.task, outputs, examples)

    pooled = reduce(operator.add, map(tally, filter(len, _held_out_rows(job.files, job.prepared))))
    for file in job.files.splits.get("dev", job.files.splits["train"]):
        file.source.check_unchanged()
    if sum(sizes) != (expected := job.prepared.rows("dev")):
        raise ShardfitError(
            f"{job.files.key}: the champion was scored on {sum(sizes):,} rows, but the challenger holds out "
            f"{expected:,}. Delete {job.prepared.folder} and run again."
        )
    return TaskFindings.of(pooled).in_brief()


def _held_out_rows(files: TaskFiles, prepared: Prepared) -> Iterator[Rows]:
    schema, key, remarks = prepared.index().task, prepared.holdout_key, Remarks()
    layout = layout_of(schema, schema.settings)
    holdout = Holdout(files.config.dev_fraction, (key or layout).numbers)
    for rows in remarks.with_labels(remarks.rows(files.splits.get("dev", files.splits["train"])), layout):
        if "dev" in files.splits:
            yield rows
        else:
            values = key.values_in(rows, schema.settings) if key else layout.identifying(layout.inputs(rows))
            yield rows.where(holdout.pick(holdout.keys(values)))
