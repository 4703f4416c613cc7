"""Running `shardfit train` as a user would."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any


def train(folder: Path, config: dict[str, Any], *settings: str) -> dict[str, Any]:
    """Train in a process of its own, and return what --json prints."""
    path = folder / f"{config['name']}.yaml"
    path.write_text(json.dumps(config))
    command = [sys.executable, "-m", "shardfit", "train", str(path), "--json"]
    done = subprocess.run([*command, *(f"--set={each}" for each in settings)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return dict(json.loads(done.stdout))
