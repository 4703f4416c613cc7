"""The guide's commands, with this test's database and port, shorter training, and a night every few seconds."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from manual import blocks
from servers import Processes, eventually, free_port

import shardfit

PAGE = "docs/how-to/database-to-endpoint.md"
QUICK = "training: {max_epochs: 2}\ncompute: {engine: inline}\ntracking: {report: false}\n"


def output_of(command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.thorough
def test_the_answer_changes_after_a_scheduled_promotion(cli, postgres, tmp_path):
    port = free_port()
    changes = {
        "postgresql://analyst@localhost/shop": postgres.url,
        "8000": str(port),
        '--cron "0 2 * * *"': "--interval 3 --port 0",
        "trials: 8": "trials: 2",
        "curl": "curl --noproxy localhost",
    }

    def example(language):
        text = "".join(blocks(PAGE, language))
        for shown, here in changes.items():
            text = text.replace(shown, here)
        return text

    def answer_of(version, curl):
        return eventually(lambda: (found := json.loads(output_of(curl))).get("version") == version and found, 300, 0.5)

    Path("deliveries.sql").write_text("SELECT setseed(0);\n" + example("sql"))
    Path("delivery.yaml").write_text(example("yaml") + QUICK)
    fill, tune, serve, endpoint, ask, add, ask_again = map(shlex.split, example("sh").splitlines())
    output_of(fill)
    status, _, messages = cli(*tune[1:])
    assert status == 0, messages
    assert not Path("runs/delivery/registry").exists()

    with Processes(tmp_path) as processes:
        processes.start("serve", sys.executable, "-m", *serve, PREFECT_RUNNER_POLL_FREQUENCY="1")
        processes.start("endpoint", sys.executable, "-m", *endpoint, port=port)
        first = answer_of(1, ask)
        assert first, processes.log_of("serve")
        output_of(add)
        second = answer_of(2, ask_again)
        assert second, processes.log_of("serve")

    (row,) = json.loads(ask[-1])["rows"]
    for version, answer in enumerate([first, second], 1):
        assert answer["predictions"] == [shardfit.load(f"delivery.tuned.yaml@{version}").predict(row)]
    assert first["predictions"] != second["predictions"]
    written = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert not [file for file in written if postgres.password.encode() in file.read_bytes()]
