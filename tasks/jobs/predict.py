"""Score one file of a batch."""

from dataclasses import dataclass

import torch

from shardfit.core.errors import NoRowsError
from shardfit.serving.batch_folder import BatchFolder, Receipt
from shardfit.serving.predictions import Request, write_predictions
from shardfit.serving.trained_model import ModelAddress
from shardfit.storage.fs.sources import Source


@dataclass(frozen=True)
class PredictJob:
    """One input file to predict for, and the name of its `output` in the batch's folder."""

    model: ModelAddress
    request: Request
    source: Source
    folder: BatchFolder
    output: str
    made_from: str

    def __str__(self) -> str:
        return self.output


def predict_file(job: PredictJob, device: torch.device) -> Receipt:
    """Write the predictions for one file, and a receipt that tells a later run that the file is done.

    It runs on the CPU, as `shardfit predict` does, so that both give the same figures. An empty receipt is filed first,
    so that an output which a crash left behind does not count as done.
    """
    notices: list[str] = []
    folder = job.folder
    has_rows = True
    folder.file(Receipt(output=job.output))
    model = job.model.open(notices.append)
    try:
        write_predictions(model, job.source, (folder.store / job.output).url, job.request)
    except NoRowsError:
        if folder.store.exists(job.output):
            folder.store.delete([job.output])
        notices = ["The input has no rows, so there is no output."]
        has_rows = False
    job.source.check_unchanged()
    stamp = folder.stamp_of(job.output)
    receipt = Receipt(
        output=job.output, made_from=job.made_from, stamp=stamp, has_rows=has_rows, notices=notices, faults=model.faults
    )
    folder.file(receipt)
    return receipt
