"""The command prepares the data in a fork of itself, while Prefect starts."""

import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from samples import shapes_job, write_config
from servers import eventually

pytestmark = [pytest.mark.thorough, pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")]


def start(job, folder):
    config = write_config(job | {"compute": {"device": "cpu"}}, folder / "job.yaml")
    command = [sys.executable, "-m", "shardfit", "train", config, "--json"]
    flow = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def forks():
        return [each for each in flow.children() if each.cmdline() == command and each.num_threads() > 1]

    assert eventually(forks, 60)
    return flow, forks()[0]


def test_the_flow_prepares_the_data_if_the_fork_is_killed(train, tmp_path):
    job = shapes_job(tmp_path, rows=300_000) | {"training": {"max_epochs": 1, "epoch_size": 10}}
    flow, fork = start(job, tmp_path)
    fork.kill()
    assert not any(Path(job["store"]).glob("*/prepared/*/index.json"))
    output, messages = flow.communicate(timeout=120)
    assert json.loads(output)["weights_sha256"] == train(job, f"store={tmp_path / 'clean'}").weights_sha256, messages


def test_bad_input_that_the_fork_finds_gets_one_error(tmp_path):
    job = shapes_job(tmp_path, rows=300_000)
    with Path(job["tasks"]["main"]["train"]).open("a") as file:
        file.write("1,2,red,big,too,many\n")
    flow, _ = start(job, tmp_path)
    _, messages = flow.communicate(timeout=120)
    assert (flow.returncode, messages.count("error:"), "Traceback" in messages) == (2, 1, False)
    assert "300002" in messages.replace(",", "")
