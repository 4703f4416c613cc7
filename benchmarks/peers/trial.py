"""What a peer is asked to do, and what it reports."""

import json
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self


@dataclass(frozen=True)
class Epoch:
    """It was scored by the Unix time `at`. Only the `stepping` rate leaves scoring out.

    For the GPT, `accuracy` is the dev loss.
    """

    at: float
    rows_per_second: float
    accuracy: float
    stepping: float = 0.0


@dataclass(frozen=True)
class Trial:
    """`data` is the reference workload's folder, the GPT's text, or a shardfit config. `results` is an empty folder."""

    data: str
    results: str
    seed: int = 0
    epochs: int = 10
    mode: str = "DDP"
    resumes: bool = False

    @classmethod
    def given(cls) -> Self:
        return cls(**json.loads(sys.argv[1]))

    def command(self, program: str, python: str = sys.executable) -> list[str]:
        return [python, str(Path(__file__).parent.parent / "peer.py"), json.dumps(asdict(self)), program]

    def report(self, rank: int, first_step: float, epochs: list[Epoch]) -> None:
        Path(self.results, f"rank-{rank}.json").write_text(json.dumps([first_step, list(map(asdict, epochs))]))

    def reported(self) -> tuple[float, list[Epoch]]:
        """When the first step began, and the epochs of all processes together. Each scored an equal share."""
        ranks = [json.loads(path.read_text()) for path in Path(self.results).glob("rank-*.json")]
        return min(first for first, _ in ranks), [
            Epoch(
                max(each["at"] for each in parts),
                sum(each["rows_per_second"] for each in parts),
                sum(each["accuracy"] for each in parts) / len(parts),
                sum(each["stepping"] for each in parts),
            )
            for parts in zip(*(epochs for _, epochs in ranks), strict=True)
        ]
