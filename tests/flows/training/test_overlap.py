"""Commits and dev scores are made while the next round trains, and change nothing."""

from datetime import datetime

import pytest
from oracles import on
from samples import log_entries, restless_job
from trap import Trap

STOPPING = "training={max_epochs: 30, patience: 3, optimizer: {lr: 0.05}}"


@pytest.mark.parametrize("sync", ["average", "allreduce"])
def test_patience_stops_at_the_same_epoch_and_no_step_is_wasted(train, cluster, tmp_path, sync):
    def run(name, *settings):
        trap = Trap(tmp_path / name / "trap")
        job = restless_job(tmp_path / name, trap) | {"parallel": {"sync": sync}}
        result, log = train(job, STOPPING, *settings), log_entries(job["store"])
        return (result.weights_sha256, result.epochs, result.metrics, trap.steps, [each["kind"] for each in log]), log

    def scored_late(log):
        began = {each["epoch"]: each["stints"][0]["began"] for each in log if each["kind"] == "round"}
        ends = (each for each in log if each["kind"] == "epoch" and each["epoch"] + 1 in began)
        return [datetime.fromisoformat(each["at"]).timestamp() > began[each["epoch"] + 1] for each in ends]

    cluster.wait_for_workers(2, timeout=120)
    (in_turn, first), (overlapped, second) = run("inline"), run("workers", on(cluster))
    assert overlapped == in_turn and in_turn[1] < 30
    assert not any(scored_late(first)) and scored_late(second)[0]
