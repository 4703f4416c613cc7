"""Running `shardfit train` as a user would."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any


def command_for(folder: Path, config: dict[str, Any], *settings: str) -> list[str]:
    path = folder / f"{config['name']}.yaml"
    path.write_text(json.dumps(config))
    return [sys.executable, "-m", "shardfit", "train", str(path), "--json", *(f"--set={each}" for each in settings)]


def train(folder: Path, config: dict[str, Any], *settings: str) -> dict[str, Any]:
    """Train in a process of its own, and return what --json prints."""
    done = subprocess.run(command_for(folder, config, *settings), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return dict(json.loads(done.stdout))


def entries_in(store: Path, kind: str) -> list[dict[str, Any]]:
    """What the runs in a store have committed so far."""
    entries = (json.loads(path.read_text()) for path in sorted(store.glob("*/runs/*/log/*.json")))
    return [entry for entry in entries if entry["kind"] == kind]


def wait_for(condition: Callable[[], object], process: subprocess.Popen[Any]) -> None:
    while not condition():
        if process.poll() is not None:
            raise RuntimeError(f"{process.args} ended early, with status {process.returncode}.")
        time.sleep(0.05)
