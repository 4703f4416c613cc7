"""The benchmark that `make gpu` ends with, on the CPU."""

import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.mark.thorough
def test_it_sets_shardfit_beside_the_plain_loop(prefect_url):
    command = [sys.executable, "-m", "speed.gpu", "--device=cpu"]
    done = subprocess.run(command, cwd=BENCHMARKS, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = [line.strip("| ").split(" | ") for line in done.stdout.splitlines() if line.startswith("| ")][1:]
    rates = {name: float(rate.replace(",", "")) for name, rate, _ in rows}
    assert 0 < rates["shardfit, with checkpoints"] < rates["shardfit, steps alone"]
    assert rates["plain loop"] > 0
