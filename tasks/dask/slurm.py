"""What SLURM says of the jobs that were submitted for workers."""

import subprocess
from collections.abc import Collection
from dataclasses import dataclass

_ANSWER_SECONDS = 30
_ENDED = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
}
# The reasons, or their endings, for which a job as it was submitted would wait for ever.
_LASTING = (
    "BadConstraints",
    "DependencyNeverSatisfied",
    "InvalidAccount",
    "InvalidQOS",
    "NotAllowed",
    "PartitionConfig",
    "PartitionNodeLimit",
    "PartitionTimeLimit",
    "PerJob",
    "PerJobLimit",
)


@dataclass(frozen=True)
class SlurmJob:
    """A job's number, state and reason, as squeue prints them."""

    number: str
    state: str
    reason: str

    def __str__(self) -> str:
        because = "" if self.reason == "None" else f", for the reason {self.reason}"
        return f"SLURM's job {self.number} is {self.state}{because}."

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED

    @property
    def will_never_start(self) -> bool:
        """Whether the job waits for a reason that cannot pass, such as a limit that it exceeds."""
        return self.state == "PENDING" and self.reason.endswith(_LASTING)


def slurm_jobs(numbers: Collection[str]) -> dict[str, SlurmJob]:
    """Ask SLURM for these jobs, and return them by number. One that it has forgotten counts as completed.

    Raise `subprocess.SubprocessError` if SLURM does not answer.
    """
    # Asking for the numbers themselves would fail once SLURM has forgotten one.
    command = ["squeue", "--me", "--noheader", "--states=all", "--format=%i|%T|%r"]
    listing = subprocess.run(command, capture_output=True, text=True, check=True, timeout=_ANSWER_SECONDS).stdout
    listed = (SlurmJob(*line.split("|", 2)) for line in listing.splitlines())
    known = {job.number: job for job in listed}
    return {number: known.get(number, SlurmJob(number, "COMPLETED", "None")) for number in numbers}
